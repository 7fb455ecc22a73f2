"""The cost limit of DSAC and PPO against its equations. Run as a script, this file is one of two learners."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import support
import torch
from small_agents import FLAT, agent, batch_for, random_transitions
from torch.nn import functional as F

from carla_rl import CarlaRLError
from carla_rl.agents.algorithms.base import UpdateInfo
from carla_rl.agents.algorithms.dsac import DSAC
from carla_rl.agents.distributed import DistributedContext
from carla_rl.agents.replay.buffer import NStepSampler, ReplayBuffer, Shard, concatenate_transitions

COUNT = 64
NOISE = torch.linspace(-2, 2, COUNT)[:, None]
both = pytest.mark.parametrize("algo", ["dsac", "ppo"])


def costly(rng, count=COUNT):
    return random_transitions(FLAT, rng, count)._replace(cost=rng.random(count))


def costly_batch(algorithm, transitions, episode_costs=(), weight=None):
    batch = batch_for(algorithm, transitions, weight)._replace(episode_costs=torch.tensor(episode_costs))
    if algorithm.ON_POLICY:
        return batch._replace(cost_target=torch.tensor(transitions.cost).float())
    return batch


def with_known_noise(algorithm):
    algorithm.randn = lambda count, *shape: NOISE if shape else NOISE[:, 0]
    return algorithm


def cost_q(critic, state, action):
    return F.softplus(critic.network(state, action)[0, :, 0] - 3)


class OwnActorLoss(DSAC):
    """Knows nothing of costs."""

    def update_actor(self, features):
        action, _ = self.sample(self.policy.actor, features)
        self.optimizer_step(self.actor_optimizer, -self.estimate(features, action)[0].mean())
        return {}


@pytest.mark.parametrize("kind", [DSAC, OwnActorLoss])
def test_dsac_gradients_are_those_derived_by_hand(kind):
    def make(**changes):
        stock = agent(gamma=0.9, reward_scale=2, **changes)
        algorithm = with_known_noise(kind(stock.policy_spec, stock.settings, 0))
        if changes:
            algorithm.target_cost_critic.network.biases[-1] += 4
        return algorithm

    old, new = (make(cost_limit=1, multiplier={"initial": 7}) for _ in range(2))
    free = make()
    rng = np.random.default_rng(0)
    transitions = costly(rng)
    weight = rng.random(COUNT)
    for each in (new, free):
        each.learn(costly_batch(each, transitions, weight=weight), 0.0)

    state = torch.from_numpy(transitions.observation["observation"])
    next_state = torch.from_numpy(transitions.next_observation["observation"])
    discount = torch.tensor(0.9**transitions.span * ~transitions.terminated)
    next_action, _ = old.target_policy.actor.sample(next_state, NOISE)
    target = torch.tensor(transitions.cost) + discount * cost_q(old.target_cost_critic, next_state, next_action)
    error = cost_q(old.cost_critic, state, torch.tensor(transitions.action).float()) - target
    by_hand = (error * torch.tensor(weight)).mean().item()
    assert new.cost_critic.network.biases[-1].grad.item() == pytest.approx(by_hand, rel=1e-4)
    assert new.critics.biases[-1].grad.equal(free.critics.biases[-1].grad)

    action = old.policy.actor.sample(state, NOISE)[0].detach().requires_grad_()
    (slope,) = torch.autograd.grad(cost_q(new.cost_critic, state, action).sum(), action)
    from_cost = new.policy.actor.layers[-1].bias.grad[0] - free.policy.actor.layers[-1].bias.grad[0]
    assert from_cost.item() == pytest.approx((7 * slope * (1 - action**2)).mean().item(), rel=1e-3)

    moved = torch.lerp(old.target_cost_critic.network.biases[-1], new.cost_critic.network.biases[-1], 0.04)
    assert torch.allclose(new.target_cost_critic.network.biases[-1], moved)


def test_a_subclass_that_would_lose_the_limit_is_refused():
    class OwnUpdate(DSAC):
        def update(self, batch):
            return UpdateInfo({}, batch.reward)

    stock = agent(cost_limit=1)
    with pytest.raises(CarlaRLError, match=r"OwnUpdate bypasses agent\.cost_limit"):
        OwnUpdate(stock.policy_spec, stock.settings, 0).learn(costly_batch(stock, costly(np.random.default_rng(0))), 0)


def test_ppo_charges_the_advantage_of_the_cost_and_bootstraps_truncation_alone():
    options = {"rollout_steps": 4, "epochs": 1, "gae_lambda": 0, "max_grad_norm": 1e9}
    algorithm = agent("ppo", gamma=0.5, batch_size=4, ppo=options, cost_limit=1, multiplier={"initial": 3})
    algorithm.value = lambda features: 0 * features[:, 0]
    algorithm.cost_value = lambda observation: observation.numbers[:, 0]
    replay = ReplayBuffer(FLAT, 100, 2, 1)
    for shard, first, terminates in zip(replay.shards, (10, 20), (True, False), strict=True):
        shard.append({"observation": first})
        shard.append({"observation": first + 1}, 0.1, 1, False, True)
        shard.append({"observation": first + 2}, 0.1, 1, terminates, True, cost=2, episode_cost=2, ended=True)
    batch = algorithm.make_loader(replay, None, prefetch=False).next(0.0)
    states = batch.observation.numbers[:, 0]
    order = states.argsort()
    cost_targets = np.array([5.5, 2, 10.5, 2 + 11])
    assert batch.cost_target[order].tolist() == cost_targets.tolist()
    assert batch.target.tolist() == [1] * 4
    advantage = 1 - 3 * (cost_targets - [10, 11, 20, 21])
    assert batch.advantage[order].tolist() == pytest.approx((advantage - advantage.mean()) / advantage.std(), rel=1e-5)
    assert batch.episode_costs.tolist() == [2, 2]

    error = cost_q(algorithm.cost_critic, states[:, None], states[:, None][:, :0]) - batch.cost_target
    algorithm.learn(batch, 0.0)
    assert algorithm.cost_critic.network.biases[-1].grad.item() == pytest.approx(0.5 * error.mean().item(), rel=1e-4)


@both
@pytest.mark.parametrize(
    ("limit", "initial", "episode_costs", "expected"),
    [
        (2, 3, [2.0, 4.0], 3 + 0.1 * 4 * 0.5),
        (2, 3, [0.0, 1.0], 3 - 0.1 * 4 * 0.75),
        (2, 3, [900.0], 3 + 0.1 * 4),
        (2, 3, [], 3),
        (2, 0.05, [0.0], 0),
        (2, 4.9, [9.0], 5),
        (0, 3, [0.0, 0.0], 3),
        (0, 3, [0.0, 1.0], 3 + 0.1 * 4),
        (0.01, 3, [0.0, 0.0], 3 - 0.1 * 4 * 0.02),
    ],
)
def test_the_multiplier_follows_the_cost_of_episodes(algo, limit, initial, episode_costs, expected):
    algorithm = agent(algo, cost_limit=limit, multiplier={"initial": initial, "learning_rate": 0.1, "maximum": 5})
    scalars = algorithm.learn(costly_batch(algorithm, costly(np.random.default_rng(0)), episode_costs), 0.0).scalars
    assert scalars["lagrange_multiplier"].item() == pytest.approx(expected)


@both
def test_a_warm_up_trains_the_cost_critic_and_holds_the_policy_and_multiplier(algo):
    algorithm = agent(algo, cost_limit=0.1, critic_warmup_updates=1, multiplier={"initial": 1})
    before = {name: value.clone() for name, value in algorithm.state_dict().items()}
    algorithm.learn(costly_batch(algorithm, costly(np.random.default_rng(0)), [1.0]), 0.0)
    changed = {name.split(".")[0] for name, value in algorithm.state_dict().items() if not value.equal(before[name])}
    assert "cost_critic" in changed
    assert not changed & {"policy", "lagrange_multiplier"}


def test_costs_are_summed_over_n_steps_within_their_episode():
    shard = Shard(FLAT, 20, 1)
    for linked, cost in [(False, 0), (True, 1), (True, 2), (True, 4), (True, 8), (False, 0), (True, 16)]:
        shard.append({"observation": 0}, linked=linked, cost=cost)
    rows = np.array([1, 2, 3, 4, 6])
    transitions, _ = NStepSampler(n_step=3, gamma=0.5).transitions_at(shard, rows, 0 * rows, None)
    assert transitions.cost.tolist() == [3, 6, 8, 8, 16]


def test_the_latest_episodes_are_found_however_far_back_and_not_once_overwritten():
    shard = Shard(FLAT, 1000, 2)
    assert not len(shard.latest_episode_costs(3))
    for row in range(1500):
        ended = [row in (100, 600, 1400), row in (700, 1400)]
        shard.append({"observation": 0}, linked=True, episode_cost=[row, -row], ended=ended)
    assert shard.latest_episode_costs(1).tolist() == [1400, -1400]
    assert shard.latest_episode_costs(3).tolist() == [-700, 1400, -1400]
    assert shard.latest_episode_costs(9).tolist() == [600, -700, 1400, -1400]


def trained(distributed):
    """The state of both after four updates on this learner's share. Only the first learner has seen any episode."""
    states = {}
    for algo in ("dsac", "ppo"):
        algorithm = agent(algo, distributed=distributed, cost_limit=1, multiplier={"initial": 2, "learning_rate": 0.1})
        rng = np.random.default_rng(0)
        for _ in range(4):
            own_rows = np.arange(COUNT) * distributed.size // COUNT == distributed.rank
            transitions = concatenate_transitions([costly(rng)], own_rows)
            algorithm.learn(costly_batch(algorithm, transitions, [] if distributed.rank else [1.0, 2.0]), 0.0)
        states.update({f"{algo}.{name}": value.clone() for name, value in algorithm.snapshot().items()})
    return states


@pytest.mark.slow
def test_two_learners_stay_identical_and_match_one(tmp_path):
    learners = [subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=support.WITH_HELPERS) for rank in "01"]
    try:
        whole = trained(DistributedContext())
        assert [each.wait(support.PATIENCE) for each in learners] == [0, 0]
    finally:
        for each in learners:
            each.kill()
    first, second = (safetensors.torch.load_file(tmp_path / rank) for rank in "01")
    assert whole["ppo.networks.lagrange_multiplier"] > 2
    for name, value in whole.items():
        assert first[name].equal(second[name]), name
        assert torch.allclose(first[name].double(), value.double(), atol=1e-4, rtol=1e-3), name


if __name__ == "__main__":
    joined = DistributedContext.join(int(sys.argv[1]), 2, f"{sys.argv[2]}/rendezvous", torch.device("cpu"))
    safetensors.torch.save_file(trained(joined), f"{sys.argv[2]}/{sys.argv[1]}")
    torch.distributed.destroy_process_group()
