"""Lets the traffic run by itself on the built-in simulator, and counts what goes wrong.

A collision is two boxes, at least one of them a car's, that begin to overlap. A jam is a car that stands for 180 s on
end, the Leaderboard's limit. The exit status is 1 if any car is in a jam when the time is up.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import numpy as np

from carla_rl.roads import catalog
from carla_rl.sim import contact
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.scene import START, STEP, BodyKind
from carla_rl.sim.traffic.config import TrafficConfig
from carla_rl.sim.traffic.model import TrafficModel

JAM_SECONDS = 180.0


class TrafficOnlyWorld:
    """One world, whose ego is parked far from any road."""

    def __init__(self, town: str, settings: TrafficConfig, seed: int) -> None:
        loaded = catalog.load(town)
        world = np.zeros(1, int)
        self.simulator = BuiltinSimulator(loaded, 1, actor_counts=settings.actor_counts)
        self.model = TrafficModel(settings, loaded, 1, 8.0, np.array([0, -1]))
        self.scene = self.simulator.scene
        ego = np.zeros((1, 1), START)
        ego["x"] = loaded.points["x"].max() + 1000
        starts = self.model.reset(world, [np.random.default_rng(seed)], ego, np.zeros((1, 1), int))
        self.simulator.place(world, starts, self.model.lights())
        self.model.update(self.scene, world)

    def step(self) -> None:
        controls = self.model.controls(self.scene)
        for change in self.model.respawn(self.scene):
            self.simulator.replace(*change)
        self.simulator.step(controls, self.model.lights(STEP))
        self.model.update(self.scene)


def measure_traffic(town: str, settings: TrafficConfig, seconds: float, seed: int = 0) -> dict[str, Any]:
    world = TrafficOnlyWorld(town, settings, seed)
    bodies = world.scene.bodies[0]
    cars = world.model.cars[0]
    figures = {
        "cars": int((bodies["kind"] == BodyKind.VEHICLE).sum()),
        "walkers": int((bodies["kind"] == BodyKind.WALKER).sum()),
    }
    totals = dict.fromkeys(("km", "car_collisions", "walker_collisions", "signals_run", "jams", "longest_wait"), 0.0)
    standing = np.zeros(len(cars))
    touching = set[tuple[int, int]]()
    for _ in range(round(seconds / STEP)):
        world.step()
        present = bodies["kind"][: len(cars)] != BodyKind.NONE
        speed = np.hypot(bodies["vx"], bodies["vy"])[: len(cars)]
        hit = contact.first_overlaps(bodies, int(BodyKind.VEHICLE))
        pairs = {(min(pair), max(pair)) for pair in zip(np.flatnonzero(hit >= 0), hit[hit >= 0], strict=True)}
        for _, other in pairs - touching:
            totals["walker_collisions" if bodies["kind"][other] == BodyKind.WALKER else "car_collisions"] += 1
        touching = pairs
        standing = (standing + 1) * (present & (speed < 0.1))
        totals["km"] += speed[present].sum() * STEP / 1000
        totals["signals_run"] += np.count_nonzero(cars["ran"][present])
        totals["jams"] += np.count_nonzero(standing == round(JAM_SECONDS / STEP))
        totals["longest_wait"] = max(totals["longest_wait"], standing.max() * STEP)
    return {**figures, **totals, "jammed_at_end": int((standing * STEP >= JAM_SECONDS).sum())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--towns", nargs="+", default=["Grid", "Ring", "Roundabout", "Town01", "Town10HD"])
    parser.add_argument("--densities", nargs="+", default=["regular", "dense"])
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    stuck = 0
    print(
        "| Town | Cars | Walkers | Driven, km | Car collisions | Walkers hit | Signals run | Jams | Longest wait, s |"
    )
    print("|---" * 9 + "|")
    for name in flags.towns:
        for density in flags.densities:
            result = measure_traffic(name, TrafficConfig(density=density, signals=True), 60 * flags.minutes, flags.seed)
            stuck += result.pop("jammed_at_end")
            print(f"| {name} | {' | '.join(f'{value:,.0f}' for value in result.values())} |", flush=True)
    sys.exit(stuck > 0)
