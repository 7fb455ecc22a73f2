"""The settings that every task has: where to drive, what the policy sees, its reward, and when an episode ends."""

from __future__ import annotations

import math
import operator
import pkgutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import pydantic

from carla_rl.env.obs import LATER_TABLES, OBSERVATIONS, UNION
from carla_rl.env.tasks import ROUTE_TASK, TASK_KINDS
from carla_rl.errors import unknown
from carla_rl.roads.route_rule import RouteRule
from carla_rl.settings import Settings, registered_name, setting
from carla_rl.sim.config import (
    CHASE,
    LINCOLN,
    CameraConfig,
    DepthConfig,
    LidarConfig,
    RandomizationConfig,
    SemanticConfig,
    SensorConfig,
    VehicleConfig,
    WeatherConfig,
)
from carla_rl.sim.scene import TICKS
from carla_rl.sim.traffic.config import TrafficConfig

if TYPE_CHECKING:
    from carla_rl.env.obs.base import ObservationBuilder
    from carla_rl.env.tasks.base import TaskKind

Channel = Literal[
    "road", "markings", "route", "vehicles", "vehicles_past", "walkers", "walkers_past", "red", "yellow", "green",
    "props", "debris", "emergency",
]  # fmt: skip
CHANNELS: tuple[Channel, ...] = get_args(Channel)[:10]  # the default ones

TRAINING_SETTINGS = ("randomise", "drive.replay_failures")  # no evaluation depends on them

LATER_SETTINGS = {"": ("version", "split_routes", "actions"), "spawn": ("winnable",), "reward": ("pays_standing",)}
"""By table, those that 0.1.0 did not have. Stored tasks leave them out at their defaults, which are 0.1.0's rules."""


class ListedRoute(Settings):
    """A route between two poses, each x, y and yaw in degrees."""

    town: str
    start: tuple[float, float, float]
    goal: tuple[float, float, float]


class ExtraTerm(Settings):
    term: str
    weight: float = 1.0


class SpawnConfig(Settings):
    blueprint: str = setting(LINCOLN, "Filter that picks the ego's blueprint")
    max_offset: float = setting(0.5, "Greatest distance from the lane centre at the start, m", ge=0, le=5)
    max_heading: float = setting(5.0, "Greatest heading error at the start, degrees", ge=0, le=90)
    within: float | None = setting(None, "In evaluation, start this close to the route's beginning, m", ge=0)
    max_tries: int = setting(100, "Starts to try before giving up, when spots are taken", ge=1, le=10_000)
    winnable: bool = setting(False, "Whether a start leaves room to steer back and stop, and time to arrive")


class BevConfig(Settings):
    size: int = setting(64, "Side of the bird's-eye view, pixels", ge=16, le=512, multiple_of=8)
    range: float = setting(32.0, "Side of the bird's-eye view, m", ge=8, le=128)
    behind: float = setting(6.0, "How much of that lies behind the car's centre, m", ge=0, le=64)
    channels: tuple[Channel, ...] = setting(CHANNELS, "The view's channels, in order", min_length=1)
    signals: Literal["all", "route"] = setting("all", "Whose stop lines are drawn: every lane's, or the route's own")

    @pydantic.model_validator(mode="after")
    def _check_consistent(self) -> BevConfig:
        if self.behind >= self.range:
            raise ValueError(f"behind ({self.behind:g}) leaves nothing ahead; make it less than range ({self.range:g})")
        if len(set(self.channels)) < len(self.channels):
            raise ValueError("channels names a channel twice; list each once")
        return self


class ObjectsConfig(Settings):
    count: int = setting(32, "Rows in the set of road users and props of obs=objects", ge=1, le=256)
    range: float = setting(160.0, "How far off they may be, m", ge=10, le=250)


