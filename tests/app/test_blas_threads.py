"""A run uses one BLAS thread, and restores the caller's number."""

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from flwr_faaa.app.server import run_in_process
from flwr_faaa.app.settings import Settings
from flwr_faaa.blas import limit_blas_threads


def get_max_thread_count():
    """The maximum, because Aer's BLAS is built for one thread."""
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


@pytest.fixture(autouse=True)
def use_two_threads():
    with threadpool_limits(2, "blas"):
        yield


def test_rounds_run_on_one_thread():
    before, during = get_max_thread_count(), []
    settings = Settings.from_flat({"num-server-rounds": 1})
    run_in_process(settings, on_round=lambda *_: during.append(get_max_thread_count()))
    assert (before, during, get_max_thread_count()) == (2, [1], 2)


def test_limit_lasts_until_the_last_overlapping_scope_ends():
    first, second = (limit_blas_threads(include_scipy=False) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert get_max_thread_count() == 1
    assert get_max_thread_count() == 2
