"""Writes api.md from the signatures and docstrings of the public names. `make docs` runs it."""

import inspect
import re
from importlib import import_module
from pathlib import Path

PUBLIC_NAMES = {
    "flwr_faaa": None,  # None stands for the module's __all__
    "flwr_faaa.channel": None,
    "flwr_faaa.experiment": None,
    "flwr_faaa.experiment.grid": None,
    "flwr_faaa.quantum": None,
    "flwr_faaa.torch": None,
    "flwr_faaa.quantum.backends": None,
    "flwr_faaa.models": None,
    "flwr_faaa.tasks": ["Task", "TaskSpec", "MetricSpec", "ClassificationTask", "RegressionTask"],
    "flwr_faaa.data": [
        *("DataOptions", "EncodingOptions", "describe", "load_federation", "read_samples"),
        *("as_samples", "Samples", "Dataset", "Shard", "summarise", "fit_encoder"),
    ],
    "flwr_faaa.errors": ["FaaaError", "InputError", "RunTimeoutError", "JobFailedError"],
}
INTRODUCTION = """# API reference

These names, with those that the other pages show, are public. Everything else may change
between releases. The fields of the `...Options` classes are the [settings](settings.md), with
underscores. `make docs` writes this page from the docstrings.
"""


def format_signature(name, function):
    """The call with its defaults, and without annotations or `self`."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return name + re.sub(r"=<[^,]*>+", "=...", str(inspect.Signature(plain)))


def format_docstring(value):
    """Markdown, with the entries of Google-style sections as a list."""
    text = inspect.cleandoc(value.__doc__)
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^ {4}([\w*, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^(Args|Attributes|Raises|Returns):$", r"\1:\n", text, flags=re.MULTILINE)


def format_members(cls):
    """A line for each public method or property that `cls` itself documents."""
    lines = []
    for name, member in list(vars(cls).items()):
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if (
            name.startswith(("_", "model_"))
            or not inspect.isfunction(function)
            or not function.__doc__
        ):
            continue
        label = name if isinstance(member, property) else format_signature(name, function)
        summary = " ".join(function.__doc__.split("\n\n")[0].split())
        lines.append(f"| `{label}` | {summary.replace('|', '&#124;')} |")
    return ["| Member | |\n|---|---|\n" + "\n".join(lines)] if lines else []


def format_api_reference():
    blocks = [INTRODUCTION.rstrip()]
    for module_name, names in PUBLIC_NAMES.items():
        module = import_module(module_name)
        blocks.append(f"## {module_name}")
        for name in names or module.__all__:
            value = getattr(module, name)
            blocks.append(f"### {name}")
            is_class = inspect.isclass(value)
            function = vars(value).get("__init__") if is_class else value
            if function and not getattr(value, "_is_protocol", False):
                blocks.append(f"`{format_signature(name, function)}`")
            blocks += [format_docstring(value), *(format_members(value) if is_class else [])]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(format_api_reference(), encoding="utf-8")
