"""Ordinary CARLA scripts on the lite server, with the installed client and with the 0.9.15 one."""

import os
import subprocess
import sys

import pytest
import support

from carla_rl.roads import catalog

OLD_PYTHON = os.environ.get("CARLA_RL_OLD_PYTHON")
SCRIPT_FILE = support.ROOT / "tests" / "server" / "carla_scripts.py"
SCRIPTS = ["asynchronous_mode", "several_clients", "sensors", "batch_commands", "towns_and_lights", "leaderboard_route"]
SCRIPTS += ["gym_carla_episodes"]


@pytest.fixture(scope="module", params=["installed", "0.9.15"])
def client(request, tmp_path_factory):
    """A Python interpreter, and a server for the client that it has."""
    pytest.importorskip("carla")
    old = request.param == "0.9.15"
    if old and not OLD_PYTHON:
        pytest.skip("set CARLA_RL_OLD_PYTHON to a Python 3.10 that has carla==0.9.15")
    arguments = ["--town", "Ring"]
    if old:
        arguments += ["--client-version", "0.9.15"]
    server = support.LiteServer(tmp_path_factory.mktemp("lite"), arguments, None, {})
    yield OLD_PYTHON if old else sys.executable, server
    server.kill()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_carla_script_runs_unchanged(script, client):
    python, server = client
    command = [python, SCRIPT_FILE, str(server.port), catalog.find("Grid"), script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=support.PATIENCE)
    assert result.returncode == 0, result.stderr + server.log
    assert "not supported" not in server.log
