"""The cycle of the traffic lights."""

from __future__ import annotations

import numpy as np

from carla_rl.jit import kernel
from carla_rl.roads.town import Town
from carla_rl.sim.scene import Light

YELLOW_SECONDS, ALL_RED_SECONDS = 3.0, 2.0  # CARLA's defaults


class Cycle:
    """Each group's phases take turns. A group with a single phase is red for as long as if it had two."""

    def __init__(self, town: Town, worlds: int, green_seconds: float) -> None:
        self._group = town.stop_lines["group"].copy()
        self._phase = town.stop_lines["phase"].copy()
        self._phases = np.full(self._group.max(initial=-1) + 1, 2)
        lit = self._group >= 0
        np.maximum.at(self._phases, self._group[lit], self._phase[lit] + 1)
        self._green = green_seconds
        self.offsets = np.zeros((worlds, len(self._phases)))  # the share of its cycle at which each group starts

    def states(self, clock: np.ndarray) -> np.ndarray:
        """Every stop line's Light, (worlds, lines), `clock` seconds into each world's episode."""
        states = np.full((len(clock), len(self._group)), Light.OFF, np.int8)
        _cycle(states, clock, self.offsets, self._group, self._phase, self._phases, self._green)
        return states


@kernel
def _cycle(
    states: np.ndarray,
    clock: np.ndarray,
    offsets: np.ndarray,
    groups: np.ndarray,
    phase: np.ndarray,
    phases: np.ndarray,
    green: float,
) -> None:
    turn = green + YELLOW_SECONDS + ALL_RED_SECONDS
    for world in range(len(states)):
        for line, group in enumerate(groups):
            if group >= 0:
                period = turn * phases[group]
                since = (clock[world] + offsets[world, group] * period - phase[line] * turn) % period
                states[world, line] = (since < green) + (since < green + YELLOW_SECONDS)
