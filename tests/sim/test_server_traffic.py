"""Traffic and lights through the real client, against lite servers."""

import collections
import itertools
import subprocess

import gymnasium as gym
import isolation
import numpy as np
import pytest
import support

from carla_rl import Expert
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.sim.carla.connection import Connection
from carla_rl.sim.carla.lights import LightController
from carla_rl.sim.scene import BodyKind, Light

carla = pytest.importorskip("carla")


def make(server, task, **options):
    return gym.make(f"CarlaRL/{task}-v0", server=server and server.address, mode="eval", obs="vector", **options)


def scene(env):
    return env.unwrapped.core.state.scene


def distances(bodies, others):
    return np.hypot(bodies["x"] - others["x"], bodies["y"] - others["y"])


def lights_after_reset(env, seed):
    env.reset(seed=seed)
    return scene(env).lights.copy()


def test_traffic_is_driven_by_batched_controls_and_behaves_as_on_the_built_in_simulator(lite, monkeypatch):
    server = lite()
    batches = []
    apply_batch = Connection.apply_batch

    def record_batch(connection, required=(), optional=()):
        batches.append(collections.Counter(type(command).__name__ for command in [*required, *optional]))
        return apply_batch(connection, required, optional)

    def record_tick(connection, commands=(), tick=Connection.tick):
        batches.append(collections.Counter(type(command).__name__ for command in commands))
        tick(connection, commands)

    monkeypatch.setattr(Connection, "apply_batch", record_batch)
    monkeypatch.setattr(Connection, "tick", record_tick)
    with make(server, "Town") as remote, make(None, "Town") as local:
        for seed in (0, 1):
            remote.reset(seed=seed)
            local.reset(seed=seed)
            start = scene(remote).bodies[0, :71].copy()
            batches.clear()
            for _ in range(80):
                remote.step(Expert(remote)())
                local.step(Expert(local)())
                assert np.array_equal(scene(remote).lights, scene(local).lights)
            on_server = scene(remote).bodies[0, :71]
            built_in = scene(local).bodies[0]
            assert np.array_equal(on_server["kind"], built_in["kind"])
            for kind, metres in ((BodyKind.VEHICLE, 30), (BodyKind.WALKER, 6)):
                of_kind = on_server["kind"] == kind
                assert np.median(distances(on_server, built_in)[of_kind]) < 1
                assert np.median(distances(on_server, start)[of_kind]) > metres
            assert sum(batches, collections.Counter()).keys() == {"ApplyVehicleControl", "ApplyWalkerControl"}
            assert sum(map(bool, batches)) == 80
    world = support.assert_left_clean(server.port)
    assert not any(light.is_frozen() for light in world.get_actors().filter("traffic.traffic_light"))


def test_a_reset_seeds_the_lights_and_their_states_are_the_servers(lite, monkeypatch):
    server = lite()
    with make(server, "Navigate", town="Grid") as env:
        first, other, again = [lights_after_reset(env, seed) for seed in (0, 1, 0)]
        assert np.array_equal(first, again)
        assert not np.array_equal(first, other)
        monkeypatch.setattr(LightController, "set_states", lambda *_: None)
        for light in env.unwrapped.core.simulator._connection.frozen_lights:
            light.set_state(carla.TrafficLightState.Yellow)
        env.step(np.zeros(2))
        assert (scene(env).lights == Light.YELLOW).all()


def test_a_reset_replaces_walkers_that_died_unseen_and_cars_that_are_gone(lite):
    server = lite()
    with make(server, "Town", traffic={"vehicles": 2, "walkers": 2}) as env:
        env.reset(seed=0)
        before = list(env.unwrapped.core.simulator._actors.ids)
        _, gone, killer, victim, _ = before
        x, y, z = (float(scene(env).bodies[axis][0, 3]) for axis in "xyz")
        on_the_walker = carla.command.ApplyTransform(killer, carla.Transform(carla.Location(x, y, z)))
        client = server.client()
        client.apply_batch_sync([on_the_walker])
        env.step(np.zeros(2))
        client.apply_batch_sync([carla.command.DestroyActor(gone)])

        env.reset(seed=0)
        after = env.unwrapped.core.simulator._actors.ids
        assert set(before) - set(after) == {gone, victim}
        start = scene(env).bodies[0, :5].copy()
        assert start["kind"].all()
        for _ in range(20):
            env.step(np.array([-1, 0]))
        assert (distances(scene(env).bodies[0, :5], start)[3:] > 1).all()
        del client
    support.assert_left_clean(server.port)


@pytest.mark.parametrize("task", ["Follow", "Junction", "Roundabout"])
@pytest.mark.slow
def test_the_expert_gets_through_and_the_heedless_driver_collides(task, lite):
    def collides(env, seed):
        return support.drive(env, TrafficBlindExpert(env), seed)[2][-1]["ending"] == "collision"

    built_in = make(None, task)
    risky_seeds = list(itertools.islice((seed for seed in range(200) if collides(built_in, seed)), 3))
    with make(lite(), task) as env:
        assert all(support.drive(env, Expert(env), seed)[2][-1]["is_success"] for seed in range(3))
        assert any(collides(env, seed) for seed in risky_seeds)


@pytest.mark.slow
def test_the_traffic_manager_drives_with_a_port_for_each_server(request, lite):
    if not isolation.is_inside():
        try:
            return isolation.run_inside(request, timeout=120)
        except subprocess.TimeoutExpired:  # CARLA's Traffic Manager sometimes loses a wake-up, and hangs in `tick`
            return isolation.run_inside(request, timeout=240)
    options = {"traffic": {"driver": "manager", "vehicles": 8, "walkers": 0}}
    with make(lite("--tick-ms", 10), "Town", **options) as env:
        for seed in (0, 1):
            env.reset(seed=seed)
            start = scene(env).bodies[0, 1:9].copy()
            for _ in range(60):
                env.step(Expert(env)())
            cars = scene(env).bodies[0, 1:9]
            assert np.median(distances(cars, start)) > 15
            assert (np.hypot(cars["vx"], cars["vy"]) > 3).sum() >= 4
        with make(lite(), "Town", **options) as second:
            ports = {each.unwrapped.core.simulator._connection.traffic_manager.get_port() for each in (env, second)}
        assert len(ports) == 2
    return None
