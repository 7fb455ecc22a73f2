"""Ordinary CARLA scripts on the lite server, with the installed client and with the 0.9.15 one."""

import os
import subprocess
import sys

import pytest
import support

from carla_rl.roads import catalog

OLD = os.environ.get("CARLA_RL_OLD_PYTHON")
SCRIPTS = ["asynchronous_mode", "several_clients", "sensors", "batch_commands", "towns_and_lights"]


@pytest.fixture(scope="module", params=["installed", "0.9.15"])
def client(request, tmp_path_factory):
    """A Python, and a server for its client."""
    pytest.importorskip("carla")
    old = request.param == "0.9.15"
    if old and not OLD:
        pytest.skip("set CARLA_RL_OLD_PYTHON to a Python 3.10 that has carla==0.9.15")
    arguments = ["--town", "Ring", *["--client-version", "0.9.15"] * old]
    server = support.LiteServer(tmp_path_factory.mktemp("lite"), arguments, None, {})
    yield OLD if old else sys.executable, server
    server.kill()


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_runs_unchanged(script, client):
    python, server = client
    command = [python, support.ROOT / "tests" / "server" / "carla_scripts.py", str(server.port), catalog.find("Grid"), script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=support.PATIENCE)
    assert done.returncode == 0, done.stderr + server.log
    assert "not supported" not in server.log
