"""The CARLA back end, with the real client, against lite servers."""

import contextlib
import gc
import os
import shutil
import signal
import socket
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
import support
import xodr

import carla_rl
from carla_rl import CarlaRLError, Expert, SimulatorError
from carla_rl.env.config.task import CHANNELS
from carla_rl.roads import catalog
from carla_rl.server import wire
from carla_rl.sim.carla import generated_towns
from carla_rl.sim.carla.address import ServerAddress, Timeouts
from carla_rl.sim.carla.versions import client_version

carla = pytest.importorskip("carla")

ROUTE = [{"town": "Ring", "start": (100, 1.75, 0), "goal": (300, 1.75, 0)}]


def make(server, task="Straight", **options):
    return gym.make(f"CarlaRL/{task}-v0", server=server and server.address, mode="eval", **options)


def town_of(env):
    return env.unwrapped.core.simulator.town


def actor_types(world):
    return sorted(actor.type_id for actor in world.get_actors() if actor.type_id.startswith(("vehicle", "sensor")))


def park(world, x):
    """Spawns a car as another client, in the ring's first lane."""
    blueprint = world.get_blueprint_library().find("vehicle.lincoln.mkz_2017")
    return world.spawn_actor(blueprint, carla.Transform(carla.Location(x, 1.75, 0.3)))


def test_our_town_is_sent_without_walls_and_drives_as_on_the_built_in_simulator(lite):
    server = lite("--town", "Ring")
    with make(server, "Curve") as remote, make(None, "Curve") as local:
        assert (town_of(remote).name, town_of(remote).digest) == ("Grid", town_of(local).digest)
        for seed in range(6):
            observations, rewards, infos = support.drive(remote, Expert(remote), seed)
            local_observations, local_rewards, local_infos = support.drive(local, Expert(local), seed)
            for key, tolerance in (("x", 0.01), ("y", 0.01), ("yaw", 1e-4), ("speed", 0.1)):
                assert infos[0][key] == pytest.approx(local_infos[0][key], abs=tolerance)
            assert (observations[0]["bev"] != local_observations[0]["bev"]).mean() < 0.002
            assert np.abs(observations[0]["state"] - local_observations[0]["state"]).max() < 0.02
            # Without the right gear the car would lag from rest, or slow sharply at speed.
            assert infos[8]["speed"] == pytest.approx(local_infos[8]["speed"], abs=0.3)
            assert infos[-1]["is_success"]
            assert sum(rewards) == pytest.approx(sum(local_rewards), abs=1.5)
    assert "with walls 0 m high" in server.log
    make(server).close()
    assert server.log.count("loaded OpenDriveMap") == 1


def test_a_listed_carla_town_is_loaded_by_name_and_can_be_pulled(lite, real_map, tmp_path, fleet):
    shutil.copy(real_map("Town01"), tmp_path)
    server = lite(CARLA_RL_MAPS=str(tmp_path))
    with make(server) as env:
        assert (town_of(env).name, town_of(env).digest) == ("Town01", catalog.load(real_map("Town01")).digest)
        assert support.drive(env, Expert(env), 0)[2][-1]["is_success"]
    support.command("maps", "pull", "--server", server.address, "town01")
    assert "Town01" in support.command("maps", "list").stdout
    assert server.log.count("loaded Town01") == 1
    assert "received OpenDRIVE" not in server.log
    with pytest.raises(CarlaRLError, match=r"unknown town 'Town07'.*The server .* has: Town01"):
        make(server, town="Town07")


def test_a_reset_meets_the_roads_height_and_slope_even_at_survey_coordinates(lite, tmp_path):
    path = xodr.write(tmp_path, xodr.road(x=455_000, y=5_297_000, z=40, slope=0.14))
    with make(lite(), town=path, spawn={"max_tries": 1}) as env:
        for seed in range(6):
            env.reset(seed=seed)
            state = env.unwrapped.core.state
            point = state.route_set.points[state.frenet["index"][0]]
            assert state.scene.ego["z"][0] == pytest.approx(point["z"], abs=0.1)
            assert state.scene.ego["slope"][0] == pytest.approx(point["slope"], abs=0.01)
            assert support.drive(env, Expert(env), seed)[2][-1]["is_success"]


