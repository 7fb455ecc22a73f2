"""Several learners. Run as a script, this file is one of them."""

import os
import signal
import subprocess
import sys

import in_process
import numpy as np
import pytest
import safetensors.torch
import support
import torch
from small_agents import agent, learn, random_transitions, space_spec_of
from support import TINY, settings

from carla_rl.agents.algorithms import ALGORITHMS
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.replay.buffer import concatenate_transitions
from carla_rl.agents.spaces import Field

LAYOUT = space_spec_of(Field("image", (1, 8, 8), (8,)), Field("state", (3,)))
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def trained(distributed, device):
    """Every algorithm's state after six updates on this learner's share of the same batches."""
    states = {}
    for algo in ALGORITHMS:
        algorithm = agent(algo, LAYOUT, device, distributed, (1,), observation={"normalise": True}, precision="fp32")
        rng = np.random.default_rng(0)
        for _ in range(6):
            own_rows = np.arange(32) * distributed.size // 32 == distributed.rank
            learn(algorithm, concatenate_transitions([random_transitions(LAYOUT, rng, 32)], own_rows))
        states.update({f"{algo}.{name}": value.clone() for name, value in algorithm.snapshot().items()})
    return states


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=two_gpus)])
@pytest.mark.slow
def test_two_learners_with_half_a_batch_each_stay_identical_and_match_one(device, tmp_path):
    learners = [
        subprocess.Popen([sys.executable, __file__, str(rank), device, tmp_path], env=support.WITH_HELPERS)
        for rank in range(2)
    ]
    try:
        whole = trained(DistributedContext(), device)
        assert [each.wait(support.PATIENCE) for each in learners] == [0, 0]
    finally:
        for each in learners:
            each.kill()
    first, second = (safetensors.torch.load_file(tmp_path / str(rank)) for rank in range(2))
    for name, value in whole.items():
        assert first[name].equal(second[name]), name
        assert torch.allclose(first[name].double(), value.double(), atol=1e-4, rtol=1e-3), name


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=two_gpus)])
def test_two_learners_learn_survive_the_loss_of_either_and_resume_as_one(device, trainer):
    changes = settings(agent__batch_size=64, agent__network__width=64, agent__priority__enabled="true")
    changes += settings(eval__every=4000, eval__episodes=50, faults__heartbeat_timeout=support.HEARTBEAT_TIMEOUT)
    run = trainer(*TINY, "--task", "Straight-v0", "--device", device, "--learners", 2, "--steps", "1e6", *changes)
    for count, (index, fault) in enumerate([(1, signal.SIGKILL), (0, signal.SIGSTOP)], 1):
        run.makes_progress()
        os.kill(run.pid("learner", index), fault)
        run.until(lambda count=count: run.record["restarts"]["learner"] == count)
    run.makes_progress()
    run.process.send_signal(signal.SIGTERM)
    run.ends_with(143)
    assert "learner 1: its process was killed by SIGKILL" in run.output
    assert run.record["restarts"] == {"actor": 0, "learner": 2, "evaluator": 0, "server": 0}
    support.command("train", "--resume", run.out, *settings(eval__stop_at_success=1))
    assert in_process.scores(run.out, "--episodes", 50)["success_rate"] >= 0.9

    steps = run.record["steps"]
    updates = run.record["updates"]
    further = ["--learners", 1, "--device", "cpu", "--steps", steps + 400, *settings(eval__stop_at_return=1000)]
    assert f"update {updates:,}," in support.command("train", "--resume", run.out, *further).stdout
    assert run.record["updates"] > updates


if __name__ == "__main__":
    own_rank = int(sys.argv[1])
    kind = sys.argv[2]
    folder = sys.argv[3]
    own_device = torch.device(kind, own_rank) if kind == "cuda" else torch.device(kind)
    joined = DistributedContext.join(own_rank, 2, f"{folder}/rendezvous", own_device)
    safetensors.torch.save_file(trained(joined, own_device), f"{folder}/{own_rank}")
    torch.distributed.destroy_process_group()
