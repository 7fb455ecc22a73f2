"""An actor drives its worlds with the newest policy and writes what happens to its shard of replay."""

from __future__ import annotations

import collections
from typing import Any, Protocol

import numpy as np

from carla_rl.agents import serialization
from carla_rl.agents.policy.exploration import Explorer
from carla_rl.agents.policy.history import History
from carla_rl.agents.policy.policy import blank_network, load_arrays
from carla_rl.agents.replay.buffer import Shard
from carla_rl.agents.shared_memory import VersionedBuffer
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.errors import RunError
from carla_rl.runs.env_spec import Vector
from carla_rl.runs.seeds import SeedSet
from carla_rl.training.config.resolve import Plan
from carla_rl.training.runtime.messages import MetricValues, Ready


class ActorContext(Protocol):
    """What an actor needs to know of its run, whether that is on this machine or another."""

    plan: Plan
    policy: VersionedBuffer

    @property
    def warming_up(self) -> bool: ...

    @property
    def progress(self) -> float: ...


class Actor:
    def __init__(self, run: ActorContext, index: int, shard: Shard) -> None:
        self._run = run
        self._index = index
        self._shard = shard
        self._plan = run.plan
        self._network = blank_network(self._plan.policy_spec)
        self._version = 0
        self._updates = 0
        self._env: Vector | None = None
        self.metrics: MetricValues = collections.defaultdict(list)

    def _make_env(self) -> Vector:
        return self._plan.env_spec.open(self._index, self._plan.server_of(self._index), self._plan.worlds)

    def open(self, state: bytes | None = None) -> Ready:
        """Starts new episodes, or with `state` from `save`, goes on with the ones under way."""
        plan = self._plan
        self._env = self._make_env()
        # The head moves on with every start, so a replacement never repeats its predecessor's episodes.
        seed = plan.env_spec.seed(SeedSet.TRAINING, plan.config.seed, stream=self._shard.head * 2**16 + self._index)
        own_seed = int(np.random.default_rng(seed).integers(2**63))
        self._explorer = Explorer(plan.policy_spec, plan.config.agent.exploration, plan.worlds, own_seed)
        first, info = self._env.reset(seed=seed)
        observation = plan.space_spec.pack(first)
        self._history = History(plan.policy_spec.observation.steps_back, observation)
        self._ended = plan.space_spec.inactive_mask(plan.worlds, info)
        self._returns = np.zeros(plan.worlds)
        if state is None or not self._restore(state):
            self._shard.append(observation)
        return describe(self._env)

    def close(self) -> None:
        if self._env is not None:
            env = self._env
            self._env = None
            env.close()

    def step(self) -> None:
        """One decision in every world. If the simulator fails, nothing is stored."""
        assert self._env is not None
        space_spec = self._plan.space_spec
        actions = self._choose()
        observation, rewards, terminated, truncated, info = self._env.step(space_spec.to_env(actions))
        packed = space_spec.pack(observation)
        # Once in replay, such a value would spoil every resume.
        if not (np.abs(rewards) <= np.finfo(np.float32).max).all():
            raise RunError("a reward is NaN or too large for a 32-bit float. Check the reward and its weights.")
        if not all(np.isfinite(packed[field.name]).all() for field in space_spec.fields if not field.bits):
            raise RunError("an observation is NaN or infinite. Check the environment.")
        fresh = self._ended  # where the last step ended an episode, this one only reset the world
        self._shard.append(packed, actions, rewards, terminated, linked=~fresh, version=self._updates)
        self._history.push(packed, fresh)
        self._explorer.restart(fresh)
        self._ended = terminated | truncated
        self._returns += rewards
        if (ending := self._ended & ~fresh).any():
            self.metrics["return"] += self._returns[ending].tolist()
            if "is_success" in info:
                self.metrics["success_rate"] += info["is_success"][ending].astype(float).tolist()
            self._returns[ending] = 0

    def _choose(self) -> np.ndarray:
        run = self._run
        if (run.warming_up and not self._plan.config.init_from) or not run.policy.version:
            return self._explorer.at_random()
        if run.policy.version != self._version:
            self._version, data = run.policy.read()
            arrays, notes = serialization.decode("policy", data, "the learner's policy")
            load_arrays(self._network, arrays)
            self._updates = notes["updates"]
        return self._explorer.act(self._network, self._history.stacked(), run.progress)

    def _state(self) -> tuple[list[np.ndarray], list[np.random.Generator], dict[str, Any]] | None:
        """The live arrays and generators, and what they belong to. None if the environment cannot be put back."""
        if not isinstance(self._env, DrivingVectorEnv) or (state := self._env.state()) is None:
            return None
        arrays = [*state[0], *self._history.frames.values(), self._ended, self._returns, self._explorer.drift]
        forms = [f"{array.dtype} {array.shape}" for array in arrays]
        return arrays, state[1], {**self._plan.env_spec.notes(), "town": describe(self._env).digest, "forms": forms}

    def save(self) -> bytes | None:
        """The episodes under way, if they can be saved."""
        if (state := self._state()) is None:
            return None
        arrays, generators, setting = state
        raw = {str(i): np.frombuffer(array.tobytes(), np.uint8) for i, array in enumerate(arrays)}
        notes = {"generators": [each.bit_generator.state for each in generators], "setting": setting}
        return serialization.encode("actor", {**raw, "noise": self._explorer.generator.get_state().numpy()}, notes)

    def _restore(self, data: bytes) -> bool:
        """False if those episodes belong to other routes, another simulator or a release with other arrays."""
        (raw, notes) = serialization.decode("actor", data, "the checkpoint")
        state = self._state()
        if state is None or notes["setting"] != state[2]:
            return False
        for i, array in enumerate(state[0]):
            array[...] = raw[str(i)].view(array.dtype).reshape(array.shape)
        for each, stored in zip(state[1], notes["generators"], strict=True):
            each.bit_generator.state = stored
        noise = self._explorer.generator.get_state()
        noise.numpy()[:] = raw["noise"]
        self._explorer.generator.set_state(noise)
        return True


def describe(env: Vector) -> Ready:
    if not isinstance(env, DrivingVectorEnv):
        return Ready("gymnasium")
    simulator = env.core.simulator
    return Ready(simulator.name, simulator.town.name, simulator.town.digest)
