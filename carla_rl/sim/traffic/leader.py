"""The speed profile of the car that the ego follows: cruise, brake, wait, and again."""

from __future__ import annotations

import numpy as np

CYCLES = 6  # of cruising and braking, after which the profile repeats
CRUISE_SECONDS = (3.0, 7.0)
SLOW_SECONDS = (1.0, 3.0)
SLOW_SPEED_FRACTION = (0.2, 0.5)  # of the cruising speed
DECELERATION = (3.0, 6.0)  # m/s²
FULL_STOP_PROBABILITY = 0.6  # that a cycle ends at rest; the first always does

SEGMENT = np.dtype([("until", "f8"), ("speed", "f8"), ("braking", "f8")])
"""Up to `until` seconds into the profile, the leader aims for `speed`, and slows by at most `braking` m/s²."""


def draw_profile(rng: np.random.Generator, cruising_speed: float) -> np.ndarray:
    """Two SEGMENTs for each cycle: a cruising one and a slow one."""
    slow_fraction = rng.uniform(*SLOW_SPEED_FRACTION, CYCLES)
    stops = rng.random(CYCLES) <= FULL_STOP_PROBABILITY
    stops[0] = True
    slow_fraction[stops] = 0.0
    deceleration = rng.uniform(*DECELERATION, CYCLES)
    braking_seconds = cruising_speed * (1 - slow_fraction) / deceleration
    slow_seconds = braking_seconds + rng.uniform(*SLOW_SECONDS, CYCLES)
    cruise_seconds = rng.uniform(*CRUISE_SECONDS, CYCLES)

    profile = np.zeros(2 * CYCLES, SEGMENT)
    profile["speed"][0::2] = cruising_speed
    profile["speed"][1::2] = cruising_speed * slow_fraction
    profile["braking"] = np.repeat(deceleration, 2)
    profile["until"] = np.stack([cruise_seconds, slow_seconds], 1).cumsum()
    return profile


def current_segments(profiles: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """The SEGMENT that each world's leader is in, `clock` seconds into the episode. `profiles` has a row a world."""
    period = profiles["until"][:, -1]
    is_over = profiles["until"] <= (clock % period)[:, None]
    return profiles[np.arange(len(profiles)), is_over.sum(1)]
