"""Records the steps of a batch of episodes, and splits them into an Episode each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.env.simulation.simulated_core import SimulatedEnvCore
from carla_rl.env.state import SENSING_RANGE, EnvState
from carla_rl.rendering import jpeg
from carla_rl.runs.episode import BODY_FIELDS, OTHER, Episode
from carla_rl.sim.scene import BodyKind, Scene

MAX_MOTION = 12.0  # the furthest that anybody moves between the view's past and its present, m

Columns = dict[str, np.ndarray]


class _Rows(NamedTuple):
    """Each array has a row for each step of each world."""

    state: Columns
    scene: Columns  # with the row's `world`, and the `count` of other road users that were kept
    terms: Columns
    critic: Columns


class EpisodeRecorder:
    """Keeps only those road users that an observation or a video can show."""

    def __init__(self, core: SimulatedEnvCore) -> None:
        self._core = core
        self._range = max(core.task.view.range, SENSING_RANGE) + MAX_MOTION
        if core.kind.num_agents > 1:  # agents observe one another at any distance
            self._range = np.inf
        self._steps: list[_Rows] = []
        self._others: list[np.ndarray] = []
        self._images: dict[str, list[bytes]] = {}  # by camera; a server has one world

    def add(self, running: np.ndarray, critic: Mapping[str, np.ndarray]) -> None:
        """Records the present step of the worlds that are `running`."""
        state = self._core.state
        worlds = np.flatnonzero(running)
        bodies = state.scene.bodies[worlds]
        ego = bodies[:, :1].copy()
        others = bodies[:, 1:]
        distances = np.hypot(others["x"] - ego["x"], others["y"] - ego["y"])
        near = (others["kind"] != BodyKind.NONE) & (distances < self._range)

        kept = np.empty(near.sum(), OTHER)
        kept[BODY_FIELDS] = others[near]
        kept["slot"] = np.nonzero(near)[1] + 1
        self._others.append(kept)

        scene = {
            "world": worlds,
            "count": near.sum(1),
            "ego": ego,
            "collided": state.scene.collided[worlds],
            "lights": state.scene.lights[worlds],
        }
        columns = _select(state.columns(), worlds)
        self._steps.append(_Rows(columns, scene, _select(self._core.terms, worlds), _select(critic, worlds)))
        if len(worlds):
            for name, images in state.scene.images.items():
                self._images.setdefault(name, []).append(jpeg.compress(images[0]))

    def episodes(self, numbers: Sequence[int]) -> Iterator[Episode]:
        """Those of the first worlds, under these numbers."""
        core = self._core
        everything = _Rows(*(_concatenate(group) for group in zip(*self._steps, strict=True)))
        others = np.concatenate(self._others)
        world_of_other = np.repeat(everything.scene["world"], everything.scene["count"])
        for world, number in enumerate(numbers):
            rows = np.flatnonzero(everything.scene["world"] == world)
            own = _Rows(*(_select(group, rows) for group in everything))
            scene = Scene(own.scene["ego"], own.scene["collided"], own.scene["lights"])
            states = EnvState(core.route_set, scene, scene.bodies, **own.state)
            yield Episode(
                number=number,
                town=core.town,
                simulator=core.simulator.name,
                success=bool(core.kind.succeeded(states)[-1]),
                states=states,
                others=others[world_of_other == world],
                bounds=np.append(0, own.scene["count"].cumsum()),
                terms=own.terms,
                critic=own.critic,
                images=self._images,
            )


def _select(columns: Mapping[str, np.ndarray], rows: np.ndarray) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def _concatenate(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
