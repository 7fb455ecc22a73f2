"""The shared memory of a run."""

from __future__ import annotations

import numpy as np

from carla_rl.agents.replay.buffer import ReplayBuffer, Shard
from carla_rl.agents.shared_memory import SharedMemory, VersionedBuffer
from carla_rl.agents.spaces import SpaceSpec


class SharedState:
    """Everything here has one writer: each actor writes its shard of `replay`, and the first learner the rest.

    The exceptions are `seconds` and `suspensions`, which the main process writes.
    """

    def __init__(
        self,
        space_spec: SpaceSpec,
        replay_size: int,
        num_actors: int,
        envs_per_actor: int,
        dataset: Shard | None = None,
    ) -> None:
        self.replay = ReplayBuffer(space_spec, replay_size, num_actors, envs_per_actor, dataset)
        self.is_offline = num_actors == 0
        self.policy = VersionedBuffer()  # a policy file
        self.snapshot = VersionedBuffer()  # the learner's whole state, for its replacement and for checkpoints
        self._update_counter = SharedMemory(8)
        self._rollout_counters = SharedMemory(16)
        self._seconds = SharedMemory(8)
        self._suspension_counter = SharedMemory(8)

    @property
    def descriptors(self) -> list[int]:
        """The file descriptors that a child process must inherit before it unpickles this."""
        files = [*self.policy.files, *self.snapshot.files]
        files += [
            self._update_counter.file,
            self._rollout_counters.file,
            self._seconds.file,
            self._suspension_counter.file,
        ]
        files += [shard.block.file for shard in self.replay.sampled_shards]
        return [file.descriptor for file in files]

    @property
    def steps(self) -> int:
        """What budgets, evaluations and curves count: the actors' steps, or in an offline run the updates."""
        return self.updates if self.is_offline else self.replay.steps

    @property
    def step_name(self) -> str:
        """What messages call one of `steps`."""
        return "update" if self.is_offline else "step"

    @property
    def updates(self) -> int:
        return int(self._update_counter.bytes.view(np.int64)[0])

    @updates.setter
    def updates(self, count: int) -> None:
        self._update_counter.bytes.view(np.int64)[0] = count

    @property
    def steps_taken(self) -> int:
        """With overlapped rollouts: how many steps belong to a round that has begun."""
        return int(self._rollout_counters.bytes.view(np.int64)[0])

    @steps_taken.setter
    def steps_taken(self, count: int) -> None:
        self._rollout_counters.bytes.view(np.int64)[0] = count

    @property
    def steps_learned(self) -> int:
        """And how many to a round that has ended."""
        return int(self._rollout_counters.bytes.view(np.int64)[1])

    @steps_learned.setter
    def steps_learned(self, count: int) -> None:
        self._rollout_counters.bytes.view(np.int64)[1] = count

    @property
    def seconds(self) -> float:
        """Training time so far, including that before a resume and excluding that spent suspended."""
        return float(self._seconds.bytes.view(np.float64)[0])

    @seconds.setter
    def seconds(self, seconds: float) -> None:
        self._seconds.bytes.view(np.float64)[0] = seconds

    @property
    def suspensions(self) -> int:
        """How often the main process has been suspended."""
        return int(self._suspension_counter.bytes.view(np.int64)[0])

    @suspensions.setter
    def suspensions(self, count: int) -> None:
        self._suspension_counter.bytes.view(np.int64)[0] = count
