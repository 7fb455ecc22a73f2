"""Loads batches from the replay buffer onto a learner's device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from carla_rl.agents.config import AgentConfig, PriorityConfig
from carla_rl.agents.distributed import set_device
from carla_rl.agents.networks.inputs import Inputs, to_device, to_inputs
from carla_rl.agents.replay.buffer import ReplayBuffer, Transitions, TransitionSampler, split_batches
from carla_rl.agents.replay.prioritized import PrioritizedReplay
from carla_rl.agents.spaces import SpaceSpec

UNIFORM = PriorityConfig(enabled=False)
DRAWN_AT_ONCE = 256  # transitions; drawing fewer takes nearly as long

BatchType = TypeVar("BatchType", covariant=True)


class Loader(Protocol[BatchType]):
    """A learner's source of batches. Each call of `next` is followed by one of `report`."""

    @property
    def mid_round(self) -> bool:
        """Whether an on-policy round is under way, in which the networks may be neither saved nor published."""

    def next(self, progress: float) -> BatchType: ...

    def report(self, errors: Tensor) -> None:
        """Takes the last batch's TD errors."""

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Arrays and metadata for the learner's snapshot."""

    def restore(self, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any], seed: Sequence[int]) -> None:
        """The reverse of `state`. Without `notes`, sampling begins from `seed`."""


class OtherAgents(NamedTuple):
    """The other agents of each transition's world, in (agents − 1) consecutive rows."""

    observation: Inputs
    action: Tensor
    next_observation: Inputs


class Batch(NamedTuple):
    """Transitions on a device, for an off-policy update."""

    observation: Inputs
    action: Tensor
    reward: Tensor  # scaled, and summed over n steps
    discount: Tensor  # 0 only where the episode terminated; a truncated one bootstraps
    next_observation: Inputs
    weight: Tensor  # the importance weight of prioritized replay
    others: OtherAgents | None = None
    cost: Tensor | None = None  # of `info["cost"]`: summed over n steps as the reward is, and not scaled
    episode_costs: Tensor | None = None  # with a cost limit: the summed cost of each of the latest episodes

    def tensors(self) -> list[Tensor]:
        return list(_tensors_in(self))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)


def to_batch(
    transitions: Transitions,
    space_spec: SpaceSpec,
    settings: AgentConfig,
    device: torch.device,
    weight: np.ndarray | None = None,
) -> Batch:
    def as_float(array: np.ndarray) -> Tensor:
        return to_device(array.astype(np.float32), device)

    discount = settings.gamma**transitions.span * ~transitions.terminated
    if weight is None:
        weight = np.ones(len(discount))
    return Batch(
        action=as_float(transitions.action),
        reward=as_float(settings.reward_scale * transitions.reward),
        discount=as_float(discount),
        weight=as_float(weight),
        observation=to_inputs(space_spec, transitions.observation, device),
        next_observation=to_inputs(space_spec, transitions.next_observation, device),
        others=_other_agents(transitions.others, space_spec, device) if transitions.others else None,
        cost=None if transitions.cost is None else as_float(transitions.cost),
    )


def _other_agents(arrays: Mapping[str, Any], space_spec: SpaceSpec, device: torch.device) -> OtherAgents:
    def merge_agent_axis(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, array.shape[2])

    def inputs(key: str) -> Inputs:
        packed = {name: merge_agent_axis(values) for name, values in arrays[key].items()}
        return to_inputs(space_spec, packed, device)

    action = to_device(merge_agent_axis(arrays["action"]), device)
    return OtherAgents(inputs("observation"), action, inputs("next_observation"))


class _Sample(NamedTuple):
    batch: Batch
    indices: np.ndarray | None  # where it came from, for prioritized replay
    ready: Any  # on a GPU, the event that follows its copying and unpacking


class BatchLoader:
    """The off-policy `Loader`.

    With `prefetch`, it works ahead. For a GPU, a thread prepares the next batch during each update: it copies packed
    frames from pinned memory, and unpacks them on a stream of its own. For a CPU, small uniform batches are drawn
    several at a time. Without `prefetch`, batches are exactly repeatable.
    """

    mid_round = False

    def __init__(
        self,
        replay: ReplayBuffer,
        sampler: TransitionSampler,
        space_spec: SpaceSpec,
        settings: AgentConfig,
        batch_size: int,
        device: torch.device,
        prefetch: bool,
        priority: PriorityConfig = UNIFORM,
    ) -> None:
        self._replay = replay
        self._sampler = sampler
        self._space_spec = space_spec
        self._settings = settings
        self._batch_size = batch_size
        self._device = device
        self.rng = np.random.default_rng()
        self.priorities = PrioritizedReplay(replay, priority) if priority.enabled else None
        self._draws_ahead = prefetch and device.type == "cpu" and not priority.enabled
        self._drawn: list[Transitions] = []
        has_thread = prefetch and not self._draws_ahead
        self._thread = ThreadPoolExecutor(1, initializer=set_device, initargs=(device,)) if has_thread else None
        self._stream = torch.cuda.Stream(device) if prefetch and device.type == "cuda" else None
        self._prefetched: Future[_Sample] | None = None
        self._last_indices: np.ndarray | None = None

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        arrays = {} if self.priorities is None else self.priorities.state()
        copies = {name: array.copy() for name, array in arrays.items()}
        return copies, {"sampler": self.rng.bit_generator.state}

    def restore(self, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any], seed: Sequence[int]) -> None:
        if self.priorities is not None:
            self.priorities.restore(arrays)
        self.rng = np.random.default_rng(seed)
        if notes:
            self.rng.bit_generator.state = notes["sampler"]

    def next(self, progress: float) -> Batch:
        if self._thread is None:
            sample = self._sample(progress)
        else:
            if self._prefetched is None:
                self._prefetched = self._thread.submit(self._sample, progress)
            sample = self._prefetched.result()
            self._prefetched = self._thread.submit(self._sample, progress)
        if sample.ready is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(sample.ready)
            for tensor in sample.batch.tensors():
                tensor.record_stream(stream)  # or the other stream could reuse its memory too early
        self._last_indices = sample.indices
        return sample.batch

    def report(self, errors: Tensor) -> None:
        """Updates the priorities. With `prefetch`, it is the thread that waits for the device."""
        priorities = self.priorities
        indices = self._last_indices
        if priorities is None or indices is None:
            return

        def update_priorities() -> None:
            priorities.update(indices, errors.cpu().numpy())

        if self._thread is None:
            update_priorities()
        else:
            self._thread.submit(update_priorities)

    def _draw_uniformly(self) -> Transitions:
        if not self._drawn:
            count = max(DRAWN_AT_ONCE // self._batch_size, 1) if self._draws_ahead else 1
            self._drawn = split_batches(self._replay.sample(count * self._batch_size, self.rng, self._sampler), count)
        return self._drawn.pop()

    def _sample(self, progress: float) -> _Sample:
        if self.priorities is None:
            transitions = self._draw_uniformly()
            weight = None
            indices = None
        else:
            transitions, weight, indices = self.priorities.sample(self._batch_size, self.rng, self._sampler, progress)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            batch = to_batch(transitions, self._space_spec, self._settings, self._device, weight)
            if self._settings.cost_episodes:
                episode_costs = self._replay.latest_episode_costs(self._settings.cost_episodes)
                batch = batch._replace(episode_costs=to_device(episode_costs, self._device))
        ready = self._stream.record_event() if self._stream else None
        return _Sample(batch, indices, ready)
