"""The replay buffer, in shared memory. Each actor writes its own shard, and each observation is stored once.

A shard is a ring buffer of rows, with one cell in a row for each of the actor's worlds. A cell holds an observation.
If it is `linked` to the cell in the row before, it also holds the action, reward and cost that led from there to here,
the action's `log_prob`, and as `version` the number of updates behind the policy that acted. If it `is_labelled`, it
has the `teacher_action` for that step. It says whether the episode `ended` there, and has its `episode_cost` so far.
The first observation of an episode is not linked, so no transition spans two episodes. A row exists once `head` has
moved past it, so one that a killed actor left half-written is never read.

Row numbers only grow. Row r is stored in slot r % rows.

A run's data sets are one more shard. It is filled once, is never overwritten, and adds nothing to the count of steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from carla_rl.agents.replay import sparse_frames
from carla_rl.agents.shared_memory import SharedMemory
from carla_rl.agents.spaces import Packed, SpaceSpec

Rows = dict[str, np.ndarray]
"""By name, each (rows, worlds, ...): `action`, `reward`, `terminated`, `linked`, `version`, `obs.<field>`, and
the LATER_COLUMNS.

These are also the array names in a checkpoint's replay files."""

LATER_COLUMNS = ("cost", "episode_cost", "ended", "log_prob", "teacher_action", "is_labelled")
"""Release 0.1.0 stored none of these. They are 0 in its rows."""

MIN_ROWS = 8
FIRST_SEARCH_ROWS = 512  # that are searched for the latest episodes, before going further back
PAGE = 4096  # bytes; each array of a shard is aligned to it


class Transitions(NamedTuple):
    """A batch of transitions. Each array has the batch axis first."""

    observation: Packed
    action: np.ndarray  # from -1 to 1, or the index of a discrete one
    reward: np.ndarray  # the discounted sum over `span` steps
    terminated: np.ndarray
    next_observation: Packed
    span: np.ndarray  # the steps from one observation to the other
    others: Mapping[str, Any] = {}  # the other agents' steps, for centralized critics: see `JointSampler`
    cost: np.ndarray | None = None  # summed as the reward is


