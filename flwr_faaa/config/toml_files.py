"""Reading TOML configuration files, within limits of size and nesting."""

import re
import tomllib
from pathlib import Path
from typing import Any

from flwr_faaa.errors import InputError

MAX_TOML_BYTES = 4 << 20
MAX_TOML_NESTING = 32

# An unclosed string matches too, so that the scan stays linear. The parser then rejects it.
_STRING_OR_COMMENT_PATTERN = re.compile(
    r'''"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)|'{3}.*?(?:'{3,5}|\Z)'''
    r"""|"(?:\\.|[^"\\\n])*+"?|'[^'\n]*+'?|\#[^\n]*""",
    re.DOTALL,
)
_LONG_KEY_PATTERN = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_TOML_NESTING}}}")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the UTF-8 TOML file at `path`, or raise `InputError`."""
    try:
        with path.open("rb") as file:
            return parse_toml(file.read(MAX_TOML_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def parse_toml(content: bytes | str, source: str) -> dict[str, Any]:
    """Parse a TOML document, or raise an `InputError` that names it as `source`."""
    if len(content) > MAX_TOML_BYTES:
        raise InputError(f"{source} exceeds the limit of {MAX_TOML_BYTES:,} bytes for TOML.")
    try:
        text = content.decode("utf-8-sig") if isinstance(content, bytes) else content
        if _is_within_nesting_limit(text):
            return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{source} is not valid TOML in UTF-8: {error}.") from None
    raise InputError(f"{source} exceeds the limit of {MAX_TOML_NESTING} levels of nesting.")


def _is_within_nesting_limit(text: str) -> bool:
    """The parser recurses for each bracket, and takes quadratic time in the parts of a key."""
    structure, depth = _STRING_OR_COMMENT_PATTERN.sub("s", text), 0
    for match in re.finditer(r"[][{}]", structure):
        depth = depth + 1 if match[0] in "[{" else max(depth - 1, 0)
        if depth > MAX_TOML_NESTING:
            return False
    return _LONG_KEY_PATTERN.search(structure) is None
