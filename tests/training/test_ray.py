"""A real Ray cluster of two nodes. Ray may listen on every interface, so it runs where there is only loopback."""

import contextlib
import importlib.metadata
import os
import pickle
import re
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import isolation
import psutil
import pytest
import support
import xodr
from in_process import InProcessRun
from support import TINY, settings

from carla_rl import CarlaRLError, train
from carla_rl.training.config.workers import RayConfig
from carla_rl.training.ray.connection import MIN_VERSION, check_ray
from carla_rl.training.runtime.worker_args import WorkerArgs

ADDRESS = "127.0.0.2:6379"
NODES = ("127.0.0.2", "127.0.0.3")  # Ray replaces 127.0.0.1 by an outside address


def test_a_cluster_that_is_not_there_is_refused():
    for address, message in ((f"127.0.0.1:{support.free_port()}", "no Ray cluster answers"), ("head", "HOST:PORT")):
        with pytest.raises(CarlaRLError, match=message):
            train.main(["--task", "Straight", "--ray", address])


def pretend_ray_is(version, monkeypatch):
    real = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version if name == "ray" else real(name))


def test_a_ray_without_authentication_is_refused(monkeypatch):
    pretend_ray_is("2.51.1", monkeypatch)
    with pytest.raises(CarlaRLError, match=r'Ray 2\.51\.1 has no authentication.*pip install "ray>=2\.52"'):
        train.main(["--task", "Straight", "--ray", f"127.0.0.1:{support.free_port()}"])
    assert '"ray>={}.{}"'.format(*MIN_VERSION) in (support.ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("version", "mode", "warns"),
    [
        ("2.52.0", "", True),
        ("2.60.1", "", True),
        ("2.52.0", "token", False),
        ("2.58.0", "disabled", False),
        ("3.0.0.dev0", "", False),
    ],
)
def test_a_ray_that_would_ignore_the_token_gets_a_warning(version, mode, warns, monkeypatch):
    pretend_ray_is(version, monkeypatch)
    monkeypatch.setenv("RAY_AUTH_MODE", mode)
    assert ("RAY_AUTH_MODE=token" in (check_ray() or "")) == warns


