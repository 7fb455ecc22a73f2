"""The fixed-time cycle of the traffic lights."""

from __future__ import annotations

import numpy as np

from carla_rl.jit import kernel
from carla_rl.roads.town import Town
from carla_rl.sim.scene import Light

# CARLA's defaults.
YELLOW_SECONDS = 3.0
ALL_RED_SECONDS = 2.0

_RED, _YELLOW, _GREEN = range(3)  # as in Light; a kernel uses no constant from another file


class LightCycle:
    """Each group's phases take turns. A group with a single phase is red for as long as if it had two."""

    def __init__(self, town: Town, num_worlds: int, green_seconds: float) -> None:
        self._line_groups = town.stop_lines["group"].copy()
        self._line_phases = town.stop_lines["phase"].copy()
        num_groups = self._line_groups.max(initial=-1) + 1
        self._phase_counts = np.full(num_groups, 2)
        is_light = self._line_groups >= 0
        np.maximum.at(self._phase_counts, self._line_groups[is_light], self._line_phases[is_light] + 1)
        self._green_seconds = green_seconds
        self.offsets = np.zeros((num_worlds, num_groups))  # the fraction of its cycle at which each group starts

    def states(self, clock: np.ndarray) -> np.ndarray:
        """Every stop line's Light, (worlds, lines), `clock` seconds into each world's episode."""
        states = np.full((len(clock), len(self._line_groups)), Light.OFF, np.int8)
        _fill_states(
            states, clock, self.offsets, self._line_groups, self._line_phases, self._phase_counts, self._green_seconds
        )
        return states


@kernel
def _fill_states(
    states: np.ndarray,
    clock: np.ndarray,
    offsets: np.ndarray,
    line_groups: np.ndarray,
    line_phases: np.ndarray,
    phase_counts: np.ndarray,
    green_seconds: float,
) -> None:
    phase_seconds = green_seconds + YELLOW_SECONDS + ALL_RED_SECONDS
    for world in range(len(states)):
        for line, group in enumerate(line_groups):
            if group < 0:
                continue
            period = phase_seconds * phase_counts[group]
            since_green = (clock[world] + offsets[world, group] * period - line_phases[line] * phase_seconds) % period
            if since_green < green_seconds:
                states[world, line] = _GREEN
            elif since_green < green_seconds + YELLOW_SECONDS:
                states[world, line] = _YELLOW
            else:
                states[world, line] = _RED