class TransitionSampler(Protocol):
    """Builds transitions from the cells that the replay buffer has drawn."""

    def transitions_at(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        """The transitions whose first action led into these cells, and a mask of the valid ones.

        A transition is invalid if its cell is not linked, or if any of its rows was overwritten meanwhile.
        """


class NStepSampler(NamedTuple):
    """n-step transitions with stacked observations. They never reach beyond either end of their episode."""

    steps_back: tuple[int, ...] = (0,)  # the observations to stack; the episode's first is repeated for earlier ones
    n_step: int = 1
    gamma: float = 1.0

    def transitions_at(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        head = shard.head
        rows = shard.rows
        data = shard.data
        linked = shard.linked[row % rows, world]
        reward = data["reward"][row % rows, world]
        cost = data["cost"][row % rows, world]
        in_episode = linked
        last_row = row
        for step in range(1, self.n_step):  # the cell after a termination or a truncation is not linked
            cells = ((row + step) % rows, world)
            in_episode = in_episode & (row + step < head) & shard.linked[cells]
            reward = reward + np.where(in_episode, self.gamma**step * data["reward"][cells], 0)
            cost = cost + np.where(in_episode, self.gamma**step * data["cost"][cells], 0)
            last_row = last_row + in_episode
        observation, earliest_row = shard.observations(row - 1, world, self.steps_back)
        next_observation, _ = shard.observations(last_row, world, self.steps_back)
        action = data["action"][row % rows, world]
        terminated = data["terminated"][last_row % rows, world]
        span = last_row - row + 1
        valid = linked & (earliest_row >= shard.oldest)  # `oldest` is read last, since the actor goes on writing
        return Transitions(observation, action, reward, terminated, next_observation, span, cost=cost), valid


ONE_STEP = NStepSampler()


def _cell_dtypes(space_spec: SpaceSpec) -> dict[str, np.dtype[Any]]:
    """The type and shape of each thing that a cell holds."""
    dtypes: dict[str, np.dtype[Any]] = {}
    for field in space_spec.fields:
        dtypes[f"obs.{field.name}"] = np.dtype((field.packed_dtype, (field.packed_size,)))
    dtypes["action"] = np.dtype((np.float32, (space_spec.actions,)))
    dtypes["reward"] = np.dtype(np.float32)
    dtypes["terminated"] = np.dtype(bool)
    dtypes["linked"] = np.dtype(bool)
    dtypes["version"] = np.dtype(np.int32)
    dtypes["cost"] = np.dtype(np.float32)
    dtypes["episode_cost"] = np.dtype(np.float32)
    dtypes["ended"] = np.dtype(bool)
    dtypes["log_prob"] = np.dtype(np.float32)
    dtypes["teacher_action"] = dtypes["action"]
    dtypes["is_labelled"] = np.dtype(bool)
    return dtypes


def _sparse_columns(space_spec: SpaceSpec) -> set[str]:
    return {f"obs.{field.name}" for field in space_spec.fields if sparse_frames.is_sparse(field)}


def transition_bytes(space_spec: SpaceSpec) -> int:
    """The size of one transition in `Rows`."""
    return sum(dtype.itemsize for dtype in _cell_dtypes(space_spec).values())


def expected_bytes(space_spec: SpaceSpec) -> int:
    """The memory to plan for one transition in a shard. That of a bird's-eye view depends on what it shows."""
    dtypes = _cell_dtypes(space_spec)
    sparse_bytes = sum(dtypes[name].itemsize for name in _sparse_columns(space_spec))
    return transition_bytes(space_spec) - round((1 - sparse_frames.EXPECTED_FRACTION) * sparse_bytes)


def _region_sizes(space_spec: SpaceSpec, rows: int, worlds: int) -> list[int]:
    """Of a shard's bounds, its counts of steps, and each of its columns, in bytes."""
    counter_bytes = np.dtype(np.int64).itemsize
    sparse = _sparse_columns(space_spec)
    column_sizes = []
    for name, dtype in _cell_dtypes(space_spec).items():
        cell_bytes = sparse_frames.reserved_bytes(dtype.itemsize) if name in sparse else dtype.itemsize
        column_sizes.append(rows * worlds * cell_bytes)
    return [2 * counter_bytes, rows * counter_bytes, *column_sizes]


def _padded(size: int) -> int:
    return math.ceil(size / PAGE) * PAGE


def shard_bytes(space_spec: SpaceSpec, rows: int, worlds: int) -> int:
    """The size of a shard's `block`."""
    return sum(map(_padded, _region_sizes(space_spec, rows, worlds)))


class Shard:
    """One actor's part of the replay buffer. Only that actor writes; any process may read, without a lock."""

    def __init__(self, space_spec: SpaceSpec, rows: int, worlds: int, block: SharedMemory | None = None) -> None:
        """`block` is the memory of an existing shard to attach to."""
        self.space_spec = space_spec
        self.rows = rows
        self.worlds = worlds
        dtypes = _cell_dtypes(space_spec)
        sizes = _region_sizes(space_spec, rows, worlds)
        *starts, total_size = itertools.accumulate(map(_padded, sizes), initial=0)
        self.block = SharedMemory(total_size) if block is None else block
        regions = [self.block.bytes[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        self._bounds = regions[0].view(np.int64)  # the first row ever written, and the head
        self._cumulative_steps = regions[1].view(np.int64)  # transitions written up to and including each row
        self.data: dict[str, Any] = {}  # as Rows, but with SparseFrames for some observations
        sparse = _sparse_columns(space_spec)
        for region, (name, dtype) in zip(regions[2:], dtypes.items(), strict=True):
            if name in sparse:
                self.data[name] = sparse_frames.SparseFrames(region, rows, worlds, dtype.itemsize)
            else:
                self.data[name] = region.view(dtype.base).reshape(rows, worlds, *dtype.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.space_spec, self.rows, self.worlds, self.block)

    @property
    def head(self) -> int:
        """The number of the next row."""
        return int(self._bounds[1])

    @property
    def oldest(self) -> int:
        """The first row that is intact. The one before it shares its slot with the row being written."""
        return max(int(self._bounds[0]), self.head - self.rows + 1)

    @property
    def linked(self) -> np.ndarray:
        return self.data["linked"]

    @property
    def steps(self) -> int:
        """How many transitions were ever written."""
        return self._steps_through(self.head - 1)

    @property
    def size(self) -> int:
        """How many transitions can be sampled."""
        head = self.head
        oldest = self.oldest
        if head <= oldest:
            return 0
        return self._steps_through(head - 1) - self._steps_through(oldest)

    def _steps_through(self, row: int) -> int:
        return int(self._cumulative_steps[row % self.rows])

    def steps_before(self, row: int) -> int:
        """How many transitions were written before this row, which is the head or one that can be sampled."""
        return self._steps_through(row - 1)

    def row_after(self, steps: int) -> int:
        """The first row that can be sampled and that comes after this many transitions; or else the head."""
        head = self.head
        rows = np.arange(self.oldest + 1, head)
        later = rows[self._cumulative_steps[(rows - 1) % self.rows] >= steps]
        return int(later[0]) if len(later) else head

    def cells_of_version(self, version: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows that can be sampled, and which of their cells end a transition of that version of the policy."""
        head = self.head
        rows = np.arange(self.oldest + 1, head)
        on_policy = (self.data["version"] == version) & self.linked
        return rows, on_policy[rows % self.rows]

    def latest_episode_costs(self, count: int) -> np.ndarray:
        """The summed cost of each of the last `count` episodes that ended, or of all that it still holds.

        Episodes that ended in one row are taken together, so there may be more.
        """
        head = self.head
        oldest = self.oldest
        depth = FIRST_SEARCH_ROWS
        while True:
            slots = np.arange(max(head - depth, oldest), head) % self.rows
            row, world = np.divmod(np.flatnonzero(self.data["ended"][slots]), self.worlds)
            if len(row) >= count or head - depth <= oldest:
                break
            depth *= 4
        wanted = row >= (row[-count] if len(row) > count else 0)
        return self.data["episode_cost"][slots[row[wanted]], world[wanted]]

    def begin_at(self, row: int) -> None:
        """Numbers an empty shard's rows from this one."""
        self._bounds[:] = row

    def set_steps(self, steps: int) -> None:
        """Shifts the count of steps to this value, keeping the rows."""
        self._cumulative_steps += steps - self.steps

    def append(
        self,
        observation: Packed,
        action: Any = 0,
        reward: Any = 0,
        terminated: Any = False,
        linked: Any = False,
        version: int = 0,
        **later: Any,
    ) -> None:
        """Writes one row. With only an observation, every world starts a new episode. `later` are LATER_COLUMNS."""
        row: dict[str, Any] = {f"obs.{name}": values for name, values in observation.items()}
        row.update(action=action, reward=reward, terminated=terminated, linked=linked, version=version, **later)
        self._write(row)

    def extend(self, rows: Rows) -> None:
        """Writes several rows, as `read` returns them."""
        for i in range(len(rows["linked"])):
            self._write({name: column[i] for name, column in rows.items()})

    def fill(self, rows: Rows) -> None:
        """As `extend`, but at once, for a shard that has room and that nobody reads yet. Missing columns stay 0."""
        first = self.head
        end = first + len(rows["linked"])
        assert end < self.rows
        steps = self.steps
        for name in rows.keys() & self.data.keys():
            self.data[name][first:end] = rows[name]
        self._cumulative_steps[first:end] = steps + np.cumsum(rows["linked"].sum(1))
        self._bounds[1] = end

    def _write(self, row: Mapping[str, Any]) -> None:
        slot = self.head % self.rows
        steps = self.steps
        for name, column in self.data.items():
            column[slot] = row.get(name, 0) if name in LATER_COLUMNS else row[name]
        self._cumulative_steps[slot] = steps + np.count_nonzero(self.linked[slot])
        self._bounds[1] += 1  # last, since it publishes the row

    def read(self, first: int, end: int) -> tuple[int, Rows]:
        """Copies these rows, less any at the start that were overwritten. Returns the first one's number too."""
        slots = np.arange(first, end) % self.rows
        rows = {name: column[slots] for name, column in self.data.items()}
        overwritten = min(max(self.oldest - first, 0), end - first)
        return first + overwritten, {name: column[overwritten:] for name, column in rows.items()}

    def sample(self, count: int, rng: np.random.Generator, sampler: TransitionSampler = ONE_STEP) -> Transitions:
        """At most `count` transitions: fewer when some drawn were not linked, or were overwritten meanwhile."""
        head = self.head
        oldest = min(self.oldest, head - 2)
        candidates = 2 * count + 8  # more than are needed, since some are not linked
        row = rng.integers(oldest + 1, head, candidates)
        world = rng.integers(self.worlds, size=candidates)
        chosen = np.flatnonzero(self.linked[row % self.rows, world])[:count]
        transitions, valid = sampler.transitions_at(self, row[chosen], world[chosen], rng)
        return concatenate_transitions([transitions], valid)

    def previous_actions(self, row: np.ndarray, world: np.ndarray) -> np.ndarray:
        """The actions before those that led into these cells. An episode's first action stands for its predecessor."""
        previous_row = row - self.linked[(row - 1) % self.rows, world]
        return self.data["action"][previous_row % self.rows, world]

    def observations(self, row: np.ndarray, world: np.ndarray, steps_back: Sequence[int]) -> tuple[Packed, np.ndarray]:
        """The stacked observations at these cells, and the earliest row that was read for each."""
        earlier_rows = [row]  # by steps back; they stop going back at the start of the episode
        for _ in range(steps_back[-1]):
            current = earlier_rows[-1]
            earlier_rows.append(current - self.linked[current % self.rows, world])
        slots = np.stack([earlier_rows[back] for back in steps_back], axis=1) % self.rows
        stacked = {}
        for field in self.space_spec.fields:
            frames = self.data[f"obs.{field.name}"][slots, world[:, None]]
            stacked[field.name] = frames.reshape(len(row), len(steps_back) * field.packed_size)
        return stacked, earlier_rows[-1]


class ReplayBuffer:
    """About `capacity` transitions, in one shard for each of `actors` that step `worlds` worlds each."""

    def __init__(
        self, space_spec: SpaceSpec, capacity: int, actors: int, worlds: int, dataset: Shard | None = None
    ) -> None:
        """The transitions of `dataset` come on top of the `capacity`."""
        rows = max(math.ceil(capacity / (max(actors, 1) * worlds)), MIN_ROWS)
        self.shards = [Shard(space_spec, rows, worlds) for _ in range(actors)]
        self.dataset = dataset

    @property
    def sampled_shards(self) -> list[Shard]:
        """The actors', and then that of the data sets."""
        return self.shards if self.dataset is None else [*self.shards, self.dataset]

    @property
    def steps(self) -> int:
        """How many transitions the actors ever wrote."""
        return sum(shard.steps for shard in self.shards)

    @property
    def size(self) -> int:
        """How many transitions can be sampled."""
        return sum(shard.size for shard in self.sampled_shards)

    def latest_episode_costs(self, count: int) -> np.ndarray:
        """The summed costs of about `count` of the latest episodes, equally many from each actor."""
        from_each = math.ceil(count / len(self.shards))
        return np.concatenate([shard.latest_episode_costs(from_each) for shard in self.shards])

    def sample(self, count: int, rng: np.random.Generator, sampler: TransitionSampler = ONE_STEP) -> Transitions:
        """Draws uniformly, with replacement. The buffer must not be empty."""
        parts = []
        missing = count
        shards = self.sampled_shards
        while missing:
            sizes = np.array([max(shard.size, 0) for shard in shards]) + 1e-9  # never a sum of zero
            shares = rng.multinomial(missing, sizes / sizes.sum())
            for shard, share in zip(shards, shares, strict=True):
                if share:
                    part = shard.sample(share, rng, sampler)
                    parts.append(part)
                    missing -= len(part.reward)
        return concatenate_transitions(parts)


def concatenate_transitions(parts: Sequence[Transitions], keep: np.ndarray | None = None) -> Transitions:
    """Concatenates batches, and selects from the result by a boolean mask."""
    if len(parts) == 1 and (keep is None or keep.all()):
        return parts[0]
    fields = [_concatenate(pieces, keep) for pieces in zip(*parts, strict=True)]
    return Transitions(*fields)


def split_batches(transitions: Transitions, count: int) -> list[Transitions]:
    """Into this many batches, as cards are dealt, since a sample is in the order of its shards."""
    return [Transitions(*(_select(field, slice(i, None, count)) for field in transitions)) for i in range(count)]


def _select(value: Any, rows: slice) -> Any:
    if isinstance(value, Mapping):
        return {name: _select(item, rows) for name, item in value.items()}
    return None if value is None else np.ascontiguousarray(value[rows])


def _concatenate(pieces: Sequence[Any], keep: np.ndarray | None) -> Any:
    """Concatenates arrays, or nested mappings of arrays key by key."""
    if pieces[0] is None:
        return None
    if isinstance(pieces[0], Mapping):
        return {name: _concatenate([piece[name] for piece in pieces], keep) for name in pieces[0]}
    array = np.concatenate(pieces)
    return array if keep is None else array[keep]
