"""Settings for reading, partitioning and encoding."""

import os
from typing import Annotated, Literal, get_args

from pydantic import Field, field_validator

from flwr_faaa.config.group import SettingsGroup, Unset
from flwr_faaa.config.plugins import PluginOptions, check_component_name, is_plugin
from flwr_faaa.data.limits import (
    MAX_CLASSES,
    MAX_CLIENTS,
    MAX_IMAGE_SIZE,
    MAX_KMER_LENGTH,
    MAX_QUBITS,
)

BUNDLED = "human-worm-mini"
DIGITS = "digits"
DEFAULT_CLIENT_COUNT = 5
DEFAULT_IMAGE_SIZE = 16
DATA_VERSION = 3
ANGLE_MAPS = ("z", "zz", "pauli")
"""The encodings whose angles are principal components, for Qiskit's feature maps."""

TaskSetting = Literal["auto", "classification", "regression"]
EncodingName = Literal[
    "auto", "kmer", "kmer-contrast", "one-hot", "amplitude", "angle", "z", "zz", "pauli", "raw"
]
TASK_SETTINGS = get_args(TaskSetting)
_OptionalText = Annotated[str | None, Unset("")]
_OptionalCount = Annotated[int | None, Unset(0)]


class ReadOptions(SettingsGroup):
    """How a file is parsed. A deployed node takes these keys from its own configuration."""

    label_column: _OptionalText = None
    """The column or FASTA field of the labels; by default the one named like `label`."""
    sequence_column: _OptionalText = None
    """The column of sequences; by default the one named like `sequence`, or holding DNA."""
    feature_columns: _OptionalText = None
    """The columns of numbers and categories, separated by commas; by default all but the label,
    identifiers, dates and free text."""
    site_column: _OptionalText = None
    """The column (or FASTA field) that names each row's site; each site then becomes a client."""
    sheet: _OptionalText = None
    """The sheet of a workbook; by default the only one that holds a table."""
    delimiter: _OptionalText = Field(None, pattern=r"^(tab|\\t|[^\r\n\x22])?$")
    """The character between cells, or `tab`; by default it is inferred from the first rows."""
    decimal: Literal["auto", ".", ","] = "auto"
    """The decimal mark of numbers in text."""
    header_line: _OptionalCount = Field(None, ge=-1)
    """The line that names the columns; 0 finds it below any title, and -1 means there is none."""
    charset: str = "utf-8"
    """The character set of text files, such as `utf-16` or `cp1252`."""
    label_text: Literal["checked", "verbatim", "lower-case"] = "checked"
    """How labels are read; `checked` rejects placeholders and two spellings of one class."""
    skip_bad_rows: bool = False
    """Skip invalid rows with a warning, instead of stopping. Missing values need no skipping."""

    def to_sample_options(self) -> "SampleOptions":
        """The keys that determine a file's samples, with defaults for those that `self` lacks."""
        names = SampleOptions.model_fields.keys() & type(self).model_fields.keys()
        values = {name: getattr(self, name) for name in names}
        if (
            values.get("task") not in TASK_SETTINGS
        ):  # a plugin takes the labels as they are inferred
            values["task"] = "auto"
        return SampleOptions(**values)


class SampleOptions(ReadOptions):
    """How parsed rows become samples. All clients of a run share the keys that this class adds."""

    task: str = "auto"
    """`classification`, `regression` or `python:package.module:Name`; `auto` infers the task from
    the labels."""
    classes: _OptionalText = None
    """The classes to keep, separated by commas; by default all."""
    image_size: _OptionalCount = Field(None, ge=2, le=MAX_IMAGE_SIZE)
    """The side to which images are resized; 0 is 16, without enlarging smaller images."""
    data_version: int = Field(DATA_VERSION, ge=1, le=DATA_VERSION)
    """The rules that select and scale columns, compare sites and protect test rows. A stored run
    resumes with its own; release 0.1 had 1."""

    @field_validator("classes", mode="before")
    @classmethod
    def _join_classes(cls, value: object) -> object:
        is_list = isinstance(value, list | tuple | range)
        return ",".join(map(str, value)) if is_list else value  # type: ignore[call-overload]

    @field_validator("task")
    @classmethod
    def _check_task(cls, name: str) -> str:
        return check_component_name("task", name, TASK_SETTINGS)

    @property
    def selected_classes(self) -> list[str]:
        """The names in `classes`, in the order given."""
        names = (name.strip() for name in (self.classes or "").split(","))
        return list(dict.fromkeys(filter(None, names)))

    def get_inactive_keys(self) -> dict[str, str]:
        return {"classes": "task=regression has no classes"} if self.task == "regression" else {}


