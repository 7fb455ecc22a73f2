"""Records the steps of a batch of episodes, and splits them into an Episode each."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carla_rl.env.obs.sensors.base import sensor_observations
from carla_rl.env.route_set import RouteSet
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore
from carla_rl.env.state import SENSING_RANGE, EnvState
from carla_rl.evaluation.routes import events
from carla_rl.rendering import jpeg, png
from carla_rl.runs.episode import BODY_FIELDS, OTHER, Episode, light_lines
from carla_rl.sim.scene import BodyKind, Scene

MAX_MOTION = 12.0  # the furthest that anybody moves between the view's past and its present, m
MAX_PENDING = 256  # steps, after which their many small arrays are joined

Columns = dict[str, np.ndarray]


class _Rows(NamedTuple):
    """Each array has a row for each step of each world."""

    state: Columns
    scene: Columns  # with the row's `world`, `pace` and `criteria`, and the `count` of other road users that were kept
    terms: Columns
    critic: Columns


class _Part(NamedTuple):
    rows: _Rows
    others: np.ndarray  # OTHER


class EpisodeRecorder:
    """Keeps only those road users and lights that an observation or a video can show."""

    def __init__(self, core: SimulatedEnvCore) -> None:
        self._core = core
        observed = core.task.observation_builder(core.task).body_range()
        self._range = max(core.task.view.range, SENSING_RANGE, observed) + MAX_MOTION
        self._sensed = sensor_observations(core.task)
        if core.kind.num_agents > 1:  # agents observe one another at any distance
            self._range = np.inf
        self._pending: list[_Part] = []  # a step of all worlds each
        self._parts: dict[int, list[_Part]] = collections.defaultdict(list)  # by world
        self.begin()

    def begin(self) -> None:
        """Call after worlds have been reset, whose episodes were taken."""
        self._sort_by_world()
        self._light_lines = light_lines(self._core.town, self._core.state)
        self._images: dict[str, list[bytes]] = {}  # by sensor; a server has one world

    def add(self, running: np.ndarray, critic: Mapping[str, np.ndarray]) -> None:
        """Records the present step of the worlds that are `running`."""
        core = self._core
        state = core.state
        worlds = np.flatnonzero(running)
        bodies = state.scene.bodies[worlds]
        ego = bodies[:, :1].copy()
        others = bodies[:, 1:]
        distances = np.hypot(others["x"] - ego["x"], others["y"] - ego["y"])
        near = (others["kind"] != BodyKind.NONE) & (distances < self._range)

        kept = np.empty(near.sum(), OTHER)
        kept[BODY_FIELDS] = others[near]
        kept["slot"] = np.nonzero(near)[1] + 1

        scene = {
            "world": worlds,
            "pace": state.pace[worlds],
            "criteria": state.criteria[worlds],
            "count": near.sum(1),
            "ego": ego,
            "collided": state.scene.collided[worlds],
            "lights": state.scene.lights[worlds[:, None], self._light_lines[worlds]],
        }
        if core.scenarios:
            scene |= events.observe(core.scenarios.engine, worlds)
        rows = _Rows(_select(state.columns(), worlds), scene, _select(core.terms, worlds), _select(critic, worlds))
        self._pending.append(_Part(rows, kept))
        if len(self._pending) >= MAX_PENDING:
            self._sort_by_world()
        if len(worlds):
            for name, images in state.scene.images.items():
                self._images.setdefault(name, []).append(jpeg.compress(images[0]))
            for observation in self._sensed:
                if observation.settings_table in state.scene.readings:
                    planes = observation.images(core.town, state)[0]
                    self._images.setdefault(observation.settings_table, []).append(png.compress(planes))

    def _sort_by_world(self) -> None:
        if not self._pending:
            return
        everything, others = _join(self._pending)
        self._pending = []
        world_of_row = everything.scene["world"]
        world_of_other = np.repeat(world_of_row, everything.scene["count"])
        for world in np.unique(world_of_row).tolist():
            rows = np.flatnonzero(world_of_row == world)
            own = _Rows(*(_select(group, rows) for group in everything))
            own.scene["lights"] = own.scene["lights"][:, : len(self._own_lines(world))]
            self._parts[world].append(_Part(own, others[world_of_other == world]))

    def _own_lines(self, world: int) -> np.ndarray:
        """Without the repeats that fill its row, whose number depends on the other worlds' routes."""
        lines = self._light_lines[world]
        return lines[: len(np.unique(lines))]

    def episodes(self, numbers: Sequence[int]) -> Iterator[Episode]:
        """Those of the first worlds, under these numbers."""
        route_set = self._core.route_set
        for world, number in enumerate(numbers):
            yield self.take(world, number, route_set)[0]

    def take(self, world: int, number: int, route_set: RouteSet) -> tuple[Episode, Columns]:
        """Forgets a world's steps. Returns its episode, and all that was recorded of its scenes."""
        core = self._core
        self._sort_by_world()
        own, others = _join(self._parts.pop(world))
        scene = Scene(own.scene["ego"], own.scene["collided"], own.scene["lights"])
        verdicts = {name: own.scene[name] for name in ("pace", "criteria")}
        states = EnvState(route_set, scene, scene.bodies, **own.state, **verdicts)
        episode = Episode(
            number=number,
            town=core.town,
            simulator=core.simulator.name,
            success=bool(core.kind.succeeded(states)[-1]),
            states=states,
            others=others,
            bounds=np.append(0, own.scene["count"].cumsum()),
            terms=own.terms,
            critic=own.critic,
            images=self._images,
            light_lines=self._own_lines(world),
        )
        return episode, own.scene


def _select(columns: Mapping[str, np.ndarray], rows: np.ndarray) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def _join(parts: Sequence[_Part]) -> _Part:
    groups = zip(*(part.rows for part in parts), strict=True)
    return _Part(_Rows(*map(_concatenate, groups)), np.concatenate([part.others for part in parts]))


def _concatenate(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
