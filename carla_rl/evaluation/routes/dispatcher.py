"""Decides which worker drives what."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable

from carla_rl.evaluation.routes.plan import Planned

MAX_WORLDS = 12  # of one worker; more would save little, and cost more while its last route is driven
MAX_METRES = 25_000.0  # of the routes that one worker drives at once, whose steps it holds in memory


class Dispatcher:
    """A worker stays in a town while that has routes left, and gets the longest first, so its worlds end together."""

    def __init__(self, drives: Iterable[Planned], workers: int, max_worlds: int = MAX_WORLDS) -> None:
        self._workers = workers
        self._max_worlds = max_worlds
        self._waiting: dict[int, list[Planned]] = collections.defaultdict(list)  # by town, the longest last
        self._towns: dict[int, int] = {}  # by worker
        self.put_back(drives)

    def put_back(self, drives: Iterable[Planned]) -> None:
        for drive in drives:
            self._waiting[drive.town].append(drive)
        for waiting in self._waiting.values():
            waiting.sort(key=lambda drive: (drive.metres, -drive.number))

    def first_batch(self, worker: int) -> list[Planned]:
        """A drive for each world of a new environment, in the town with the most work for each worker there."""
        sharing = self._workers if worker in self._towns else self._workers - len(self._towns)
        self._towns.pop(worker, None)
        crowds = collections.Counter(self._towns.values())
        work = {town: sum(drive.metres for drive in own) for town, own in self._waiting.items() if own}
        if not work:
            return []
        town = max(work, key=lambda town: work[town] / (1 + crowds[town]))
        self._towns[worker] = town
        waiting = self._waiting[town]
        fair_share = math.ceil(sum(map(len, self._waiting.values())) / sharing)
        affordable = max(int(MAX_METRES // waiting[-1].metres), 1)
        return [waiting.pop() for _ in range(min(self._max_worlds, fair_share, affordable, len(waiting)))]

    def next_drive(self, worker: int) -> Planned | None:
        """For a free world of the worker's environment."""
        waiting = self._waiting[self._towns[worker]]
        return waiting.pop() if waiting else None
