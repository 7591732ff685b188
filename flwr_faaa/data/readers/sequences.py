"""FASTA and FASTQ, with the label in each record's title."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from flwr_faaa.data.limits import MAX_LENGTH, MAX_LINE
from flwr_faaa.data.readers.base import (
    MissingLabelsError,
    ReadRequest,
    ReadResult,
    UnlabelledSequencesError,
)
from flwr_faaa.data.readers.builder import SampleBuilder
from flwr_faaa.data.readers.cells import looks_like_dna
from flwr_faaa.data.readers.columns import TextColumn
from flwr_faaa.data.readers.header import LABEL_NAMES
from flwr_faaa.data.readers.labels import IdentifierLabelsError
from flwr_faaa.data.readers.tables import reject_length_labels
from flwr_faaa.data.readers.text import read_lines
from flwr_faaa.errors import InputError

Record = tuple[int, str, str]
"""A line number, a title and a sequence."""

_PAIR_PREFIX = r'\[([\w-]{1,50})=([^\][]*)\]|(?<![\w-])([\w-]{1,50})=(?:"([^"]*)"|'
_WORD_PAIR_PATTERN = re.compile(_PAIR_PREFIX + r"([^\s|;,]*))")
# A value runs up to the next key or separator.
_PHRASE_PAIR_PATTERN = re.compile(_PAIR_PREFIX + r"([^\s|;,]*(?: [^\s|;,=[]+(?![^\s|;,]))*))")
_ILLUMINA_PATTERN = re.compile(r"\d:[YN]:\d+:")  # read, filter flag, control bits, barcode
_CHUNK_RECORDS = 512
_SAMPLED_TITLES = 200
_MAX_CLASS_NUMBER = 20  # an unnamed field whose numbers start above it is a length or a position
_LABEL_ADVICE = (
    "Write '>id label=NAME' or '>id|NAME', set label-column to a field's key or number, or give "
    "one file for each class."
)


def read_fasta(path: Path, builder: SampleBuilder) -> ReadResult:
    builder.notes.append(("Format", "FASTA"))
    return _read_records(_iterate_fasta(path, builder), builder)


def read_fastq(path: Path, builder: SampleBuilder) -> ReadResult:
    builder.notes.append(("Format", "FASTQ"))
    builder.unit = "record"
    return _read_records(_iterate_fastq(path, builder.options.charset), builder)


def _iterate_fasta(path: Path, builder: SampleBuilder) -> Iterator[Record]:
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    title_lines: deque[int] = deque()

    def iterate_lines() -> Iterator[str]:
        """The parser neither counts lines nor limits the size of a record."""
        length = None
        for number, line in enumerate(read_lines(path, builder.options.charset), 1):
            line = line.strip()
            if not line or line[0] in ";#":
                continue
            if line[0] == ">":
                title_lines.append(number)
                length = 0
            elif length is None:
                if looks_like_dna(line) and not builder.options.skip_bad_rows:
                    raise InputError(f"line {number}: a sequence comes before the first '>' title.")
                continue
            elif (length := length + len(line)) > MAX_LINE:
                raise InputError(
                    f"line {title_lines[-1]}: more than the limit of {MAX_LENGTH:,} bases in one "
                    "sequence."
                )
            yield line

    for title, sequence in SimpleFastaParser(iterate_lines()):
        yield title_lines.popleft(), title, sequence


class _FastqLines:
    """The stream for Biopython's parser, without blank lines at its ends or unbounded records."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self.record_length = lines, 0

    def read(self, size: int) -> str:
        return ""  # the parser calls read(0) to check that the stream is text

    def readline(self) -> str:
        line = next(filter(str.strip, self._lines), "")
        self.record_length += len(line)
        if self.record_length > 2 * MAX_LINE:
            raise InputError(f"more than the limit of {MAX_LENGTH:,} bases in one sequence.")
        return line

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")


def _iterate_fastq(path: Path, charset: str) -> Iterator[Record]:
    from Bio.SeqIO.QualityIO import FastqGeneralIterator

    stream, number = _FastqLines(read_lines(path, charset)), 0
    try:
        for number, (title, sequence, _) in enumerate(FastqGeneralIterator(stream), 1):  # type: ignore[arg-type]
            stream.record_length = 0
            yield number, title, sequence
    except (InputError, UnicodeError):
        raise
    except ValueError:  # its message can quote the record
        raise InputError(
            f"record {number + 1} is not FASTQ: expected '@title', the bases, '+' and as many "
            "quality letters."
        ) from None


