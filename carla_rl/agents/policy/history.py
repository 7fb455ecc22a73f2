"""Frame stacking, for a policy that sees more than the latest observation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from carla_rl.agents.spaces import Packed


class History:
    """The recent observations of each world. `frames` is, by field, (worlds, steps, size), newest first."""

    def __init__(self, steps_back: Sequence[int], first: Packed) -> None:
        """Before an episode's start, its first observation is repeated, as in the replay buffer."""
        self._steps_back = list(steps_back)
        length = steps_back[-1] + 1
        self.frames = {name: np.repeat(values[:, None], length, axis=1) for name, values in first.items()}

    def push(self, packed: Packed, episode_start: np.ndarray) -> None:
        """`episode_start` marks the worlds where this observation begins an episode."""
        for name, frames in self.frames.items():
            frames[:, 1:] = frames[:, :-1]
            frames[:, 0] = packed[name]
            if len(self._steps_back) > 1:
                frames[episode_start] = packed[name][episode_start, None]

    def stacked(self) -> Packed:
        """The observations at `steps_back`, concatenated field by field."""
        return {name: frames[:, self._steps_back].reshape(len(frames), -1) for name, frames in self.frames.items()}
