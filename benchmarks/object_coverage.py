"""Checks that the set of `obs="objects"` holds the bodies that matter, on generated validation routes of Drive.

For each way to fill a set, it prints:
- the success of the expert when it is shown only the bodies in the set;
- on the drives of the expert that sees all, the share of steps at which the set alone changes its action;
- how often the body that `heedless` hits was in the set some seconds before, if it existed by then.

To pass, the default set must cost the expert at most 1% of its successes, and hold 99% of those bodies.
"""

from __future__ import annotations

import argparse
import collections
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from common import table_header, table_row

import carla_rl  # noqa: F401
from carla_rl.env.config.task import ObjectsConfig
from carla_rl.env.obs.objects import road_users
from carla_rl.env.state import EnvState
from carla_rl.env.tasks.drive.sources import GENERATED
from carla_rl.sim.scene import STEP, BodyKind

NUM_TYPES = 46
CHANGED = 0.1  # of the pedal or the steering
SAMPLE_EVERY = 10  # steps
SECONDS_BEFORE = (1, 3)
DEFAULT = ObjectsConfig()

Chooser = Callable[[EnvState], np.ndarray]
"""Gives bool (worlds, slots): which bodies are shown."""


def ranked(count: int) -> Chooser:
    def choose(state: EnvState) -> np.ndarray:
        shown = np.zeros(state.scene.bodies.shape, bool)
        slots = road_users.select(state, ObjectsConfig(count=count)).slots  # padding has the ego's
        np.put_along_axis(shown, slots.astype(int), True, 1)
        shown[:, 0] = True
        return shown

    return choose


def nearest(count: int, reach: float) -> Chooser:
    def choose(state: EnvState) -> np.ndarray:
        bodies = state.scene.bodies
        distances = np.hypot(bodies["x"] - bodies["x"][:, :1], bodies["y"] - bodies["y"][:, :1])
        distances[np.isin(bodies["kind"], (BodyKind.NONE, BodyKind.DEBRIS))] = np.inf
        return (distances <= reach) & (distances.argsort(1, kind="stable").argsort(1) <= count)

    return choose


EVERYTHING = "Every body"
DEFAULT_SET = f"{DEFAULT.count} by rank: the default"
CHOOSERS = {
    EVERYTHING: lambda state: np.ones(state.scene.bodies.shape, bool),
    DEFAULT_SET: ranked(DEFAULT.count),
    "16 by rank": ranked(16),
    "16 nearest": nearest(16, DEFAULT.range),
    "8 by rank": ranked(8),
    "8 nearest": nearest(8, DEFAULT.range),
    "4 nearest within 50 m, as in `vector`": nearest(4, 50),
}


def expert_shown(core: Any, choose: Chooser) -> np.ndarray:
    kinds = core.state.scene.bodies["kind"]
    true_kinds = kinds.copy()
    kinds[~choose(core.state)] = BodyKind.NONE
    actions = core.kind.expert_actions(core.state, True)
    kinds[:] = true_kinds
    return actions


def drives(env: Any, rounds: int, act: Callable[[Any], np.ndarray]) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """After each step: the core, the worlds that go on, and those that have just ended. A round has each type once."""
    for number in range(rounds):
        routes = GENERATED["validation"].start + number * NUM_TYPES + np.arange(NUM_TYPES)
        env.reset(seed=number * NUM_TYPES, options={"route": routes})
        core = env.core
        running = np.ones(NUM_TYPES, bool)
        while running.any():
            core.step(np.where(running[:, None], act(core), (-1.0, 0.0)))
            ended = running & (core.state.ending > 0)
            running = running & ~ended
            yield core, running, ended


def successes(env: Any, rounds: int, choose: Chooser) -> int:
    steps = drives(env, rounds, lambda core: expert_shown(core, choose))
    return sum(int(core.kind.succeeded(core.state)[ended].sum()) for core, _, ended in steps if ended.any())


def changed_actions(env: Any, rounds: int) -> tuple[dict[str, float], np.ndarray]:
    """The share of steps for each chooser, and how many bodies were in range at each of those steps."""
    changed = collections.defaultdict(list)
    counts = []
    for step, (core, running, _) in enumerate(
        drives(env, rounds, lambda core: expert_shown(core, CHOOSERS[EVERYTHING]))
    ):
        if step % SAMPLE_EVERY:
            continue
        actions = {name: expert_shown(core, choose)[running] for name, choose in CHOOSERS.items()}
        for name, own in actions.items():
            changed[name] += (np.abs(own - actions[EVERYTHING]) > CHANGED).any(1).tolist()
        counts += (ranked(256)(core.state)[running].sum(1) - 1).tolist()
    return {name: float(np.mean(own)) for name, own in changed.items()}, np.array(counts)


def hit_bodies_shown(env: Any, rounds: int) -> dict[tuple[str, int], list[bool]]:
    """By chooser and SECONDS_BEFORE."""
    found = collections.defaultdict(list)
    past: collections.deque[Any] = collections.deque(maxlen=round(max(SECONDS_BEFORE) / STEP) + 1)
    for core, _, ended in drives(env, rounds, lambda core: core.kind.expert_actions(core.state, False)):
        state = core.state
        engine = core.scenarios.engine
        serials = np.where(state.scene.bodies["kind"][:, 1:] > 0, engine.scripted.serials, -1)
        past.appendleft((serials, {name: choose(state) for name, choose in CHOOSERS.items()}))
        for world in np.flatnonzero(ended & (state.scene.collided > 0) & (engine.hit_slots > 0)):
            slot = engine.hit_slots[world]
            for seconds in SECONDS_BEFORE:
                back = round(seconds / STEP)
                if back < state.steps[world] and past[back][0][world, slot - 1] == serials[world, slot - 1]:
                    for name, shown in past[back][1].items():
                        found[name, seconds].append(bool(shown[world, slot]))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="routes of each scenario type")
    rounds = parser.parse_args().rounds
    env = gym.make_vec("CarlaRL/Drive-v1", NUM_TYPES, obs="vector", mode="validation").unwrapped
    changed, counts = changed_actions(env, rounds)
    hits = hit_bodies_shown(env, rounds)
    print(f"Bodies in range: median {np.median(counts):.0f}, most {counts.max()}; ", end="")
    print(f"over {DEFAULT.count} at {np.mean(counts > DEFAULT.count):.1%} of {len(counts):,} steps")
    before = [f"Hit body shown {seconds} s before, of {len(hits[EVERYTHING, seconds])}" for seconds in SECONDS_BEFORE]
    print(table_header("The set", f"Expert's successes, of {rounds * NUM_TYPES}", "Changed actions", *before))
    won = {}
    for name, choose in CHOOSERS.items():
        won[name] = successes(env, rounds, choose)
        shown = [sum(hits[name, seconds]) for seconds in SECONDS_BEFORE]
        print(table_row([name, won[name], f"{changed[name]:.2%}", *shown]), flush=True)
    holds_hits = all(np.mean(hits[DEFAULT_SET, seconds]) >= 0.99 for seconds in SECONDS_BEFORE)
    passed = holds_hits and won[DEFAULT_SET] >= 0.99 * won[EVERYTHING]
    print("pass" if passed else "FAIL")
    sys.exit(not passed)