def _read_records(records: Iterator[Record], builder: SampleBuilder) -> ReadResult:
    request = builder.request
    sequences: list[str] = []
    labels, sites, parser = TextColumn(), TextColumn(), None
    for chunk in batched(records, _CHUNK_RECORDS):
        lines, titles, cells = zip(*chunk, strict=True)
        first_row = len(builder.locations)
        builder.add_locations(lines)
        sequences += builder.clean_sequences(cells)
        parser = parser or _TitleParser(titles[:_SAMPLED_TITLES], request)
        if not (parser.label_field or parser.site_field):
            continue
        all_fields = []
        for row, title in enumerate(titles, first_row):
            fields, field_count = parser.parse_title(title)
            if parser.field_count not in (None, field_count):
                fields = {}
                if request.labelled:
                    reason = f"the title has {field_count} fields, not {parser.field_count}"
                    builder.reject_rows([row], f"{reason} (see label-column)")
            all_fields.append(fields)
        labels.extend(fields.get(parser.label_field, "") for fields in all_fields)
        sites.extend(fields.get(parser.site_field, "") for fields in all_fields)
    if parser is None:
        raise InputError("no rows.")
    if parser.label_field:
        builder.notes.append(("Label", f"field {parser.label_field} of each title"))
    try:
        if parser.field_count:
            reject_length_labels(labels, sequences, builder)
        builder.set_sites(sites if parser.site_field else None)
        builder.set_labels(labels if parser.label_field else None)
        return builder.build_sequences(sequences)
    except IdentifierLabelsError:
        raise UnlabelledSequencesError(
            f"the titles hold identifiers, and no label. {_LABEL_ADVICE}"
        ) from None


class _TitleParser:
    """Finds labels and sites in titles. The first titles determine which field is the label.

    Attributes:
        label_field: A key or a number from 1; empty if there is no label.
        field_count: The number of fields that every title must have, if the label was guessed
            from its position.
    """

    def __init__(self, titles: tuple[str, ...], request: ReadRequest) -> None:
        self.label_field = (request.options.label_column or "").lower()
        self.site_field = (request.options.site_column or "").lower()
        self.field_count: int | None = None
        self._pair_pattern = _WORD_PAIR_PATTERN if request.is_version_1 else _PHRASE_PAIR_PATTERN
        if not request.requires_sites and self.site_field not in self.parse_title(titles[0])[0]:
            self.site_field = ""
        if request.fixed_label is not None:
            self.label_field = ""
            return
        if not self.label_field:
            self._guess_label_field(titles, request)
        # If the words after a label differ in nearly every title, they are a description.
        phrases = {self.parse_title(title)[0].get(self.label_field) for title in titles}
        if len(phrases) > max(len(titles) / 2.5, 10):
            self._pair_pattern = _WORD_PAIR_PATTERN

    def parse_title(self, title: str) -> tuple[dict[str, str], int]:
        """The fields by number and by key, and how many numbered fields there are."""
        parts = title.split("|") if "|" in title else title.split()
        fields = {str(number): part for number, part in enumerate(parts, 1)}
        if "=" in title:
            for bracket_key, bracketed, key, quoted, plain in self._pair_pattern.findall(title):
                fields[(bracket_key or key).lower()] = bracketed or quoted or plain
        return fields, len(parts)

    def _guess_label_field(self, titles: tuple[str, ...], request: ReadRequest) -> None:
        fields, count = self.parse_title(titles[0])
        if len(named := LABEL_NAMES.intersection(fields)) == 1:
            (self.label_field,) = named
            return
        all_fields = [self.parse_title(title)[0] for title in titles]
        is_positional = "=" not in titles[0] and (count == 2 or (count == 1 and request.labelled))
        if is_positional and (
            request.is_version_1 or not _is_read_metadata(all_fields, str(count))
        ):
            self.label_field, self.field_count = str(count), count
        elif request.labelled:
            candidates = [key for key in fields if _could_be_label(all_fields, key)]
            hint = f" Likely: label-column={candidates[-1]}." if candidates else ""
            error_class = MissingLabelsError if candidates else UnlabelledSequencesError
            subject = (
                "hold lengths, positions or barcodes, and no"
                if is_positional
                else "do not show the"
            )
            raise error_class(f"the titles {subject} label. {_LABEL_ADVICE}{hint}")


def _is_read_metadata(all_fields: list[dict[str, str]], key: str) -> bool:
    values = [fields.get(key, "").strip().removesuffix("bp") for fields in all_fields]
    return all(
        float(value) > _MAX_CLASS_NUMBER if value.isdecimal() else _ILLUMINA_PATTERN.match(value)
        for value in values
    )


def _could_be_label(all_fields: list[dict[str, str]], key: str) -> bool:
    """Whether a field has a few recurring values that are not coordinates, such as chr1 or +."""
    values = {fields.get(key, "") for fields in all_fields}
    is_coordinate = all(
        re.fullmatch(r"(\w+=)?(chr\w+|[+-]|\d\d+|\d:[YN]:.*)", value) for value in values
    )
    return 1 < len(values) <= min(len(all_fields) / 2.5, 20) and not is_coordinate
