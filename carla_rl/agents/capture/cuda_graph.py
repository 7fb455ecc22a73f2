"""A function's GPU kernels as a CUDA graph, which launches them all at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")


class CudaGraph(Generic[Result]):
    """Making one does the work of `function` once. `replay` does it again, and overwrites the tensors in `result`."""

    def __init__(self, function: Callable[[], Result], generator: torch.Generator) -> None:
        """`function` may draw from `generator`, which then moves on with each replay."""
        self._graph = torch.cuda.CUDAGraph()
        self._graph.register_generator_state(generator)
        # The loader's thread goes on copying batches meanwhile, which the default mode would take for an error.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self.result = function()
        self.replay()  # capturing runs nothing

    def replay(self) -> None:
        self._graph.replay()
