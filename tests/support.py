"""Running the commands and servers as a user would."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from carla_rl import Expert
from carla_rl.env.config.files import load_task
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.metrics import summarise
from carla_rl.fleet.control import first_port_in_use
from carla_rl.runs.seeds import SeedSet
from carla_rl.sim.carla.address import ServerAddress

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 480  # only ever a guard against hanging
# For runs that must notice a freeze. A healthy process keeps to these even when it gets a fifth of a core.
TICK_TIMEOUT = 5
HEARTBEAT_TIMEOUT = 15
WITH_HELPERS = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}


def settings(**values):
    """`settings(eval__videos=0)` is `--set eval.videos=0`."""
    return [part for key, value in values.items() for part in ("--set", f"{key.replace('__', '.')}={value}")]


TINY = [
    *("--task", "Straight", "--obs", "vector", "--device", "cpu"),
    *settings(agent__batch_size=32, agent__network__width=32, collect__warmup=300, collect__num_envs=8),
    *settings(collect__steps_per_update=8, eval__episodes=2, eval__videos=0, eval__final_videos=0),
    *settings(eval__every=10_000),
]


def command(name, *arguments, status=0, **options):
    done = subprocess.run(
        [sys.executable, "-m", f"carla_rl.{name}", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def scores(*arguments):
    return json.loads(command("evaluate", *arguments, "--json").stdout)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


# Each worker has its own, below the range that clients are given.
_first_port = 20_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4 * 3000 + os.getpid() % 7 * 300
_ports = iter(range(_first_port, 32_700, 3))


def free_port(servers=1):
    while True:
        ports = [next(_ports) for _ in range(servers)]
        if not any(map(first_port_in_use, ports)):
            return ports[0]


def closed_by_peer(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=PATIENCE) as connection:
        try:
            connection.sendall(data)
            return connection.recv(1) == b""
        except ConnectionError:
            return True


def drive(env, driver, seed):
    """One episode: its observations, rewards and infos."""
    observation, info = env.reset(seed=seed)
    observations = [observation]
    rewards = []
    infos = [info]
    while "ending" not in info:
        observation, reward, terminated, truncated, info = env.step(np.asarray(driver(observation), np.float32))
        observations.append(observation)
        rewards.append(reward)
        infos.append({**info, "terminated": terminated, "truncated": truncated})
    return observations, rewards, infos


def connect(port):
    import carla

    client = carla.Client("127.0.0.1", port, worker_threads=1)
    client.set_timeout(60)
    return client


def assert_left_clean(port):
    """The server runs freely again, and holds only its town's own actors. Returns its world."""
    world = connect(port).get_world()
    assert not world.get_settings().synchronous_mode, f"port {port} was left in synchronous mode"
    world.wait_for_tick()  # a new client knows of no actor before its first tick
    kinds = {actor.type_id for actor in world.get_actors()}
    assert kinds == {"spectator", "traffic.traffic_light"}, kinds
    return world


class LiteServer:
    def __init__(self, folder, arguments, port, environment, program=("-m", "carla_rl.server")):
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._log = folder / f"lite-{self.port}.log"
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, *program, "--port", str(self.port), *map(str, arguments)],
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
            )
        wait_for(lambda: self.process.poll() is not None or self.version)
        assert self.process.poll() is None, self.log

    @property
    def version(self):
        return ServerAddress("127.0.0.1", self.port).version()

    @property
    def log(self):
        return self._log.read_text()

    def client(self):
        return connect(self.port)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Trainer:
    def __init__(self, out, arguments):
        self.out = out
        self._output = out.with_suffix(".output")
        placed = [] if "--resume" in arguments else ["--out", out]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "carla_rl.train", *map(str, [*arguments, *placed])],
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def record(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.out / "run.json").read_text())
        return {"steps": 0, "updates": 0, "processes": [], "restarts": {}}

    def until(self, condition):
        def met():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_for(met)

    def makes_progress(self, key="updates"):
        before = self.record[key]
        self.until(lambda: self.record[key] > before)

    def pid(self, role, index=0):
        def find():
            found = [each["pid"] for each in self.record["processes"] if (each["role"], each["index"]) == (role, index)]
            return found and not is_gone(found[0]) and found[0]

        return self.until(find)

    def children(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def ends_with(self, status):
        assert self.process.wait(PATIENCE) == status, self.output
        assert "Traceback" not in self.output
        return self.output

    def kill(self):
        if self.process.poll() is None:
            workers = [each["pid"] for each in self.record["processes"] if each["pid"] in self.children()]
            self.process.kill()
            self.process.wait()
            for pid in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).kill()


def expert_scores(task, town, episodes, server=None, driver=Expert, obs="vector"):
    changes = {"towns": [str(town)], "carla_town": "", "obs": obs}
    envs = EvalEnvs(load_task(task, changes), server, episodes, split="validation")
    with contextlib.closing(envs):
        return summarise(envs.drive(driver, SeedSet.VALIDATION.first(0)))
