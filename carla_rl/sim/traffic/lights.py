"""The fixed-time cycle of the traffic lights, and how stop signs show in a scene."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from carla_rl.jit import Fields, inner
from carla_rl.roads.town import Town
from carla_rl.sim.scene import Light

# CARLA's defaults.
YELLOW_SECONDS = 3.0
ALL_RED_SECONDS = 2.0

_ROUNDING_SECONDS = 1e-6  # a change counts as due this early
_RED, _YELLOW, _GREEN = range(3)  # as in Light; a kernel uses no constant from another file


class _Groups(NamedTuple):
    """The lights, sorted by group and phase."""

    phase_counts: np.ndarray
    first_phases: np.ndarray  # where each group's phases begin in `first_lines`
    first_lines: np.ndarray  # where each phase's stop lines begin in `lines`, and where the last one's end
    lines: np.ndarray


class _Shown(NamedTuple):
    """For each world: the latest states, and what tells for how long they hold."""

    states: np.ndarray  # (worlds, lines)
    clock: np.ndarray
    first_offset: np.ndarray  # offsets are drawn together, so this one changes whenever they do
    next_change: np.ndarray  # (worlds, groups), by the clock


class LightCycle:
    """Each group's phases take turns. A group with a single phase is red for as long as if it had two.

    A step sets only the lights of the groups that change in it.
    """

    def __init__(self, town: Town, num_worlds: int, green_seconds: float) -> None:
        lines = np.flatnonzero(town.stop_lines["group"] >= 0)
        groups = town.stop_lines["group"][lines]
        phases = town.stop_lines["phase"][lines]
        num_groups = groups.max(initial=-1) + 1
        phase_counts = np.full(num_groups, 2)
        np.maximum.at(phase_counts, groups, phases + 1)
        first_phases = phase_counts.cumsum() - phase_counts
        line_counts = np.bincount(first_phases[groups] + phases, minlength=phase_counts.sum())
        first_lines = np.append(0, line_counts.cumsum())
        self._groups = tuple(_Groups(phase_counts, first_phases, first_lines, lines[np.lexsort((phases, groups))]))
        self._green_seconds = float(green_seconds)
        self.offsets = np.zeros((num_worlds, num_groups))  # the fraction of its cycle at which each group starts
        self._states = np.full((num_worlds, len(town.stop_lines)), Light.OFF, np.int8)
        never = np.full(num_worlds, np.inf)
        self._shown = tuple(_Shown(self._states, never, np.zeros(num_worlds), np.zeros_like(self.offsets)))

    def states(self, clock: np.ndarray) -> np.ndarray:
        """Every stop line's Light, (worlds, lines), `clock` seconds into each world's episode.

        The next call overwrites the result, which the caller must not change.
        """
        if self.offsets.size:
            _update_states(self._shown, clock, self.offsets, self._groups, self._green_seconds)
        return self._states


@inner
def _update_states(
    shown_fields: Fields, clock: np.ndarray, offsets: np.ndarray, group_fields: Fields, green_seconds: float
) -> None:
    shown = _Shown(*shown_fields)
    groups = _Groups(*group_fields)
    for world in range(len(clock)):
        now = clock[world]
        is_new = now < shown.clock[world] or offsets[world, 0] != shown.first_offset[world]
        if now == shown.clock[world] and not is_new:
            continue
        shown.clock[world] = now
        shown.first_offset[world] = offsets[world, 0]
        due = np.inf if is_new else now + _ROUNDING_SECONDS
        next_change = shown.next_change[world]
        for group in range(len(next_change)):
            if next_change[group] <= due:
                seconds_left = _set_group(shown.states[world], groups, group, now, offsets[world, group], green_seconds)
                next_change[group] = now + seconds_left


@inner
def _set_group(states: np.ndarray, groups: _Groups, group: int, now: float, offset: float, green: float) -> float:
    """Sets the lights of one group, and returns the seconds until one of them changes."""
    phase_seconds = green + YELLOW_SECONDS + ALL_RED_SECONDS
    period = phase_seconds * groups.phase_counts[group]
    seconds_left = np.inf
    for phase in range(groups.phase_counts[group]):
        since_green = (now + offset * period - phase * phase_seconds) % period
        state = _RED
        ends = period
        if since_green < green:
            state = _GREEN
            ends = green
        elif since_green < green + YELLOW_SECONDS:
            state = _YELLOW
            ends = green + YELLOW_SECONDS
        seconds_left = min(seconds_left, ends - since_green)
        index = groups.first_phases[group] + phase
        for k in range(groups.first_lines[index], groups.first_lines[index + 1]):
            states[groups.lines[k]] = state
    return seconds_left


class StopSigns:
    """Shows stop signs as the ego sees them: red until it has stopped there, and then green."""

    def __init__(self, signs: np.ndarray) -> None:
        """`signs` is that of a `RoadNetwork`."""
        self._keep = np.where(signs >= 0, 0, -1).astype(np.int8)
        self._lines = np.argsort(signs, kind="stable")
        self._first_lines = np.searchsorted(signs[self._lines], np.arange(signs.max(initial=-1) + 2))

    def show(self, lights: np.ndarray, worlds: np.ndarray, cars: np.ndarray) -> None:
        """Writes them into a scene's `lights`, in these worlds. `cars` is CAR (worlds, slots)."""
        _show_signs(lights, worlds, cars, self._keep, self._lines, self._first_lines)


@inner
def _show_signs(
    lights: np.ndarray, worlds: np.ndarray, cars: np.ndarray, keep: np.ndarray, lines: np.ndarray, firsts: np.ndarray
) -> None:
    for world in worlds:
        states = lights[world]
        for line in range(len(states)):
            states[line] &= keep[line]  # red is 0; this takes many lines in one instruction
        sign = cars[world, 0].obeyed_sign
        if 0 <= sign < len(firsts) - 1:
            for k in range(firsts[sign], firsts[sign + 1]):
                states[lines[k]] = _GREEN
