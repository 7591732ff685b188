"""A real node's rows in a private run."""

import numpy as np

from flwr_faaa.data import DataOptions, Shard, load_site


def load_private_site(options: DataOptions) -> Shard:
    """The node's file `options.data`, split by the positions of its rows alone.

    `load_site` selects by label and by content. One row could then move others across the split,
    and the public row counts would reveal how many rows each class has. So rows outside `classes`
    are kept here, and contribute nothing later.
    """
    unsplit = {"classes": None, "rows_per_client": None, "test_data": options.data}
    if options.classes:
        unsplit["task"] = "classification"
    site = load_site(options.data, options.model_copy(update=unsplit))
    order = np.random.default_rng(options.seed).permutation(len(site.train))
    held_out_count = 0 if options.test_data else round(options.test_fraction * len(order))
    train = order[held_out_count:][: options.rows_per_client]
    return Shard(site.name, site.train.take(train), site.train.take(order[:held_out_count]))
