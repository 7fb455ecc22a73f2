"""Replay in shared memory. Each actor writes its own shard, and each frame is stored once.

A shard is a ring of rows with one column for each of the actor's worlds. A cell holds an observation and, if it is
`linked` to the cell above, the action and reward that led from there to here, and as `version` the updates behind the
policy that acted. The first observation of an episode is not linked, so no transition spans two episodes. A row exists
once `head` has moved past it, so one that a dying actor left half-written is never read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from carla_rl.agents.shared_memory import SharedMemory
from carla_rl.agents.spaces import Packed, SpaceSpec

Rows = dict[str, np.ndarray]
"""By name, each (rows, worlds, ...): `action`, `reward`, `terminated`, `linked`, `version` and `obs.<field>`."""

LEAST_ROWS = 8


class Transitions(NamedTuple):
    observation: Packed
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    next_observation: Packed
    span: np.ndarray  # the steps from one observation to the other
    others: Mapping[str, Any] = {}  # for central critics: see `cutting.JointSampler`


class TransitionSampler(Protocol):
    def transitions_at(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        """The transitions whose first action led into these cells, and which of them are whole."""


class NStepSampler(NamedTuple):
    """How a transition is cut from an episode. It never reaches over either end."""

    steps_back: tuple[int, ...] = (0,)  # the observations that are joined; the episode's first stands in for earlier
    n_step: int = 1
    gamma: float = 1.0

    def transitions_at(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        head = shard.head
        rows = shard.rows
        data = shard.data
        going = linked = shard.linked[row % rows, world]
        reward = data["reward"][row % rows, world]
        last = row
        for step in range(1, self.n_step):  # the cell after either kind of ending is not linked
            further = ((row + step) % rows, world)
            going = going & (row + step < head) & shard.linked[further]
            reward = reward + np.where(going, self.gamma**step * data["reward"][further], 0)
            last = last + going
        before, earliest = shard.observations(row - 1, world, self.steps_back)
        after, _ = shard.observations(last, world, self.steps_back)
        action = data["action"][row % rows, world]
        terminated = data["terminated"][last % rows, world]
        whole = linked & (earliest >= shard.oldest)
        return Transitions(before, action, reward, terminated, after, last - row + 1), whole


ONE_STEP = NStepSampler()


def _columns(space_spec: SpaceSpec) -> dict[str, np.dtype[Any]]:
    columns = {f"obs.{field.name}": np.dtype((field.packed_dtype, (field.packed_size,))) for field in space_spec.fields}
    plain = {
        "action": np.dtype(("f4", (space_spec.actions,))),
        "reward": "f4",
        "terminated": "?",
        "linked": "?",
        "version": "i4",
    }
    return columns | {name: np.dtype(kind) for name, kind in plain.items()}  # type: ignore[call-overload]


def transition_bytes(space_spec: SpaceSpec) -> int:
    return sum(kind.itemsize for kind in _columns(space_spec).values())


class Shard:
    def __init__(self, space_spec: SpaceSpec, rows: int, worlds: int, block: SharedMemory | None = None) -> None:
        self.space_spec = space_spec
        self.rows = rows
        self.worlds = worlds
        sizes = [16, 8 * rows] + [rows * worlds * kind.itemsize for kind in _columns(space_spec).values()]
        starts = np.cumsum([0] + [-(-size // 64) * 64 for size in sizes])
        self.block = block or SharedMemory(int(starts[-1]))
        parts = [self.block.bytes[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        self._bounds = parts[0].view(np.int64)  # the first row ever written, and the head
        self._totals = parts[1].view(np.int64)  # transitions written up to and including each row
        self.data = {
            name: part.view(kind.base).reshape(rows, worlds, *kind.shape)
            for part, (name, kind) in zip(parts[2:], _columns(space_spec).items(), strict=True)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.space_spec, self.rows, self.worlds, self.block)

    @property
    def head(self) -> int:
        """The number of the next row."""
        return int(self._bounds[1])

    @property
    def oldest(self) -> int:
        """The first row that is whole. The one before it shares its place with the row being written."""
        return max(int(self._bounds[0]), self.head - self.rows + 1)

    @property
    def linked(self) -> np.ndarray:
        return self.data["linked"]

    @property
    def steps(self) -> int:
        """How many transitions were ever written."""
        return int(self._totals[(self.head - 1) % self.rows])

    @property
    def size(self) -> int:
        """How many transitions can be sampled."""
        head = self.head
        oldest = self.oldest
        return int(self._totals[(head - 1) % self.rows] - self._totals[oldest % self.rows]) if head > oldest else 0

    def made_by(self, version: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that can be sampled, and which of their cells end a transition of that version of the policy."""
        head = self.head
        rows = np.arange(self.oldest + 1, head)
        return rows, ((self.data["version"] == version) & self.linked)[rows % self.rows]

    def begin_at(self, row: int) -> None:
        """Numbers an empty shard's rows from this one."""
        self._bounds[:] = row

    def recount(self, steps: int) -> None:
        """Shifts the count of steps to this value, keeping the rows."""
        self._totals += steps - self.steps

    def append(
        self,
        observation: Packed,
        action: Any = 0,
        reward: Any = 0,
        terminated: Any = False,
        linked: Any = False,
        version: int = 0,
    ) -> None:
        """Writes one row. With only an observation, every world starts afresh."""
        row = {f"obs.{name}": values for name, values in observation.items()}
        self._write(
            {**row, "action": action, "reward": reward, "terminated": terminated, "linked": linked, "version": version}
        )

    def extend(self, rows: Rows) -> None:
        for i in range(len(rows["linked"])):
            self._write({name: column[i] for name, column in rows.items()})

    def _write(self, row: Mapping[str, Any]) -> None:
        at = self.head % self.rows
        steps = self.steps
        for name, column in self.data.items():
            column[at] = row[name]
        self._totals[at] = steps + np.count_nonzero(self.data["linked"][at])
        self._bounds[1] += 1

    def read(self, first: int, end: int) -> tuple[int, Rows]:
        """Copies these rows, less any at the start that are no longer held. Returns the first one's number too."""
        rows = {name: column[np.arange(first, end) % self.rows] for name, column in self.data.items()}
        lost = min(max(self.oldest - first, 0), end - first)
        return first + lost, {name: column[lost:] for name, column in rows.items()}

    def sample(self, count: int, rng: np.random.Generator, sampler: TransitionSampler = ONE_STEP) -> Transitions:
        """At most `count` transitions: fewer when some drawn were not linked, or were overwritten meanwhile."""
        head = self.head
        oldest = min(self.oldest, head - 2)
        row = rng.integers(oldest + 1, head, 2 * count + 8)
        world = rng.integers(self.worlds, size=2 * count + 8)
        drawn = np.flatnonzero(self.data["linked"][row % self.rows, world])[:count]
        found, whole = sampler.transitions_at(self, row[drawn], world[drawn], rng)
        return combine([found], whole)

    def observations(self, row: np.ndarray, world: np.ndarray, steps_back: Sequence[int]) -> tuple[Packed, np.ndarray]:
        """The joined observations, and the earliest row that was read for each."""
        rows = [row]
        for _ in range(steps_back[-1]):
            rows.append(rows[-1] - self.linked[rows[-1] % self.rows, world])
        cells = np.stack([rows[back] for back in steps_back], 1) % self.rows, world[:, None]
        joined = {
            field.name: self.data[f"obs.{field.name}"][cells].reshape(len(row), len(steps_back) * field.packed_size)
            for field in self.space_spec.fields
        }
        return joined, rows[-1]