def test_a_proxy_unpickles_its_job_without_loading_torch():
    run = InProcessRun({"task": {"name": "Straight"}, "algo": "td3", "device": "cpu"})
    ray_config = RayConfig(ADDRESS, 1, run.resolved.config.timeouts, run.resolved.config.faults)
    heartbeat = run.resolved.heartbeat_config()
    job = WorkerArgs(
        "actor", run.shared, run.rate_limiter, None, heartbeat, 0, run.resolved.actor_config(0), ray_config
    )
    script = (
        "import pickle, sys, carla_rl.training.runtime.worker, carla_rl.training.ray.proxy; "
        "pickle.load(sys.stdin.buffer); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(job), pass_fds=run.shared.descriptors, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    ["learning_goes_on_when_a_node_is_killed", "each_actor_drives_the_server_on_its_node", "nodes_get_the_users_code"],
)
def test_on_a_cluster(scenario, request):
    if isolation.is_inside():
        globals()[scenario](*map(request.getfixturevalue, ("cluster", "trainer", "tmp_path")))
    else:
        isolation.run_inside(request)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = {}

    def environment(self, node):
        """Each node has a home of its own, so nothing reaches it but through Ray."""
        return {**os.environ, "CARLA_RL_HOME": str(self.folder / node), "RAY_USAGE_STATS_ENABLED": "0"}

    def start(self, node):
        place = ["--head", "--include-dashboard=false"] if node == NODES[0] else ["--address", ADDRESS]
        first = 10_000 * int(node[-1])
        ports = [f"--min-worker-port={first}", f"--max-worker-port={first + 999}"]
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *place, *ports]
        command += ["--node-ip-address", node, "--num-cpus=2", "--object-store-memory=100000000"]
        log = self.folder / f"{node}.log"
        with log.open("w") as file:
            environment = {**self.environment(node), "PYTHONUNBUFFERED": "1"}
            self.nodes[node] = psutil.Popen(command, env=environment, stdout=file, stderr=file)
        support.wait_for(lambda: "Ray runtime started" in log.read_text() or self.nodes[node].poll() is not None)
        assert self.nodes[node].poll() is None, log.read_text()

    def remote_actors(self, node):
        found = []
        for child in self.nodes[node].children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "RemoteActor" in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def kill(self, node):
        for process in [*self.nodes[node].children(recursive=True), self.nodes.pop(node)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("CARLA_RL_HOME", str(tmp_path / NODES[0]))
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray also looks for a token there
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    started = Cluster(tmp_path)
    for node in NODES:
        started.start(node)
    yield started
    for node in list(started.nodes):
        started.kill(node)


def learning_goes_on_when_a_node_is_killed(cluster, trainer, tmp_path):
    town = xodr.write(tmp_path, xodr.road(length=400))
    changes = settings(agent__batch_size=64, agent__network__width=64, eval__episodes=20, eval__every=5000)
    run = trainer(*TINY, "--task", "Straight-v0", "--ray", ADDRESS, "--town", town, "--steps", "1e7", *changes)
    run.makes_progress()
    run.until(lambda: all(map(cluster.remote_actors, NODES)) and list((tmp_path / NODES[1]).glob("towns/*.npz")))
    cluster.kill(NODES[1])
    # Until Ray misses the node, it may send a successor there too.
    run.until(lambda: run.record["restarts"]["actor"] >= 1 and len(cluster.remote_actors(NODES[0])) == 2)
    steps_at_recovery = run.record["steps"]
    run.until(lambda: run.record["steps"] > steps_at_recovery + 25_000)
    run.process.terminate()
    assert "its process or its node on the cluster died" in run.ends_with(143)
    result = support.scores(run.out)
    assert result["success_rate"] >= 0.95
    assert result["lateral_error"] <= 0.2
    support.wait_for(lambda: not cluster.remote_actors(NODES[0]))


def nodes_get_the_users_code(cluster, trainer, tmp_path):
    files = [shutil.copy(support.ROOT / "examples" / f"custom_{name}.py", tmp_path) for name in ("loss", "encoder")]
    code = settings(algo=f"{files[0]}:Cautious", agent__network__encoder=f"{files[1]}:Encoder")
    run = trainer(*TINY, "--obs", "bev", "--ray", ADDRESS, "--steps", 800, *code, *settings(task__max_steps=20))
    run.until((run.out / "config.toml").exists)
    for file in files:
        Path(file).unlink()
    run.ends_with(0)
    assert run.record["updates"] > 0
    assert not any(run.record["restarts"].values())


def inherited_by(pid):
    """What Ray changes in its workers."""
    process = psutil.Process(pid)
    return {
        "nice": process.nice(),
        "oom_score_adj": Path(f"/proc/{pid}/oom_score_adj").read_text(),
        "blocked signals": re.search(r"SigBlk:.*", Path(f"/proc/{pid}/status").read_text())[0],
        "gpus": process.environ().get("CUDA_VISIBLE_DEVICES"),
    }


def assert_the_token_is_needed():
    for name, value, cause in (
        ("RAY_AUTH_TOKEN", "", "there is no token"),
        ("RAY_AUTH_TOKEN", "wrong", "is not the cluster's"),
        ("RAY_AUTH_MODE", "disabled", "it needs a token"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(name, value)
            with pytest.raises(CarlaRLError, match=rf"{cause}.*RAY_AUTH_MODE=token and the same RAY_AUTH_TOKEN"):
                train.main([*TINY, "--ray", ADDRESS])


def each_actor_drives_the_server_on_its_node(cluster, trainer, tmp_path):
    from carla_rl.fleet import record

    assert_the_token_is_needed()
    support.command("fleet", "start", 2, "--port", 2000)
    support.command("fleet", "start", 1, "--port", 2100, env=cluster.environment(NODES[1]))
    changes = settings(timeouts__tick=support.TICK_TIMEOUT, eval__every=500)
    run = trainer(*TINY, "--ray", ADDRESS, "--steps", "1e7", *changes)
    run.until(lambda: run.record.get("best") and all(map(cluster.remote_actors, NODES)))
    assert f"on {NODES[1]}:2100, 127.0.0.1:2000; evaluator on 127.0.0.1:2003" in run.output
    assert run.record["simulator"] == "lite"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CARLA_RL_HOME", str(tmp_path / NODES[1]))
        (entry,) = record.read()
        run.until(
            lambda: any(
                each.raddr and each.raddr.port == 2101 for each in cluster.remote_actors(NODES[1])[0].net_connections()
            )
        )
        at_first = inherited_by(entry.pid)
        os.kill(entry.pid, signal.SIGKILL)
        run.until(lambda: run.record["restarts"]["server"] == 1 and entry.server.version())
        run.until(
            lambda: (
                record.read()[0].pid
                not in [child.pid for each in cluster.remote_actors(NODES[1]) for child in each.children(True)]
            )
        )
        assert inherited_by(record.read()[0].pid) == at_first
    assert f"Actor 0 (server {NODES[1]}:2100) lost its server" in run.output

    cluster.kill(NODES[1])  # its actor now waits for it, and the other drives on
    run.until(lambda: run.record["restarts"]["actor"] >= 1)
    run.makes_progress("steps")
    run.process.terminate()
    run.ends_with(143)
