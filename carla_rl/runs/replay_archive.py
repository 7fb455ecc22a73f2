"""Replay on disk. Each checkpoint adds only the rows written since the last, so its cost does not grow with replay."""

from __future__ import annotations

import itertools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from carla_rl.agents.replay.buffer import ReplayBuffer, Rows, Shard, transition_bytes
from carla_rl.files import atomic

DAMAGE = (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged zip file can raise."""

SEGMENT_BYTES = 64 << 20  # before compression

Index = list[dict[str, Any]]
"""For each shard: `worlds`, `head`, `steps`, and `segments`, a list of [file name, first row, end row]."""


class ReplayArchive:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[int, list[list[Any]]] = {}  # by shard

    def save(self, replay: ReplayBuffer, number: int, with_rows: bool) -> Index:
        index = []
        for i, shard in enumerate(replay.shards):
            head = shard.head
            steps = shard.steps
            segments = [segment for segment in self._written.get(i, []) if segment[2] > shard.oldest]
            stride = max(SEGMENT_BYTES // (shard.worlds * transition_bytes(shard.space_spec)), 2)
            start = max(segments[-1][2] if segments else 0, shard.oldest)
            for wanted in range(start, head, stride) if with_rows else ():
                end = min(wanted + stride, head)
                first, rows = shard.read(wanted, end)
                if first < end:
                    segments.append([f"{number:06d}-{i}-{first}.npz", first, end])
                    _write(self._folder / segments[-1][0], rows)
            self._written[i] = segments
            index.append({"worlds": shard.worlds, "head": head, "steps": steps, "segments": segments})
        return index

    def load(self, replay: ReplayBuffer, index: Index, warn: Callable[[str], None]) -> bool:
        """Fills an empty replay. Returns whether it is exactly as it was saved."""
        if [shard.worlds for shard in replay.shards] != [stored["worlds"] for stored in index]:
            self._deal_out(replay, index, warn)
            return False
        exact = True
        for i, (shard, stored) in enumerate(zip(replay.shards, index, strict=True)):
            shard.begin_at(stored["segments"][0][1] if stored["segments"] else stored["head"])
            self._written[i] = []
            for segment, rows in self._read(stored["segments"], warn):
                if segment[1] != shard.head:  # rows are missing, so nothing leads into these
                    rows["linked"][0] = False
                    exact = False
                else:
                    self._written[i].append(segment)
                shard.extend(rows)
            exact &= bool(stored["segments"]) and shard.head == stored["head"]
            shard.recount(stored["steps"])
        if not exact:
            self._written.clear()  # rows may have new numbers, so all are written afresh
        return exact

    def _deal_out(self, replay: ReplayBuffer, index: Index, warn: Callable[[str], None]) -> None:
        """For a run resumed with other numbers of actors or worlds. Each cut in a stream costs one transition."""
        oldest_first = sorted(segment for stored in index for segment in stored["segments"])
        for (_, rows), shard in zip(self._read(oldest_first, warn), itertools.cycle(replay.shards)):
            shard.extend(_regroup(rows, shard))
        for shard in replay.shards:
            shard.recount(0)
        replay.shards[0].recount(sum(stored["steps"] for stored in index))

    def _read(self, segments: list[list[Any]], warn: Callable[[str], None]) -> Iterator[tuple[list[Any], Rows]]:
        for segment in segments:
            path = self._folder / Path(segment[0]).name
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                    rows = dict(stored)
            except DAMAGE:
                warn(f"{path} is missing or damaged; going on without its transitions.")
            else:
                yield segment, rows

    def prune(self, indexes: list[Index]) -> None:
        needed = {segment[0] for index in indexes for stored in index for segment in stored["segments"]}
        for path in self._folder.glob("*.npz"):
            if path.name not in needed:
                path.unlink()


def _write(path: Path, rows: Rows) -> None:
    # np.savez_compressed has no quick compression level.
    with atomic(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for name, column in rows.items():
            with file.open(f"{name}.npy", "w") as member:
                np.save(member, column)


def _regroup(rows: Rows, shard: Shard) -> Rows:
    """Lays the worlds' streams end to end and cuts them into as many as the shard has. Agents stay together."""
    rows["linked"][0] = False
    agents = shard.space_spec.agents
    length = -(-rows["linked"].size // shard.worlds)
    regrouped = {}
    for name, column in rows.items():
        cell = (agents, *column.shape[2:])
        stream = np.zeros((length * shard.worlds // agents, *cell), column.dtype)  # the padding is not linked
        stream[: rows["linked"].size // agents] = (
            column.reshape(len(column), -1, *cell).swapaxes(0, 1).reshape(-1, *cell)
        )
        regrouped[name] = stream.reshape(-1, length, *cell).swapaxes(0, 1).reshape(length, shard.worlds, *cell[1:])
    regrouped["linked"][0] = False
    return regrouped
