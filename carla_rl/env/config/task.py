"""A task: where to drive, what the policy sees, what it is paid for, and when an episode ends."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from carla_rl.roads.rule import RouteRule
from carla_rl.settings import Settings, setting
from carla_rl.sim.scene import TICKS
from carla_rl.sim.settings import CHASE, LINCOLN, CameraConfig, RandomizationConfig, VehicleConfig, WeatherConfig
from carla_rl.sim.traffic.settings import TrafficConfig

Channel = Literal[
    "road", "markings", "route", "vehicles", "vehicles_past", "walkers", "walkers_past", "red", "yellow", "green"
]
CHANNELS: tuple[Channel, ...] = Channel.__args__  # type: ignore[attr-defined]
MAX_AGENTS = 4  # for the cars of a meeting: one for each arm of a crossroads


class ListedRoute(Settings):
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


class LotConfig(Settings):
    """A car park: an aisle with a row of bays on each side. The goal is to stop in one of them."""

    centre: tuple[float, float, float] = setting((0.0, 0.0, 0.0), "The aisle's middle: x, y and yaw in degrees")
    bays: int = setting(8, "Bays in each row", ge=1, le=50)
    bay_width: float = setting(3.0, "Of each bay, m", ge=2.3, le=10)
    bay_depth: float = setting(6.0, "Of each bay, m", ge=5.2, le=15)
    aisle: float = setting(10.0, "The width between the rows, m", ge=6, le=50)
    backwards: float = setting(0.5, "Share of the goals that face the aisle, so that the car backs in", ge=0, le=1)
    max_distance: float = setting(0.5, "Parked is this close to the bay's centre, m", gt=0, le=5)
    max_heading: float = setting(10.0, "With at most this heading error, degrees", gt=0, le=90)
    max_speed: float = setting(0.5, "And at most this speed, m/s", gt=0, le=5)


class IntersectionConfig(Settings):
    """Several learning cars come to one junction, each from an arm of its own."""

    min_cars: int = setting(2, "The least number of cars in an episode", ge=2, le=MAX_AGENTS)
    max_cars: int = setting(4, "The greatest; a junction of three arms takes three", ge=2, le=MAX_AGENTS)
    distance: float = setting(30.0, "How far from the junction's middle they start, m", ge=20, le=200)
    spread: float = setting(2.0, "How much that varies either way, m", ge=0, le=100)

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> IntersectionConfig:
        if self.min_cars > self.max_cars:
            raise ValueError(f"min_cars ({self.min_cars}) is above max_cars ({self.max_cars}); raise that")
        return self


class BevConfig(Settings):
    size: int = setting(64, "Side of the bird's-eye view, pixels", ge=16, le=512, multiple_of=8)
    range: float = setting(32.0, "Side of the bird's-eye view, m", ge=8, le=128)
    behind: float = setting(6.0, "How much of that lies behind the car's centre, m", ge=0, le=64)
    channels: tuple[Channel, ...] = setting(CHANNELS, "The view's channels, in order", min_length=1)
    signals: Literal["all", "route"] = setting("all", "Whose stop lines are drawn: every lane's, or the route's own")

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> BevConfig:
        if self.behind >= self.range:
            raise ValueError(f"behind ({self.behind:g}) leaves nothing ahead; make it less than range ({self.range:g})")
        if len(set(self.channels)) < len(self.channels):
            raise ValueError("channels names a channel twice; list each once")
        return self


class RewardConfig(Settings):
    """The weights from `speed` to `failure` are those of the terms in rewards.TRACKING."""

    preset: Literal["tracking", "completion", "manutdmoon", "cjy1992", "sparse"] = setting(
        "tracking", "Speed tracking, with the weights below; route completion; an ancestor's reward; or 1 for parking"
    )
    speed: float = setting(1.0, "Weight of tracking the target speed along the route", ge=0)
    lane: float = setting(0.5, "Cost of each metre off the lane centre", ge=0)
    heading: float = setting(1.0, "Cost of each radian of heading error", ge=0)
    smoothness: float = setting(0.1, "Cost of the squared change of action", ge=0)
    infraction: float = setting(10.0, "Cost of a collision or a run signal that does not end the episode", ge=0)
    failure: float = setting(10.0, "Cost of an ending that is a failure", ge=0)
    extra: tuple[ExtraTerm, ...] = setting((), "Registered terms to add, each as {term = NAME, weight = NUMBER}")

    @pydantic.model_validator(mode="after")
    def _weights_apply(self) -> RewardConfig:
        for name, field in RewardConfig.model_fields.items():
            if self.preset != "tracking" and field.annotation is float and getattr(self, name) != field.default:
                raise ValueError(f"the weight '{name}' has no effect on the preset '{self.preset}'; leave it out")
        return self


class TerminationConfig(Settings):
    max_offset: float = setting(1.0, "Further than this from the lane centre is `off_route`, m", gt=0, le=20)
    blocked_seconds: float = setting(3.0, "Standing this long, with nothing to wait for, is `blocked`, s", gt=0)
    min_coverage: float = setting(0.7, "Share of the distance that the target speed allows, for success", ge=0, le=1)
    collision: bool = setting(True, "Whether a collision ends the episode")
    red_light: bool = setting(True, "Whether running a red light or a stop sign ends the episode")
    must_arrive: bool = setting(False, "Whether success needs the goal, within the time that follows")
    seconds_per_metre: float = setting(0.72, "Time to arrive, for each metre to go; 0.72 is 5 km/h", ge=0)
    spare_seconds: float = setting(20.0, "Time to arrive, on top of that, s", gt=0)


class TaskConfig(Settings):
    KEY = "task"

    name: str = setting("", "The task's name in results; by default its file's name")
    towns: tuple[str, ...] = setting(("Grid",), "Towns to drive in, unless others are asked for", min_length=1)
    carla_town: str = setting("", "The town to load instead on a server that lists it")
    obs: Literal["bev", "vector", "camera", "goal"] = setting("bev", "What the policy observes")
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
    lot: LotConfig | None = None
    intersection: IntersectionConfig | None = None

    @property
    def num_agents(self) -> int:
        """How many rows of a batch share a world."""
        return MAX_AGENTS if self.intersection else 1

    @property
    def has_driving_score(self) -> bool:
        return not (self.lot or self.intersection)

    def cameras(self, evaluating: bool) -> dict[str, CameraConfig]:
        """Those that a server has to carry. Only evaluations are filmed."""
        wanted = ("front", self.camera, self.obs == "camera"), ("chase", CHASE, self.chase and evaluating)
        return {name: mount for name, mount, needed in wanted if needed}

    @pydantic.model_validator(mode="after")
    def _starts_inside_bounds(self) -> TaskConfig:
        if self.spawn.max_offset >= self.endings.max_offset:
            raise ValueError("spawn.max_offset must be below endings.max_offset, or episodes would fail as they start")
        return self

    @pydantic.model_validator(mode="after")
    def _of_one_kind(self, info: pydantic.ValidationInfo) -> TaskConfig:
        if info.context:  # only a part so far
            return self
        if len({self.lot is not None, self.obs == "goal", self.reward.preset == "sparse"}) > 1:
            raise ValueError("a [lot], obs 'goal' and reward.preset 'sparse' go only together, as in Park")
        kind = "lot" if self.lot else "intersection" if self.intersection else ""
        for name in _NOT_WITH.get(kind, ()):
            if getattr(self, name) != TaskConfig.model_fields[name].default:
                raise ValueError(f"a task with a [{kind}] cannot have its own '{name}'; leave that out")
        if self.intersection and self.obs == "camera":
            raise ValueError("the cars of a [intersection] have no cameras; use obs 'vector' or 'bev'")
        return self


_NOT_WITH = {
    "lot": ("intersection", "traffic", "routes", "listed_routes"),
    "intersection": ("traffic", "routes", "listed_routes", "chase", "vehicle", "randomise"),
}


def policy_io_settings(task: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a task's values that say what its policy's observations and actions mean."""
    picture = {"bev": "view", "camera": "camera"}.get(task.get("obs", ""), "obs")
    return {key: task[key] for key in ("obs", picture, "extra_observations", "raw_steer") if key in task}
