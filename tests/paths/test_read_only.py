"""The package installed read-only for a user with no writable home, as in a cluster's container."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from unittest import mock

import pytest
import support
import unprivileged
import xodr

from carla_rl import CarlaRLError, files
from carla_rl.roads import town_cache
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.sim.carla.connection import Connection

NOTE = "set NUMBA_CACHE_DIR"
KERNEL = """
import subprocess, sys
from carla_rl.jit import inner, kernel

@inner
def one():
    return 1

@kernel
def two():
    return one() + one()

print(two())
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "as a child"], check=True)
"""


def make_read_only(folder):
    for path in [*folder.rglob("*"), folder]:
        path.chmod(0o555)


class Container:
    """Its user has no name, and can write only to `work` and `temporary`."""

    def __init__(self, folder):
        self.installed = folder / "installed"
        self.work = folder / "work"
        self.temporary = folder / "tmp"
        for each in (self.installed, self.work, self.temporary):
            each.mkdir()
        self.stand_in = self.temporary / f"carla_rl-{unprivileged.UID}"
        self.environment = {"PATH": os.environ["PATH"], "TMPDIR": str(self.temporary), "PYTHONPATH": str(support.ROOT)}
        self.environment["HOME"] = str(self.installed)

    def python(self, *arguments, status=0):
        return unprivileged.run(sys.executable, *arguments, status=status, cwd=self.work, env=self.environment)


@pytest.fixture
def container(tmp_path):
    return Container(tmp_path)


@pytest.fixture
def kernel_file(container):
    (container.installed / "kernels.py").write_text(KERNEL)
    make_read_only(container.installed)
    return container.installed / "kernels.py"


@pytest.mark.slow
def test_it_trains_with_several_processes_on_a_new_map_and_says_once_how_to_get_a_cache(container):
    pytest.importorskip("carla")
    for name in ("carla_rl", "envs"):
        shutil.copytree(support.ROOT / name, container.installed / name, ignore=shutil.ignore_patterns("__pycache__"))
    (container.installed / "road.xodr").write_text(xodr.town(xodr.road()))
    make_read_only(container.installed)
    container.environment["PYTHONPATH"] = str(container.installed)

    town = container.installed / "road.xodr"
    done = container.python("-m", "carla_rl.train", *support.TINY, "--town", town, "--steps", 600, "--out", "run")
    run = container.work / "run"
    record = json.loads((run / "run.json").read_text())
    assert record["status"] == "finished"
    assert not any(record["restarts"].values())
    assert (done.stdout + done.stderr + (run / "log.txt").read_text()).count(NOTE) == 1
    assert list(run.glob("tensorboard/events*"))
    assert list(container.work.iterdir()) == [run]
    assert list(container.stand_in.glob("towns/*.npz"))


@pytest.mark.slow
def test_kernels_run_uncached_if_others_can_write_to_the_temporary_cache(container, kernel_file):
    container.stand_in.mkdir()
    container.stand_in.chmod(0o777)
    done = container.python(kernel_file)
    assert (done.stdout.split(), done.stderr.count(NOTE)) == (["2", "2"], 1)
    assert not list(container.stand_in.iterdir())


@pytest.mark.slow
def test_the_advice_gives_a_cache_and_ends_the_note(container, kernel_file):
    container.environment |= {"HOME": str(container.work), "NUMBA_CACHE_DIR": "~/kernels"}
    assert container.python(kernel_file, "alone").stderr == ""
    assert len(list(container.work.glob("kernels/*/*.nbi"))) == 2


def test_kernels_are_cached_in_a_temporary_folder(container, kernel_file):
    done = container.python(kernel_file, "alone")
    assert (done.stdout.split(), done.stderr.count(NOTE)) == (["2"], 1)
    assert len(list(container.stand_in.glob("numba/*/*.nbi"))) == 2
    assert not list(container.work.iterdir())


@pytest.mark.slow
def test_the_carla_client_loads_for_a_user_with_no_home_at_all(container):
    pytest.importorskip("carla")
    del container.environment["HOME"]
    container.python("-c", "import carla_rl, carla")


def test_towns_that_were_pulled_into_a_read_only_home_are_found(container):
    pulled = container.installed / ".cache" / "carla_rl" / "pulled"
    pulled.mkdir(parents=True)
    (pulled / "Baked.xodr").touch()
    make_read_only(container.installed)
    assert "Baked" in container.python("-m", "carla_rl.maps", "list").stdout


@pytest.fixture
def no_home(tmp_path, monkeypatch):
    """Not even root can make a folder in a file. Returns the folder that stands in."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.delenv("CARLA_RL_HOME")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"carla_rl-{os.getuid()}"


@pytest.mark.slow
def test_servers_are_started_reserved_and_stopped_without_a_home(no_home, monkeypatch):
    pytest.importorskip("carla")
    monkeypatch.setenv("TMPDIR", str(no_home.parent))
    server = ServerAddress("127.0.0.1", support.free_port())
    try:
        support.command("fleet", "start", "--lite", "--port", server.port)
        assert (no_home / "servers.json").is_file()
        with server.claim(), pytest.raises(CarlaRLError, match="in use"), server.claim():
            pass
    finally:
        support.command("fleet", "stop")
    assert server.version() is None


@pytest.mark.slow
def test_the_client_keeps_its_downloads_in_the_temporary_home(lite, no_home):
    import carla

    connection = Connection(ServerAddress.parse(lite().address))
    with mock.patch.object(carla.Client, "set_files_base_folder") as set_folder, contextlib.closing(connection):
        connection.open()
    set_folder.assert_called_once_with(str(no_home / "carlaCache"))


@pytest.mark.parametrize("trap", ["link", "open folder"])
def test_a_temporary_home_that_others_could_fill_is_passed_over(no_home, trap, tmp_path):
    if trap == "link":
        no_home.symlink_to(tmp_path)
    else:
        no_home.mkdir()
        no_home.chmod(0o777)
    assert files.home() == no_home.with_name(f"{no_home.name}-1")
    assert files.home().stat().st_mode & 0o777 == 0o700


def test_a_home_that_was_chosen_and_cannot_be_written_is_named(no_home, tmp_path, monkeypatch, capsys):
    pytest.importorskip("carla")
    monkeypatch.setenv("CARLA_RL_HOME", str(tmp_path / "file"))
    for length in (123, 124):
        town_cache.from_text(xodr.town(xodr.road(length=length)), "road", "road")
    assert capsys.readouterr().err.count("set CARLA_RL_HOME") == 1
    with pytest.raises(CarlaRLError, match="Set CARLA_RL_HOME"), ServerAddress("127.0.0.1", 1).claim():
        pass
    assert "Set CARLA_RL_HOME" in support.command("fleet", "stop", status=2).stderr
