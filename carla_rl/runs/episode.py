"""Whole episodes: driving them with fixed seeds, and what is kept of each."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from carla_rl.env import termination
from carla_rl.env.state import PAST_STEPS, EnvState, Infraction
from carla_rl.rendering import jpeg
from carla_rl.roads.town import Town
from carla_rl.sim.scene import BODY, Scene

_FIELDS = list(BODY.names or ())
OTHER = np.dtype([(name, {"kind": "i1", "x": "f8", "y": "f8"}.get(name, "f4")) for name in _FIELDS] + [("slot", "i2")])
"""A BODY in less room, and its slot in the scene."""


@dataclasses.dataclass(frozen=True)
class Episode:
    number: int  # within its evaluation
    town: Town
    simulator: str
    success: bool
    states: EnvState  # one row for each moment from the reset to the end, where a batch has one for each world
    others: np.ndarray  # OTHER: the road users near the ego, moment after moment; `states` has only the ego
    bounds: np.ndarray  # where each moment's begin among them, and the last one's end
    terms: dict[str, np.ndarray]  # of the reward, for each moment; 0 at the reset
    critic: dict[str, np.ndarray]  # what the driver's critic thought of each moment's action, if it has one
    leaderboard: LeaderboardResult | None = None  # of the same drive, carried on to the Leaderboard's endings
    images: Mapping[str, Sequence[bytes]] = dataclasses.field(default_factory=dict)  # of a server's cameras, if kept

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        return np.add.reduce(list(self.terms.values()))

    def at(self, moment: int) -> EnvState:
        """That moment in full, as a batch of one."""

        def bodies(index: int) -> np.ndarray:
            others = self.others[self.bounds[index] : self.bounds[index + 1]][_FIELDS].astype(BODY)
            return np.concatenate([self.states.scene.bodies[index], others])[None]

        rows = slice(moment, moment + 1)
        scene = self.states.scene
        now = Scene(bodies(moment), scene.collided[rows], scene.lights[rows])
        for name, images in self.images.items():
            if (picture := jpeg.expand(images[moment])) is not None:
                now.pictures[name] = picture[None]
        columns = {name: column[rows] for name, column in self.states.columns().items()}
        return EnvState(self.states.route_set, now, bodies(max(moment - PAST_STEPS, 0)), **columns)

    @property
    def ending(self) -> str:
        return termination.NAMES[self.states.ending[-1]]

    @property
    def rank(self) -> tuple[bool, float]:
        """Sorts the worst first."""
        return self.success, self.rewards.sum()


@dataclasses.dataclass(frozen=True)
class LeaderboardResult:
    version: str
    score: float
    completion: float
    ending: str
    counts: dict[Infraction, int]
    slowness: float  # the sum, over the parts of the route, of the share of the traffic's speed that it lacked
    outside: float  # the share of the route driven outside its lane
