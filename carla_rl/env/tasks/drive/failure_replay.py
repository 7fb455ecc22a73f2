"""Draws training routes, and returns to those on which the driver has lately failed.

It is a simple prioritized level replay (Jiang et al., arXiv:2010.03934). Only a route's first episode counts. If a
replay that failed were kept again, the few routes that nobody can pass would crowd out the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from carla_rl.scenarios.program import Program

KEPT_FAILURES = 256


class FailureReplay:
    def __init__(self, numbers: Sequence[int], share: float, program: Callable[[int], Program]) -> None:
        """That `share` of the draws is from the failures, once there are enough. The rest is from all `numbers`."""
        self._numbers = numbers
        self._share = share
        self._failures = np.full(KEPT_FAILURES, -1)  # a ring of routes' numbers
        self._count = np.zeros(1, int)  # of those that were ever kept
        self._new_program = program
        self._kept_program = functools.lru_cache(2 * KEPT_FAILURES)(program)

    def live_arrays(self) -> list[np.ndarray]:
        return [self._failures, self._count]

    def draw(self, generator: np.random.Generator) -> int:
        if self._share and generator.random() < self._share:
            number = int(generator.choice(self._failures))
            if number >= 0:
                return number
        return self._numbers[int(generator.integers(len(self._numbers)))]

    def program(self, number: int) -> Program:
        """Compiling a route takes as long as 50 steps, so those of the failures are cached."""
        return self._kept_program(number) if number in self._failures else self._new_program(number)

    def add_failure(self, number: int) -> None:
        if self._share and number not in self._failures:
            self._failures[self._count[0] % KEPT_FAILURES] = number
            self._count += 1
