"""A task with a [meeting]: several learning cars at a junction without lights. Each is a row of the batch.

A car that has arrived is driven on by a script until the others have. A failure ends the episode for all.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence

import numpy as np

from carla_rl.env import termination as endings
from carla_rl.env.config.task import SEATS, Meeting, Task
from carla_rl.env.core import Driving
from carla_rl.env.expert import follow_route
from carla_rl.env.route_set import BRAKING, Course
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


class Junctions(Course):
    """Every way through the town's junctions, sorted by arm."""

    def __init__(self, task: Task, rules: Meeting, town: Town) -> None:
        found = routes.passages(town, rules.distance + rules.spread)
        by_junction: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
        north: dict[int, float] = {}
        for number, passage in enumerate(found):
            yaw = passage.route.points["yaw"][passage.inside.start]
            arm = round((yaw - north.setdefault(passage.junction, yaw)) / (math.tau / SEATS)) % SEATS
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
            for count in range(rules.fewest, rules.most + 1)
            if (fitting := [arms for arms in by_junction.values() if len(self._busy(arms)) >= count])
        }
        if not self._junctions:
            raise CarlaRLError(
                f"{town.name} has no junction for the task {task.name}, which needs {rules.fewest} arms of "
                f"{rules.distance + rules.spread:g} m. Choose another town, or change the task's `meeting` settings."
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
        party = np.full(SEATS, -1)
        party[(taken - taken[0]) % SEATS] = ways
        return party


class Gathering(Driving):
    course: Junctions

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def course_in(task: Task, town: Town) -> Course:
        assert task.meeting is not None
        return Junctions(task, task.meeting, town)

    def _draw(self, worlds: np.ndarray, generators: Sequence[np.random.Generator]) -> np.ndarray:
        course, rules, leading = self.course, self.task.meeting, [generators[world] for world in worlds[::SEATS]]
        assert rules is not None
        parties = np.array([course.draw_party(each, self.task.spawn.max_tries) for each in leading])
        draws = np.concatenate([each.random((SEATS, 4)) for each in leading])
        route, taken = np.where(parties < 0, parties[:, :1], parties).ravel(), parties.ravel() >= 0
        metres = (course.entries + course.exits)[route] / 2 - rules.distance + (2 * draws[:, 0] - 1) * rules.spread
        draws[:, 3] = SLOWEST_START + (1 - SLOWEST_START) * draws[:, 3]
        metres = metres.clip(0, course.entries[route] - 2 * HOLD_BACK)  # a wide junction's middle is far inside
        self.now.places[worlds], starts = course.starts_at(route, metres.clip(0), draws[:, 1:])
        self.now.seat[worlds], starts["kind"] = (worlds % SEATS + 1) * taken, np.where(taken, Kind.VEHICLE, Kind.NONE)
        self.now.middle[worlds] = course.middles[route]
        return starts[:, None]

    def reset(self, worlds: np.ndarray, generators: Sequence[np.random.Generator]) -> None:
        super().reset(worlds, generators)
        self.now.ending[worlds[self.now.seat[worlds] == 0]] = endings.HALTED

    def over(self) -> np.ndarray:
        return np.flatnonzero(np.repeat(self.now.ending.reshape(-1, SEATS).all(1), SEATS))

    def step(self, actions: np.ndarray) -> None:
        resting = self.now.ending > 0
        super().step(np.where(resting[:, None], follow_route(self.now), actions))
        self.now.seat[resting] = 0
        self.terms = {name: np.where(resting, 0.0, term) for name, term in self.terms.items()}

    def _decide(self) -> None:
        now, earlier = self.now, self.now.ending.copy()
        super()._decide()
        np.copyto(now.ending, earlier, where=earlier > 0)
        spoilt = np.repeat(endings.failed(now).reshape(-1, SEATS).any(1), SEATS)
        now.ending[spoilt & (now.ending == 0)] = endings.HALTED

    def _sense(self, reset: np.ndarray | None = None) -> None:
        """`limit` is for the expert alone, whose cars take turns by seat. Learners must agree among themselves."""
        super()._sense(reset)
        course, places = self.course, self.now.places.reshape(-1, SEATS)
        route = np.searchsorted(course.bounds, places["first"])
        there = self.now.scene.ego["kind"].reshape(-1, SEATS) != Kind.NONE
        in_the_way = there[:, None] & (places["s"][:, None] < course.clears[route[:, :, None], route[:, None]])
        waits = (in_the_way & np.tri(SEATS, k=-1, dtype=bool)).any(2)
        past = np.where(there, places["s"] - places["goal"], -np.inf)
        queue = PULL_UP - QUEUE_GAP * (past[:, None] > past[:, :, None]).sum(2) + places["goal"]
        stop = np.where(waits, course.entries[route] - HOLD_BACK, queue)
        self.now.limit[:] = np.sqrt(2 * BRAKING * np.maximum(stop - places["s"], 0)).ravel()
