"""The base class of all configs: frozen, validated settings, and their TOML form."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pydantic
import tomli_w
from pydantic.fields import FieldInfo
from pydantic_core import PydanticKnownError

from carla_rl import former_names
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.files import check_format, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 2
"""The newest version of task and config files. A file without a `format` key is version 1.

Version 2 has the keys that replaced those in former_names.py. A file of either version may use either name."""

S = TypeVar("S", bound="Settings")

_LIMIT_WORDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_STRING_OR_NO_BREAK_SPACE = re.compile(r"""(?P<string>"(?:[^"\\\n]|\\.)*"|'[^'\n]*')|\u00a0""")
_MAX_QUOTED_LINE = 100  # characters of a bad line that an error message shows


def setting(default: Any, description: str | None = None, **limits: Any) -> Any:
    """Declares a setting with its help line and limits (`gt`, `ge`, `lt`, `le`, `min_length`)."""
    return pydantic.Field(default, description=description, **limits)


def registered_name(value: Any, registry: Mapping[str, Any]) -> str:
    """For a validator. It checks a name as a Literal would be checked, but against the registry as it is now."""
    name = str(value).lower()
    if name not in registry:
        raise PydanticKnownError("literal_error", {"expected": ", ".join(map(repr, registry))})
    return name


class Settings(pydantic.BaseModel):
    """A group of settings that rejects unknown keys and values out of range."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, ser_json_inf_nan="constants")

    FILE_FORMAT: ClassVar[int] = 1
    """The version that `as_toml` writes: the oldest that has all of the group's keys."""

    KEY: ClassVar[str | None] = None
    """The group's dotted key in a run's config, if it is parsed or stored by itself and has former names."""

    @classmethod
    def variants(cls) -> Sequence[type[Settings]]:
        """The classes that may be used where this one is declared, for a group whose keys depend on a choice."""
        return [cls]

    @classmethod
    def all_fields(cls) -> dict[str, FieldInfo]:
        """The fields of every variant."""
        return {name: field for variant in cls.variants() for name, field in variant.model_fields.items()}

    @classmethod
    def with_current_names(cls, values: Mapping[str, Any], source: str = "") -> dict[str, Any]:
        """The values with the keys of 0.1.0 replaced."""
        if cls.KEY is None:
            return dict(values)
        return former_names.with_current_names(values, cls.KEY, source)

    @classmethod
    def with_former_names(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values under the keys of 0.1.0."""
        if cls.KEY is None:
            return dict(values)
        return former_names.with_former_names(values, cls.KEY)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _coerce(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        """Accepts values as people type them: `1e6` for an integer, a choice in any case, `a,b` for a list."""
        types = _annotated_types(cls.model_fields[str(info.field_name)])
        if isinstance(value, bool) and bool not in types:
            raise ValueError(f"cannot be {str(value).lower()}")
        if str in types and isinstance(value, os.PathLike):
            return [os.fspath(value)] if tuple in types else os.fspath(value)
        if str in types and isinstance(value, (list, tuple)):
            return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
        if isinstance(value, str) and int in types and tuple not in types:
            with contextlib.suppress(ValueError):
                return int(value) if value.strip().isdigit() else float(value)  # 1e6 is a whole number too
        if isinstance(value, str) and typing.Literal in types:
            value = value.lower()
        if isinstance(value, (str, int)) and tuple in types:
            return [part.strip() for part in str(value).split(",") if part.strip()]
        return value

    @classmethod
    def parse(cls: type[S], values: Mapping[str, Any], source: str = "", partial: bool = False) -> S:
        """Builds the settings, or raises an error that names each bad key. `source` says where they came from.

        `partial` tells validators that more layers will follow.
        """
        if isinstance(values, Mapping):  # pydantic explains anything else
            values = cls.with_current_names(values, source)
        try:
            return cls.model_validate(values, context=partial)
        except pydantic.ValidationError as error:
            message = _validation_message(cls, error)
            raise CarlaRLError(f"{source}: {message}" if source else message) from None

    def as_dict(self) -> dict[str, Any]:
        """The settings as plain values that JSON and TOML can hold."""
        return self.model_dump(mode="json", exclude_none=True, serialize_as_any=True)

    def as_stored(self) -> dict[str, Any]:
        """Like `as_dict`, under the names that policies, checkpoints and episodes hold."""
        return self.with_former_names(self.as_dict())

    def as_toml(self) -> str:
        """The settings as a file, each under its help line."""
        lines = [f"format = {self.FILE_FORMAT}", *self._toml_lines("")]
        return "\n".join(lines) + "\n"

    def _toml_lines(self, prefix: str) -> Iterator[str]:
        """This group's own keys, then its subgroups as tables. `prefix` is its dotted key, with the final dot."""
        values = self.as_dict()
        subgroups = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, Settings):
                subgroups[name] = value
                continue
            if value is None and _group(field) is not None and field.description is None:
                continue
            allowed = limits(field)
            if field.description is not None:
                yield f"# {field.description} ({allowed})" if allowed else f"# {field.description}"
            yield f"{name} = {_toml_value(values[name])}" if name in values else f"# {name} is not set"
        for name, subgroup in subgroups.items():
            yield ""
            yield f"[{prefix}{name}]"
            yield from subgroup._toml_lines(f"{prefix}{name}.")

    @classmethod
    def describe(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Every setting by its dotted key."""
        for name, field in cls.all_fields().items():
            group = _group(field)
            if group is not None and tuple not in _annotated_types(field):
                yield from group.describe(f"{prefix}{name}.")
            else:
                yield prefix + name, field


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    """Reads a task or config file and checks its format version."""
    text = read_text(path, kind)
    # Text pasted from a web page has no-break spaces. Inside quotes they may belong to a path, and are kept.
    text = _STRING_OR_NO_BREAK_SPACE.sub(lambda match: match["string"] or " ", text)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise CarlaRLError(
            f"the {kind} {path} is not valid TOML: {error}{_quote_bad_line(text, error)}\n"
            'Write `key = value`, with text in straight quotes ("Grid") and numbers like 0.5 or 100_000.'
        ) from None
    check_format(values.pop("format", 1), FORMAT, f"the {kind} {path}")
    return values


def _quote_bad_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The line that the error names, indented on a new line; or nothing if it names none."""
    match = re.search(r"line (\d+)", str(error))
    if match is None:
        return ""
    line = text.split("\n")[int(match[1]) - 1]
    return f"\n    {line.strip()[:_MAX_QUOTED_LINE]}"


def nested(settings: Any) -> dict[str, Any]:
    """Turns the dotted keys of a `settings` keyword into tables, at any depth."""
    if not isinstance(settings, Mapping) or not all(isinstance(key, str) for key in settings):
        raise CarlaRLError(f'settings takes a dict by name, such as {{"task.max_steps": 200}}; got {settings!r}.')
    values: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            value = nested(value)
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge(values, value)
    return values


def parse_assignment(text: str) -> dict[str, Any]:
    """Turns `a.b=1` into `{"a": {"b": 1}}`. The value is TOML, or else plain text."""
    key, equals, raw = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise CarlaRLError(f"--set takes KEY=VALUE, such as --set agent.batch_size=256; got '{text}'.")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        value = raw
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges nested dictionaries; later ones win."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def _toml_key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")


