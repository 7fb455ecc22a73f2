"""An actor steps its environments with the newest policy, and writes to its shard of the replay buffer."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch

from carla_rl.agents import serialization
from carla_rl.agents.config import KickstartConfig
from carla_rl.agents.policy.exploration import Explorer
from carla_rl.agents.policy.history import History
from carla_rl.agents.policy.inference_device import move_to_fastest
from carla_rl.agents.policy.policy import load_weights, make_inference_network
from carla_rl.agents.replay.buffer import Shard
from carla_rl.agents.shared_memory import VersionedBuffer
from carla_rl.agents.spaces import Packed
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.env.tasks.missing_features import missing_features
from carla_rl.errors import RunError
from carla_rl.runs.env_spec import Vector
from carla_rl.runs.seeds import SeedSet
from carla_rl.training.config.workers import ActorConfig
from carla_rl.training.runtime.messages import MetricValues, Ready

if TYPE_CHECKING:
    from carla_rl.training.data.teacher import Teacher

SEED_STREAMS_PER_ROW = 2**16  # more than there can be actors


class TrainingProgress(Protocol):
    """What exploration depends on: the rate limiter, or on a cluster what the proxy last sent of it."""

    @property
    def warming_up(self) -> bool: ...

    @property
    def progress(self) -> float: ...


class _EpisodeState(NamedTuple):
    """The live state of the episodes under way."""

    arrays: list[np.ndarray]
    generators: list[np.random.Generator]
    signature: dict[str, Any]  # a stored state fits only if its signature is equal


class Actor:
    def __init__(self, config: ActorConfig, shard: Shard, policy: VersionedBuffer, training: TrainingProgress) -> None:
        self._config = config
        self._space_spec = config.policy_spec.space_spec
        self._shard = shard
        self._policy = policy
        self._training = training
        self._network = make_inference_network(config.policy_spec)
        self._device: torch.device | None = None  # of the network; chosen when it first acts
        self._policy_version = 0  # of the buffer that the network was loaded from
        self._policy_updates = 0  # the learner's update count behind those weights
        self._env: Vector | None = None
        self._teacher: Teacher | None = None
        self._reports_cost = False  # until a step has had one
        self.metrics: MetricValues = collections.defaultdict(list)

    def open(self, saved: bytes | None = None) -> Ready:
        """Starts new episodes, or continues those that `save` returned."""
        config = self._config
        self._env = self._make_env()
        # The head moves on with every start, so a replacement never repeats its predecessor's episodes.
        stream = self._shard.head * SEED_STREAMS_PER_ROW + config.index
        env_seed = config.env_spec.seed(SeedSet.TRAINING, config.seed, stream=stream)
        exploration_seed = int(np.random.default_rng(env_seed).integers(2**63))
        self._explorer = Explorer(config.policy_spec, config.exploration, config.num_envs, exploration_seed)
        observation, info = self._env.reset(seed=env_seed)
        packed = self._space_spec.pack(observation)
        self._history = History(config.policy_spec.observation.steps_back, packed)
        self._done = self._space_spec.inactive_mask(config.num_envs, info)
        self._returns = np.zeros(config.num_envs)
        self._episode_costs = np.zeros(config.num_envs)
        restored = saved is not None and self._restore(saved)
        if not restored:
            self._shard.append(packed)
        elif isinstance(self._env, DrivingVectorEnv):
            observation = self._env.core.observe()
        self._observation = observation
        self._episode_start = np.ones(config.num_envs, bool)
        if config.teacher is not None:
            from carla_rl.training.data.teacher import make_teacher  # other actors need none of the evaluation's code

            self._teacher = make_teacher(config.teacher, config.env_spec, self._env)
        return ready_message(self._env)

    def close(self) -> None:
        if self._env is not None:
            env = self._env
            self._env = None
            env.close()

    def step(self) -> None:
        """One step in every environment. If the simulator fails, nothing is stored."""
        assert self._env is not None
        actions, stored_actions, labels = self._select_actions()
        observation, rewards, terminated, truncated, info = self._env.step(self._space_spec.to_env(actions))
        packed = self._space_spec.pack(observation)
        self._reports_cost |= "cost" in info
        costs = info.get("cost", 0.0)
        self._check_finite(packed, rewards, costs)
        was_reset = self._done  # where the last step ended an episode, this one only reset the environment
        self._done = terminated | truncated
        just_ended = self._done & ~was_reset
        self._returns += rewards
        self._episode_costs += costs
        self._shard.append(
            packed,
            stored_actions,
            rewards,
            terminated,
            linked=~was_reset,
            version=self._policy_updates,
            cost=costs,
            episode_cost=self._episode_costs,
            ended=just_ended,
            log_prob=self._explorer.log_prob,
            teacher_action=0 if labels is None else labels,
            is_labelled=labels is not None,
        )
        self._history.push(packed, was_reset)
        self._explorer.reset(was_reset)
        self._observation = observation
        self._episode_start = was_reset
        if just_ended.any():
            self.metrics["return"] += self._returns[just_ended].tolist()
            if "is_success" in info:
                self.metrics["success_rate"] += info["is_success"][just_ended].astype(float).tolist()
            if self._reports_cost:
                self.metrics["cost"] += self._episode_costs[just_ended].tolist()
            self._returns[just_ended] = 0
            self._episode_costs[just_ended] = 0

    def save(self) -> bytes | None:
        """The episodes under way, if they can be saved."""
        state = self._episode_state()
        if state is None:
            return None
        arrays: dict[str, np.ndarray] = {
            str(i): np.frombuffer(array.tobytes(), np.uint8) for i, array in enumerate(state.arrays)
        }
        arrays["noise"] = self._explorer.generator.get_state().numpy()
        arrays["episode_costs"] = self._episode_costs  # by name, since 0.1.0 stored none
        rng_states = [generator.bit_generator.state for generator in state.generators]
        return serialization.encode("actor", arrays, {"generators": rng_states, "setting": state.signature})

    def _make_env(self) -> Vector:
        config = self._config
        return config.env_spec.open(config.index, config.server, config.num_envs)

    def _check_finite(self, observation: Packed, rewards: np.ndarray, costs: np.ndarray | float) -> None:
        """Once in the replay buffer, such a value would spoil every resume."""
        if not (np.abs(rewards) <= np.finfo(np.float32).max).all():
            raise RunError("a reward is NaN or too large for a 32-bit float. Check the reward and its weights.")
        if not np.abs(costs).max() <= np.finfo(np.float32).max:
            raise RunError('an info["cost"] is NaN or too large for a 32-bit float. Check the environment.')
        for field in self._space_spec.fields:
            if not field.bits and not np.isfinite(observation[field.name]).all():
                raise RunError("an observation is NaN or infinite. Check the environment.")

    def _select_actions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The actions to take, those to store, and any labels to store beside them.

        DAgger stores its teacher's actions in place of those that were taken.
        """
        progress = self._training.progress
        teaching = self._config.teacher.teaching if self._config.teacher else None
        in_random_warmup = self._config.random_warmup and self._training.warming_up
        policy_acts = bool(self._policy.version) and not in_random_warmup
        if teaching is None or isinstance(teaching, KickstartConfig):
            actions = self._policy_actions() if policy_acts else self._explorer.random_actions()
            return actions, actions, self._sparse_labels(teaching.label_share_at(progress)) if teaching else None
        assert self._teacher is not None
        labels = self._teacher.label(self._observation, self._episode_start)
        if not policy_acts:
            return labels, labels, None
        draws = torch.rand(len(labels), 1, generator=self._explorer.generator).numpy()
        teacher_drives = draws < teaching.at(progress)
        return np.where(teacher_drives, labels, self._policy_actions()), labels, None

    def _sparse_labels(self, share: float) -> np.ndarray | None:
        """For that share of the steps; or for all, while it is above 0, if the teacher has to see every step."""
        assert self._teacher is not None
        draw = torch.rand((), generator=self._explorer.generator).item() if self._teacher.is_memoryless else 0.0
        return self._teacher.label(self._observation, self._episode_start) if draw < share else None

    def _policy_actions(self) -> np.ndarray:
        if self._policy.version != self._policy_version:
            self._policy_version, data = self._policy.read()
            arrays, notes = serialization.decode("policy", data, "the learner's policy")
            load_weights(self._network, arrays)
            self._policy_updates = notes["updates"]
        observations = self._history.stacked()
        if self._device is None:
            inputs = self._config.policy_spec.inputs
            self._device = move_to_fastest(self._network, inputs, observations, self._config.devices)
        return self._explorer.act(self._network, observations, self._training.progress, self._device)

    def _episode_state(self) -> _EpisodeState | None:
        """None if the environment cannot be restored."""
        if not isinstance(self._env, DrivingVectorEnv):
            return None
        env_state = self._env.state()
        if env_state is None:
            return None
        env_arrays, generators = env_state
        arrays = [*env_arrays, *self._history.frames.values(), self._done, self._returns, self._explorer.noise_state]
        signature = {
            **self._config.env_spec.notes(),
            "town": ready_message(self._env).digest,
            "forms": [f"{array.dtype} {array.shape}" for array in arrays],
        }
        return _EpisodeState(arrays, generators, signature)

    def _resume(self, arrays: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> bool:
        assert isinstance(self._env, DrivingVectorEnv)
        for array, own in zip(arrays, values, strict=True):
            array[...] = own
        return self._env.core.resume()

    def _restore(self, saved: bytes) -> bool:
        """False if those episodes belong to other routes, another simulator or a release with other arrays."""
        arrays, notes = serialization.decode("actor", saved, "the checkpoint")
        state = self._episode_state()
        if state is None or notes["setting"] != state.signature:
            return False
        fresh = [array.copy() for array in state.arrays]
        restored = [arrays[str(i)].view(array.dtype).reshape(array.shape) for i, array in enumerate(fresh)]
        if not self._resume(state.arrays, restored):
            self._resume(state.arrays, fresh)
            return False
        for generator, rng_state in zip(state.generators, notes["generators"], strict=True):
            generator.bit_generator.state = rng_state
        self._episode_costs[:] = arrays.get("episode_costs", 0)
        noise_state = self._explorer.generator.get_state()
        noise_state.numpy()[:] = arrays["noise"]
        self._explorer.generator.set_state(noise_state)
        return True


def ready_message(env: Vector) -> Ready:
    """Says which simulator and town the environment runs on."""
    if not isinstance(env, DrivingVectorEnv):
        return Ready("gymnasium")
    simulator = env.core.simulator
    warnings = tuple(missing_features(env.core.task, simulator.town))
    return Ready(simulator.name, simulator.town.name, simulator.town.digest, warnings)