def test_closing_restores_the_settings_and_destroys_only_our_actors(lite):
    server = lite("--town", "Ring")
    world = server.client().get_world()
    world.apply_settings(carla.WorldSettings(fixed_delta_seconds=0.02))
    park(world, 20)
    with make(server, town="Ring") as env:
        env.reset(seed=0)
        during = world.get_settings()
        assert (during.synchronous_mode, during.fixed_delta_seconds) == (True, 0.05)
        support.wait_for(lambda: len(actor_types(world)) == 3)
        assert actor_types(world) == ["sensor.other.collision", "vehicle.lincoln.mkz_2017", "vehicle.lincoln.mkz_2020"]
    world.wait_for_tick()
    after = world.get_settings()
    assert (after.synchronous_mode, after.fixed_delta_seconds, after.no_rendering_mode) == (False, 0.02, False)
    assert actor_types(world) == ["vehicle.lincoln.mkz_2017"]


def test_another_clients_car_is_seen_and_hit_and_the_hit_does_not_leak_into_the_next_episode(lite):
    server = lite("--town", "Ring")
    park(server.client().get_world(), 180).set_simulate_physics(False)  # or each crash would push it along
    with make(server, town="Ring", listed_routes=ROUTE) as env:
        for seed in range(12):
            observations, rewards, infos = support.drive(env, Expert(env), seed)
            assert infos[-1]["ending"] == "collision"
            assert infos[-1]["x"] > 174
            assert len(rewards) > 5
            assert observations[-1]["bev"][CHANNELS.index("vehicles")].any()


def test_occupied_spots_end_in_a_clear_error_and_a_wrong_filter_lists_the_cars(lite):
    server = lite("--town", "Ring")
    world = server.client().get_world()
    for x in range(98, 156, 6):
        park(world, x)
    with (
        make(server, town="Ring", listed_routes=ROUTE, spawn={"max_tries": 5}) as env,
        pytest.raises(CarlaRLError, match="all 5 starts"),
    ):
        env.reset(seed=0)
    with pytest.raises(CarlaRLError, match=r"matches no vehicle.*vehicle\.lincoln\.mkz_2017"):
        make(server, town="Ring", spawn={"blueprint": "vehicle.zeppelin*"})
    assert not world.get_settings().synchronous_mode


def test_a_version_mismatch_exits_with_the_pip_command(lite, tmp_path):
    other = "0.9.15" if client_version() == "0.9.16" else "0.9.16"
    server = lite("--client-version", other)
    for name, *arguments in (("train", "--task", "Straight", "--out", tmp_path / "run"), ("evaluate", "expert")):
        result = support.command(name, *arguments, "--servers", server.address, status=2)
        assert f"pip install carla=={other}" in result.stderr
    assert f"pip install carla=={other}" in support.command("doctor", "--servers", server.address, status=1).stdout
    assert not (tmp_path / "run").exists()
    with pytest.raises(CarlaRLError, match="pip install"):
        make(server)


def test_one_server_takes_one_environment(lite):
    server = lite()
    with make(server) as first:
        first.reset(seed=0)
        second = gym.make("CarlaRL/Straight-v0", server=f"localhost:{server.port}")
        with pytest.raises(CarlaRLError, match="in use by another"):
            second.reset(seed=0)
    with second:
        second.reset(seed=0)


def test_an_environment_that_was_never_reset_holds_no_server(lite):
    server = lite()
    unused = [
        make(server),
        gym.make_vec("CarlaRL/Straight-v0", 1, server=server.address),
        carla_rl.parallel_env(server=server.address),
        carla_rl.legacy.make({"task_mode": "Straight", "port": server.port}),
    ]
    Expert(unused[0])
    support.assert_left_clean(server.port)
    assert support.scores("expert", "--servers", server.address, "--episodes", 1)["simulator"] == "lite"
    for env in unused:
        env.close()
    with pytest.raises(SimulatorError, match="is closed"):
        unused[0].reset()


def test_a_missing_server_is_an_error_after_the_start_time_out():
    with pytest.raises(SimulatorError, match="no server answers at 127"):
        gym.make("CarlaRL/Straight-v0", server=ServerAddress("127.0.0.1", support.free_port(), Timeouts(start=0.3)))


def test_loading_has_a_longer_time_out_than_ticking(lite):
    server = lite("--town", "Ring", "--tick-ms", 400)
    with pytest.raises(SimulatorError, match=r"did not answer in time while (listing its blueprints|ticking)"):
        gym.make("CarlaRL/Straight-v0", server=ServerAddress("127.0.0.1", server.port, Timeouts(tick=0.1)))
    assert "loaded OpenDriveMap" in server.log