class DataOptions(SampleOptions):
    """Which rows there are, and which client holds them."""

    seed: int = Field(0, ge=0)
    """The seed of everything random in a run."""
    num_clients: _OptionalCount = Field(None, ge=1, le=MAX_CLIENTS)
    """The number of clients, unless the data has a file per client or a site column; 0 is 5, or
    one less than the number of classes for `partition=star`."""
    data: str = Field(BUNDLED, min_length=1)
    """A data set's name, a file, a directory, a glob of clients' files, or
    `python:package.module:Name`."""
    data_options: PluginOptions = None
    """Keyword arguments for a `data` plugin, as a JSON object."""
    task_options: PluginOptions = None
    """Keyword arguments for a `task` plugin, as a JSON object."""
    test_data: _OptionalText = None
    """A file of test rows; by default they are split from the data."""
    test_fraction: float = Field(0.2, gt=0, lt=1)
    """The fraction of each class that is held out when the data has no test split."""
    rows_per_client: _OptionalCount = Field(None, ge=1)
    """Training rows per client; 0 is 100 for the bundled set and every row of other data."""
    partition: Literal["iid", "dirichlet", "by-class", "star", "cycle"] = "dirichlet"
    """How classes are distributed over the clients."""
    dirichlet_alpha: float = Field(0.5, gt=0, le=1e6)
    """The concentration of the Dirichlet partition; smaller values give more label skew."""
    classes_per_client: int = Field(2, ge=1, le=MAX_CLASSES)
    """The number of consecutive classes that a client of `partition=cycle` holds."""
    size_skew: float = Field(0.0, ge=0, le=10)
    """The standard deviation of the logarithm of the clients' sizes; 0 gives equal sizes."""
    check_sites: bool = True
    """Stop if the sites seem to use different units, or different names for the same classes."""

    @property
    def is_plugin(self) -> bool:
        """Whether `data` names a user's `Dataset`."""
        is_builtin = self.data in (BUNDLED, DIGITS) or os.path.exists(self.data)  # noqa: PTH110
        return not is_builtin and is_plugin("data", self.data)

    def get_inactive_keys(self) -> dict[str, str]:
        inactive = super().get_inactive_keys()
        if self.partition != "dirichlet":
            inactive["dirichlet-alpha"] = "it needs partition=dirichlet"
        if self.partition != "cycle":
            inactive["classes-per-client"] = "it needs partition=cycle"
        if self.partition in ("star", "cycle"):
            inactive["size-skew"] = f"the classes determine the sizes of partition={self.partition}"
        if self.test_data:
            inactive["test-fraction"] = "test-data gives the test rows"
        if self.site_column:
            inactive |= dict.fromkeys(PARTITION_KEYS, "site-column assigns the rows to clients")
        if self.task in TASK_SETTINGS:
            inactive["task-options"] = "it needs task=python:package.module:Name"
        if self.is_plugin:
            keys = self.get_field_names().keys() - {"data", "data-options", "seed", "num-clients"}
            keys -= {"task", "task-options", "data-version"}
            return inactive | dict.fromkeys(keys, "a data plugin reads and partitions its own rows")
        return inactive | {"data-options": "it needs data=python:package.module:Name"}


PARTITION_KEYS = ("partition", "dirichlet-alpha", "classes-per-client", "size-skew")
"""The keys that apply only where one pool of rows is divided among the clients."""


class EncodingOptions(SettingsGroup):
    """How samples become a circuit's inputs."""

    encoding: EncodingName = "auto"
    """Amplitudes from k-mers, bases by position, numbers or pixels; `angle`, one rotation per
    feature; principal components for a feature map; or `raw`, the features unscaled."""
    k: int = Field(2, ge=1, le=MAX_KMER_LENGTH)
    """The length of the k-mers that are counted in a sequence."""
    qubits: _OptionalCount = Field(None, ge=1, le=MAX_QUBITS)
    """The width of the circuit; 0 is what the encoding needs, or 4 for a feature map."""

    def get_inactive_keys(self) -> dict[str, str]:
        return {"k": "encoding=one-hot counts no k-mers"} if self.encoding == "one-hot" else {}
