"""The settings that every task has: where to drive, what the policy sees, its reward, and when an episode ends."""

from __future__ import annotations

import operator
import pkgutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import pydantic

from carla_rl.env.obs import OBSERVATIONS
from carla_rl.env.tasks import ROUTE_TASK, TASK_KINDS
from carla_rl.roads.route_rule import RouteRule
from carla_rl.settings import Settings, registered_name, setting
from carla_rl.sim.config import CHASE, LINCOLN, CameraConfig, RandomizationConfig, VehicleConfig, WeatherConfig
from carla_rl.sim.scene import TICKS
from carla_rl.sim.traffic.config import TrafficConfig

if TYPE_CHECKING:
    from carla_rl.env.obs.base import ObservationBuilder
    from carla_rl.env.tasks.base import TaskKind

Channel = Literal[
    "road", "markings", "route", "vehicles", "vehicles_past", "walkers", "walkers_past", "red", "yellow", "green"
]
CHANNELS: tuple[Channel, ...] = get_args(Channel)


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


class RewardConfig(Settings):
    """The weights from `speed` to `failure` are those of the terms of `rewards.tracking`."""

    preset: Literal["tracking", "completion", "manutdmoon", "cjy1992", "sparse"] = setting(
        "tracking", "Speed tracking, with the weights below; route completion; a legacy reward; or 1 for parking"
    )
    speed: float = setting(1.0, "Weight of tracking the target speed along the route", ge=0)
    lane: float = setting(0.5, "Cost of each metre off the lane centre", ge=0)
    heading: float = setting(1.0, "Cost of each radian of heading error", ge=0)
    smoothness: float = setting(0.1, "Cost of the squared change of action", ge=0)
    infraction: float = setting(10.0, "Cost of a collision or a run signal that does not end the episode", ge=0)
    failure: float = setting(10.0, "Cost of an ending that is a failure", ge=0)
    extra: tuple[ExtraTerm, ...] = setting((), "Registered terms to add, each as {term = NAME, weight = NUMBER}")

    @pydantic.model_validator(mode="after")
    def _check_weights_apply(self) -> RewardConfig:
        for name, field in RewardConfig.model_fields.items():
            if self.preset != "tracking" and field.annotation is float and getattr(self, name) != field.default:
                raise ValueError(f"the weight '{name}' has no effect on the preset '{self.preset}'; leave it out")
        return self


class TerminationConfig(Settings):
    max_offset: float = setting(1.0, "Further than this from the lane centre is `off_route`, m", gt=0, le=20)
    blocked_seconds: float = setting(3.0, "Standing this long, with nothing to wait for, is `blocked`, s", gt=0)
    min_coverage: float = setting(0.7, "Fraction of the distance that the target speed allows, for success", ge=0, le=1)
    collision: bool = setting(True, "Whether a collision ends the episode")
    red_light: bool = setting(True, "Whether running a red light or a stop sign ends the episode")
    must_arrive: bool = setting(False, "Whether success needs the goal, within the time that follows")
    seconds_per_metre: float = setting(0.72, "Time to arrive, for each metre to go; 0.72 is 5 km/h", ge=0)
    spare_seconds: float = setting(20.0, "Time to arrive, on top of that, s", gt=0)


class TaskConfig(Settings):
    """A task file. A kind of task with settings of its own adds their table in a subclass."""

    KEY = "task"

    name: str = setting("", "The task's name in results; by default its file's name")
    towns: tuple[str, ...] = setting(("Grid",), "Towns to drive in, unless others are asked for", min_length=1)
    carla_town: str = setting("", "The town to load instead on a server that lists it")
    obs: str = setting("bev", "What the policy observes: bev, vector, camera or goal")
    extra_observations: tuple[str, ...] = setting((), "Registered observations to append to `state` or the vector")
    plugins: tuple[str, ...] = setting((), "Python files or modules that register reward terms or observations")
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
    spawn: SpawnConfig = SpawnConfig()
    traffic: TrafficConfig = TrafficConfig()
    view: BevConfig = BevConfig()
    camera: CameraConfig = CameraConfig()
    weather: WeatherConfig = WeatherConfig()
    vehicle: VehicleConfig = VehicleConfig()
    randomise: RandomizationConfig = RandomizationConfig()
    reward: RewardConfig = RewardConfig()
    endings: TerminationConfig = TerminationConfig()

    @property
    def kind(self) -> TaskKind:
        """The rules of this task."""
        tables = [table for table in TASK_KINDS if table in type(self).model_fields]
        return _kind_type(tables[0] if tables else None)(self)

    @property
    def observation_builder(self) -> type[ObservationBuilder]:
        return pkgutil.resolve_name(OBSERVATIONS[self.obs])

    def cameras(self, evaluating: bool) -> dict[str, CameraConfig]:
        """Those that a server has to carry. Only evaluations are recorded as videos."""
        cameras = {}
        if self.observation_builder.uses_camera:
            cameras["front"] = self.camera
        if self.chase and evaluating:
            cameras["chase"] = CHASE
        return cameras

    @classmethod
    def variants(cls) -> Sequence[type[Settings]]:
        return [TaskConfig, *(_kind_type(table).Config for table in TASK_KINDS)]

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
        return _kind_type(tables[0]).Config.model_validate(values, context=info.context)

    @pydantic.field_validator("obs", mode="before")
    @classmethod
    def _check_obs(cls, value: Any) -> str:
        return registered_name(value, OBSERVATIONS)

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
        kind = _kind_type(table)
        has_table = table in type(self).model_fields
        reserved = kind.reserved_values
        if any((operator.attrgetter(key)(self) == value) != has_table for key, value in reserved.items()):
            values = " and ".join(f"{key} '{value}'" for key, value in reserved.items())
            raise ValueError(f"a [{table}], {values} go only together, as in {kind.example_task}")
        if has_table:
            for name in kind.unsupported_settings:
                if getattr(self, name) != TaskConfig.model_fields[name].default:
                    raise ValueError(f"a task with [{table}] cannot have its own '{name}'; leave that out")


def _kind_type(table: str | None) -> type[TaskKind]:
    return pkgutil.resolve_name(TASK_KINDS[table] if table else ROUTE_TASK)


def policy_io_settings(task: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a task's values that say what its policy's observations and actions mean."""
    keys = ["obs", "extra_observations", "raw_steer"]
    if task.get("obs") in OBSERVATIONS:
        keys.insert(1, pkgutil.resolve_name(OBSERVATIONS[task["obs"]]).settings_table)
    return {key: task[key] for key in keys if key in task}
