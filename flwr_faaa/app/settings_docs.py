"""Text that is generated from the settings schema. `make docs` writes it."""

import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from flwr_faaa.app.settings import Settings, get_group_classes

_INTRODUCTION = """# Settings

The same keys serve `--set KEY=VALUE`, a TOML file given with `--config`, Flower's `--run-config`
and `simulate({...})`. `--set` overrides the file. An unknown key, a wrong value, or a key that
does not apply to the run stops it before training. `flwr-faaa settings` prints this page from the
schema.
"""
_TITLES = {
    "data": "Data",
    "encoding": "Encoding",
    "model": "Model",
    "training": "Local training",
    "backend": "Back ends",
    "channel": "Links",
    "strategy": "Aggregation",
    "rounds": "Rounds",
    "privacy": "Privacy",
    "run": "Output",
}
_CONFIG_TABLE = re.compile(r"(?<=\[tool\.flwr\.app\.config\]\n).*?(?=\n\[)", re.DOTALL)


def format_settings_reference() -> str:
    """The Markdown page that lists every key."""
    lines = [_INTRODUCTION]
    for name, group_class in get_group_classes().items():
        lines += [f"## {_TITLES[name]}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, default in group_class.get_flat_defaults().items():
            field = group_class.model_fields[group_class.get_field_names()[key]]
            meaning = " ".join((field.description or "").split())
            if get_origin(field.annotation) is Literal:
                meaning += f" One of {', '.join(f'`{v}`' for v in get_args(field.annotation))}."
            lines.append(f"| `{key}` | `{json.dumps(default)}` | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def write_generated_files(root: Path) -> None:
    """Update docs/settings.md and pyproject.toml's run config in the checkout at `root`."""
    (root / "docs" / "settings.md").write_text(format_settings_reference(), encoding="utf-8")
    defaults = Settings.get_flat_defaults()
    table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in defaults.items())
    project = root / "pyproject.toml"
    text = _CONFIG_TABLE.sub(lambda _: table, project.read_text(encoding="utf-8"))
    project.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_generated_files(Path.cwd())
