"""Which columns of a table hold the label, the site, and the sequence or the features."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import median

from flwr_faaa.data.names import format_names, normalize_name
from flwr_faaa.data.readers import version_1
from flwr_faaa.data.readers.base import MissingLabelsError, ReadRequest, UnlabelledSequencesError
from flwr_faaa.data.readers.cells import is_missing, is_number, looks_like_dna, parse_number
from flwr_faaa.data.readers.features import ColumnKind
from flwr_faaa.data.readers.header import LABEL_NAMES, OTHER_LABEL_NAMES, SEQUENCE_NAMES
from flwr_faaa.data.schema import FeatureSchema
from flwr_faaa.errors import InputError

_MIN_SEQUENCE_LENGTH = 10  # shorter repeated words, such as GATA, are names


@dataclass(frozen=True)
class Roles:
    """Indices of columns. Each of `features` may still be excluded if its kind is `auto`."""

    label: int | None
    site: int | None
    sequence: int | None
    features: dict[int, ColumnKind]


class TableHead:
    """A table's column names (their numbers, if it has no header) and its first rows."""

    def __init__(
        self, names: Sequence[str], rows: Sequence[Sequence[str]], has_header: bool
    ) -> None:
        self.names, self.rows, self.has_header = list(names), rows, has_header
        self._keys = [normalize_name(name) for name in names]
        self._indices = {key: index for index, key in enumerate(self._keys)}
        self._key_counts = Counter(self._keys)

    def format_columns(self, indices: Collection[int]) -> str:
        return format_names(self.names[index] for index in indices)

    def assign_roles(self, request: ReadRequest) -> Roles:
        options, schema = request.options, request.schema
        label = self._find(options.label_column, "label-column", is_required=request.labelled)
        if label is not None and not request.labelled and self._is_model_input(label, schema):
            label = None  # the number of the training file's label column, which this file lacks
        site = self._find(options.site_column, "site-column", is_required=request.requires_sites)
        sequence = self._find(options.sequence_column, "sequence-column")
        features = self._find_feature_columns(options.feature_columns)
        if features and sequence is not None:
            raise InputError("set sequence-column or feature-columns, not both.")
        taken = [index for index in (label, sequence, *features) if index is not None]
        if len(set(taken)) < len(taken):
            raise InputError("one column cannot serve twice as label, sequence or feature.")
        free = sorted(set(range(len(self.names))) - {*taken, site})

        if schema and schema.modality == "numbers":
            known = set(map(normalize_name, schema.columns))
            candidates = [index for index in free if self._keys[index] not in known]
        else:
            if sequence is None and not features:
                sequence = self._guess_sequence(free, request)
            candidates = [index for index in free if index != sequence]
        if not options.label_column and request.fixed_label is None:
            label = self._guess_label(candidates, sequence is not None, request.labelled)
        if sequence is not None:
            return Roles(label, site, sequence, {})
        return Roles(
            label, site, None, self.select_features([i for i in free if i != label], request)
        )

    def select_features(
        self, free: list[int], request: ReadRequest, are_chosen: bool = False
    ) -> dict[int, ColumnKind]:
        """The kind of each column that is or may be a feature.

        Args:
            free: The columns without another role.
            request: Its `feature-columns`, or else its schema, takes precedence.
            are_chosen: Whether all of `free` are features.
        """
        schema = request.schema if request.schema and request.schema.modality == "numbers" else None
        chosen = self._find_feature_columns(request.options.feature_columns)
        if schema and not chosen:
            if schema.columns and (self.has_header or len(free) != schema.feature_shape[0]):
                free = self._find_schema_columns(schema.columns)
            elif len(numeric := self._filter_numeric(free)) == schema.feature_shape[0] < len(free):
                free = numeric
            if len(free) == schema.feature_shape[0]:
                categorical = {free[position] for position in schema.categorical_columns}
                return {i: "categorical" if i in categorical else "numeric" for i in free}
        if chosen or are_chosen:
            return dict.fromkeys(chosen or free, "numeric" if request.is_version_1 else "feature")
        if request.is_version_1:
            free = self._filter_numeric(free)
        return dict.fromkeys(free, "numeric" if request.is_version_1 else "auto")

    def check_unique_names(self, indices: Collection[int]) -> None:
        keys = self._keys
        if repeated := [i for i in indices if keys[i] and self._key_counts[keys[i]] > 1]:
            raise InputError(
                f"the columns {self.format_columns(repeated)} have the same name. Rename one."
            )

    def format_inventory(self) -> str:
        if self.has_header:
            return f"the columns are {format_names(self.names)}"
        return f"no header was found (see header-line), so the columns are 1 to {len(self.names)}"

    def _find(self, name: str | None, setting: str, *, is_required: bool = True) -> int | None:
        """A column by its name, or else by its number from 1."""
        key = normalize_name(name or "")
        if not key:
            return None
        if self._key_counts[key] > 1:
            raise InputError(f"several columns are named {name!r}. Set {setting} to a number.")
        if key in self._indices:
            return self._indices[key]
        if key.isdecimal() and len(key) < 10 and 0 < int(key) <= len(self.names):
            return int(key) - 1
        if is_required:
            raise InputError(f"{setting} is {name!r}, but {self.format_inventory()}.")
        return None

    def _is_model_input(self, index: int, schema: FeatureSchema | None) -> bool:
        if schema is None or schema.modality != "numbers":
            return False
        is_named = self.has_header and self._keys[index] in map(normalize_name, schema.columns)
        return is_named or len(self.names) == schema.feature_shape[0]

    def _find_feature_columns(self, setting: str | None) -> list[int]:
        found = (self._find(name, "feature-columns") for name in (setting or "").split(","))
        return [index for index in found if index is not None]

    def _find_schema_columns(self, names: Sequence[str]) -> list[int]:
        if missing := [name for name in names if normalize_name(name) not in self._indices]:
            raise InputError(
                f"the column {format_names(missing)} is missing; {self.format_inventory()}."
            )
        return [self._indices[normalize_name(name)] for name in names]

    def _filter_numeric(self, indices: list[int]) -> list[int]:
        """The columns whose first rows have numbers, unless they are named like identifiers."""
        return [i for i in indices if version_1.is_feature(self.names[i], self._get_cells(i))]

    def _get_cells(self, index: int) -> list[str]:
        cells = (row[index].strip() for row in self.rows if index < len(row))
        return [cell for cell in cells if not is_missing(cell)]

    def _has_letters(self, index: int) -> bool:
        return bool(
            "".join(r[index] for r in self.rows[:20] if index < len(r)).strip("0123456789.,-")
        )

    def _is_mostly(self, index: int, predicate: Callable[[str], bool]) -> bool:
        cells = (row[index] for row in self.rows[:20] if index < len(row))
        results = [predicate(cell) for cell in cells if not is_missing(cell)]
        return 2 * sum(results) > len(results)

    def _filter_names(self, indices: list[int], names: Collection[str]) -> list[int]:
        return [index for index in indices if self._keys[index] in names]

    def _require_single(self, indices: list[int], role: str) -> int | None:
        if len(indices) > 1:
            raise InputError(
                f"each of {self.format_columns(indices)} could be the {role}. Set {role}-column."
            )
        return indices[0] if indices else None

    def _guess_sequence(self, free: list[int], request: ReadRequest) -> int | None:
        named = self._filter_names(free, SEQUENCE_NAMES)
        if named := [index for index in named if not self._is_mostly(index, is_number)]:
            return self._require_single(named, "sequence")
        others = [index for index in free if self._keys[index] not in LABEL_NAMES]
        found = [i for i in others if self._has_letters(i) and self._is_mostly(i, looks_like_dna)]
        if request.is_version_1 or request.schema or not found:
            return self._require_single(found, "sequence")
        if any(self._is_mostly(index, is_number) for index in others) and len(others) > 2:
            found = [index for index in found if not self._holds_short_names(index)]
        sequence = self._require_single(found, "sequence")
        measured = [index for index in others if self._is_mostly(index, _is_fraction)]
        has_label = request.options.label_column or len(others) < len(free)
        if sequence is None or len(measured) <= (0 if has_label else 1):
            return sequence
        if self._holds_short_names(sequence):
            return None
        raise InputError(
            f"column {self.format_columns([sequence])} holds sequences, and "
            f"{self.format_columns(measured)} measurements. Set sequence-column or feature-columns."
        )

    def _holds_short_names(self, index: int) -> bool:
        cells = self._get_cells(index)
        return median(map(len, cells)) < _MIN_SEQUENCE_LENGTH and 2 * len(set(cells)) <= len(cells)

    def _guess_label(self, free: list[int], is_dna: bool, is_required: bool) -> int | None:
        coordinates = {"y"} if "x" in self._keys and not is_dna else set()
        named = self._filter_names(free, LABEL_NAMES)
        found = named or self._filter_names(free, OTHER_LABEL_NAMES - coordinates)
        if not is_required:
            return found[0] if len(found) == 1 else None
        if named:
            return self._require_single(named, "label")
        rest = [i for i in free if not version_1.is_named_like_identifier(self.names[i])]
        rest = [index for index in rest if self._get_cells(index)]
        # Beside another candidate, a column such as "organism" may be a mere annotation.
        if is_dna:
            found = rest if len(rest) == 1 else []
        else:
            found = [index for index in found if index in rest[:1] + rest[-1:]]
        if found:
            return self._require_single(found, "label")
        likely = self._list_likely_labels(rest)
        hint = f" Likely: {self.format_columns(likely)}." if likely else ""
        error_class = UnlabelledSequencesError if is_dna and not likely else MissingLabelsError
        raise error_class(
            f"no column is named 'label'; {self.format_inventory()}. Set label-column.{hint}"
        )

    def _list_likely_labels(self, indices: list[int]) -> list[int]:
        """Columns with few distinct values, the last and the first ones first."""
        cells = {index: self._get_cells(index) for index in indices}
        likely = [i for i in indices if 1 < len(set(cells[i])) <= min(len(cells[i]) / 2, 20)]
        return sorted(likely, key=lambda i: (i != indices[-1], i != indices[0], len(set(cells[i]))))


def _is_fraction(cell: str) -> bool:
    value = parse_number(cell, ".")
    value = parse_number(cell, ",") if value is None else value
    return value is not None and value % 1 != 0
