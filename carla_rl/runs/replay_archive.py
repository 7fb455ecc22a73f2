"""The replay buffer on disk, as segments: .npz files of consecutive rows of one shard.

Each checkpoint adds only the rows written since the last, so its cost does not grow with the buffer.
"""

from __future__ import annotations

import itertools
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from carla_rl.agents.replay.buffer import ReplayBuffer, Rows, Shard, transition_bytes
from carla_rl.files import atomic

READ_ERRORS = (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged zip file can raise."""

SEGMENT_BYTES = 64 << 20  # before compression

Index = list[dict[str, Any]]
"""For each shard: `worlds`, `head`, `steps`, and `segments`, a list of [file name, first row, end row]."""


class Segment(NamedTuple):
    """Stored in an index as a JSON list, in this order."""

    file_name: str
    first_row: int
    end_row: int


class ReplayBufferStore:
    """Saves and loads a replay buffer in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saved: dict[int, list[Segment]] = {}  # by shard

    def save(self, replay: ReplayBuffer, checkpoint_number: int, with_rows: bool) -> Index:
        """Writes the new rows, if `with_rows`. Returns the index that `load` needs."""
        index = []
        for i, shard in enumerate(replay.shards):
            head = shard.head
            steps = shard.steps
            segments = [segment for segment in self._saved.get(i, []) if segment.end_row > shard.oldest]
            if not all((self._folder / segment.file_name).exists() for segment in segments):
                segments = []  # somebody has deleted them, so their rows are written again
            if with_rows:
                saved_until = segments[-1].end_row if segments else 0
                start = max(saved_until, shard.oldest)
                segments += self._write_segments(shard, start, head, f"{checkpoint_number:06d}-{i}")
            self._saved[i] = segments
            entries = [list(segment) for segment in segments]
            index.append({"worlds": shard.worlds, "head": head, "steps": steps, "segments": entries})
        return index

    def _write_segments(self, shard: Shard, start: int, stop: int, name_prefix: str) -> list[Segment]:
        row_bytes = shard.worlds * transition_bytes(shard.space_spec)
        rows_per_segment = max(SEGMENT_BYTES // row_bytes, 2)
        segments = []
        for segment_start in range(start, stop, rows_per_segment):
            end_row = min(segment_start + rows_per_segment, stop)
            first_row, rows = shard.read(segment_start, end_row)
            if first_row < end_row:  # otherwise the actor has overwritten them all meanwhile
                segment = Segment(f"{name_prefix}-{first_row}.npz", first_row, end_row)
                _write_npz(self._folder / segment.file_name, rows)
                segments.append(segment)
        return segments

    def load(self, replay: ReplayBuffer, index: Index, warn: Callable[[str], None]) -> bool:
        """Fills an empty replay buffer. Returns whether it is exactly as it was saved."""
        if [shard.worlds for shard in replay.shards] != [stored["worlds"] for stored in index]:
            self._load_resharded(replay, index, warn)
            return False
        exact = True
        for i, (shard, stored) in enumerate(zip(replay.shards, index, strict=True)):
            segments = _segments_in([stored])
            shard.begin_at(segments[0].first_row if segments else stored["head"])
            self._saved[i] = []
            for segment, rows in self._read_segments(segments, warn):
                if segment.first_row == shard.head:
                    self._saved[i].append(segment)
                else:  # rows are missing, so nothing leads into these
                    rows["linked"][0] = False
                    exact = False
                shard.extend(rows)
            if not segments or shard.head != stored["head"]:
                exact = False
            shard.set_steps(stored["steps"])
        if not exact:
            self._saved.clear()  # rows may have new numbers, so all are written again
        return exact

    def _load_resharded(self, replay: ReplayBuffer, index: Index, warn: Callable[[str], None]) -> None:
        """For a run resumed with other numbers of actors or worlds. Each cut in a stream costs one transition."""
        oldest_first = sorted(_segments_in(index))
        shards = itertools.cycle(replay.shards)
        for _, rows in self._read_segments(oldest_first, warn):
            shard = next(shards)
            shard.extend(_regroup(rows, shard))
        for shard in replay.shards:
            shard.set_steps(0)
        replay.shards[0].set_steps(sum(stored["steps"] for stored in index))

    def _read_segments(self, segments: list[Segment], warn: Callable[[str], None]) -> Iterator[tuple[Segment, Rows]]:
        """Skips those that are missing or damaged, with a warning."""
        for segment in segments:
            path = self._folder / Path(segment.file_name).name
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                    rows = dict(stored)
            except READ_ERRORS:
                warn(f"{path} is missing or damaged; going on without its transitions.")
            else:
                yield segment, rows

    def prune(self, indexes: list[Index]) -> None:
        """Deletes the segments that none of these indexes names."""
        needed = {segment.file_name for index in indexes for segment in _segments_in(index)}
        for path in self._folder.glob("*.npz"):
            if path.name not in needed:
                path.unlink()


def _segments_in(index: Index) -> list[Segment]:
    return [Segment(*entry) for stored in index for entry in stored["segments"]]


def _write_npz(path: Path, rows: Rows) -> None:
    # np.savez_compressed has no quick compression level.
    with atomic(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for name, column in rows.items():
            with file.open(f"{name}.npy", "w") as member:
                np.save(member, column)


def _regroup(rows: Rows, shard: Shard) -> Rows:
    """Lays the worlds' streams end to end and cuts them into as many as the shard has. Agents stay together."""
    rows["linked"][0] = False
    agents = shard.space_spec.agents
    new_length = math.ceil(rows["linked"].size / shard.worlds)
    regrouped = {}
    for name, column in rows.items():
        cell_shape = column.shape[2:]
        step_shape = (agents, *cell_shape)  # one step of all the agents of a world
        by_world = column.reshape(len(column), -1, *step_shape).swapaxes(0, 1)
        stream = by_world.reshape(-1, *step_shape)
        padded = np.zeros((new_length * shard.worlds // agents, *step_shape), column.dtype)  # padding is not linked
        padded[: len(stream)] = stream
        by_new_world = padded.reshape(-1, new_length, *step_shape)
        regrouped[name] = by_new_world.swapaxes(0, 1).reshape(new_length, shard.worlds, *cell_shape)
    regrouped["linked"][0] = False
    return regrouped
