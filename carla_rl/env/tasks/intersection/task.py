"""A task with a [intersection]: several learning cars at a junction without lights. Each is a row of the batch.

A car that has arrived is driven on by a script until the others have. A failure ends the episode for all.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

import numpy as np

from carla_rl.env import termination
from carla_rl.env.config.task import MAX_AGENTS, IntersectionConfig, TaskConfig
from carla_rl.env.core import EnvCore
from carla_rl.env.expert import follow_route
from carla_rl.env.route_set import BRAKING, RouteSet
from carla_rl.errors import CarlaRLError
from carla_rl.roads import routes
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Town
from carla_rl.sim.scene import CAR_EXTENTS, Kind

TOUCHING = 2 * CAR_EXTENTS[1]  # ways that come this close conflict
GRAZING = 3.2  # and the expert also waits at those that come this close, where a turning car's corner may reach
SLOWEST_START = 0.75  # as a share of the target
HOLD_BACK = 4.0  # how far before the junction the expert waits, m
PULL_UP, QUEUE_GAP = routes.RUN_OUT - 8, 8.0  # where past its goal the first car to arrive stops, and the next behind


class Junctions(RouteSet):
    """Every way through the town's junctions, sorted by arm."""

    def __init__(self, task: TaskConfig, rules: IntersectionConfig, town: Town) -> None:
        found = routes.passages(town, rules.distance + rules.spread)
        by_junction: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
        north: dict[int, float] = {}
        for number, passage in enumerate(found):
            yaw = passage.route.points["yaw"][passage.inside.start]
            arm = round((yaw - north.setdefault(passage.junction, yaw)) / (math.tau / MAX_AGENTS)) % MAX_AGENTS
            by_junction[passage.junction].setdefault(arm, []).append(number)
        self.gaps = np.full((len(found), len(found)), np.inf)  # how close two ways from different arms come
        self.clears = np.zeros_like(self.gaps)  # how far along the second way a car on it is past the first, m
        lines = [each.route.points[each.inside] for each in found]
        self.middles = np.zeros((len(found), 2))
        for arms in by_junction.values():
            ways = [way for own in arms.values() for way in own]
            self.middles[ways] = [np.mean([lines[way][axis][[0, -1]] for way in ways]) for axis in "xy"]
            for arm, own in arms.items():
                for a, b in ((a, b) for a in own for other in arms.keys() - {arm} for b in arms[other]):
                    apart = np.hypot(*(lines[a][axis][:, None] - lines[b][axis] for axis in "xy")).min(0)
                    self.gaps[a, b] = apart.min()
                    if len(near := np.flatnonzero(apart < GRAZING)):
                        self.clears[a, b] = (found[b].inside.start + near[-1] + 1) * SPACING - CAR_EXTENTS[0]
        self._junctions = {
            count: fitting
            for count in range(rules.min_cars, rules.max_cars + 1)
            if (fitting := [arms for arms in by_junction.values() if len(self._busy(arms)) >= count])
        }
        if not self._junctions:
            raise CarlaRLError(
                f"{town.name} has no junction for the task {task.name}, which needs {rules.min_cars} arms of "
                f"{rules.distance + rules.spread:g} m. Choose another town, or change the task's `intersection` settings."
            )
        super().__init__(task, [each.route for each in found])
        self.entries = np.array([each.inside.start for each in found]) * SPACING
        self.exits = np.array([each.inside.stop for each in found]) * SPACING

    def _busy(self, arms: dict[int, list[int]]) -> list[int]:
        """The arms with a way that conflicts with another."""
        return [arm for arm, ways in arms.items() if self.gaps[ways].min() < TOUCHING]

    def draw_party(self, generator: np.random.Generator, tries: int) -> np.ndarray:
        """A route for each seat, or -1. Seats go round the junction, and every route conflicts with another."""
        count = list(self._junctions)[generator.integers(len(self._junctions))]
        for _ in range(tries):
            arms = self._junctions[count][generator.integers(len(self._junctions[count]))]
            taken = generator.permutation(self._busy(arms))[:count]
            ways = [arms[arm][generator.integers(len(arms[arm]))] for arm in taken]
            if (self.gaps[ways][:, ways].min(1) < TOUCHING).all():
                break
        party = np.full(MAX_AGENTS, -1)
        party[(taken - taken[0]) % MAX_AGENTS] = ways
        return party


