"""The base class of every settings group, and the mapping between fields and flat keys."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from flwr_faaa.errors import InputError


@dataclass(frozen=True)
class Unset:
    """Field metadata: the flat value that stands for None, since Flower's run config has no null.

    For example, `shots: Annotated[PositiveInt | None, Unset(0)] = None`.
    """

    sentinel: int | float | str

    def matches(self, value: Any) -> bool:
        """Whether `value`, which is text if it comes from the command line, is the sentinel."""
        if isinstance(value, str) and not isinstance(self.sentinel, str):
            try:
                return float(value) == self.sentinel
            except ValueError:
                return False
        return isinstance(value, int | float | str) and value == self.sentinel


class SettingsGroup(BaseModel):
    """Immutable settings whose external form is flat: kebab-case keys with scalar values."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Any, source: str = "") -> Self:
        """Validate flat `values`, or raise one `InputError` that lists every problem.

        Args:
            values: A mapping from keys or field names to values.
            source: Where the values come from, as a prefix for the error message.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = "\n".join(cls._format_problem(problem) for problem in error.errors())
            raise InputError(f"{source}: {problems}" if source else problems) from None

    @classmethod
    @cache
    def get_field_names(cls) -> dict[str, str]:
        """The field name of each flat key."""
        return {field.alias or name: name for name, field in cls.model_fields.items()}

    @classmethod
    @cache
    def get_flat_defaults(cls) -> dict[str, Any]:
        """The default of each flat key."""
        fields = cls.model_fields
        return {
            k: cls._to_flat_value(n, fields[n].default) for k, n in cls.get_field_names().items()
        }

    def to_flat(self) -> dict[str, Any]:
        """The inverse of `parse`."""
        names = self.get_field_names()
        return {key: self._to_flat_value(name, getattr(self, name)) for key, name in names.items()}

    def get_non_default_keys(self) -> list[str]:
        """The flat keys whose values differ from their defaults."""
        defaults = self.get_flat_defaults()
        return [key for key, value in self.to_flat().items() if value != defaults[key]]

    def get_inactive_keys(self) -> dict[str, str]:
        """The flat keys that have no effect given this group's other values, each with the reason.

        A run rejects a non-default value of such a key. Override this in a subclass.
        """
        return {}

    @classmethod
    @cache
    def _get_unset_marker(cls, name: str) -> Unset | None:
        return next((m for m in cls.model_fields[name].metadata if isinstance(m, Unset)), None)

    @classmethod
    def _to_flat_value(cls, name: str, value: Any) -> Any:
        marker = cls._get_unset_marker(name)
        return marker.sentinel if marker and value is None else value

    @field_validator("*", mode="before")
    @classmethod
    def _convert_sentinel(cls, value: Any, info: ValidationInfo) -> Any:
        marker = cls._get_unset_marker(info.field_name)
        return None if marker and marker.matches(value) else value

    @classmethod
    def _format_problem(cls, problem: Any) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        key = str(problem["loc"][0]).replace("_", "-")
        if problem["type"] == "missing":
            return f"{key} is missing."
        if problem["type"] == "extra_forbidden":
            return format_unknown_key(key, cls.get_field_names())
        name = cls.get_field_names().get(key)
        marker = cls._get_unset_marker(name) if name else None
        alternative = f" (or {marker.sentinel!r} for unset)" if marker and marker.sentinel else ""
        return f"{key} = {problem['input']!r}: {message.rstrip('.')}{alternative}."


def format_unknown_key(key: str, known_keys: Iterable[str]) -> str:
    """The error message for `key`, with the closest of `known_keys`."""
    keys = sorted(known_keys)
    guess = "".join(f" Did you mean {close!r}?" for close in get_close_matches(key, keys, 1))
    return f"Unknown key {key!r}.{guess} The keys are: {', '.join(keys)}."
