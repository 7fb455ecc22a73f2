import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import hypothesis
import pytest
import support
import torch

from carla_rl.fleet import __main__ as fleet_command

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

torch.set_num_threads(1)  # on a busy machine, its threads spin while they wait for one another
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
MAPS = os.environ.get("CARLA_RL_MAPS")
# Workers take whole files, in this order and then the rest, so that none is left alone with a long one at the end.
LONGEST_FIRST = ("tests/training/", "tests/test_install.py", "tests/agents/", "tests/review/", "tests/evaluation/")


def pytest_addoption(parser):
    parser.addoption("--server", metavar="HOST:PORT", help="run only the simulator's contract tests, on this server")
    parser.addoption("--no-camera", action="store_true", help="that server has no renderer")
    parser.addoption(
        "--deadline", type=float, metavar="TIME", help="skip the tests that would start after this Unix time"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    deadline = item.config.getoption("deadline")
    if deadline and time.time() > deadline:
        pytest.skip("NOT RUN: this machine did not reach it before --deadline")


def pytest_ignore_collect(collection_path, config):
    return (
        config.getoption("server") and collection_path.is_file() and collection_path.name != "test_contract.py"
    ) or None


def pytest_xdist_auto_num_workers(config):
    """A server takes one client at a time, and a few tests are not worth starting workers for."""
    alone = config.getoption("server") or config.args != ["tests"]
    return 0 if alone else min(len(os.sched_getaffinity(0)), 4)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in LONGEST_FIRST])


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or every full collection searches the million objects that the imports have made


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keeps the tests away from the user's servers, towns and CARLA installation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CARLA_RL_HOME", str(tmp_path_factory.mktemp("home")))
        for name in ("CARLA_ROOT", "CARLA_RL_MAPS", "CARLA_RL_IMAGE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def real_map():
    """Finds a third-party map in the folders of CARLA_RL_MAPS."""

    def find(name):
        for folder in MAPS.split(os.pathsep) if MAPS else ():
            if Path(folder, f"{name}.xodr").is_file():
                pytest.importorskip("carla")
                return Path(folder, f"{name}.xodr").resolve()
        pytest.skip(f"set CARLA_RL_MAPS to a folder that holds {name}.xodr")

    return find


@pytest.fixture
def scenario_registry(monkeypatch):
    """Forgets the scenario types that a test registers."""
    from carla_rl.scenarios import registry

    monkeypatch.setattr(registry, "_TYPES", dict(registry.scenario_types()))


@pytest.fixture
def lite(tmp_path):
    """Starts lite servers that are not in the record of our fleet."""
    pytest.importorskip("carla")
    servers = []

    def start(*arguments, port=None, **environment):
        servers.append(support.LiteServer(tmp_path, arguments, port, environment))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """A home of its own, whose servers are stopped afterwards."""
    pytest.importorskip("carla")
    monkeypatch.setenv("CARLA_RL_HOME", str(tmp_path / "home"))
    yield
    fleet_command.main(["stop"])


@pytest.fixture
def trainer(tmp_path):
    """Starts `train` in the background."""
    started = []

    def start(*arguments, out=tmp_path / "run"):
        started.append(support.Trainer(out, arguments))
        return started[-1]

    yield start
    for each in started:
        each.kill()


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A tiny finished run, in a folder whose name has a space and an accent. Read it only."""
    out = tmp_path_factory.mktemp("runs") / "première run"
    support.command(
        "train", *support.TINY, "--serial", "--steps", 3000, "--set", "checkpoint.seconds=0.2", "--out", out
    )
    return out


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return Path(shutil.copytree(finished_run, tmp_path / "moved run", ignore=shutil.ignore_patterns("test-*")))


@pytest.fixture
def review():
    """Starts `review` on some runs, and returns its address."""
    started = []

    def start(*runs):
        command = [sys.executable, "-m", "carla_rl.review", *map(str, runs), "--port", "0", "--no-browser"]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return re.search(r"http://\S+", started[-1].stdout.readline())[0]

    yield start
    for process in started:
        process.terminate()
        assert (process.communicate(timeout=support.PATIENCE)[1], process.returncode) == ("", 0)