class RewardConfig(Settings):
    """The weights from `speed` to `failure` are those of the terms of `rewards.tracking`. `progress` has the last."""

    preset: Literal["tracking", "progress", "completion", "manutdmoon", "cjy1992", "sparse"] = setting(
        "tracking", "Speed tracking, with the weights below; progress; CaRL's kind; a legacy reward; or 1 for parking"
    )
    speed: float = setting(1.0, "Weight of tracking the target speed along the route", ge=0)
    lane: float = setting(0.5, "Cost of each metre off the lane centre", ge=0)
    heading: float = setting(1.0, "Cost of each radian of heading error", ge=0)
    smoothness: float = setting(0.1, "Cost of the squared change of action", ge=0)
    infraction: float = setting(10.0, "Cost of a collision or a run signal that does not end the episode", ge=0)
    failure: float = setting(10.0, "Cost of an ending that is a failure", ge=0)
    pays_standing: bool = setting(True, "Whether tracking pays a car that stands where the target is below 3 m/s")
    metres: float | None = setting(None, "progress pays 100 for this distance, rather than for the route", gt=0)
    extra: tuple[ExtraTerm, ...] = setting((), "Registered terms to add, each as {term = NAME, weight = NUMBER}")

    @pydantic.model_validator(mode="after")
    def _check_weights_apply(self) -> RewardConfig:
        for name, field in RewardConfig.model_fields.items():
            applies = self.preset == "tracking" or (self.preset, name) == ("progress", "failure")
            if not applies and field.annotation is float and getattr(self, name) != field.default:
                raise ValueError(
                    f"the weight '{name}' has no effect on the preset '{self.preset}'; leave it out, or set "
                    "reward.preset to 'tracking', as the -v0 tasks have it"
                )
        if self.metres and self.preset != "progress":
            raise ValueError(f"metres is for the preset 'progress', and has no effect on '{self.preset}'; leave it out")
        return self


class TerminationConfig(Settings):
    max_offset: float = setting(1.0, "Further than this from the lane centre is `off_route`, m", gt=0, le=20)
    blocked_seconds: float = setting(3.0, "Standing this long, with nothing to wait for, is `blocked`, s", gt=0)
    min_coverage: float = setting(0.7, "Fraction of the distance that the target speed allows, for success", ge=0, le=1)
    max_shortfall: float | None = setting(None, "A greater RMS speed below the target is `too_slow`, m/s", gt=0)
    max_excess: float | None = setting(None, "A greater RMS speed above the target is `too_fast`, m/s", gt=0)
    max_speeding: float | None = setting(None, "Faster than target_speed by this fraction is `speeding`", gt=0)
    min_gap: float | None = setting(None, "Taking a shorter gap at a junction is `right_of_way`, s", gt=0)
    collision: bool = setting(True, "Whether a collision ends the episode")
    red_light: bool = setting(True, "Whether running a red light or a stop sign ends the episode")
    must_arrive: bool = setting(False, "Whether success needs the goal, within the time that follows")
    seconds_per_metre: float = setting(0.72, "Time to arrive, for each metre to go; 0.72 is 5 km/h", ge=0)
    spare_seconds: float = setting(20.0, "Time to arrive, on top of that, s", gt=0)

    @property
    def judges_pace(self) -> bool:
        return self.max_shortfall is not None or self.max_excess is not None


