"""The script of the car that the ego follows: cruise, brake, wait, and again."""

from __future__ import annotations

import numpy as np

ROUNDS = 6  # after which the script repeats
CRUISE_SECONDS = (3.0, 7.0)
SLOW_SECONDS = (1.0, 3.0)
BRAKING = (3.0, 6.0)  # m/s²
STOPPING = 0.6  # the share of rounds that end at rest; the first always does

ACT = np.dtype([(name, "f8") for name in ("until", "speed", "braking")])


def draw_script(generator: np.random.Generator, cruising: float) -> np.ndarray:
    """ACTs, two for each round."""
    script = np.zeros((ROUNDS, 2), ACT)
    slow = generator.uniform(0.2, 0.5, ROUNDS) * (generator.random(ROUNDS) > STOPPING) * (np.arange(ROUNDS) > 0)
    script["speed"][:, 0] = cruising
    script["speed"][:, 1] = cruising * slow
    script["braking"] = generator.uniform(*BRAKING, (ROUNDS, 1))
    slowing = cruising * (1 - slow) / script["braking"][:, 0] + generator.uniform(*SLOW_SECONDS, ROUNDS)
    script["until"] = np.stack([generator.uniform(*CRUISE_SECONDS, ROUNDS), slowing], 1).cumsum().reshape(ROUNDS, 2)
    return script.reshape(-1)


def present_acts(scripts: np.ndarray, clock: np.ndarray) -> np.ndarray:
    """The ACT that each world is in."""
    done = scripts["until"] <= (clock % scripts["until"][:, -1])[:, None]
    return scripts[np.arange(len(scripts)), done.sum(1)]
