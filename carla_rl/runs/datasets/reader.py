"""Reads a data set, one chunk at a time."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from carla_rl.agents.replay.buffer import Rows
from carla_rl.env.config.task import versioned_name
from carla_rl.errors import CarlaRLError
from carla_rl.files import expand_path
from carla_rl.runs.datasets.chunks import CUT, Chunk, Recording, decode_rows, split_episodes
from carla_rl.runs.datasets.episodes import DatasetEpisode, unpack_episodes
from carla_rl.runs.datasets.index import chunk_path, damaged, read_index
from carla_rl.runs.replay_archive import READ_ERRORS


class Dataset:
    """A data set that `carla-rl collect` made. Opening it reads only its index, and nothing in it runs code.

    Iterating gives its episodes in order, with one chunk of them in memory at a time. `path`, `steps` and `summary`
    are the rest of its public interface.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = expand_path(path)
        self.index = read_index(self.path)
        self.space_spec = self.index.space_spec
        for number, entry in enumerate(self.index.chunks):
            file = chunk_path(self.path, number)
            if not file.is_file():
                raise damaged(self.path, f"{file.relative_to(self.path)} is missing")
            if file.stat().st_size != entry.size:
                raise damaged(file, f"it has {file.stat().st_size:,} bytes, and should have {entry.size:,}")

    def __repr__(self) -> str:
        return f"<Dataset {self.path}: {self.steps:,} steps of {self.env_name}>"

    def __fspath__(self) -> str:
        """So it can be given wherever its folder can, as in `Trainer(dataset=...)`."""
        return str(self.path)

    def __iter__(self) -> Iterator[DatasetEpisode]:
        for number in range(len(self.index.chunks)):
            for recording in self.recordings(number):
                yield from unpack_episodes(recording, self.space_spec)

    @property
    def steps(self) -> int:
        """How many transitions it has."""
        return self.index.steps

    @property
    def rows(self) -> int:
        """Of all chunks together. With one agent, that is one for each step and one more for each episode."""
        return sum(entry.rows for entry in self.index.chunks)

    @property
    def digest(self) -> str:
        """Equal for data sets with the same episodes."""
        return hashlib.sha256(" ".join(entry.sha256 for entry in self.index.chunks).encode()).hexdigest()

    @property
    def env_name(self) -> str:
        environment = self.index.environment
        if "task" in environment:
            return versioned_name(environment["task"].get("name", ""), environment["task"].get("version", 0))
        return environment.get("env", {}).get("id", "an unnamed environment")

    def summary(self) -> dict[str, Any]:
        """What `carla-rl collect --json` prints. Rates and means leave out an episode that was cut short."""
        entries = self.index.chunks
        endings = sum((collections.Counter(entry.endings) for entry in entries), collections.Counter[str]())
        whole = endings.total() - endings[CUT]
        judged = sum(entry.judged for entry in entries)
        has_costs = whole and self.index.has_costs
        return {
            "path": str(self.path),
            "task": self.env_name,
            "towns": list(self.index.towns),
            "observation": {field.name: list(field.shape) for field in self.space_spec.fields},
            **self.index.source,
            "complete": self.index.complete,
            "steps": self.steps,
            "episodes": endings.total(),
            "success_rate": sum(entry.successes for entry in entries) / judged if judged else None,
            "return_mean": sum(entry.return_sum for entry in entries) / whole if whole else None,
            "cost": sum(entry.cost_sum for entry in entries) / whole if has_costs else None,
            "endings": dict(endings.most_common()),
            "bytes": sum(entry.size for entry in entries),
        }

    def chunks(self) -> Iterator[Rows]:
        """Each chunk, as `replay_rows` gives it."""
        for number in range(len(self.index.chunks)):
            yield self.replay_rows(number)

    def replay_rows(self, number: int) -> Rows:
        """A chunk as `Shard.extend` takes it, for a shard with a world for each agent.

        It also has `truncated`, and `label`: the driver's own action, which is `action` unless noise was added.
        """
        recordings = self.recordings(number)
        rows = {name: np.concatenate([each.rows[name] for each in recordings]) for name in recordings[0].rows}
        rows.setdefault("label", rows["action"].copy())
        rows["version"] = np.zeros(rows["linked"].shape, np.int32)
        rows["ended"] = rows["terminated"] | rows["truncated"]
        rows["episode_cost"] = np.concatenate([each.rows["cost"].cumsum(0) for each in recordings])
        return rows

    def recordings(self, number: int) -> list[Recording]:
        """The episodes of a chunk, as they are stored."""
        with self._reading(number) as chunk:
            return list(split_episodes(chunk, decode_rows(chunk, self.index)))

    @contextlib.contextmanager
    def _reading(self, number: int) -> Iterator[Chunk]:
        path = chunk_path(self.path, number)
        try:
            data = path.read_bytes()
        except OSError as error:
            raise CarlaRLError(f"cannot read {path}: {error.strerror}. Fix that, and try again.") from None
        try:
            yield Chunk(data, self.index.chunks[number])
        except READ_ERRORS as error:
            raise damaged(path, str(error).partition("\n")[0].strip("'\".")) from None