class TaskConfig(Settings):
    """A task file. A kind of task with settings of its own adds their table in a subclass."""

    KEY = "task"

    name: str = setting("", "The task's name in results; by default its file's name")
    version: int = setting(0, "The task's version in results; it changes no rule", ge=0)
    towns: tuple[str, ...] = setting(("Grid",), "Towns to drive in, unless others are asked for", min_length=1)
    carla_town: str = setting("", "The town to load instead on a server that lists it")
    obs: str | tuple[str, ...] = setting("bev", f"What the policy observes: {', '.join(OBSERVATIONS)}; or a list")
    actions: Literal["continuous", "discrete"] = setting("continuous", "Pedal and steer as numbers, or a grid")
    extra_observations: tuple[str, ...] = setting((), "Registered observations to append to `state` or the vector")
    plugins: tuple[str, ...] = setting((), "Python files or modules with reward terms, observations or scenarios")
    target_speed: float = setting(15.0, "The speed to hold, m/s", ge=1, le=40)
    bend_acceleration: float = setting(4.0, "Sideways acceleration that sets the target in bends, m/s^2", gt=0, le=9)
    max_steps: int = setting(100, "Decisions in an episode, 0.1 s each", ge=1, le=100_000)
    ticks: int = setting(TICKS, "Ticks of physics in each decision", ge=1, le=20)
    raw_steer: bool = setting(False, "Whether the action is CARLA's own steer, rather than scaled by speed")
    chase: bool = setting(False, "Whether videos add a camera behind the car")
    budget_multiplier: float = setting(
        1.0, "Multiplies training's default step budget and evaluation interval", gt=0, le=1000
    )
    routes: RouteRule = RouteRule()
    listed_routes: tuple[ListedRoute, ...] = setting((), "Routes for named towns, used there instead of the rule")
    split_routes: bool = setting(False, "Whether training, validation and test get different routes")
    spawn: SpawnConfig = SpawnConfig()
    traffic: TrafficConfig = TrafficConfig()
    view: BevConfig = BevConfig()
    objects: ObjectsConfig = ObjectsConfig()
    camera: CameraConfig = CameraConfig()
    semantic: SemanticConfig = SemanticConfig()
    depth: DepthConfig = DepthConfig()
    lidar: LidarConfig = LidarConfig()
    weather: WeatherConfig = WeatherConfig()
    vehicle: VehicleConfig = VehicleConfig()
    randomise: RandomizationConfig = RandomizationConfig()
    reward: RewardConfig = RewardConfig()
    endings: TerminationConfig = TerminationConfig()

    @property
    def speed_limit(self) -> float:
        """Above which an episode ends as `speeding`, m/s. It may be infinite."""
        speeding = self.endings.max_speeding
        return math.inf if speeding is None else (1 + speeding) * self.target_speed

    @property
    def route_settings(self) -> dict[str, Any]:
        """Those that decide which routes a town has, and how they are split."""
        values = self.as_dict()
        return {key: values.get(key) for key in ("routes", "listed_routes", "split_routes", *TASK_KINDS)}

    def as_stored(self) -> dict[str, Any]:
        stored = super().as_stored()
        for table, names in LATER_SETTINGS.items():
            group = getattr(self, table) if table else self
            values = stored[table] if table else stored
            for name in names:
                if values[name] == type(group).model_fields[name].default:
                    del values[name]
        used = {builder.settings_table for builder in self.observation_builders}
        for table in LATER_TABLES:
            if table not in used and getattr(self, table) == TaskConfig.model_fields[table].default:
                del stored[table]
        return stored

    @property
    def kind(self) -> TaskKind:
        """The rules of this task."""
        tables = [table for table in TASK_KINDS if table in type(self).model_fields]
        return kind_type(tables[0] if tables else None)(self)

    @property
    def obs_names(self) -> tuple[str, ...]:
        """One, or those of a list in alphabetical order."""
        return _as_names(self.obs)

    @property
    def obs_text(self) -> str:
        """As --obs takes it."""
        return ",".join(self.obs_names)

    @property
    def observation_builder(self) -> type[ObservationBuilder]:
        """That of the whole observation. Traits such as `uses_camera` are those of `observation_builders`."""
        return pkgutil.resolve_name(OBSERVATIONS[self.obs] if isinstance(self.obs, str) else UNION)

    @property
    def observation_builders(self) -> tuple[type[ObservationBuilder], ...]:
        """One for each of `obs_names`."""
        return tuple(pkgutil.resolve_name(OBSERVATIONS[name]) for name in self.obs_names)

    @property
    def uses_camera(self) -> bool:
        return any(builder.uses_camera for builder in self.observation_builders)

    def sensors(self, evaluating: bool = False) -> dict[str, SensorConfig]:
        """Those that a server has to carry, by name. Only evaluations are recorded as videos."""
        sensors: dict[str, SensorConfig] = {}
        if self.uses_camera:
            sensors["front"] = self.camera
        for builder in self.observation_builders:
            table = builder.settings_table
            if table and isinstance(getattr(self, table), (SemanticConfig, DepthConfig, LidarConfig)):
                sensors[table] = getattr(self, table)
        if self.chase and evaluating:
            sensors["chase"] = CHASE
        return sensors

    def cameras(self, evaluating: bool) -> dict[str, CameraConfig]:
        """Those of `sensors` for which a server has to render."""
        return {name: config for name, config in self.sensors(evaluating).items() if isinstance(config, CameraConfig)}

    @classmethod
    def variants(cls) -> Sequence[type[Settings]]:
        return [TaskConfig, *(kind_type(table).Config for table in TASK_KINDS)]

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _as_its_kind(
        cls, values: Any, validate: pydantic.ValidatorFunctionWrapHandler, info: pydantic.ValidationInfo
    ) -> TaskConfig:
        """Values with a kind's table become that kind's subclass."""
        if cls is not TaskConfig or not isinstance(values, Mapping):
            return validate(values)
        values = {key: value for key, value in values.items() if key not in TASK_KINDS or value is not None}
        tables = [table for table in TASK_KINDS if table in values]
        if not tables:
            return validate(values)
        if len(tables) > 1:
            raise ValueError(f"a task with [{tables[0]}] cannot have its own '{tables[1]}'; leave that out")
        return kind_type(tables[0]).Config.model_validate(values, context=info.context)

    @pydantic.field_validator("obs", mode="plain")
    @classmethod
    def _check_obs(cls, value: Any) -> str | tuple[str, ...]:
        """Every way to write a list gives the same value, and a list of one gives its name."""
        if isinstance(value, str) and value.isidentifier():
            return registered_name(value, OBSERVATIONS)
        if isinstance(value, str):
            value = value.strip().removeprefix("[").removesuffix("]").split(",")  # a shell drops the quotes in a list
        if not isinstance(value, (list, tuple, set, frozenset)) or not all(isinstance(name, str) for name in value):
            raise ValueError(f"give a name such as 'bev', or a list such as ['camera', 'bev']; got {value!r}")
        names = sorted({name.strip().lower() for name in value} - {""})
        if not names:
            raise ValueError(f"it names no observation; give one or more of {', '.join(OBSERVATIONS)}")
        for name in names:
            if name not in OBSERVATIONS:
                raise ValueError(unknown("observation", name, OBSERVATIONS))
            if len(names) > 1 and pkgutil.resolve_name(OBSERVATIONS[name]).stands_alone:
                raise ValueError(f"'{name}' goes with no other observation; give it alone, or leave it out")
        return names[0] if len(names) == 1 else tuple(names)

    @pydantic.field_serializer("obs")
    def _dump_obs(self, value: str | tuple[str, ...]) -> Any:
        """pydantic's own serializer warns of a list that a plain validator has made."""
        return value

    @pydantic.model_validator(mode="after")
    def _check_spawn(self) -> TaskConfig:
        if self.spawn.max_offset >= self.endings.max_offset:
            raise ValueError("spawn.max_offset must be below endings.max_offset, or episodes would fail as they start")
        return self

    @pydantic.model_validator(mode="after")
    def _check_kind(self, info: pydantic.ValidationInfo) -> TaskConfig:
        if info.context:  # only a part so far
            return self
        for table in TASK_KINDS:
            self._check_against(table)
        self.kind.check()
        return self

    def _check_against(self, table: str) -> None:
        kind = kind_type(table)
        has_table = table in type(self).model_fields
        reserved = kind.reserved_values
        if any((operator.attrgetter(key)(self) == value) != has_table for key, value in reserved.items()):
            values = " and ".join(f"{key} '{value}'" for key, value in reserved.items())
            raise ValueError(f"a [{table}], {values} go only together, as in {kind.example_task}")
        if has_table:
            for name in kind.unsupported_settings:
                if getattr(self, name) != TaskConfig.model_fields[name].default:
                    raise ValueError(f"a task with [{table}] cannot have its own '{name}'; leave that out")


