"""The lock on a sent town holds for nodes that share an installation. A node is a home of its own here."""

import os
import subprocess
import sys

import pytest
import support

from carla_rl.sim.carla import generated_towns
from carla_rl.sim.carla.address import ServerAddress

SEND = """
import sys
from carla_rl.sim.carla import address, generated_towns
print("ready", flush=True)
with generated_towns.send_lock(address.ServerAddress("127.0.0.1", int(sys.argv[1])), sys.argv[2]):
    pass
"""
LISTEN = "import socket, sys; s = socket.create_server(('127.0.0.1', int(sys.argv[1]))); print(flush=True); input()"


@pytest.fixture
def town_folder(tmp_path):
    folder = tmp_path / "CARLA/CarlaUE4/Content/Carla/Maps/OpenDrive"
    folder.mkdir(parents=True)
    return folder


def assert_other_node_waits(port, tmp_path):
    def send(digest):
        environment = {**os.environ, "CARLA_RL_HOME": str(tmp_path / "other node")}
        return subprocess.Popen(
            [sys.executable, "-c", SEND, str(port), digest], env=environment, stdout=subprocess.PIPE
        )

    with generated_towns.send_lock(ServerAddress("127.0.0.1", port), "same"):
        with send("same") as same:
            assert same.wait(support.PATIENCE) == 0
        other = send("other")
        other.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            other.wait(0.5)
    with other:
        assert other.wait(support.PATIENCE) == 0


def test_nodes_that_share_carla_root_send_one_town_at_a_time(town_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CARLA_ROOT", str(tmp_path / "CARLA"))
    assert_other_node_waits(support.free_port(), tmp_path)
    assert {path.stat().st_mode & 0o777 for path in town_folder.iterdir()} == {0o666}


def test_the_installation_is_found_from_the_running_server(town_folder, tmp_path):
    program = tmp_path / "CARLA/CarlaUE4/Binaries/Linux/CarlaUE4-Linux-Shipping"
    port = support.free_port()
    environment = {**os.environ, "PYTHONHOME": sys.base_prefix}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [program, "-c", LISTEN, str(port)], executable=sys.executable, env=environment, **pipes
    ) as ue:
        assert ue.stdout.readline()
        assert_other_node_waits(port, tmp_path)


def test_a_town_is_still_sent_if_the_installation_takes_no_lock_file(town_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CARLA_ROOT", str(tmp_path / "CARLA"))
    (town_folder / ".carla_rl-gate").mkdir()  # not even root can open that
    with generated_towns.send_lock(ServerAddress("127.0.0.1", support.free_port()), "same"):
        assert [path.name for path in town_folder.iterdir()] == [".carla_rl-gate"]
