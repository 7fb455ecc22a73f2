"""The recent observations of a batch of episodes, for a policy that sees more than the last."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from carla_rl.agents.spaces import Packed


class History:
    def __init__(self, steps_back: Sequence[int], first: Packed) -> None:
        """Before an episode's start, its first observation is repeated, as in replay."""
        self._steps_back = list(steps_back)
        self.frames = {name: np.repeat(values[:, None], steps_back[-1] + 1, 1) for name, values in first.items()}

    def push(self, packed: Packed, fresh: np.ndarray) -> None:
        """`fresh` marks the worlds where this observation begins an episode."""
        for name, frames in self.frames.items():
            frames[:, 1:] = frames[:, :-1]
            frames[:, 0] = packed[name]
            if len(self._steps_back) > 1:
                frames[fresh] = packed[name][fresh, None]

    def stacked(self) -> Packed:
        return {name: frames[:, self._steps_back].reshape(len(frames), -1) for name, frames in self.frames.items()}
