"""Compiling once, and the tables that processes share. Small towns stand in for large ones."""

import dataclasses
import mmap
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numba
import numpy as np
import pytest
import support
import xodr

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog, opendrive, town_cache, town_file
from carla_rl.roads.cache import child, locks, tables
from carla_rl.sim.traffic.network import network_of

VILLAGE = town_cache.shipped_folder() / "Village.npz"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, to which every town is large."""
    monkeypatch.setenv("CARLA_RL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(town_file, "LARGE_BYTES", 0)
    monkeypatch.setattr(town_cache, "LARGE_TEXT_BYTES", 0)
    town_cache.forget()
    yield tmp_path / "home" / "towns"
    town_cache.forget()


@pytest.fixture
def compiled(monkeypatch):
    """Lists the texts that a stand-in for the compiler is given. It makes Village of each."""
    texts = []

    def compile_to(path, text, source):
        texts.append(text)
        town = dataclasses.replace(town_file.load(VILLAGE, "Village"), digest=opendrive.digest(text))
        path.write_bytes(town_file.as_bytes(town))

    monkeypatch.setattr(town_cache, "compile_to", compile_to)
    return texts


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memoryview) and isinstance(array.obj, mmap.mmap)


def test_of_those_who_want_a_town_at_once_only_one_compiles_it(compiled):
    barrier = threading.Barrier(4)

    def load(_):
        barrier.wait()
        return town_cache.from_text("a map", "map", "map").digest

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(load, range(4))) == {opendrive.digest("a map")}
    assert compiled == ["a map"]


def test_a_killed_compiler_leaves_no_lock_and_no_half_file(cache, compiled, monkeypatch, capsys):
    monkeypatch.setattr(locks, "QUIET_SECONDS", 0)
    script = (
        "import sys, pathlib; from carla_rl import files; path = pathlib.Path(sys.argv[1])\n"
        "with files.lock(path.with_name(f'.{path.name}.lock')), files.atomic(path) as partial:\n"
        "    partial.write_text('half'); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, town_cache.cache_path("a map")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        with ThreadPoolExecutor(1) as pool:
            try:
                holder.stdout.readline()
                assert list(cache.glob(".*.partial"))
                loading = pool.submit(town_cache.from_text, "a map", "map", "map.xodr")
                support.wait_for(lambda: "Waiting for another process" in capsys.readouterr().err)
                assert not compiled
            finally:
                holder.kill()
        assert loading.result().digest == opendrive.digest("a map")
    assert not list(cache.glob(".*.partial"))


def test_a_cached_file_is_not_decoded_and_an_edited_one_is_compiled(tmp_path, compiled):
    path = xodr.write(tmp_path, xodr.road(length=100))
    first = catalog.load(path)
    town_cache.forget()
    assert town_cache.from_file(path, lambda path: pytest.fail("it was read")).digest == first.digest
    xodr.write(tmp_path, xodr.road(length=101))
    assert catalog.load(path).digest != first.digest
    assert len(compiled) == 2


def run_child(monkeypatch, tmp_path, script):
    pytest.importorskip("carla")
    monkeypatch.setattr(child, "COMMAND", (sys.executable, "-c", script))
    child.compile_to(tmp_path / "town.npz", "text", "big.xodr")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_otherwise_a_line(is_terminal, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(locks, "QUIET_SECONDS", 0)
    run_child(monkeypatch, tmp_path, "print('progress 1 4\\nWarning: odd\\nprogress 3 0\\nprogress 3 4')")
    out, err = capsys.readouterr()
    message, rest = err.split("\n", 1)
    assert (out, message) == ("", "Compiling the map big.xodr. This is done once.")
    assert "75%" in rest if is_terminal else rest == ""


def test_a_quick_compiler_is_silent_and_one_that_hangs_is_stopped(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(locks, "QUIET_SECONDS", 600)
    run_child(monkeypatch, tmp_path, "print('progress 1 2')")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(child, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(CarlaRLError, match="did not finish it"):
        run_child(monkeypatch, tmp_path, "import time; time.sleep(600)")


def test_mapped_tables_equal_built_ones_and_need_no_kernels_of_their_own():
    town = town_file.load(VILLAGE, "Village")
    built = network_of(dataclasses.replace(town))
    assert is_mapped(town.points)
    assert town_file.as_bytes(town) == VILLAGE.read_bytes()
    for ours, theirs in zip(network_of(town), built, strict=True):
        assert is_mapped(ours)
        assert not is_mapped(theirs)
        assert np.array_equal(ours, theirs)
        assert numba.typeof(ours) == numba.typeof(theirs)


def test_a_mapped_town_gives_the_same_observations():
    town = town_file.load(VILLAGE, "Village")
    images = []
    for each in (town, dataclasses.replace(town)):
        env = gym.make("CarlaRL/Navigate-v0", town=each)
        env.reset(seed=0)
        images.append([env.step(np.array([0.5, 0], np.float32))[0]["bev"] for _ in range(10)])
    assert np.array_equal(*images)


@pytest.fixture
def builds():
    return []


def lane_lengths(builds, factor=1):
    """A table, as a new process would get it."""

    @tables.shared()
    def table(town, factor) -> np.ndarray:
        builds.append(factor)
        return factor * town.lanes["length"]

    town = town_file.load(VILLAGE, "Village")
    assert np.array_equal(table(town, factor), factor * town.lanes["length"])


def test_a_table_is_built_again_only_for_other_arguments_or_code(cache, builds, monkeypatch):
    for factor in (1, 1, 2, 1):
        lane_lengths(builds, factor)
    assert builds == [1, 2]
    files = sorted(cache.rglob("*"))
    monkeypatch.setattr(tables, "_SHARED_DIGEST", b"edited")
    lane_lengths(builds)
    assert builds == [1, 2, 1]
    assert sorted(cache.rglob("*")) == files


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_table_is_built_again(damage, cache, builds):
    lane_lengths(builds)
    for path in cache.glob("tables/*/[!.]*"):
        data = path.read_bytes()
        path.unlink()  # it may still be mapped
        path.write_bytes(damage(data))
    lane_lengths(builds)
    lane_lengths(builds)
    assert len(builds) == 2


def test_tables_are_built_in_memory_if_the_cache_cannot_be_written(cache, builds, capsys):
    shutil.rmtree(cache.parent, ignore_errors=True)
    cache.parent.write_text("a file")
    lane_lengths(builds)
    assert builds == [1]
    assert capsys.readouterr().err.count("set CARLA_RL_HOME") == 1
