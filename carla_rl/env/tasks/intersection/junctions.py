"""The routes through a town's junctions, and where they conflict."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from carla_rl.env.route_set import RouteSet
from carla_rl.env.route_split import SPLITS, RouteSplit, shared_road, split_groups
from carla_rl.env.tasks.intersection.config import MAX_AGENTS, IntersectionConfig
from carla_rl.errors import CarlaRLError
from carla_rl.roads import routes
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import Town
from carla_rl.sim.scene import CAR_EXTENTS

CONFLICT_GAP = 2 * CAR_EXTENTS[1]  # routes that come this close conflict, m
YIELD_GAP = 3.2  # the expert also waits at those that come this close, where a turning car's corner may reach, m

Junction = dict[int, list[int]]
"""The numbers of the routes from each arm. Arms are numbered round the junction."""


class JunctionRoutes(RouteSet):
    """Every way through the town's junctions. Distances are metres along a route."""

    def __init__(self, task: IntersectionConfig, town: Town) -> None:
        config = task.intersection
        arm_length = config.distance + config.spread
        passages = routes.junction_routes(town, arm_length)
        self.entries = np.array([passage.inside.start for passage in passages]) * SPACING
        self.exits = np.array([passage.inside.stop for passage in passages]) * SPACING
        self.centres = np.zeros((len(passages), 2))  # x and y of each route's junction
        self.gaps = np.full((len(passages), len(passages)), np.inf)  # how close two routes from different arms come
        self.clear_at = np.zeros_like(self.gaps)  # where a car on the second route is past the first
        junctions = _group_by_arm(passages)
        for junction in junctions:
            self._measure(junction, passages)

        self._junctions_for: dict[int, list[Junction]] = {}  # by the number of cars
        for cars in range(config.min_cars, config.max_cars + 1):
            fitting = [junction for junction in junctions if len(self._conflicting_arms(junction)) >= cars]
            if fitting:
                self._junctions_for[cars] = fitting
        if not self._junctions_for:
            raise CarlaRLError(
                f"{town.name} has no junction for the task {task.name}, which needs {config.min_cars} arms of "
                f"{arm_length:g} m. Choose another town, or change the task's `intersection` settings."
            )
        super().__init__(task, [passage.route for passage in passages])

    def _measure(self, junction: Junction, passages: Sequence[routes.JunctionRoute]) -> None:
        numbers = list(itertools.chain(*junction.values()))
        inside = {number: passages[number].route.points[passages[number].inside] for number in numbers}
        self.centres[numbers] = [np.mean([line[axis][[0, -1]] for line in inside.values()]) for axis in "xy"]
        for arm, other_arm in itertools.permutations(junction, 2):
            for own, other in itertools.product(junction[arm], junction[other_arm]):
                dx = inside[own]["x"][:, None] - inside[other]["x"]
                dy = inside[own]["y"][:, None] - inside[other]["y"]
                gaps = np.hypot(dx, dy).min(0)  # for each point of the other route
                self.gaps[own, other] = gaps.min()
                near = np.flatnonzero(gaps < YIELD_GAP)
                if len(near):
                    first_clear = passages[other].inside.start + near[-1] + 1
                    self.clear_at[own, other] = first_clear * SPACING - CAR_EXTENTS[0]

    def _conflicting_arms(self, junction: Junction) -> list[int]:
        return [arm for arm, numbers in junction.items() if self.gaps[numbers].min() < CONFLICT_GAP]

    def _make_split(self, town: Town) -> RouteSplit:
        """By junction. Every split has every size, or a test would lack the most cars: a rare size is shared."""
        by_size = collections.defaultdict(list)
        for junction in self._junctions_for[min(self._junctions_for)]:
            by_size[len(self._conflicting_arms(junction))].append(list(itertools.chain(*junction.values())))
        parts = [split_groups(groups) for groups in by_size.values()]
        numbers = {split: np.sort(np.concatenate([part.routes[split] for part in parts])) for split in SPLITS}
        stretches = [self._stretches(route, town) for route in range(len(self.lengths))]
        return RouteSplit(numbers, all(part.is_apart for part in parts), shared_road(numbers, stretches))

    def for_split(self, split: str, town: Town) -> JunctionRoutes:
        restricted = cast(JunctionRoutes, super().for_split(split, town))
        in_use = set(restricted.in_use.tolist())
        restricted._junctions_for = {}
        for cars, junctions in self._junctions_for.items():
            own = [junction for junction in junctions if in_use.issuperset(itertools.chain(*junction.values()))]
            if own:
                restricted._junctions_for[cars] = own
        return restricted

    def draw_routes(self, generator: np.random.Generator, tries: int) -> np.ndarray:
        """A route for each agent, or -1. Agents go round the junction, and every route conflicts with another."""
        counts = list(self._junctions_for)
        cars = counts[generator.integers(len(counts))]
        junctions = self._junctions_for[cars]
        for _ in range(tries):
            junction = junctions[generator.integers(len(junctions))]
            arms = generator.permutation(self._conflicting_arms(junction))[:cars]
            numbers = [junction[arm][generator.integers(len(junction[arm]))] for arm in arms]
            if (self.gaps[numbers][:, numbers].min(1) < CONFLICT_GAP).all():
                break
        by_agent = np.full(MAX_AGENTS, -1)
        by_agent[(arms - arms[0]) % MAX_AGENTS] = numbers
        return by_agent


@functools.lru_cache(maxsize=8)
def junctions_for(task: IntersectionConfig, town: Town) -> JunctionRoutes:
    return JunctionRoutes(task, town)


def _group_by_arm(passages: Sequence[routes.JunctionRoute]) -> list[Junction]:
    junctions: dict[int, Junction] = collections.defaultdict(dict)
    first_yaw: dict[int, float] = {}
    for number, passage in enumerate(passages):
        yaw = passage.route.points["yaw"][passage.inside.start]
        turn = yaw - first_yaw.setdefault(passage.junction, yaw)
        arm = round(turn / (math.tau / MAX_AGENTS)) % MAX_AGENTS
        junctions[passage.junction].setdefault(arm, []).append(number)
    return list(junctions.values())
