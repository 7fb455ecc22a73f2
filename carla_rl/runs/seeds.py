"""Training, validation and test episodes never share a seed."""

from __future__ import annotations

import enum


class SeedSet(enum.IntEnum):
    """Three sets of episode seeds that share none."""

    TRAINING = 1
    VALIDATION = 2  # picks the best policy
    TEST = 3  # used by `evaluate` alone

    def first(self, seed: int, stream: int = 0) -> int:
        """The first of 2³² consecutive seeds. `seed` is below 2⁶⁴."""
        return (stream << 128) | (self.value << 96) | (seed << 32)

    @staticmethod
    def seed_of(first: int) -> int:
        """The `seed` that gave this first one."""
        return (first >> 32) % 2**64
