"""Samples from the columns of a table, whatever format it came from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flwr_faaa.data import limits
from flwr_faaa.data.limits import check_limit
from flwr_faaa.data.readers.base import ReadResult, UnlabelledSequencesError
from flwr_faaa.data.readers.builder import SampleBuilder
from flwr_faaa.data.readers.columns import MixedColumn, TextColumn
from flwr_faaa.data.readers.features import Feature, interpret_column
from flwr_faaa.data.readers.labels import IdentifierLabelsError
from flwr_faaa.data.readers.raw_tables import format_cell
from flwr_faaa.data.readers.roles import Roles, TableHead
from flwr_faaa.errors import InputError

Chunk = tuple[Iterable[int], Any]
"""The line numbers of some rows, and their cells by column index: texts, or an array of numbers."""

_STATISTIC_PATTERN = re.compile(
    r"(grand |sub-?)?totals?|sum|mean|average|avg|median|s\.?d\.?|st\.? ?dev|std|min|max|count",
    re.IGNORECASE,
)
_MAX_FOOTER_ROWS = 8
_MAX_FOOTER_COLUMNS = 20


def read_columns(
    head: TableHead,
    roles: Roles,
    chunks: Iterable[Chunk],
    builder: SampleBuilder,
    decimal_mark: str = ".",
) -> ReadResult:
    """Read the columns that `roles` names from `chunks`."""
    check_limit(len(roles.features), limits.MAX_COLUMNS, "columns")
    if roles.sequence is None and not roles.features:
        raise InputError(
            f"no column holds DNA or features; {head.format_inventory()}. Set sequence-column, "
            "feature-columns or delimiter."
        )
    indices = {"Label": roles.label, "Sequence": roles.sequence, "Site": roles.site}
    for role, index in indices.items():
        if index is not None:
            builder.notes.append((f"{role} column", head.format_columns([index])))
    texts = {index: TextColumn() for index in (roles.label, roles.site) if index is not None}
    columns = {index: MixedColumn(decimal_mark) for index in roles.features}
    sequences: list[str] = []
    for lines, cells in chunks:
        builder.add_locations(lines)
        check_limit(len(builder.locations) * len(columns), limits.MAX_NUMBERS, "numbers")
        for index, text_column in texts.items():
            text_column.extend(to_texts(cells[index]))
        for index, column in columns.items():
            column.extend(cells[index])
        if roles.sequence is not None:
            sequences += builder.clean_sequences(to_texts(cells[roles.sequence]))

    labels, sites = (None if index is None else texts[index] for index in (roles.label, roles.site))
    used = {*indices.values(), *roles.features}
    unused = [
        name for index, name in enumerate(head.names) if index not in used and head.has_header
    ]
    if labels and columns and builder.can_skip and not builder.request.is_version_1:
        builder.skip_rows(_find_footer_rows(labels, list(columns.values())), "Skipped totals")
    builder.set_sites(sites)
    if roles.sequence is None:
        builder.set_labels(labels, decimal_mark)
        return build_table(
            head, roles.features, columns, builder, dict.fromkeys(unused, "not selected")
        )
    try:
        if labels and not builder.options.label_column:
            reject_length_labels(labels, sequences, builder)
        builder.set_labels(labels, decimal_mark)
        return builder.build_sequences(
            sequences, dict.fromkeys(unused, "the sequence is the input")
        )
    except IdentifierLabelsError as error:
        raise UnlabelledSequencesError(str(error)) from None


def to_texts(cells: Sequence[str] | np.ndarray) -> Sequence[str]:
    return list(map(format_cell, cells.tolist())) if isinstance(cells, np.ndarray) else cells


def reject_length_labels(labels: TextColumn, sequences: list[str], builder: SampleBuilder) -> None:
    """Raise if labels that were only guessed are the lengths of the `sequences`."""
    texts, request = labels.texts, builder.request
    if request.is_version_1 or not request.labelled or len(sequences) < 3:
        return
    pairs = zip(labels.codes[:100].tolist(), sequences, strict=False)
    if all(texts[code].strip() == str(len(sequence)) for code, sequence in pairs):
        raise UnlabelledSequencesError("the labels are the sequences' lengths. Set label-column.")


def build_table(
    head: TableHead,
    kinds: Mapping[int, Any],
    columns: Mapping[int, MixedColumn],
    builder: SampleBuilder,
    excluded: dict[str, str],
) -> ReadResult:
    """Interpret each of `columns` as its entry in `kinds` allows, once `builder` has the labels."""
    is_kept = builder.get_kept_mask()
    labels = builder.labels if builder.request.labelled else None
    version = builder.options.data_version
    features: dict[int, Feature] = {}
    for index, column in columns.items():
        name = head.names[index]
        feature = interpret_column(name, column, is_kept, kinds[index], index == 0, labels, version)
        if isinstance(feature, str):
            excluded[name or "column 1"] = feature
            continue
        features[index] = feature
        for reason, rows in feature.errors.items():
            builder.reject_rows(rows.tolist(), reason)
        if builder.request.is_version_1:
            missing_rows = np.flatnonzero(np.isnan(feature.values)).tolist()
            builder.reject_rows(missing_rows, f"the value of column {name!r} is missing")
    head.check_unique_names(features)
    if not features:
        reasons = ", ".join(f"{name!r}: {why}" for name, why in list(excluded.items())[:8])
        raise InputError(
            f"no column holds DNA or features ({reasons}). Set sequence-column, feature-columns "
            "or delimiter."
        )
    is_kept = builder.select_rows()
    values = np.empty((is_kept.sum(), len(features)))
    for position, feature in enumerate(features.values()):
        values[:, position] = feature.values[is_kept]
    if len(values) and builder.request.labelled and np.isnan(values).all():
        raise InputError("every value of the features is missing.")
    categories = {
        i: f.categories for i, f in enumerate(features.values()) if f.categories is not None
    }
    # Without a header, columns need their numbers as names only if some were left out.
    has_names = head.has_header or len(features) < len(columns)
    names = tuple(head.names[index] or "column 1" for index in features) if has_names else ()
    return builder.build_result(values, is_kept, names, categories, excluded)


def _find_footer_rows(labels: TextColumn, columns: Sequence[MixedColumn]) -> list[int]:
    """The last rows that hold a statistic of the rows above, by their values or their caption."""
    codes, texts = labels.codes, labels.texts
    label_counts, first_row = np.bincount(codes), len(codes)
    while (
        first_row > max(len(codes) - _MAX_FOOTER_ROWS, 5)
        and label_counts[codes[first_row - 1]] == 1
    ):
        first_row -= 1
    if first_row == len(codes):
        return []
    numbers = np.column_stack([column.numbers for column in columns[:_MAX_FOOTER_COLUMNS]])
    numbers = np.ma.masked_invalid(numbers.clip(-limits.MAX_MAGNITUDE, limits.MAX_MAGNITUDE))
    captions = [(texts, codes), ([*columns[0].texts, ""], columns[0].codes)]
    footer: list[int] = []
    for row in range(first_row, len(codes)):
        above = numbers[: footer[0] if footer else row]
        tolerance = 0.01 * above.std(axis=0)
        is_compared = (tolerance > 0).filled(False) & ~np.ma.getmaskarray(numbers)[row]
        has_caption = any(
            _STATISTIC_PATTERN.fullmatch(names[rows[row]].strip(" :"))
            and (rows == rows[row]).sum() == 1
            for names, rows in captions
        )
        matches_statistic = is_compared.sum() >= 2 and any(
            (abs(numbers[row] - statistic) <= tolerance)[is_compared].all()
            for statistic in (above.sum(axis=0), above.mean(axis=0))
        )
        if has_caption or matches_statistic:
            footer.append(row)
    return footer
