"""Self-contained HTML pages. Every value is escaped, and no page runs a script."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment

from flwr_faaa.files import write_atomically

REPORT_FILE = "report.html"

# A string, because a Flower app bundle drops .html files.
_TEMPLATE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>{{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff;
  max-width: 64rem; margin: 0 auto; padding: 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; margin-bottom: .2rem } h2 { font-size: 1.2rem; margin: 0 0 .4rem }
section { margin-top: 1.6rem } summary { cursor: pointer } summary h2 { display: inline }
p { color: #4a5468; margin: .3rem 0 .8rem }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(11rem, 1fr)); gap: .6rem }
.cards div { background: #f2f5f9; border-radius: .4rem; padding: .6rem .8rem; font-size: .85rem }
.cards b { display: block; font-size: 1.4rem }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr)) }
.figures img { width: 100%; max-width: 32rem; align-self: start }
.scroll, pre { overflow-x: auto } .scroll > img { width: 100%; min-width: 40rem }
pre { font: .75rem/1.15 "DejaVu Sans Mono", Menlo, Consolas, monospace }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #dde2ea; text-align: left }
</style></head><body>
<h1>{{ title }}</h1><p>{{ subtitle }}</p>
{% for section in sections %}<section>
{% if section.is_collapsed %}<details><summary><h2>{{ section.title }}</h2></summary>
{% else %}<h2>{{ section.title }}</h2>{% endif %}
{% if section.text %}<p>{{ section.text }}</p>{% endif %}
<div class="cards">
{% for label, value in section.cards.items() %}<div><b>{{ value }}</b>{{ label }}</div>
{% endfor %}</div>
<div class="{{ 'scroll' if section.is_wide else 'figures' }}">
{% for name, svg in section.figures.items() %}<img alt="{{ name }}" src="{{ to_data_uri(svg) }}">
{% endfor %}</div>
{% if section.table %}<div class="scroll"><table>
<tr>{% for column in section.table[0] %}<th>{{ column }}</th>{% endfor %}</tr>
{% for row in section.table[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endif %}
{% if section.preformatted %}<pre>{{ section.preformatted }}</pre>{% endif %}
{% if section.is_collapsed %}</details>{% endif %}</section>
{% endfor %}</body></html>
"""


@dataclass(frozen=True)
class Section:
    """One part of a page.

    Attributes:
        title: The heading.
        text: A paragraph below the heading.
        cards: Prominent values, by label.
        figures: SVG documents, by description.
        table: Rows of cells, of which the first is the header.
        preformatted: Text in a monospaced font.
        is_wide: Whether each figure takes the page's full width.
        is_collapsed: Whether only the heading is visible at first.
    """

    title: str
    text: str = ""
    cards: Mapping[str, str] = field(default_factory=dict)
    figures: Mapping[str, str] = field(default_factory=dict)
    table: Sequence[Sequence[Any]] = ()
    preformatted: str = ""
    is_wide: bool = False
    is_collapsed: bool = False


def create_mapping_section(
    title: str, key_header: str, values: Mapping[str, Any], *, is_collapsed: bool = True
) -> Section:
    """A table of keys and values, with booleans spelled as in TOML."""
    rows = [[k, str(v).lower() if isinstance(v, bool) else v] for k, v in values.items()]
    return Section(title, table=[[key_header, "value"], *rows], is_collapsed=is_collapsed)


def write_page(path: Path, title: str, subtitle: str, sections: Sequence[Section]) -> None:
    """Write `sections` as one HTML file that loads no other file."""
    template = Environment(autoescape=True).from_string(_TEMPLATE, {"to_data_uri": _to_data_uri})
    write_atomically(path, template.render(title=title, subtitle=subtitle, sections=sections))


def _to_data_uri(svg: str) -> str:
    """An SVG document that is loaded as an image runs no script, whatever its labels contain."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
