"""A chunk: whole episodes laid end to end in one compressed .npz file, in the form that the replay buffer holds.

Every array is (rows, agents, ...). An episode's first row has only its first observation. Each further row is `linked`,
and has the action, reward and cost that led to its observation, so the last has the final observation. With several
agents, a cell is not linked once its agent has finished.
"""

from __future__ import annotations

import collections
import hashlib
import io
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pydantic

from carla_rl.agents.replay.buffer import Rows
from carla_rl.errors import CarlaRLError
from carla_rl.runs.datasets.index import ChunkEntry, Header

EPISODES_NAME = "episodes.json"
CHUNK_BYTES = 32 << 20  # before compression; the episodes that pass this are the chunk's last
COMPRESSION_LEVEL = 3  # of deflate
CUT = "cut"
"""The ending of an episode that was still running when the data set had its steps. It is stored as truncated."""


class EpisodeInfo(NamedTuple):
    """What is stored of an episode beside its steps. Each is None where the environment does not tell."""

    ending: str
    success: bool | None = None
    seed: int | None = None  # `reset` with it starts the same episode
    town: str | None = None
    route: int | None = None


class Recording(NamedTuple):
    """One episode."""

    rows: Rows  # with the columns of `stored_dtypes`
    info: EpisodeInfo

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.rows["linked"]))

    def mean_sum(self, column: str) -> float:
        """The sum of `reward` or `cost`, as a mean over the agents that took part."""
        agents = np.count_nonzero(self.rows["linked"].any(0))
        return float(self.rows[column].sum(dtype=np.float64) / agents)

    def cut_to(self, steps: int) -> Recording:
        """Its first `steps` steps. The agents of a world step together, so with several there may be a few more."""
        steps_through = np.cumsum(self.rows["linked"].sum(1))
        if steps_through[-1] <= steps:
            return self
        end = int(np.searchsorted(steps_through, steps)) + 1
        if end == len(steps_through):
            return self
        rows = {name: column[:end].copy() for name, column in self.rows.items()}
        rows["truncated"][-1] |= rows["linked"][-1] & ~rows["terminated"][-1]
        return Recording(rows, self.info._replace(ending=CUT, success=None))


class Chunk(NamedTuple):
    """A chunk as it is written."""

    data: bytes
    entry: ChunkEntry


class _StoredEpisode(pydantic.BaseModel):
    rows: int = pydantic.Field(ge=2)
    ending: str
    success: bool | None
    seed: int | None
    town: str | None
    route: int | None


_STORED_EPISODES = pydantic.TypeAdapter(list[_StoredEpisode])


def stored_dtypes(header: Header) -> dict[str, np.dtype[Any]]:
    """The type and shape of each thing that a cell holds."""
    space_spec = header.space_spec
    dtypes: dict[str, np.dtype[Any]] = {}
    for field in space_spec.fields:
        dtypes[f"obs.{field.name}"] = np.dtype((field.packed_dtype, (field.packed_size,)))
    for name in ("action", "label") if header.has_labels else ("action",):
        dtypes[name] = np.dtype((np.float32, (space_spec.actions,)))
    for name in ("reward", "cost"):
        dtypes[name] = np.dtype(np.float32)
    for name in ("terminated", "truncated", "linked"):
        dtypes[name] = np.dtype(bool)
    return dtypes


def first_steps(recordings: Sequence[Recording], steps: int) -> list[Recording]:
    """The episodes that have the first `steps` steps. The last may be cut."""
    kept = []
    for recording in recordings:
        if steps <= 0:
            break
        kept.append(recording.cut_to(steps))
        steps -= recording.steps
    return kept


def encode_chunk(recordings: Sequence[Recording]) -> Chunk:
    """The same episodes always give the same bytes."""
    episodes = [_StoredEpisode(rows=len(each.rows["linked"]), **each.info._asdict()) for each in recordings]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=COMPRESSION_LEVEL) as file:
        for name in sorted(recordings[0].rows):
            column = np.concatenate([each.rows[name] for each in recordings])
            if not _is_finite(column):
                raise CarlaRLError(
                    f"an episode's '{name}' is NaN, infinite or too large for a 32-bit float. Check the environment."
                )
            with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, column, allow_pickle=False)
        with file.open(EPISODES_NAME, "w") as member:
            member.write(_STORED_EPISODES.dump_json(episodes))
    data = buffer.getvalue()
    whole = [each for each in recordings if each.info.ending != CUT]
    entry = ChunkEntry(
        size=len(data),
        sha256=hashlib.sha256(data).hexdigest(),
        rows=sum(episode.rows for episode in episodes),
        steps=sum(each.steps for each in recordings),
        episodes=len(episodes),
        endings=collections.Counter(episode.ending for episode in episodes),
        judged=sum(episode.success is not None for episode in episodes),
        successes=sum(bool(episode.success) for episode in episodes),
        return_sum=sum(each.mean_sum("reward") for each in whole),
        cost_sum=sum(each.mean_sum("cost") for each in whole),
    )
    return Chunk(data, entry)


def decode_rows(chunk: Chunk, header: Header) -> Rows:
    """Raises ValueError if they are not those that the index describes."""
    if hashlib.sha256(chunk.data).hexdigest() != chunk.entry.sha256:
        raise ValueError("its checksum is not the one in the index")
    rows = {}
    with np.load(io.BytesIO(chunk.data), allow_pickle=False) as stored:
        for name, dtype in stored_dtypes(header).items():
            column = stored[name]
            shape = (chunk.entry.rows, header.space_spec.agents, *dtype.shape)
            if column.dtype != dtype.base or column.shape != shape:
                raise ValueError(f"'{name}' is {column.dtype} {column.shape}, and should be {dtype.base} {shape}")
            if not _is_finite(column):
                raise ValueError(f"'{name}' has a value that is NaN or infinite")
            rows[name] = column
    if rows["linked"][0].any() or np.count_nonzero(rows["linked"]) != chunk.entry.steps:
        raise ValueError("its steps are not those in the index")
    return rows


def split_episodes(chunk: Chunk, rows: Rows) -> Iterator[Recording]:
    """Views of a chunk's rows. Raises ValueError if its list of episodes does not fit them."""
    with zipfile.ZipFile(io.BytesIO(chunk.data)) as file:
        episodes = _STORED_EPISODES.validate_json(file.read(EPISODES_NAME))
    if len(episodes) != chunk.entry.episodes or sum(episode.rows for episode in episodes) != chunk.entry.rows:
        raise ValueError("its episodes are not those in the index")
    start = 0
    for episode in episodes:
        own_rows = {name: column[start : start + episode.rows] for name, column in rows.items()}
        yield Recording(own_rows, EpisodeInfo(**episode.model_dump(exclude={"rows"})))
        start += episode.rows


def _is_finite(column: np.ndarray) -> bool:
    return column.dtype.kind != "f" or bool(np.isfinite(column).all())
