"""Brings batches from replay to a learner's device."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from carla_rl.agents.algorithms.base import Batch, Others
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.distributed import set_device
from carla_rl.agents.networks.inputs import to_inputs, upload
from carla_rl.agents.replay.buffer import ReplayBuffer, Transitions, TransitionSampler
from carla_rl.agents.replay.prioritized import PrioritizedReplay
from carla_rl.agents.spaces import SpaceSpec


class _Drawn(NamedTuple):
    batch: Batch
    cells: np.ndarray | None  # where it came from, for prioritized replay
    ready: Any  # on a GPU, the event that follows its copying and unpacking


def to_batch(
    transitions: Transitions,
    space_spec: SpaceSpec,
    settings: AgentConfig,
    device: torch.device,
    weight: np.ndarray | None = None,
) -> Batch:
    discount = settings.gamma**transitions.span * ~transitions.terminated
    weight = np.ones(len(discount)) if weight is None else weight
    numbers = (transitions.action, settings.reward_scale * transitions.reward, discount, weight)
    action, reward, discounts, weights = (upload(array.astype(np.float32), device) for array in numbers)
    now, then = (
        to_inputs(space_spec, each, device) for each in (transitions.observation, transitions.next_observation)
    )
    others = _others(transitions.others, space_spec, device) if transitions.others else None
    return Batch(now, action, reward, discounts, then, weights, others)


def _others(arrays: Mapping[str, Any], space_spec: SpaceSpec, device: torch.device) -> Others:
    now, then = (
        to_inputs(space_spec, {name: _rows(values) for name, values in arrays[key].items()}, device)
        for key in ("observation", "next_observation")
    )
    return Others(now, upload(_rows(arrays["action"]), device), then)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[2])


class BatchLoader:
    """With `ahead`, a thread prepares the next batch during each update. On a GPU it copies packed frames from pinned
    memory and unpacks them on a stream of its own. Without it, batches are exactly repeatable."""

    settled = True  # the networks may be saved or published after any update

    def __init__(
        self,
        replay: ReplayBuffer,
        sampler: TransitionSampler,
        space_spec: SpaceSpec,
        settings: AgentConfig,
        count: int,
        device: torch.device,
        ahead: bool,
    ) -> None:
        self._replay = replay
        self._space_spec = space_spec
        self._settings = settings
        self._count = count
        self._device = device
        self._sampler = sampler
        self.rng = np.random.default_rng()
        self.priorities = PrioritizedReplay(replay, settings.priority) if settings.priority.enabled else None
        self._thread = ThreadPoolExecutor(1, initializer=set_device, initargs=(device,)) if ahead else None
        self._stream = torch.cuda.Stream(device) if ahead and device.type == "cuda" else None
        self._coming: Future[_Drawn] | None = None
        self._cells: np.ndarray | None = None

    def state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Arrays and notes for the learner's snapshot."""
        arrays = {} if self.priorities is None else self.priorities.state()
        return {name: array.copy() for name, array in arrays.items()}, {"sampler": self.rng.bit_generator.state}

    def restore(self, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any], seed: Sequence[int]) -> None:
        """Without `notes`, draws begin from `seed`."""
        if self.priorities is not None:
            self.priorities.restore(arrays)
        self.rng = np.random.default_rng(seed)
        if notes:
            self.rng.bit_generator.state = notes["sampler"]

    def next(self, progress: float) -> Batch:
        if self._thread is None:
            drawn = self._draw(progress)
        else:
            drawn = (self._coming or self._thread.submit(self._draw, progress)).result()
            self._coming = self._thread.submit(self._draw, progress)
        if drawn.ready is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(drawn.ready)
            for tensor in drawn.batch.tensors():
                tensor.record_stream(stream)  # or the other stream could reuse its memory too early
        self._cells = drawn.cells
        return drawn.batch

    def report(self, errors: torch.Tensor) -> None:
        """Takes the last batch's TD errors. With `ahead`, it is the thread that waits for the device."""
        priorities = self.priorities
        cells = self._cells
        if priorities is None or cells is None:
            return
        if self._thread is None:
            priorities.update(cells, errors.cpu().numpy())
        else:
            self._thread.submit(lambda: priorities.update(cells, errors.cpu().numpy()))

    def _draw(self, progress: float) -> _Drawn:
        if self.priorities is None:
            transitions = self._replay.sample(self._count, self.rng, self._sampler)
            weight = None
            cells = None
        else:
            transitions, weight, cells = self.priorities.sample(self._count, self.rng, self._sampler, progress)
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            batch = to_batch(transitions, self._space_spec, self._settings, self._device, weight)
        return _Drawn(batch, cells, self._stream.record_event() if self._stream else None)
