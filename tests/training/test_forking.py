"""Workers are forks of one server, and a run does not depend on that server."""

import json

import psutil
import pytest
import support
from support import settings

from carla_rl.training.runtime.forking.client import ForkServer

NOISY_ENV = """
import json, os, pathlib
import gymnasium as gym, numpy as np, torch
from gymnasium.envs.classic_control import PendulumEnv

class Noisy(PendulumEnv):
    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        draws = [np.random.random(), torch.rand(()).item()]
        path = pathlib.Path(os.environ["DRAWS"], f"{os.getpid()}.json")
        if not path.exists():
            path.write_text(json.dumps(draws))

gym.register("Noisy-v0", Noisy, max_episode_steps=20)
"""


def fork_servers(run):
    children = psutil.Process(run.process.pid).children()
    workers = {each["pid"] for each in run.record["processes"]}
    return [child for child in children if child.pid not in workers and "forking" in " ".join(child.cmdline())]


def test_workers_are_children_of_the_run_and_are_replaced_with_or_without_the_server(trainer):
    run = trainer(*support.TINY, "--steps", 10**8)
    run.makes_progress()
    (server,) = fork_servers(run)

    def replace_the_actor():
        old = run.pid("actor")
        psutil.Process(old).kill()
        run.until(lambda: run.pid("actor") != old)
        run.until(lambda: psutil.Process(run.pid("actor")).name() == "actor-0")
        run.makes_progress("steps")
        return psutil.Process(run.pid("actor"))

    actor = replace_the_actor()
    assert actor.ppid() == run.process.pid
    assert actor.cmdline() == server.cmdline()
    assert "was killed by SIGKILL" in run.output
    server.kill()
    assert "carla_rl.training.runtime.worker" in replace_the_actor().cmdline()


@pytest.mark.slow
def test_each_fork_has_random_numbers_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text(NOISY_ENV)
    monkeypatch.setenv("DRAWS", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    arguments = ["--env", "noisy:Noisy-v0", "--actors", 2, "--steps", 400, "--out", tmp_path / "run"]
    support.command("train", *arguments, *settings(eval__episodes=1, eval__final_videos=0))
    draws = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert len(draws) >= 3
    assert len({number for each in draws for number in each}) == 2 * len(draws)


def test_a_server_that_was_never_needed_leaves_nothing():
    before = psutil.Process().children()
    server = ForkServer()
    server.start()
    assert len(psutil.Process().children()) == len(before) + 1
    server.close()
    assert psutil.Process().children() == before
    assert server.fork(["actor", "0", "9"], 1, []) is None
