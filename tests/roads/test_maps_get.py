"""`maps get`, with the real pip and a small wheel that is built here in place of the pinned one."""

import concurrent.futures
import errno
import gzip
import hashlib
import os
import signal
import socket
import sys
import threading
import zipfile
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import support

from carla_rl import CarlaRLError, carla_towns, cli, files, maps
from carla_rl.roads import catalog

STAND_INS = {"Town05": "Ring", "Town07": "Village", "Town10HD": "Grid"}
BESIDE_TOWNS = {".lock", "CREDIT.txt", "LICENSE-py123d.txt"}


def pin(data):
    return carla_towns.Pin(len(data), hashlib.sha256(data).hexdigest())


@pytest.fixture(autouse=True)
def wheel(tmp_path, monkeypatch):
    """The only one that pip can find. It declares no Python that exists, and a dependency that does not."""
    texts = {town: catalog.find(ours).read_bytes() for town, ours in STAND_INS.items()}
    path = tmp_path / "links" / carla_towns.WHEEL_NAME
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        for town, text in texts.items():
            archive.writestr(f"{carla_towns.FOLDER_IN_WHEEL}/{town}.xodr.gz", gzip.compress(text))
        archive.writestr(carla_towns.LICENCE_IN_WHEEL, "the wheel's licence")
        archive.writestr("py123d-0.7.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        metadata = "Metadata-Version: 2.1\nName: py123d\nVersion: 0.7.0\nRequires-Python: <3\nRequires-Dist: absent\n"
        archive.writestr("py123d-0.7.0.dist-info/METADATA", metadata)
    monkeypatch.setattr(carla_towns, "WHEEL", pin(path.read_bytes()))
    monkeypatch.setattr(carla_towns, "TOWNS", {town: pin(text) for town, text in texts.items()})
    for name in [name for name in os.environ if name.startswith("PIP_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(path.parent))
    monkeypatch.setenv("CARLA_RL_HOME", str(tmp_path / "home"))
    return path


@pytest.fixture
def run(capfd):
    """Runs `maps`, and returns all that it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            cli.run(maps.main, list(map(str, arguments)))
        printed = "".join(capfd.readouterr())
        assert ended.value.code == status, printed
        return printed

    return run


@pytest.fixture
def index(monkeypatch):
    """A socket that pip takes for its only index. It refuses connections until it is told to listen."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(support.PATIENCE)
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.delenv("PIP_FIND_LINKS")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.getsockname()[1]}/simple")
        yield server


def written():
    return {path.name for path in catalog.fetched_folder().iterdir()}


def test_a_town_is_downloaded_with_its_credit_and_then_has_a_name(run, wheel):
    assert "Still to get, with `carla-rl maps get [NAME...]`: Town05, Town07, Town10HD" in run("list")
    assert "[1/1] Town07" in run("get", "town07", "TOWN07")
    assert written() == {"Town07.xodr", *BESIDE_TOWNS}
    assert "MIT" in (catalog.fetched_folder() / "CREDIT.txt").read_text()
    assert catalog.load("town07").digest == catalog.load("Village").digest
    assert run("list").endswith(": Town05, Town10HD\n")

    wheel.unlink()
    assert run("get", "Town07") == "Already here: Town07\n"


def test_no_name_means_all_and_only_damaged_towns_are_written_again(run, wheel):
    run("get", "--wheel", wheel)
    assert "Still to get" not in run("list")
    intact, cut, altered = (catalog.find(town) for town in STAND_INS)
    inode = intact.stat().st_ino
    cut.write_bytes(cut.read_bytes()[:1000])
    altered.write_bytes(altered.read_bytes().replace(b"1", b"2", 1))
    assert "damaged; run `carla-rl maps get Town07`" in run("list")
    assert "damaged. Get it again with `carla-rl maps get Town07`" in run("show", "Town07", status=2)

    assert run("get", "--wheel", wheel).count("in place of a damaged copy") == 2
    assert intact.stat().st_ino == inode
    for town, ours in STAND_INS.items():
        assert catalog.find(town).read_bytes() == catalog.find(ours).read_bytes()


def test_whatever_names_a_missing_town_gives_the_command(run):
    assert "`carla-rl maps get Town10HD`" in run("show", "town10hd", status=2)
    with pytest.raises(CarlaRLError, match="`carla-rl maps get Town07`"):
        gym.make("CarlaRL/Lane-v0", town="Town07")


def test_an_unknown_name_gets_a_suggestion_before_anything_is_written(run):
    assert "Did you mean 'Town10HD'?" in run("get", "Town07", "town10", status=2)
    assert "Did you mean 'Town07'?" in run("show", "Town7", status=2)
    assert not files.home().exists()


def test_a_town_earlier_on_the_search_path_wins_with_a_note_if_it_differs(run, wheel, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("CARLA_RL_MAPS", str(tmp_path))
    old = tmp_path / "town05.xodr"
    old.write_bytes(catalog.find("Roundabout").read_bytes())
    (tmp_path / "Town07.xodr").write_bytes(catalog.find("Village").read_bytes())
    for arguments in (["get", "--wheel", wheel], ["list"]):
        printed = run(*arguments)
        assert printed.count("note:") == 1
        assert f"Town05 means {old}, which differs" in printed
    assert catalog.find("Town05") == catalog.find("town05") == old
    assert capfd.readouterr().err.count(f"Town05 means {old}") == 1


def test_offline_it_gives_the_cause_and_a_way_round(run, index):
    printed = run("get", "Town07", status=2)
    assert "Connection refused" in printed
    assert f"carla-rl maps get Town07 --wheel {carla_towns.WHEEL_NAME}" in printed
    assert written() == {".lock"}


def test_a_wheel_with_another_hash_is_not_used(run, wheel):
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("py123d/added.py", "")
    assert "does not have the SHA-256 hash" in run("get", status=2)
    assert "has another SHA-256" in run("get", "--wheel", wheel, status=2)
    assert "is not a file" in run("get", "--wheel", wheel.parent, status=2)
    assert written() == {".lock"}


def test_a_python_without_pip_is_told_how_to_add_it_and_can_use_a_wheel(run, wheel, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert "-m ensurepip" in run("get", status=2)
    run("get", "--wheel", wheel)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_download_ends_pip_and_leaves_nothing(run, index, stop):
    index.listen()
    others = set(psutil.Process().children())

    def stop_when_asked():
        connection, _ = index.accept()
        (pip,) = set(psutil.Process().children()) - others
        signal.pthread_kill(threading.main_thread().ident, stop)
        return connection, pip.pid

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with concurrent.futures.ThreadPoolExecutor() as pool:
        stopping = pool.submit(stop_when_asked)
        printed = run("get", status=cli.INTERRUPTED)
    signal.signal(signal.SIGINT, previous_handler)
    connection, pip = stopping.result()
    with connection:
        support.wait_for(lambda: support.is_gone(pip))
    assert "Run the same command again" in printed
    assert written() == {".lock"}


def test_what_a_killed_process_left_is_no_town_and_is_removed(run, wheel):
    folder = catalog.fetched_folder()
    (folder / ".download-1.partial").mkdir(parents=True)
    (folder / ".download-1.partial" / carla_towns.WHEEL_NAME).touch()
    (folder / ".Town07.xodr.1.partial").touch()
    assert set(catalog.known_towns()).isdisjoint(STAND_INS)
    run("get", "Town05", "--wheel", wheel)
    assert written() == {"Town05.xodr", *BESIDE_TOWNS}


def test_a_full_disk_leaves_only_whole_towns(run, wheel, monkeypatch):
    write_bytes = Path.write_bytes

    def fill_up(path, data):
        if "Town07" in path.name:
            write_bytes(path, data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert "Town07.xodr: No space left on device. Make room" in run("get", "--wheel", wheel, status=1)
    assert written() == {"Town05.xodr", *BESIDE_TOWNS}


def test_a_home_that_cannot_be_made_is_named_before_the_download(run, wheel, monkeypatch):
    monkeypatch.setenv("CARLA_RL_HOME", str(wheel / "home"))
    printed = run("get", status=2)
    assert "Set CARLA_RL_HOME" in printed
    assert "Downloading" not in printed


def test_a_second_get_waits_for_the_first_and_repeats_none_of_its_work(tmp_path):
    folder = catalog.fetched_folder()
    said = []
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with files.lock(folder / ".lock"):
            second = pool.submit(carla_towns.get, ["Town05"], folder, None, said.append)
            support.wait_for(lambda: said)
            (folder / "Town05.xodr").write_bytes(catalog.find("Ring").read_bytes())
        second.result()
    assert said == ["Waiting for another `maps get` to finish"]