def _toml_value(value: Any) -> str:
    """A value in inline form, so that it stays under its help line. tomli_w would move tables to the end."""
    if isinstance(value, dict):
        pairs = ", ".join(f"{_toml_key(key)} = {_toml_value(item)}" for key, item in value.items())
        return "{ " + pairs + " }"
    if isinstance(value, list):
        items = [_toml_value(item) for item in value]
        if any(isinstance(item, dict) for item in value):
            return "[\n" + "".join(f"    {item},\n" for item in items) + "]"
        return "[" + ", ".join(items) + "]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")


def _annotated_types(field: FieldInfo) -> set[Any]:
    """Every type named in a field's annotation, containers included."""
    types = set()
    pending = [field.annotation]
    while pending:
        annotation = pending.pop()
        origin = typing.get_origin(annotation)
        types.add(annotation if origin is None else origin)
        pending.extend(typing.get_args(annotation))
    return types


def _group(field: FieldInfo) -> type[Settings] | None:
    """The group of settings that a field holds, if it holds one."""
    for candidate in _annotated_types(field):
        if isinstance(candidate, type) and issubclass(candidate, Settings):
            return candidate
    return None


def _find_field(root: type[Settings], names: Sequence[str]) -> tuple[type[Settings], FieldInfo | None]:
    """Follows the parts of a dotted key. Returns the innermost group, and the field if that group has it."""
    group = root
    field = None
    for name in names:
        if field is not None:
            group = _group(field) or group
        field = group.all_fields().get(name)
    return group, field


def _validation_message(root: type[Settings], error: pydantic.ValidationError) -> str:
    """One line for each bad key."""
    # An entry that fails also makes its list count as too short.
    problems = [problem for problem in error.errors() if problem["type"] != "too_short"]
    if not problems:
        problems = error.errors()
    return "\n".join(_explain(root, problem) for problem in problems)


def _explain(root: type[Settings], problem: Any) -> str:
    """Rewords one of pydantic's errors, so that it names the dotted key and the fix."""
    names = [part for part in problem["loc"] if isinstance(part, str)]
    key = ".".join(names)
    value = problem["input"]
    error_type = problem["type"]
    group, field = _find_field(root, names)

    if error_type == "extra_forbidden":
        return _explain_unknown_key(root, group, names)
    if error_type == "missing":
        return f"the setting '{key}' is missing. Add it."
    if error_type == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        return unknown(key, str(value), choices)
    if error_type == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"{key}: {reason}" if key else reason
    if error_type == "model_type":
        return f"{key} is a group of settings, not a value; got {value!r}. Set its keys, as in {key}.KEY=VALUE."
    if field is not None and error_type.startswith(("greater_than", "less_than")) and limits(field):
        return f"{key} must be {limits(field)}; got {value!r}."
    reason = problem["msg"].removeprefix("Input ").replace("tuple", "list")
    return f"{key} {reason}; got {value!r}."


def _explain_unknown_key(root: type[Settings], group: type[Settings], names: list[str]) -> str:
    *parents, leaf = names
    key = ".".join(names)

    def former_name(known_key: str) -> str | None:
        return former_names.FORMER_NAMES.get(f"{root.KEY}.{known_key}" if root.KEY else known_key)

    for known_key, _ in root.describe():
        if leaf in (known_key.split(".")[-1], former_name(known_key)):  # the right name in the wrong group
            return f"unknown setting '{key}'. Did you mean '{known_key}'?"
    siblings = [".".join([*parents, name]) for name in group.all_fields()]
    by_former_name = {former_name(sibling) or "": sibling for sibling in siblings}
    nearest = difflib.get_close_matches(leaf, [*group.all_fields(), *by_former_name], n=1)
    if nearest and nearest[0] in by_former_name:
        return f"unknown setting '{key}'. Did you mean '{by_former_name[nearest[0]]}'?"
    return unknown("setting", key, siblings)


def limits(field: FieldInfo) -> str:
    """A field's range in words, or nothing if it has none."""
    phrases = []
    for name, word in _LIMIT_WORDS.items():
        for constraint in field.metadata:
            if hasattr(constraint, name):
                phrases.append(f"{word} {getattr(constraint, name):,}")
    return " and ".join(phrases)