class ReplayBuffer:
    def __init__(self, space_spec: SpaceSpec, capacity: int, actors: int, worlds: int) -> None:
        rows = max(-(-capacity // (actors * worlds)), LEAST_ROWS)
        self.shards = [Shard(space_spec, rows, worlds) for _ in range(actors)]

    @property
    def steps(self) -> int:
        return sum(shard.steps for shard in self.shards)

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def sample(self, count: int, rng: np.random.Generator, sampler: TransitionSampler = ONE_STEP) -> Transitions:
        """Draws uniformly, with replacement, from a replay that is not empty."""
        parts = []
        missing = count
        while missing:
            sizes = np.array([max(shard.size, 0) for shard in self.shards]) + 1e-9
            for shard, share in zip(self.shards, rng.multinomial(missing, sizes / sizes.sum()), strict=True):
                if share:
                    parts.append(shard.sample(share, rng, sampler))
                    missing -= len(parts[-1].reward)
        return combine(parts)


def combine(parts: Sequence[Transitions], keep: np.ndarray | None = None) -> Transitions:
    """Joins batches, and picks from them by a boolean mask."""
    if len(parts) == 1 and (keep is None or keep.all()):
        return parts[0]

    def join(pieces: Sequence[Any]) -> Any:
        if isinstance(pieces[0], Mapping):
            return {name: join([piece[name] for piece in pieces]) for name in pieces[0]}
        return np.concatenate(pieces)[slice(None) if keep is None else keep]

    return Transitions(*map(join, zip(*parts, strict=True)))
