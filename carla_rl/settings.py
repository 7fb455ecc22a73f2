"""Frozen, checked settings, and their TOML form."""

from __future__ import annotations

import contextlib
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pydantic
import tomli_w
from pydantic.fields import FieldInfo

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


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declares a setting with its help line and limits (`gt`, `ge`, `lt`, `le`, `min_length`)."""
    return pydantic.Field(default, description=description, **limits)


class Settings(pydantic.BaseModel):
    """A group of settings that refuses unknown keys and values out of range."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, ser_json_inf_nan="constants")

    FILE_FORMAT: ClassVar[int] = 1
    """The version that `as_toml` writes: the oldest that has all of the group's keys."""

    KEY: ClassVar[str | None] = None
    """Where the group stands in a run's config, if it is parsed or stored by itself and has former names."""

    @classmethod
    def variants(cls) -> Sequence[type[Settings]]:
        """The classes that may stand where this one is declared, for a group whose keys depend on a choice."""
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
        if cls.KEY is None:
            return dict(values)
        return former_names.with_former_names(values, cls.KEY)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _read_as_people_write(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        kinds = _kinds(cls.model_fields[str(info.field_name)])
        if isinstance(value, bool) and bool not in kinds:
            raise ValueError(f"cannot be {str(value).lower()}")
        if isinstance(value, str) and int in kinds and tuple not in kinds:
            with contextlib.suppress(ValueError):
                return int(value) if value.strip().isdigit() else float(value)  # 1e6 is a whole number too
        if isinstance(value, str) and typing.Literal in kinds:
            value = value.lower()
        if isinstance(value, (str, int)) and tuple in kinds:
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
            # An entry that fails also makes its list count as too short.
            found = [e for e in error.errors() if e["type"] != "too_short"] or error.errors()
            problems = "\n".join(_explain(cls, problem) for problem in found)
            raise CarlaRLError(f"{source}: {problems}" if source else problems) from None

    def as_dict(self) -> dict[str, Any]:
        """The settings as plain values that JSON and TOML can hold."""
        return self.model_dump(mode="json", exclude_none=True, serialize_as_any=True)

    def as_stored(self) -> dict[str, Any]:
        """The same, under the names that policies, checkpoints and episodes hold."""
        return self.with_former_names(self.as_dict())

    def as_toml(self) -> str:
        """The settings as a file, each under its help line."""
        return "\n".join([f"format = {self.FILE_FORMAT}", *self._toml_lines("")]) + "\n"

    def _toml_lines(self, table: str) -> Iterator[str]:
        values = self.as_dict()
        groups = []
        for name, field in type(self).model_fields.items():
            if isinstance(group := getattr(self, name), Settings):
                groups += ["", f"[{table}{name}]", *group._toml_lines(f"{table}{name}.")]
                continue
            if field.description is None:  # a group that is not set
                continue
            yield f"# {field.description}" + (f" ({limits(field)})" if limits(field) else "")
            yield f"{name} = {_toml_value(values[name])}" if name in values else f"# {name} is not set"
        yield from groups

    @classmethod
    def describe(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Every setting by its dotted key."""
        for name, field in cls.all_fields().items():
            group = _group(field)
            if group is not None and tuple not in _kinds(field):
                yield from group.describe(f"{prefix}{name}.")
            else:
                yield prefix + name, field


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    """Reads a task or config file and checks its format version."""
    text = read_text(path, kind)
    # Text pasted from a web page has no-break spaces. Inside quotes they may belong to a path.
    text = re.sub(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|\u00a0""", lambda found: found[1] or " ", text)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"line (\d+)", str(error))
        line = f"\n    {text.split(chr(10))[int(number[1]) - 1].strip()[:100]}" if number else ""
        raise CarlaRLError(
            f"the {kind} {path} is not valid TOML: {error}{line}\n"
            'Write `key = value`, with text in straight quotes ("Grid") and numbers like 0.5 or 100_000.'
        ) from None
    check_format(values.pop("format", 1), FORMAT, f"the {kind} {path}")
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
    """Lays nested dictionaries over one another; later ones win."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def _toml_key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")


def _toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_toml_key(key)} = {_toml_value(item)}' for key, item in value.items())} }}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + "".join(f"    {_toml_value(item)},\n" for item in value) + "]"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")


def _kinds(field: FieldInfo) -> set[Any]:
    """Every type named in a field's annotation, containers included."""
    found = set()
    pending = [field.annotation]
    while pending:
        kind = pending.pop()
        found.add(typing.get_origin(kind) or kind)
        pending.extend(typing.get_args(kind))
    return found


def _group(field: FieldInfo) -> type[Settings] | None:
    return next((kind for kind in _kinds(field) if isinstance(kind, type) and issubclass(kind, Settings)), None)


def _explain(root: type[Settings], problem: Any) -> str:
    names = [part for part in problem["loc"] if isinstance(part, str)]
    key = ".".join(names)
    got = problem["input"]
    group = root
    field = None
    for name in names:
        if field is not None:
            group = _group(field) or group
        field = group.all_fields().get(name)

    if problem["type"] == "extra_forbidden":
        elsewhere = [known for known, _ in root.describe() if known.rpartition(".")[2] == names[-1]]
        if elsewhere:
            return f"unknown setting '{key}'. Did you mean '{elsewhere[0]}'?"
        return unknown("setting", key, (".".join([*names[:-1], name]) for name in group.all_fields()))
    if problem["type"] == "missing":
        return f"the setting '{key}' is missing. Add it."
    if problem["type"] == "literal_error":
        return unknown(key, str(got), re.findall(r"'([^']*)'", problem["ctx"]["expected"]))
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
    if problem["type"] == "model_type":
        return f"{key} is a group of settings, not a value; got {got!r}. Set its keys, as in {key}.KEY=VALUE."
    if field is not None and problem["type"].startswith(("greater_than", "less_than")) and limits(field):
        return f"{key} must be {limits(field)}; got {got!r}."
    return f"{key} {problem['msg'].removeprefix('Input ').replace('tuple', 'list')}; got {got!r}."


def limits(field: FieldInfo) -> str:
    """A field's range in words, or nothing if it has none."""
    words = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
    return " and ".join(
        f"{word} {getattr(rule, name):,}"
        for name, word in words.items()
        for rule in field.metadata
        if hasattr(rule, name)
    )
