"""Keeps what a run changes in the whole process apart from the Python program that called it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping

import numpy as np

VARIABLES = (
    *("CUDA_DEVICE_ORDER", "PYGAME_HIDE_SUPPORT_PROMPT", "SDL_VIDEODRIVER", "SDL_AUDIODRIVER"),
    *("CARLA_RL_NOTED_NO_CACHE", "LD_LIBRARY_PATH", "TORCHINDUCTOR_CACHE_DIR"),
)
"""Those that a run sets, or that OpenCV and torch set as it imports them. Others may be another thread's business."""

Snapshot = list[Callable[[], object]]
"""Calls that each put one thing back."""


class SeparateState:
    """The process's global state in two versions: the caller's and the run's."""

    def __init__(self) -> None:
        self._with_torch = False
        self._callers: Snapshot = []
        self._own_variables: dict[str, str] = {}

    @contextlib.contextmanager
    def of_the_run(self, with_torch: bool = False) -> Iterator[None]:
        """`with_torch` adds torch's settings and the global random generators, for a serial run."""
        self._with_torch = with_torch
        self._callers = self._take_snapshot()
        callers_names = set(os.environ)
        for name, value in self._own_variables.items():
            os.environ.setdefault(name, value)
        try:
            yield
        finally:
            added = [name for name in VARIABLES if name in os.environ and name not in callers_names]
            self._own_variables = {name: os.environ[name] for name in added}
            _restore(self._callers)
            self._callers = []

    @contextlib.contextmanager
    def of_the_caller(self) -> Iterator[None]:
        """For a callback within `of_the_run`. What it changes outlasts the run, and does not reach it."""
        own = self._take_snapshot()
        _restore(self._callers)
        try:
            yield
        finally:
            self._callers = self._take_snapshot()
            _restore(own)

    def _take_snapshot(self) -> Snapshot:
        variables = {name: os.environ.get(name) for name in VARIABLES}
        snapshot: Snapshot = [functools.partial(_set_variables, variables)]
        return snapshot + _torch_snapshot() if self._with_torch else snapshot


def import_without_drawing(module: str) -> None:
    """For a module that draws from `random` as it is imported, which would shift a seeded program's numbers."""
    if module not in sys.modules:
        state = random.getstate()
        importlib.import_module(module)
        random.setstate(state)


def _restore(snapshot: Snapshot) -> None:
    for put_back in snapshot:
        put_back()


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _torch_snapshot() -> Snapshot:
    import torch

    cudnn = torch.backends.cudnn
    snapshot: Snapshot = [
        functools.partial(random.setstate, random.getstate()),
        functools.partial(np.random.set_state, np.random.get_state()),
        functools.partial(torch.set_rng_state, torch.get_rng_state()),
        functools.partial(torch.set_num_threads, torch.get_num_threads()),
        functools.partial(setattr, cudnn, "deterministic", cudnn.deterministic),
    ]
    device = 0
    if torch.cuda.is_initialized():
        device = torch.cuda.current_device()
        snapshot.append(functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
    snapshot.append(lambda: torch.cuda.set_device(device) if torch.cuda.is_initialized() else None)
    return snapshot
