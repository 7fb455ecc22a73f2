"""A recorded episode: all that its metrics, its video and the review page need."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from carla_rl.env import termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.route_split import RouteSplit
from carla_rl.env.state import PAST_STEPS, EnvState, Infraction
from carla_rl.rendering import jpeg, png
from carla_rl.roads.cache import tables
from carla_rl.roads.grid import Grid
from carla_rl.roads.town import Town
from carla_rl.runs.route_log import Outcome, RouteLog
from carla_rl.sim.scene import BODY, Light, Scene

BODY_FIELDS = list(BODY.names or ())
_WIDER_OR_NARROWER = {"x": "f8", "y": "f8", "kind": "i1"}
OTHER = np.dtype([(name, _WIDER_OR_NARROWER.get(name, "f4")) for name in BODY_FIELDS] + [("slot", "i2")])
"""Another road user's BODY in less room, and its slot in the scene."""

RGB_CAMERAS = ("front", "chase")  # whose images are kept as JPEG; those of other sensors are PNG

MAX_LINES_KEPT_WHOLE = 100  # in a town with more stop lines, an episode keeps the lights near its route only
LIGHT_RANGE = 140.0  # beyond the range of a camera behind the car, m


def light_lines(town: Town, state: EnvState) -> np.ndarray:
    """The stop lines whose lights each world's episode must keep: (worlds, n). A short row repeats its last."""
    num_lines = len(town.stop_lines)
    if num_lines <= MAX_LINES_KEPT_WHOLE:
        return np.tile(np.arange(num_lines), (len(state.frenet), 1))
    if not state.task.traffic.signals:
        return np.zeros((len(state.frenet), 0), int)
    grid = _stop_line_grid(town, max(LIGHT_RANGE, 1.5 * state.task.view.range))
    rows = []
    for frenet in state.frenet:
        route = state.route_set.points[frenet["first"] : frenet["end"]]
        lines = grid.near_any(route["x"].copy(), route["y"].copy())
        rows.append(lines if len(lines) else np.zeros(1, int))
    longest = max(map(len, rows))
    return np.array([np.pad(row, (0, longest - len(row)), "edge") for row in rows])


@tables.shared()
def _stop_line_grid(town: Town, reach: float) -> Grid:
    return Grid(np.stack([town.stop_lines["x"], town.stop_lines["y"]], 1)[:, None], reach, cell=reach / 8)


@dataclasses.dataclass(frozen=True)
class LeaderboardResult:
    """One drive under the rules of a version of the CARLA Leaderboard."""

    version: str
    score: float
    completion: float
    ending: str
    counts: Mapping[int, int]  # by Infraction, or with scenarios by Offence
    slowness: float  # the sum, over the parts of the route, of the fraction of the traffic's speed that it lacked
    outside: float  # the fraction of the route driven outside its lane


@dataclasses.dataclass(frozen=True)
class Episode:
    """Step 0 is the reset."""

    number: int  # within its evaluation
    town: Town
    simulator: str
    success: bool
    states: EnvState  # one row for each step, where a batch has one for each world; its scene has only the ego
    others: np.ndarray  # OTHER: the road users near the ego, step after step
    bounds: np.ndarray  # where each step's begin among them, and where the last one's end
    terms: dict[str, np.ndarray]  # of the reward at each step; 0 at the reset
    critic: dict[str, np.ndarray]  # the Q value of each step's action, and its σ, if the driver has a critic
    leaderboard: LeaderboardResult | None = None  # of the same drive, carried on to the Leaderboard's endings
    images: Mapping[str, Sequence[bytes]] = dataclasses.field(default_factory=dict)  # of a server's sensors, if kept
    other_views: Sequence[Episode] = ()  # with several learning cars: the same episode, following each of the others
    light_lines: np.ndarray | None = None  # the stop line of each column of `states.scene.lights`; None for all in turn
    stored_reason: str | None = None  # why it failed, which stored `states` may not tell
    route_log: RouteLog | None = None  # in a task with scenarios
    route_split: RouteSplit | None = None  # of its town's routes, if `states` has only its own

    def kept_lights(self) -> tuple[np.ndarray, np.ndarray]:
        """The stop lines whose lights were kept, each once, and their Light at each step: (steps, lines)."""
        lights = self.states.scene.lights
        if self.light_lines is None:
            return np.arange(lights.shape[1]), lights
        lines, columns = np.unique(self.light_lines, return_index=True)
        return lines, lights[:, columns]

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        return np.add.reduce(list(self.terms.values()))

    @property
    def task(self) -> TaskConfig:
        return self.states.task

    @property
    def ending(self) -> str:
        return termination.NAMES[self.states.ending[-1]]

    @property
    def failure_reason(self) -> str | None:
        """Its `cause`, or "too_slow" or "too_fast". None for a success."""
        return None if self.success else self.stored_reason or self.task.kind.failure_reasons(self.states)[-1]

    @property
    def cause(self) -> str:
        """The ending, with `stop_sign` told apart from `red_light`."""
        ran_sign = self.states.signal_violation[-1] == Infraction.STOP_SIGN
        return "stop_sign" if self.ending == "red_light" and ran_sign else self.ending

    @property
    def outcomes(self) -> list[Outcome]:
        """Of its scenarios."""
        return self.route_log.outcomes(self.success, self.ending == "goal") if self.route_log else []

    @property
    def scenario_type(self) -> str | None:
        """That of its first scenario that failed, or else of its first."""
        if not (self.route_log and self.route_log.scenarios):
            return None
        failed = [outcome.type for outcome in self.outcomes if not outcome.success]
        return failed[0] if failed else self.route_log.scenarios[0].type

    @property
    def lateral_bound(self) -> float:
        """For a chart of the offset from the route: the task's, or all that was driven if it may change lanes, m."""
        bound = self.task.endings.max_offset
        if self.states.route_set.corridor is None:
            return bound
        return max(bound, float(np.ceil(np.abs(self.states.frenet["lateral"]).max())))

    @property
    def car(self) -> int | None:
        """Which of several learning cars it follows, from 1."""
        return int(self.states.agent_id[0]) if self.task.kind.num_agents > 1 else None

    @property
    def rank(self) -> tuple[bool, float]:
        """Sorts the worst first."""
        return self.success, self.rewards.sum()

    def at(self, step: int) -> EnvState:
        """That step in full, as a batch of one. Lights that were not kept are off."""
        rows = slice(step, step + 1)
        lights = np.full((1, len(self.town.stop_lines)), Light.OFF, np.int8)
        lights[0, slice(None) if self.light_lines is None else self.light_lines] = self.states.scene.lights[step]
        scene = Scene(self._bodies_at(step), self.states.scene.collided[rows], lights)
        for name, images in self.images.items():
            if name in RGB_CAMERAS:
                image = jpeg.decompress(images[step])
                if image is not None:
                    scene.images[name] = image[None]
            elif (planes := png.decompress(images[step])) is not None:
                scene.stored_views[name] = planes
        columns = {name: column[rows] for name, column in self.states.columns().items()}
        return EnvState(self.states.route_set, scene, self._bodies_at(max(step - PAST_STEPS, 0)), **columns)

    def _bodies_at(self, step: int) -> np.ndarray:
        others = self.others[self.bounds[step] : self.bounds[step + 1]]
        return np.concatenate([self.states.scene.bodies[step], others[BODY_FIELDS].astype(BODY)])[None]
