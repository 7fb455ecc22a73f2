"""What the CARLA back end costs, and how collection grows with servers."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
from common import lite_servers, set_flags

import carla_rl
from rows import Row, rate_between, training, wait_for_metrics

PORT = 2600
SECONDS = 2.0
WARMUP_STEPS = 100  # not timed


def through_the_back_end() -> float:
    """With the view and with resets. The expert's own time is left out."""
    with gym.make("CarlaRL/Straight-v0", server=f"127.0.0.1:{PORT}", mode="eval") as env:
        env.reset(seed=0)
        expert = carla_rl.Expert(env)
        steps = -WARMUP_STEPS
        spent = 0.0
        while spent < SECONDS:
            action = expert()
            started_at = time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
            if steps >= 0:
                spent += time.perf_counter() - started_at
            steps += 1
    return steps / spent


def bare_client() -> float:
    import carla

    client = carla.Client("127.0.0.1", PORT, worker_threads=1)
    world = client.get_world()
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.05))
    blueprint = world.get_blueprint_library().find("vehicle.lincoln.mkz_2020")
    car = world.spawn_actor(blueprint, world.get_map().get_spawn_points()[0])
    steps = 0
    started_at = time.perf_counter()
    while time.perf_counter() - started_at < SECONDS:
        car.apply_control(carla.VehicleControl(throttle=0.3 * (steps % 2), brake=1 - steps % 2))
        world.tick()
        world.tick()
        world.get_snapshot().find(car.id).get_transform()
        steps += 1
    spent = time.perf_counter() - started_at
    car.destroy()
    world.apply_settings(carla.WorldSettings())
    return steps / spent


def collection(folder: Path, servers: int) -> list[float]:
    """Steps a second in a real run, over three intervals of 10 s. The learner works, but at a rate that leaves the
    policy as it is: a better one would reset less often."""
    out = folder / f"collect-{servers}"
    changes = set_flags({"collect.warmup": 100, "eval.every": "1e9", "agent.learning_rate": 1e-12})
    with lite_servers(servers, PORT, "--tick-ms", 50), training(out, "--actors", servers, *changes) as run:
        points = wait_for_metrics(run, out, count=18, after_updates=10)
    boundaries = points[2::5]  # a point is logged every 2 s
    return [rate_between(first, last, "step") for first, last in itertools.pairwise(boundaries)]


def rows(folder: Path) -> Iterator[Row]:
    ours = []
    baseline = []
    with lite_servers(1, PORT):
        for _ in range(5):
            ours.append(through_the_back_end())
            baseline.append(bare_client())
    yield Row("Steps a second through the CARLA back end; a bare client loop", ours, baseline, min_ratio=0.7)
    from_eight = collection(folder, 8)
    from_one = collection(folder, 1)
    yield Row("Steps a second from 8 servers at 50 ms a tick; from 1", from_eight, from_one, min_ratio=7.5)
