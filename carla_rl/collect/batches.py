"""Hands out the batches that are still needed, and stores the finished ones in order."""

from __future__ import annotations

import heapq

from carla_rl.collect.progress import CollectionProgress
from carla_rl.collect.worker import Finished
from carla_rl.errors import CarlaRLError
from carla_rl.runs.datasets.chunks import decode_rows, encode_chunk, first_steps, split_episodes
from carla_rl.runs.datasets.writer import DatasetWriter

MAX_WAITING = 64  # finished batches that are held in memory behind a slow one


class Batches:
    """Batch N becomes chunk N, so the data is the same however the work was shared or interrupted."""

    def __init__(self, writer: DatasetWriter, steps: int, batch_steps: int, display: CollectionProgress) -> None:
        self._writer = writer
        self._steps = steps
        self._batch_steps = batch_steps
        self._display = display
        self._next = len(writer.index.chunks)
        self._returned: list[int] = []  # a heap of those whose workers have failed
        self._underway: dict[int, int] = {}  # the steps so far, by batch
        self._waiting: dict[int, Finished] = {}  # for an earlier one
        self._show()

    @property
    def is_done(self) -> bool:
        return self._writer.index.steps >= self._steps

    def take(self) -> int | None:
        """A batch to record, or None if those under way will be enough."""
        if self._returned:
            batch = heapq.heappop(self._returned)
        else:
            promised = sum(max(steps, self._batch_steps) for steps in self._underway.values())
            if self._finished_steps() + promised >= self._steps or len(self._waiting) >= MAX_WAITING:
                return None
            batch = self._next
            self._next += 1
        self._underway[batch] = 0
        return batch

    def put_back(self, batch: int) -> None:
        del self._underway[batch]
        heapq.heappush(self._returned, batch)

    def report(self, batch: int, steps: int) -> None:
        self._underway[batch] = steps
        self._show()

    def finish(self, batch: int, result: Finished) -> None:
        del self._underway[batch]
        self._waiting[batch] = result
        for message in result.warnings:
            self._display.warn(message)
        while not self.is_done and len(self._writer.index.chunks) in self._waiting:
            self._store(self._waiting.pop(len(self._writer.index.chunks)))
        self._show()

    def _store(self, result: Finished) -> None:
        index = self._writer.index
        for name, digest in result.towns.items():
            if index.towns.get(name, digest) != digest:
                raise CarlaRLError(f"the town {name} has changed since {self._writer.folder} began. Use a new --out.")
        chunk = result.chunk
        missing = self._steps - index.steps
        if chunk.entry.steps > missing:
            recordings = list(split_episodes(chunk, decode_rows(chunk, index)))
            chunk = encode_chunk(first_steps(recordings, missing))
        self._writer.add(
            chunk,
            complete=chunk.entry.steps >= missing,
            towns=index.towns | result.towns,
            has_costs=index.has_costs or result.has_costs,
        )

    def _finished_steps(self) -> int:
        return self._writer.index.steps + sum(result.chunk.entry.steps for result in self._waiting.values())

    def _show(self) -> None:
        self._display.show(self._finished_steps() + sum(self._underway.values()))
