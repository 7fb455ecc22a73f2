"""Runs a learner's updates from graphs. A graph reads its batch from fixed memory, so each batch is copied there."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from carla_rl.agents.capture.cuda_graph import CudaGraph
from carla_rl.agents.capture.trace import Trace

EAGER_UPDATES = 3  # before each capture; they make the optimizers' state, and let libraries choose their kernels

Result = TypeVar("Result")


class CapturedUpdates(Generic[Result]):
    """Keeps one graph for each phase: a value that tells apart the paths that the update's Python can take."""

    def __init__(self, update: Callable[[Any], Result], generator: torch.Generator) -> None:
        """A phase's batches must have the same shapes, and `update` may draw only from `generator`."""
        self._update = update
        self._generator = generator
        self._batches: dict[Hashable, Any] = {}
        self._eager_updates: collections.Counter[Hashable] = collections.Counter()
        self.graphs: dict[Hashable, CudaGraph[Result] | Trace[Result]] = {}

    def run(self, batch: Any, phase: Hashable) -> Result:
        """The tensors that it returns are overwritten by the next update of that phase."""
        if self._eager_updates[phase] < EAGER_UPDATES:
            self._eager_updates[phase] += 1
            return self._update(batch)
        if phase in self.graphs:
            _copy_into(self._batches[phase], batch)
            self.graphs[phase].replay()
        else:
            self._batches[phase] = _cloned(batch)
            update = functools.partial(self._update, self._batches[phase])
            on_gpu = self._generator.device.type == "cuda"
            self.graphs[phase] = CudaGraph(update, self._generator) if on_gpu else Trace(update)
        return self.graphs[phase].result


def _cloned(value: Any) -> Any:
    """A batch is a nest of tuples, with tensors and packed images in it."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, tuple):
        make = getattr(value, "_make", tuple)
        return make(map(_cloned, value))
    return value


def _copy_into(target: Any, source: Any) -> None:
    if isinstance(target, Tensor):
        target.copy_(source)
    elif isinstance(target, np.ndarray):
        np.copyto(target, source)
    elif isinstance(target, tuple):
        for target_item, source_item in zip(target, source, strict=True):
            _copy_into(target_item, source_item)
