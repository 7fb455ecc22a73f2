"""The Leaderboard agent, in a stand-in for the evaluator. benchmarks/official.py runs it in the real one."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import support

from carla_rl import CarlaRLError, leaderboard_agent
from carla_rl.deploy import evaluator_sensors
from carla_rl.env.config.files import load_task
from carla_rl.sim.carla.reading import world_reader
from carla_rl.sim.config import LidarConfig
from carla_rl.sim.sensors.poses import frame

AGENT = Path(leaderboard_agent.__file__)
STAND_IN = Path(__file__).with_name("evaluator_stand_in.py")


def evaluate(server, config, python=sys.executable, **environment):
    command = [python, STAND_IN, AGENT, config, str(server.port)]
    environment = {**os.environ, **environment}
    return subprocess.run(command, capture_output=True, text=True, timeout=support.PATIENCE, env=environment)


def outcome_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_the_command_prints_the_agents_path():
    assert support.command("leaderboard_agent").stdout == f"{AGENT}\n"


@pytest.mark.parametrize("module", [leaderboard_agent, world_reader])
def test_what_the_evaluator_loads_is_python_3_7_without_our_packages(module):
    tree = ast.parse(Path(module.__file__).read_text(), feature_version=(3, 7))
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    packages = {name.partition(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names <= {"carla", "leaderboard", "srunner"}


def test_the_expert_drives_past_the_end_of_each_route_with_one_child_process_that_does_not_outlive_it(lite):
    outcome = outcome_of(evaluate(lite("--town", "Grid"), "expert"))
    first, second = outcome["routes"]
    assert first == second
    assert (first["track"], first["passed"]) == ("MAP", True)
    assert outcome["is_clean"]
    assert support.is_gone(first["pid"])


@pytest.mark.slow
def test_a_policy_drives_from_an_evaluator_with_another_python_and_client(lite):
    python = os.environ.get("CARLA_RL_OLD_PYTHON") or pytest.skip("set CARLA_RL_OLD_PYTHON to one with carla 0.9.15")
    server = lite("--town", "Grid", "--client-version", "0.9.15")
    outcome = outcome_of(evaluate(server, "Town", python, CARLA_RL_PYTHON=sys.executable))
    assert all(route["passed"] for route in outcome["routes"])


@pytest.mark.slow
def test_a_camera_policy_asks_the_evaluator_for_its_camera(lite, tmp_path):
    server = lite("--town", "Grid")
    from owned_world import untrained_policy

    path = untrained_policy(tmp_path, "Straight", obs="camera", camera={"width": 48, "height": 32})
    sensor = outcome_of(evaluate(server, path))["routes"][0]["sensor"]
    assert (sensor["type"], sensor["width"], sensor["height"]) == ("sensor.camera.rgb", 48, 32)


@pytest.mark.slow
def test_a_lidar_policy_drives_from_the_evaluators_lidar(lite, tmp_path):
    server = lite("--town", "Grid")
    from owned_world import untrained_policy

    sensor = outcome_of(evaluate(server, untrained_policy(tmp_path, "Straight", obs="lidar")))["routes"][0]["sensor"]
    assert (sensor["type"], sensor["z"]) == ("sensor.lidar.ray_cast", 2.5)


def test_the_last_half_turn_is_moved_to_where_the_lidar_is_now():
    turn = evaluator_sensors.LidarTurn(LidarConfig(x=1, z=2))
    turn.add(np.float32([9, 9, 9, 9]).tobytes(), np.eye(4).tolist())
    assert turn.raw_data() is None
    turn.add(np.float32([4, 0, -2, 0.5]).tobytes(), frame((10, 0, 0), 0, 0).tolist())  # on the ground at (15, 0)
    turn.add(np.float32([1, 2, 3, 0.25]).tobytes(), frame((12, 0, 0), 0, np.pi / 2).tolist())  # the lidar is at (12, 1)
    assert np.frombuffer(turn.raw_data(), np.float32) == pytest.approx([-1, -3, -2, 0.5, 1, 2, 3, 0.25], abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": "depth"}, "allows no sensor.camera.depth"),
        ({"obs": "lidar,semantic"}, "allows no sensor.camera.semantic_segmentation"),
        ({"obs": "lidar", "lidar": {"channels": 32}}, "task.lidar.channels is 32 and not 64"),
        ({"obs": "lidar", "lidar": {"range": 128}}, "not at most 85"),
    ],
)
def test_a_sensor_that_the_evaluator_does_not_offer_is_refused(changes, message):
    with pytest.raises(CarlaRLError, match=message):
        evaluator_sensors.specifications(load_task("Straight", changes).sensors())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "environment", "message"),
    [
        ("Twon", {}, "cannot read the policy Twon: there is no such file"),
        ("", {}, "Give --agent-config expert"),
        ("expert", {"CARLA_RL_PYTHON": "/no/python"}, "cannot run /no/python"),
        ("expert", {"CARLA_RL_PYTHON": "false"}, "set CARLA_RL_PYTHON"),
    ],
)
def test_mistakes_are_named(lite, config, environment, message):
    assert message in evaluate(lite("--town", "Grid"), config, **environment).stderr


def test_the_config_keeps_a_plus_sign_that_belongs_to_the_path(tmp_path):
    run = tmp_path / "dsac+per"
    run.mkdir()
    assert leaderboard_agent.parse_config(f"{run}+RouteScenario_1+RouteScenario_2") == (str(run), False)
    assert leaderboard_agent.parse_config(f"{run} --trust-code+RouteScenario_1") == (str(run), True)


@pytest.mark.parametrize(
    ("package", "python"),
    [("env/lib/python3.11/site-packages/carla_rl", "env/bin/python3.11"), ("clone/carla_rl", "clone/.venv/bin/python")],
)
def test_an_older_python_finds_the_one_that_has_the_package(tmp_path, monkeypatch, package, python):
    monkeypatch.delenv("CARLA_RL_PYTHON", raising=False)
    monkeypatch.setattr(leaderboard_agent, "PACKAGE", tmp_path / package)
    monkeypatch.setattr(leaderboard_agent.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="Set CARLA_RL_PYTHON"):
        leaderboard_agent.find_python()
    (tmp_path / python).parent.mkdir(parents=True)
    (tmp_path / python).touch()
    assert leaderboard_agent.find_python() == str(tmp_path / python)
