"""What every reader takes and returns."""

from dataclasses import dataclass

import numpy as np

from flwr_faaa.data.options import SampleOptions
from flwr_faaa.data.samples import Samples
from flwr_faaa.data.schema import FeatureSchema
from flwr_faaa.errors import InputError

Note = tuple[str, str]
"""A heading and its text."""


class InvalidRowError(Exception):
    """One row cannot be used. The message never quotes the row, since it may reach a server."""


class MissingLabelsError(InputError):
    """A file has no recognizable labels, though it may still serve for predictions."""


class UnlabelledSequencesError(MissingLabelsError):
    """A file holds only sequences and identifiers, so its own name may be their label."""


class AmbiguousTaskError(InputError):
    """The labels could be classes or a continuous target."""


class AmbiguousColumnError(InputError):
    """A column could be an identifier or a measurement."""


@dataclass(frozen=True)
class ReadRequest:
    """What a caller expects of a file.

    Attributes:
        options: The settings for reading.
        labelled: Whether labels are required. If not, every row must yield a sample.
        requires_sites: Whether `site-column`, if set, must exist.
        schema: The features to read, where a model or a training file has already fixed them.
        fixed_label: The label of every row, for a file that holds one class.
    """

    options: SampleOptions
    labelled: bool = True
    requires_sites: bool = False
    schema: FeatureSchema | None = None
    fixed_label: str | None = None

    @property
    def is_version_1(self) -> bool:
        """Whether to select the rows, columns and classes that release 0.1 did."""
        return self.options.data_version == 1

    @property
    def needs_site_column(self) -> bool:
        return self.requires_sites and bool(self.options.site_column)


@dataclass(frozen=True)
class ReadResult:
    """The rows of one file, each row's site, and notes on how they were found."""

    samples: Samples
    sites: np.ndarray | None = None
    notes: tuple[Note, ...] = ()
