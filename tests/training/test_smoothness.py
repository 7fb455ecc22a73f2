"""`agent.caps` and `agent.smoothness`: the actor pays for changing its action."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from in_process import InProcessRun
from small_agents import agent, learn, one_step_episodes

from carla_rl import Trainer, algorithms
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.replay.rollout_loader import Minibatch
from carla_rl.env.config.files import read_task
from carla_rl.errors import CarlaRLError
from carla_rl.training.config.overrides import new_config

LAST_ACTION = slice(5, 7)  # of the vector observation
BEST_GAIN = 0.8


def mirrored_steps(rng):
    """Each leads from a state s to −s. The best action is BEST_GAIN·s."""
    transitions = one_step_episodes(rng, lambda state, action: -((action - BEST_GAIN * state) ** 2))
    return transitions._replace(next_observation={"observation": -transitions.observation["observation"]})


@pytest.mark.parametrize(("algo", "changes"), [("dsac", {"temperature": 0.01, "auto_temperature": False}), ("td3", {})])
@pytest.mark.parametrize("weight", [0, 0.25])
def test_caps_trades_reward_for_like_actions_in_successive_states(algo, changes, weight):
    """With π(s) = ks, the least of (ks − best·s)² + w(2ks)² is at k = best/(1 + 4w). Updates are captured."""
    algorithm = agent(algo, caps={"weight": weight}, learning_rate=5e-3, policy_delay=1, **changes)
    rng = np.random.default_rng(0)
    for update in range(400):
        scalars = learn(algorithm, mirrored_steps(rng), update / 400)
    state = torch.linspace(-0.7, 0.7, 5)[:, None]
    assert torch.allclose(algorithm.policy(Inputs((), state)), BEST_GAIN / (1 + 4 * weight) * state, atol=0.06)
    assert ("action_change" in scalars) == bool(weight)


@pytest.mark.parametrize(("ramp", "weights"), [(0.5, [0, 1, 4, 4]), (1, [0, 0.25, 1, 4]), (0, [4, 4, 4, 4])])
def test_the_weight_of_caps_rises_over_its_ramp(ramp, weights):
    settings = agent(caps={"weight": 4, "ramp": ramp}).settings
    assert [settings.smoothness_at(progress) for progress in (0, 0.25, 0.5, 1)] == weights


@pytest.mark.parametrize(
    ("flags", "weight"),
    [
        ({"task": "Straight"}, 2),
        ({"task": "Town", "algo": "td3", "servers": "127.0.0.1:2000"}, 2),
        ({"task": "Straight-v0"}, 0),
        ({"task": "Straight", "algo": "ppo", "actions": "discrete"}, 0),
        ({"env": "Pendulum-v1"}, 0),
    ],
)
def test_off_policy_runs_of_a_v1_task_are_smooth_by_default(flags, weight):
    config = new_config(defaultdict(lambda: None, flags), [])
    assert config.agent.smoothness_weight == weight


def test_ppo_weighs_it_against_advantages_as_they_were_before_standardising():
    generator = torch.Generator().manual_seed(0)
    state, action, previous = torch.rand(3, 64, 1, generator=generator)
    zeros = torch.zeros(64)
    batch = Minibatch(Inputs((), state), action, zeros, zeros, zeros)
    batch = batch._replace(previous_action=previous, advantage_std=torch.tensor(4.0))
    both = [agent("ppo", smoothness=weight) for weight in (0, 3)]
    without, charged = (each.loss(batch)[0].item() for each in both)
    change = (both[0].policy(batch.observation) - previous).square().mean().item()
    assert charged - without == pytest.approx(3 / 4 * change, rel=1e-4)


def test_a_minibatch_has_the_action_that_its_observation_shows_and_none_from_another_episode():
    changes = {"algo": "ppo", "agent": {"batch_size": 512, "ppo": {"rollout_steps": 512}}}
    task = {**read_task("Straight"), "obs": "vector", "max_steps": 6}
    run = InProcessRun({"task": task, "device": "cpu", "sim": "builtin", "serial": True, **changes})
    learner = run.make_learner()
    learner.publish()
    actor = run.open_actor()
    while run.shared.replay.steps < 512:
        actor.step()
    batch = learner._loader.next(0.0)
    shown = batch.observation.numbers[:, LAST_ACTION]
    is_first = (shown == 0).all(1)
    assert 0.1 < is_first.float().mean() < 0.3
    assert torch.allclose(batch.previous_action[~is_first], shown[~is_first])
    assert torch.equal(batch.previous_action[is_first], batch.action[is_first])


def test_cloning_finds_the_last_action_in_a_stack_of_observations():
    task = {**read_task("Straight"), "obs": "vector"}
    changes = {"algo": "dagger", "teacher": "expert", "agent": {"observation": {"history": 3}}}
    run = InProcessRun({"task": task, "device": "cpu", "sim": "builtin", "serial": True, **changes})
    assert run.make_learner().algorithm.last_action_columns.tolist() == [5, 6]


def test_cloning_refuses_an_environment_whose_last_action_it_cannot_find(tmp_path):
    (tmp_path / "teacher.py").write_text("def act(observation):\n    return [0.0]\n")
    flags = {"env": "Pendulum-v1", "algo": "dagger", "teacher": f"{tmp_path}/teacher.py:act"}
    with pytest.raises(CarlaRLError, match="cannot find one in that of Pendulum-v1"):
        Trainer(out=tmp_path / "run", settings={"agent.smoothness": 1}, **flags).train()


class OwnStep(algorithms.DSAC):
    def update_actor(self, features):
        self.actor_optimizer.zero_grad()
        self.actor_loss(features, self.policy.actor(features)).mean().backward()
        self.actor_optimizer.step()
        return {}


class OwnLoss(algorithms.PPO):
    def loss(self, batch):
        log_prob, value = self.evaluate_actions(batch.observation, batch.action)
        loss = ((value - batch.target).square() - log_prob * batch.advantage).mean()
        return loss, algorithms.UpdateInfo({}, batch.target)


class Inherits(algorithms.DSAC):
    def actor_loss(self, features, action):
        return 2 * super().actor_loss(features, action)


def train_briefly(out, key, **flags):
    changes = {key: 1, "eval.episodes": 1, "eval.videos": 0, "eval.final_videos": 0}
    flags |= {"task": "Lane", "obs": "vector", "sim": "builtin", "steps": 2100, "serial": True}
    return Trainer(out=out, settings=changes, verbose=False, **flags).train()


@pytest.mark.parametrize(
    ("key", "flags", "message"),
    [
        ("agent.caps.weight", {"algo": OwnStep}, "OwnStep bypasses agent.caps.weight"),
        ("agent.smoothness", {"algo": OwnLoss}, "OwnLoss bypasses agent.smoothness"),
        ("agent.smoothness", {"algo": "ppo", "actions": "discrete"}, "needs continuous actions"),
    ],
)
def test_it_is_never_dropped_in_silence(tmp_path, key, flags, message):
    with pytest.raises(CarlaRLError, match=message):
        train_briefly(tmp_path / "run", key, **flags)


def test_a_subclass_with_a_loss_of_its_own_keeps_it(tmp_path):
    run = train_briefly(tmp_path / "run", "agent.caps.weight", algo=Inherits)
    assert "action_change" in (run.path / "metrics.jsonl").read_text()
