"""How release 0.1 chose a table's features. Its runs resume with these, as `data-version=1`."""

import re
from collections.abc import Sequence

from flwr_faaa.data.names import normalize_name
from flwr_faaa.data.readers.cells import is_number

_IDENTIFIER_NAME_PATTERN = re.compile(
    r"|#|id|.*[_.-]id|(sample|patient|subject|row)_?(id|no|number|name)?|(row_)?index|idx|no\.?"
    r"|unnamed:_\d+|name|site|client"
)


def is_named_like_identifier(name: str) -> bool:
    return _IDENTIFIER_NAME_PATTERN.fullmatch(normalize_name(name)) is not None


def is_feature(name: str, first_cells: Sequence[str]) -> bool:
    has_numbers = any(re.match(r"\W*\d", cell) or is_number(cell) for cell in first_cells)
    return has_numbers and not is_named_like_identifier(name)
