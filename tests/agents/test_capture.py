"""A captured update is the eager one: as a trace on a CPU, and as a CUDA graph where there is a GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from small_agents import DEVICES, FLAT, agent, batch_for, random_transitions, space_spec_of

from carla_rl import CarlaRLError, Trainer
from carla_rl.agents.algorithms import ALGORITHMS
from carla_rl.agents.capture.trace import Trace
from carla_rl.agents.config import settings_for
from carla_rl.agents.optimizer import Adam
from carla_rl.agents.spaces import Field

VIEW = space_spec_of(Field("bev", (2, 32, 32), (1, 4)), Field("state", (3,)))
ODD_VIEW = space_spec_of(Field("bev", (2, 24, 24), (1, 4)), Field("state", (3,)))  # which has to be unpacked
CAMERA = space_spec_of(Field("camera", (3, 16, 16), (8, 8, 8)), Field("state", (3,)))
SET = space_spec_of(Field("mask", (5,), role="mask"), Field("objects", (5, 3), role="set"), Field("state", (3,)))
UPDATES = 30


def trained(algo, space_spec, device, capture, **changes):
    """Past a critic warm-up, on another batch and at another learning rate each time."""
    changes = settings_for(algo, {"critic_warmup_updates": 12, "observation": {"normalise": True}, **changes})
    algorithm = agent(algo, space_spec, device, capture=capture, last_action=[0], **changes)
    rng = np.random.default_rng(0)
    reports = []
    for update in range(UPDATES):
        transitions = random_transitions(space_spec, rng, 8)
        for observation in (transitions.observation, transitions.next_observation):
            for name in observation.keys() & {"mask", "objects"}:
                observation[name] = (1000 * observation[name]).astype(np.int16)
        scalars, errors = algorithm.learn(batch_for(algorithm, transitions), update / UPDATES)
        reports.append({"errors": errors.cpu(), **{name: value.cpu().clone() for name, value in scalars.items()}})
    return algorithm, reports


def assert_captured_equals_eager(algo, space_spec, device, **changes):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        eager, eager_reports = trained(algo, space_spec, device, "off", **changes)
        captured, captured_reports = trained(algo, space_spec, device, "on", **changes)
    assert eager._captured is None
    assert len(captured._captured.graphs) >= 1 + captured.USES_REWARDS  # and one for the critic's warm-up
    tolerance = 0 if device == "cpu" else 1e-3  # there, a learning rate in a tensor has 32 bits
    torch.testing.assert_close(captured_reports, eager_reports, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(captured.snapshot(), eager.snapshot(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_learns_the_same(algo, device):
    assert_captured_equals_eager(algo, FLAT, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("space_spec", [VIEW, ODD_VIEW, CAMERA, SET], ids=["bev", "odd bev", "camera", "objects"])
def test_so_does_every_encoder(space_spec, device):
    assert_captured_equals_eager("dsac", space_spec, device, precision="fp32")


@pytest.mark.parametrize(
    ("algo", "changes"),
    [
        ("dsac", {"actor_ramp_updates": 7}),
        ("dsac", {"precision": "bf16"}),
        ("dsac", {"network": {"filters": 8}}),
        ("ppo", {"precision": "bf16", "batch_size": 512, "ppo": {"overlap": True}}),
    ],
)
def test_so_do_other_settings(algo, changes):
    assert_captured_equals_eager(algo, SET if algo == "ppo" else VIEW, "cpu", **changes)


def test_a_repeated_update_runs_none_of_its_python():
    algorithm, _ = trained("dsac", FLAT, "cpu", "auto")
    algorithm.critic_loss = pytest.fail
    before = algorithm.critics.weights[0].clone()
    algorithm.learn(batch_for(algorithm, random_transitions(FLAT, np.random.default_rng(1), 8)), 0.5)
    assert not algorithm.critics.weights[0].equal(before)


def copied_by_numpy(x):
    copy = torch.empty(2)
    copy.numpy()[:] = x.numpy()
    return copy[:1] + 1


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x[x > 0], copied_by_numpy])
def test_what_depends_on_the_data_is_refused_and_not_frozen(read):
    with pytest.raises(RuntimeError, match="cannot be captured"):
        Trace(lambda: read(torch.ones(2)))


def test_a_cost_limit_is_not_captured_and_demanding_it_is_refused():
    assert agent("dsac", cost_limit=0.1)._captured is None
    with pytest.raises(CarlaRLError, match=r"agent\.capture = \"on\" cannot go with agent\.cost_limit"):
        Trainer(task="Follow", settings={"agent.capture": "on", "agent.cost_limit": 0.1})


def test_our_adam_takes_the_steps_of_torchs():
    ours = torch.nn.Parameter(torch.ones(5))
    theirs = torch.nn.Parameter(torch.ones(5))
    for parameter, optimizer in ((ours, Adam([ours], 0.1)), (theirs, torch.optim.Adam([theirs], 0.1, fused=True))):
        for step in range(5):
            optimizer.zero_grad()
            (parameter * torch.arange(5) - step).square().sum().backward()
            optimizer.step()
    assert ours.equal(theirs)
    assert not ours.equal(torch.ones(5))


def test_our_adam_takes_a_lone_tensor_and_a_closure():
    first = torch.nn.Parameter(torch.ones(2))
    added = torch.nn.Parameter(torch.ones(2))
    optimizer = Adam([first], 0.1)
    optimizer.add_param_group({"params": added, "lr": 0.5})

    def closure():
        loss = (first + added).sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) == 4
    torch.testing.assert_close(torch.stack([first, added]), torch.tensor([[0.9, 0.9], [0.5, 0.5]]))


@pytest.mark.slow
def test_learning_does_not_import_torchs_compiler():
    script = f"import sys; sys.path[:0] = {sys.path!r}; import test_capture as t; "
    script += "t.trained('dsac', t.VIEW, 'cpu', 'on'); print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