class Gathering(EnvCore):
    route_set: Junctions

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def route_set_in(task: TaskConfig, town: Town) -> RouteSet:
        assert task.intersection is not None
        return Junctions(task, task.intersection, town)

    def _draw(self, worlds: np.ndarray, generators: Sequence[np.random.Generator]) -> np.ndarray:
        route_set = self.route_set
        rules = self.task.intersection
        leading = [generators[world] for world in worlds[::MAX_AGENTS]]
        assert rules is not None
        parties = np.array([route_set.draw_party(each, self.task.spawn.max_tries) for each in leading])
        draws = np.concatenate([each.random((MAX_AGENTS, 4)) for each in leading])
        route = np.where(parties < 0, parties[:, :1], parties).ravel()
        taken = parties.ravel() >= 0
        metres = (
            (route_set.entries + route_set.exits)[route] / 2 - rules.distance + (2 * draws[:, 0] - 1) * rules.spread
        )
        draws[:, 3] = SLOWEST_START + (1 - SLOWEST_START) * draws[:, 3]
        metres = metres.clip(0, route_set.entries[route] - 2 * HOLD_BACK)  # a wide junction's middle is far inside
        self.state.frenet[worlds], starts = route_set.starts_at(route, metres.clip(0), draws[:, 1:])
        self.state.agent_id[worlds] = (worlds % MAX_AGENTS + 1) * taken
        starts["kind"] = np.where(taken, Kind.VEHICLE, Kind.NONE)
        self.state.junction_centre[worlds] = route_set.middles[route]
        return starts[:, None]

    def reset(self, worlds: np.ndarray, generators: Sequence[np.random.Generator]) -> None:
        super().reset(worlds, generators)
        self.state.ending[worlds[self.state.agent_id[worlds] == 0]] = termination.HALTED

    def over(self) -> np.ndarray:
        return np.flatnonzero(np.repeat(self.state.ending.reshape(-1, MAX_AGENTS).all(1), MAX_AGENTS))

    def step(self, actions: np.ndarray) -> None:
        resting = self.state.ending > 0
        super().step(np.where(resting[:, None], follow_route(self.state), actions))
        self.state.agent_id[resting] = 0
        self.terms = {name: np.where(resting, 0.0, term) for name, term in self.terms.items()}

    def _decide(self) -> None:
        state = self.state
        earlier = self.state.ending.copy()
        super()._decide()
        np.copyto(state.ending, earlier, where=earlier > 0)
        spoilt = np.repeat(termination.failed(state).reshape(-1, MAX_AGENTS).any(1), MAX_AGENTS)
        state.ending[spoilt & (state.ending == 0)] = termination.HALTED

    def _sense(self, reset: np.ndarray | None = None) -> None:
        """`limit` is for the expert alone, whose cars take turns by seat. Learners must agree among themselves."""
        super()._sense(reset)
        route_set = self.route_set
        frenet = self.state.frenet.reshape(-1, MAX_AGENTS)
        route = np.searchsorted(route_set.bounds, frenet["first"])
        there = self.state.scene.ego["kind"].reshape(-1, MAX_AGENTS) != Kind.NONE
        in_the_way = there[:, None] & (frenet["s"][:, None] < route_set.clears[route[:, :, None], route[:, None]])
        waits = (in_the_way & np.tri(MAX_AGENTS, k=-1, dtype=bool)).any(2)
        past = np.where(there, frenet["s"] - frenet["goal"], -np.inf)
        queue = PULL_UP - QUEUE_GAP * (past[:, None] > past[:, :, None]).sum(2) + frenet["goal"]
        stop = np.where(waits, route_set.entries[route] - HOLD_BACK, queue)
        self.state.limit[:] = np.sqrt(2 * BRAKING * np.maximum(stop - frenet["s"], 0)).ravel()
