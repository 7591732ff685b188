"""Buffers that hold one column of a table while it is read in chunks."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count

import numpy as np

from flwr_faaa.data.readers.cells import parse_number


class TextColumn:
    """Cells as indices into their distinct texts."""

    def __init__(self, cells: Iterable[str] = ()) -> None:
        self._indices: defaultdict[str, int] = defaultdict(count().__next__)
        self._codes = array("i")
        self.extend(cells)

    def extend(self, cells: Iterable[str]) -> None:
        self._codes.extend(map(self._indices.__getitem__, cells))

    @property
    def texts(self) -> list[str]:
        return list(self._indices)

    @property
    def codes(self) -> np.ndarray:
        return np.array(self._codes)


class MixedColumn:
    """Cells as numbers where they parse as such, and else as indices into their distinct texts."""

    def __init__(self, decimal_mark: str = ".") -> None:
        self.decimal_mark = decimal_mark
        self._numbers = array("d")
        self._indices: dict[str, int] = {}
        self._text_rows, self._text_codes = array("i"), array("i")

    def extend(self, cells: Sequence[str] | np.ndarray) -> None:
        """Append cells of text, or an array of numbers."""
        if isinstance(cells, np.ndarray):
            self._numbers.frombytes(cells.astype(np.float64).tobytes())
            return
        joined, has_comma_mark = "\n".join(cells), self.decimal_mark == ","
        # float() accepts 1_000, and a point where the mark is a comma.
        is_plain = "_" not in joined and not (has_comma_mark and "." in joined)
        plain_cells = [cell.replace(",", ".") for cell in cells] if has_comma_mark else cells
        if is_plain:
            with suppress(ValueError):
                self._numbers.fromlist(list(map(float, plain_cells)))
                return
        for cell, plain_cell in zip(cells, plain_cells, strict=True):
            value = None if cell in self._indices else self._parse(cell, plain_cell, is_plain)
            if value is None:
                self._text_rows.append(len(self._numbers))
                self._text_codes.append(self._indices.setdefault(cell, len(self._indices)))
            self._numbers.append(math.nan if value is None else value)

    def _parse(self, cell: str, plain_cell: str, is_plain: bool) -> float | None:
        if is_plain:
            try:
                return float(plain_cell)
            except ValueError:
                pass
        return parse_number(cell, self.decimal_mark)

    @property
    def numbers(self) -> np.ndarray:
        """Each row's number, or NaN. The column cannot grow while this view exists."""
        return np.frombuffer(self._numbers)

    @property
    def texts(self) -> list[str]:
        return list(self._indices)

    @property
    def codes(self) -> np.ndarray:
        """Each row's index into `texts`, or -1 for a number."""
        codes = np.full(len(self._numbers), -1, np.int32)
        if self._text_rows:
            codes[np.array(self._text_rows)] = self._text_codes
        return codes
