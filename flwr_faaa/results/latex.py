"""Tables as LaTeX source that needs no package."""

import re
from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex

_NUMBER_PATTERN = re.compile(r"[+-]?\d+(?:\.\d+)?")
_ESTIMATE_PATTERN = re.compile(
    rf"{_NUMBER_PATTERN.pattern}(?: \[{_NUMBER_PATTERN.pattern}, {_NUMBER_PATTERN.pattern}\])?"
)
_LIGATURE_PATTERN = re.compile(r"(?<=-)(?=-)|(?<=[!?])(?=`)")


def escape_latex(text: str) -> str:
    """LaTeX that typesets `text` literally. Characters without a macro are kept as they are."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    escaped = unicode_to_latex(printable, unknown_char_warning=False)
    return _LIGATURE_PATTERN.sub("{}", escaped).replace("|", r"\textbar{}")


def format_latex_table(blocks: Sequence[Sequence[Sequence[str]]], text_column_count: int) -> str:
    """A `tabular` environment.

    Args:
        blocks: Lists of rows, each followed by a horizontal rule. The first is the header.
        text_column_count: The number of leading columns that are left-aligned text. In the others,
            numbers and intervals are set in math mode, for their signs.
    """
    alignment = ("l" * text_column_count).ljust(len(blocks[0][0]), "r")
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
    for block in filter(None, blocks):
        for row in block:
            cells = [_format_cell(cell, i >= text_column_count) for i, cell in enumerate(row)]
            # The previous row's \\ would take a leading [ or * as its argument.
            lines.append(re.sub(r"^\s*(?=[\[*])", "{}", " & ".join(cells)) + r" \\")
        lines.append(r"\hline")
    return "\n".join([*lines, r"\end{tabular}", ""])


def _format_cell(cell: str, is_numeric: bool) -> str:
    if is_numeric and _ESTIMATE_PATTERN.fullmatch(cell):
        return _NUMBER_PATTERN.sub(r"$\g<0>$", cell)
    return escape_latex(cell)
