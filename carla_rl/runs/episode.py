"""A recorded episode: all that its metrics, its video and the review page need."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from carla_rl.env import termination
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.state import PAST_STEPS, EnvState, Infraction
from carla_rl.rendering import jpeg
from carla_rl.roads.town import Town
from carla_rl.sim.scene import BODY, Scene

BODY_FIELDS = list(BODY.names or ())
_WIDER_OR_NARROWER = {"x": "f8", "y": "f8", "kind": "i1"}
OTHER = np.dtype([(name, _WIDER_OR_NARROWER.get(name, "f4")) for name in BODY_FIELDS] + [("slot", "i2")])
"""Another road user's BODY in less room, and its slot in the scene."""


@dataclasses.dataclass(frozen=True)
class LeaderboardResult:
    """One drive under the rules of a version of the CARLA Leaderboard."""

    version: str
    score: float
    completion: float
    ending: str
    counts: dict[Infraction, int]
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
    images: Mapping[str, Sequence[bytes]] = dataclasses.field(default_factory=dict)  # of a server's cameras, if kept
    other_views: Sequence[Episode] = ()  # with several learning cars: the same episode, following each of the others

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
    def cause(self) -> str:
        """The ending, with `stop_sign` told apart from `red_light`."""
        ran_sign = self.states.signal_violation[-1] == Infraction.STOP_SIGN
        return "stop_sign" if self.ending == "red_light" and ran_sign else self.ending

    @property
    def car(self) -> int | None:
        """Which of several learning cars it follows, from 1."""
        return int(self.states.agent_id[0]) if self.task.kind.num_agents > 1 else None

    @property
    def rank(self) -> tuple[bool, float]:
        """Sorts the worst first."""
        return self.success, self.rewards.sum()

    def at(self, step: int) -> EnvState:
        """That step in full, as a batch of one."""
        rows = slice(step, step + 1)
        scene = Scene(self._bodies_at(step), self.states.scene.collided[rows], self.states.scene.lights[rows])
        for name, images in self.images.items():
            image = jpeg.decompress(images[step])
            if image is not None:
                scene.images[name] = image[None]
        columns = {name: column[rows] for name, column in self.states.columns().items()}
        return EnvState(self.states.route_set, scene, self._bodies_at(max(step - PAST_STEPS, 0)), **columns)

    def _bodies_at(self, step: int) -> np.ndarray:
        others = self.others[self.bounds[step] : self.bounds[step + 1]]
        return np.concatenate([self.states.scene.bodies[step], others[BODY_FIELDS].astype(BODY)])[None]
