"""What the CARLA back end costs, and how collection grows with servers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
from common import lite_servers

import carla_rl
from carla_rl.runs.metrics import read_rows
from rows import Row, training

PORT = 2600
SECONDS = 2.0


def through_the_back_end() -> float:
    """With the view and with resets. The expert's own time is left out."""
    with gym.make("CarlaRL/Straight-v0", server=f"127.0.0.1:{PORT}", mode="eval") as env:
        env.reset(seed=0)
        expert = carla_rl.Expert(env)
        steps = -100
        spent = 0.0
        while spent < SECONDS:
            action = expert()
            began = time.perf_counter()
            if any(env.step(action)[2:4]):
                env.reset()
            steps, spent = steps + 1, spent + (time.perf_counter() - began) * (steps >= 0)
    return steps / spent


def bare() -> float:
    import carla

    client = carla.Client("127.0.0.1", PORT, worker_threads=1)
    world = client.get_world()
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.05))
    blueprint = world.get_blueprint_library().find("vehicle.lincoln.mkz_2020")
    car = world.spawn_actor(blueprint, world.get_map().get_spawn_points()[0])
    steps = 0
    began = time.perf_counter()
    while (spent := time.perf_counter() - began) < SECONDS:
        car.apply_control(carla.VehicleControl(throttle=0.3 * (steps % 2), brake=1 - steps % 2))
        world.tick()
        world.tick()
        world.get_snapshot().find(car.id).get_transform()
        steps += 1
    car.destroy()
    world.apply_settings(carla.WorldSettings())
    return steps / spent


def collection(folder: Path, servers: int) -> list[float]:
    """Steps a second in a real run, over three spells of 10 s. The learner works, but at a rate that leaves the
    policy as it is: a better one would reset less often."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(lite_servers(servers, PORT, "--tick-ms", 50))
        changes = "--set", "collect.warmup=100", "--set", "eval.every=1e9", "--set", "agent.learning_rate=1e-12"
        run = stack.enter_context(training(out := folder / f"collect-{servers}", "--actors", servers, *changes))
        while len(points := [row for row in read_rows(out / "metrics.jsonl") if row["updates"] > 10]) < 18:
            assert run.poll() is None
            time.sleep(1)
    spells = zip(points[2::5], points[7::5], strict=False)
    return [(last["step"] - first["step"]) / (last["seconds"] - first["seconds"]) for first, last in spells]


def rows(folder: Path) -> Iterator[Row]:
    with lite_servers(1, PORT):
        ours, theirs = zip(*((through_the_back_end(), bare()) for _ in range(5)), strict=True)
    yield Row("Steps a second through the CARLA back end; a bare client loop", ours, theirs, 0.5)
    yield Row(
        "Steps a second from 8 servers at 50 ms a tick; from 1", collection(folder, 8), collection(folder, 1), 7.5
    )
