"""Measures the gap that the ego takes when it drives into a junction without waiting for its turn."""

from __future__ import annotations

import numpy as np

from carla_rl.jit import inner, kernel

MOVING_SPEED = 1.0  # m/s; nobody has to give way to a slower car
PASSING_SECONDS = 1.0  # the ego may roll in behind a car that will be out of its way this soon


@kernel
def measure(
    worlds: np.ndarray,
    bodies: np.ndarray,
    cars: np.ndarray,
    paths: np.ndarray,
    links: np.ndarray,
    conflicts: np.ndarray,
    gaps: np.ndarray,
) -> None:
    """Sets each world's gap: the seconds until a car with the right of way reaches the conflict zone.

    It is infinite unless the ego has entered that zone in the last step, with no reservation. Call this before
    `rules.obey`, which gives the ego one by force.
    """
    for world in worlds:
        ego = cars[world, 0]
        gaps[world] = np.inf
        s = ego.s
        for i in range(ego.link_count):
            link = links[paths[world, 0, i]]
            if i >= ego.reserved_links and s - ego.step_distance <= link.zone_start < s:
                for conflict in conflicts[link.conflict_first : link.conflict_end]:
                    if links[conflict.other_link].priority > link.priority:
                        arrival = _first_arrival(conflict, bodies[world], cars[world], paths[world], links)
                        gaps[world] = min(gaps[world], arrival)
            s -= link.length


@inner
def _first_arrival(
    conflict: np.record, bodies: np.ndarray, cars: np.ndarray, paths: np.ndarray, links: np.ndarray
) -> float:
    """The seconds until a car on the conflict's other link is in its zone, at its present speed. 0 if one is."""
    first = np.inf
    for slot in range(1, len(cars)):
        car = cars[slot]
        if not car.active or bodies[slot].kind == 0 or car.speed < MOVING_SPEED:
            continue
        s = car.s
        for i in range(car.link_count):
            link = links[paths[slot, i]]
            if paths[slot, i] == conflict.other_link:
                to_zone = max(link.zone_start - s, 0.0)
                has_passed = s + PASSING_SECONDS * car.speed > conflict.other_end
                is_held_up = car.assured_distance < to_zone  # by a signal or a queue
                if not has_passed and not is_held_up:
                    first = min(first, to_zone / car.speed)
            s -= link.length
    return first


@kernel
def distances_to_zones(worlds: np.ndarray, cars: np.ndarray, paths: np.ndarray, links: np.ndarray) -> np.ndarray:
    """For each of these worlds, the metres from its ego to the next conflict zone that it has yet to enter."""
    distances = np.full(len(worlds), np.inf)
    for row, world in enumerate(worlds):
        s = cars[world, 0].s
        for i in range(cars[world, 0].link_count):
            link = links[paths[world, 0, i]]
            if s <= link.zone_start:
                distances[row] = min(distances[row], link.zone_start - s)
            s -= link.length
    return distances