def test_a_slow_server_is_waited_for_without_the_clients_spinning_tick_and_drives_the_same(lite, monkeypatch):
    quick = lite("--town", "Ring")
    slow = lite("--town", "Ring", "--tick-ms", 10)
    options = {"town": "Ring", "max_steps": 20, "obs": "vector"}
    with make(quick, **options) as env:
        expected = support.drive(env, Expert(env), 0)[1]
    slow_server = ServerAddress("127.0.0.1", slow.port, Timeouts(tick=3))
    with gym.make("CarlaRL/Straight-v0", server=slow_server, mode="eval", **options) as env:
        assert support.drive(env, Expert(env), 0)[1] == pytest.approx(expected, abs=1e-3)
        with monkeypatch.context() as patch:
            patch.setattr(carla.World, "tick", pytest.fail)
            assert support.drive(env, Expert(env), 0)[1] == pytest.approx(expected, abs=1e-3)
        env.reset(seed=0)
        slow.process.send_signal(signal.SIGSTOP)
        with pytest.raises(SimulatorError, match="did not answer in time"):
            env.step(np.zeros(2))


@pytest.mark.parametrize("fault", ["frozen", "restarted"])
def test_a_failed_step_raises_and_the_next_reset_reconnects(fault, lite):
    server = lite("--town", "Ring")
    with gym.make(
        "CarlaRL/Straight-v0", server=ServerAddress("127.0.0.1", server.port, Timeouts(tick=2)), mode="eval"
    ) as env:
        env.reset(seed=0)
        server.process.send_signal(signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
        with pytest.raises(SimulatorError, match=str(server.port)) as kept:  # its traceback must hold no client
            env.step(np.zeros(2))
        if fault == "frozen":
            server.process.send_signal(signal.SIGCONT)
        else:
            server.kill()
            server = lite("--town", "Ring", port=server.port)
        assert support.drive(env, Expert(env), 0)[2][-1]["is_success"]
        assert kept.value
    support.assert_left_clean(server.port)


@pytest.mark.slow
def test_a_thousand_resets_load_once_and_leak_nothing(lite):
    server = lite("--town", "Ring")
    processes = [psutil.Process(os.getpid()), psutil.Process(server.process.pid)]

    def usage_after_resets(count):
        for _ in range(count):
            env.reset()
            env.step(np.ones(2))
        gc.collect()
        ids = {actor.id for actor in env.unwrapped.core.simulator._connection.world.get_snapshot()}
        handles = [(process.num_fds(), process.num_threads()) for process in processes]
        memory = [process.memory_info().rss for process in processes]
        return ids, handles, memory

    with contextlib.closing(make(server)) as env:
        env.reset(seed=0)
        ids_before, handles_before, memory_before = usage_after_resets(100)
        ids_after, handles_after, memory_after = usage_after_resets(1000)
    assert ids_before == ids_after
    assert handles_before == handles_after
    assert len(ids_after) == 3 + 26  # with the spectator and the lights
    assert max(np.subtract(memory_after, memory_before)) < 2e6
    assert server.log.count("loaded OpenDriveMap") == 1


def test_probes_share_one_connection_and_need_the_game_thread(lite):
    server = lite()
    ports = set()
    for _ in range(5):
        assert server.version
        ports |= {
            each.laddr.port
            for each in psutil.Process().net_connections()
            if each.raddr and each.raddr.port == server.port
        }
    assert len(ports) == 1

    def answer_only_version(listener):
        with listener.accept()[0] as connection:
            for number, name, *_ in wire.RequestDecoder().feed(connection.recv(1000)):
                connection.sendall(wire.reply(number, [[1, "0.9.16"] if name == "version" else [0, ["not ready"]]]))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_only_version, args=(listener,)).start()
        assert ServerAddress(*listener.getsockname()).version() is None


def test_different_towns_are_sent_to_one_machine_one_at_a_time():
    a = ServerAddress("localhost", 2000)
    b = ServerAddress("127.0.0.1", 2003)
    order = []

    def send_other():
        with generated_towns.send_lock(b, "other"):
            order.append("other")

    with generated_towns.send_lock(a, "same"), generated_towns.send_lock(b, "same"):
        waiting = threading.Thread(target=send_other)
        waiting.start()
        waiting.join(0.3)
        order.append("same")
    waiting.join()
    assert order == ["same", "other"]


def test_a_home_that_cannot_hold_the_lock_is_named_when_the_environment_is_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CARLA_RL_HOME", str(tmp_path / "file"))
    with pytest.raises(CarlaRLError, match=r"cannot reserve the server.*Set CARLA_RL_HOME"):
        gym.make("CarlaRL/Straight-v0", server=f"127.0.0.1:{support.free_port()}")
