"""The shared memory of a run."""

from __future__ import annotations

import numpy as np

from carla_rl.agents.replay.buffer import ReplayBuffer
from carla_rl.agents.shared_memory import SharedMemory, VersionedBuffer
from carla_rl.agents.spaces import SpaceSpec


class SharedState:
    """Everything here has one writer: each actor writes its shard of `replay`, and the first learner the rest.

    The exceptions are `seconds` and `suspensions`, which the main process writes.
    """

    def __init__(self, space_spec: SpaceSpec, replay_size: int, num_actors: int, envs_per_actor: int) -> None:
        self.replay = ReplayBuffer(space_spec, replay_size, num_actors, envs_per_actor)
        self.policy = VersionedBuffer()  # a policy file
        self.snapshot = VersionedBuffer()  # the learner's whole state, for its replacement and for checkpoints
        self._update_counter = SharedMemory(8)
        self._seconds = SharedMemory(8)
        self._suspension_counter = SharedMemory(8)

    @property
    def descriptors(self) -> list[int]:
        """The file descriptors that a child process must inherit before it unpickles this."""
        files = [*self.policy.files, *self.snapshot.files]
        files += [self._update_counter.file, self._seconds.file, self._suspension_counter.file]
        files += [shard.block.file for shard in self.replay.shards]
        return [file.descriptor for file in files]

    @property
    def updates(self) -> int:
        return int(self._update_counter.bytes.view(np.int64)[0])

    @updates.setter
    def updates(self, count: int) -> None:
        self._update_counter.bytes.view(np.int64)[0] = count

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
