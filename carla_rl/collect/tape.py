"""Holds the steps of the episodes that are under way."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from carla_rl.agents.spaces import Packed
from carla_rl.runs.datasets.chunks import EpisodeInfo, Recording, stored_dtypes
from carla_rl.runs.datasets.index import Header


class Tape:
    """Each world's rows are appended to one buffer of records, which costs one copy a step."""

    def __init__(self, header: Header, worlds: int) -> None:
        self._dtypes = stored_dtypes(header)
        self._cell = np.dtype(list(self._dtypes.items()))
        self._agents = header.space_spec.agents
        self._buffers = [bytearray() for _ in range(worlds)]

    def append(self, worlds: Iterable[int], observation: Packed, **step: Any) -> None:
        """Adds a row to these worlds, from arrays for all agents of all worlds. A first row has only an observation."""
        cells = np.zeros(len(self._buffers) * self._agents, self._cell)
        with np.errstate(over="ignore"):  # an infinite value is refused when the chunk is made
            for name, values in step.items():
                if name in self._dtypes:
                    cells[name] = values
        if "linked" in step and not cells["linked"].all():
            cells[~cells["linked"]] = 0
        for name, values in observation.items():
            cells[f"obs.{name}"] = values
        by_world = cells.view(np.uint8).reshape(len(self._buffers), -1)
        for world in worlds:
            self._buffers[world] += by_world[world].data

    def take(self, world: int, info: EpisodeInfo) -> Recording:
        """Ends that world's episode."""
        cells = np.frombuffer(self._buffers[world], self._cell).reshape(-1, self._agents)
        self._buffers[world] = bytearray()
        return Recording({name: cells[name] for name in self._dtypes}, info)
