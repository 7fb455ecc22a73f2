"""The scenario types by name, and their parameters as route files give them."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import math
import traceback
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from carla_rl.errors import CarlaRLError, describe_user_error
from carla_rl.scenarios.waypoints import CannotPlace

Function = TypeVar("Function", bound=Callable[..., None])

Range = tuple[float, float]
"""A parameter with `from` and `to`."""

Point = tuple[float, float, float]
"""A parameter with `x`, `y` and `z`."""

FAMILIES = ("obstacles", "flows", "crossers", "in_lane", "lights", "control_loss")
"""The files of `types/`."""

_ATTRIBUTES: dict[Any, tuple[str, ...]] = {Range: ("from", "to"), Point: ("x", "y", "z")}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


@dataclasses.dataclass(frozen=True)
class ScenarioType:
    name: str
    function: Callable[..., None]
    site: str  # where the generator puts it

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The function's after the first, each with its type as its annotation."""
        _, *parameters = inspect.signature(self.function, eval_str=True).parameters.values()
        return {each.name: each.replace(annotation=_type_of(each)) for each in parameters}

    @property
    def family(self) -> str:
        """One of FAMILIES, or "custom"."""
        package, _, module = self.function.__module__.rpartition(".")
        return module if package == f"{__package__}.types" else "custom"

    def arguments(self, given: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
        """From the attributes of each tag in a route file. As on the Leaderboard, unknown tags are ignored."""
        arguments = {}
        for name, parameter in self.parameters.items():
            if name in given:
                arguments[name] = _parse(name, parameter.annotation, given[name])
            elif parameter.default is inspect.Parameter.empty:
                raise CarlaRLError(f"it needs the parameter <{name}>")
        return arguments

    def describe_error(self, error: Exception) -> str:
        """One that came while it was built. For a user's type, with the line that has the mistake."""
        if not isinstance(error, CarlaRLError):
            return describe_user_error(error)
        cause = str(error).removesuffix(".")
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        if self.family != "custom" or code is None:
            return cause
        frames = traceback.extract_tb(error.__traceback__)
        lines = [code.co_firstlineno, *(frame.lineno for frame in frames if frame.filename == code.co_filename)]
        return f"{cause} ({code.co_filename}, line {lines[-1]})"


_TYPES: dict[str, ScenarioType] = {}


def register_scenario(*names: str, site: str = "road") -> Callable[[Function], Function]:
    """Makes a decorator that offers a function as the scenario type of these names.

    The function takes a `Scenario`, and then the type's parameters with their defaults. `site` is the kind of place
    where the generator puts it.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise CarlaRLError('name the type, as in @carla_rl.register_scenario("FallenTree").')

    def register(function: Function) -> Function:
        for name in names:
            scenario_type = ScenarioType(name, function, site)
            _check_signature(scenario_type)
            _TYPES[name] = scenario_type
        return function

    return register


def _check_signature(scenario_type: ScenarioType) -> None:
    if not inspect.signature(scenario_type.function).parameters:
        raise CarlaRLError(f"the function of {scenario_type.name} takes no argument. Give it `scenario` as its first.")
    for name, parameter in scenario_type.parameters.items():
        kind = parameter.annotation
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not is_named or not (kind in (float, int, bool, str, *_ATTRIBUTES) or typing.get_origin(kind) is Literal):
            raise CarlaRLError(
                f"a route file cannot give the parameter '{name}' of {scenario_type.name}. Make it a float, an int, "
                "a bool, a str, a Literal of strings, or a tuple of two or three floats."
            )


def scenario_types() -> dict[str, ScenarioType]:
    """Ours, and those that users have registered. A user's replaces ours of the same name."""
    _load_ours()
    return _TYPES


@functools.cache
def _load_ours() -> None:
    earlier = dict(_TYPES)
    for family in FAMILIES:
        importlib.import_module(f"{__package__}.types.{family}")
    _TYPES.update(earlier)


def _type_of(parameter: inspect.Parameter) -> Any:
    """A parameter without an annotation has the type of its default."""
    if parameter.annotation is not inspect.Parameter.empty:
        return parameter.annotation
    if isinstance(parameter.default, tuple):
        return Range if len(parameter.default) == 2 else Point
    return type(parameter.default) if isinstance(parameter.default, (str, bool)) else float


def _parse(name: str, kind: Any, attributes: Mapping[str, str]) -> Any:
    wanted = _ATTRIBUTES.get(kind, ("value",))
    if not set(wanted) <= attributes.keys():
        example = " ".join(f'{key}="..."' for key in wanted)
        raise CarlaRLError(f"its <{name}> has {', '.join(attributes) or 'no attribute'}. Write <{name} {example}/>")
    if kind is str:
        return attributes["value"]
    if typing.get_origin(kind) is Literal:
        if attributes["value"] not in typing.get_args(kind):  # the Leaderboard skips such a scenario too
            raise CannotPlace(f"its {name} is '{attributes['value']}', and not {' or '.join(typing.get_args(kind))}")
        return attributes["value"]
    if kind is bool:
        if attributes["value"].lower() not in _TRUTHS:
            raise CarlaRLError(f"its <{name}> has '{attributes['value']}'. Write true or false")
        return _TRUTHS[attributes["value"].lower()]
    numbers = tuple(_number(name, attributes[key]) for key in wanted)
    if kind in _ATTRIBUTES:
        return numbers
    return round(numbers[0]) if kind is int else numbers[0]


def _number(name: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise CarlaRLError(f"its <{name}> has '{text}', which is not a number. Write one such as 12.5")
    return number