def _as_names(obs: str | Sequence[str]) -> tuple[str, ...]:
    return (obs,) if isinstance(obs, str) else tuple(obs)


def kind_type(table: str | None) -> type[TaskKind]:
    return pkgutil.resolve_name(TASK_KINDS[table] if table else ROUTE_TASK)


def versioned_name(name: str, version: int | None) -> str:
    """Such as Straight-v1. Another Gymnasium environment has its version in its name, and None here."""
    return name if version is None else f"{name}-v{version}"


def without_training_settings(task: Mapping[str, Any]) -> dict[str, Any]:
    """A task's values, less the TRAINING_SETTINGS and any table that had nothing else."""
    values = dict(task)
    for key in TRAINING_SETTINGS:
        table, _, name = key.partition(".")
        if name in values.get(table, {}):
            values[table] = {own: value for own, value in values[table].items() if own != name}
            if not values[table]:
                del values[table]
        elif not name:
            values.pop(table, None)
    return values


def policy_io_settings(task: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a task's values that say what its policy's observations and actions mean."""
    names = [name for name in _as_names(task.get("obs", ())) if name in OBSERVATIONS]
    tables = [pkgutil.resolve_name(OBSERVATIONS[name]).settings_table for name in names]
    keys = ["obs", *tables, "extra_observations", "raw_steer", "actions"]
    return {key: task[key] for key in keys if key in task}
