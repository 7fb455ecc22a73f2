"""Each off-policy algorithm for one car against its equations, written out again here by hand."""

import math

import numpy as np
import pytest
import torch
from small_agents import (
    DETERMINISTIC,
    DEVICES,
    FLAT,
    ONE_CAR,
    SOFT,
    agent,
    batch_for,
    learn,
    one_step_episodes,
    random_transitions,
    space_spec_of,
)

from carla_rl.agents.algorithms.dsac import critic_losses
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.replay.buffer import Transitions
from carla_rl.agents.spaces import Field

COUNT = 64
GAMMA = 0.9
ALPHA = 0.3
SCALE = 2.0


def prepared(algo, **changes):
    """An agent whose targets differ from its networks, and whose noise is known and reaches past every clip."""
    if algo in SOFT:
        changes["temperature"] = ALPHA
    algorithm = agent(algo, gamma=GAMMA, reward_scale=SCALE, **changes)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in algorithm.named_parameters():
            if name != "log_alpha":
                parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    algorithm.randn = lambda count, *shape: (NOISE if shape else Z).clone()
    return algorithm


NOISE = torch.linspace(-3.5, 3.5, COUNT)[:, None]
Z = torch.linspace(4, -4, COUNT)


def gaussian(actor, state, bound=math.inf):
    mean, raw = actor.layers(state).chunk(2, 1)
    std = (-5 + 6 * torch.sigmoid(raw + 1)).exp()
    noise = NOISE.clamp(-bound, bound)
    u = (mean + std * noise).double()
    density = (-(noise**2) / 2).exp() / (std * math.sqrt(2 * math.pi)) * u.cosh() ** 2
    return u.tanh().float(), density.log()[:, 0].float()


def bounded_sigma(raw):
    t = (raw / 4).tanh()
    slope = torch.where(t > 0, 4.0, 0.1)
    sigma = (slope * t).exp()
    return sigma, sigma * slope * (1 - t**2) / 4  # and its derivative


@torch.no_grad()
def critic_gradients(algo, old, transitions, adaptive):
    """∂L/∂(each output of each critic), for each transition."""
    state = torch.from_numpy(transitions.observation["observation"])
    next_state = torch.from_numpy(transitions.next_observation["observation"])
    reward = SCALE * torch.tensor(transitions.reward).float()
    discount = torch.tensor(GAMMA**transitions.span * (1 - transitions.terminated)).float()
    out = old.critics(state, torch.tensor(transitions.action).float())
    q = out[:, :, 0]
    if algo in SOFT:
        action, log_prob = gaussian(old.target_policy.actor, next_state, 3 if algo == "dsac-v1" else math.inf)
    else:
        smoothing = 0 if algo == "ddpg" else (0.2 * NOISE).clamp(-0.5, 0.5)
        action = (old.target_policy.actor.layers(next_state).tanh() + smoothing).clamp(-1, 1)
        log_prob = 0
    next_out = old.target_critics(next_state, action)

    if algo in ("sac", "single-q-sac", "td3", "ddpg"):
        return 2 * (q - reward - discount * (next_out[:, :, 0].amin(0) - ALPHA * log_prob))[:, :, None]
    if algo == "double-q-sac":
        second, second_log_prob = gaussian(old.second_target, next_state)
        values = [
            next_out[1, :, 0] - ALPHA * log_prob,
            old.target_critics(next_state, second)[0, :, 0] - ALPHA * second_log_prob,
        ]
        return 2 * (q - reward - discount * torch.stack(values))[:, :, None]
    if algo in ("dsac-v1", "td4"):
        y = reward + discount * (
            next_out[0, :, 0] + Z.clamp(-2, 2) * bounded_sigma(next_out[0, :, 1])[0] - ALPHA * log_prob
        )
        sigma, slope = bounded_sigma(out[:, :, 1])
        error = (y - q).clamp(-3 * sigma, 3 * sigma) if adaptive else y - q
        assert adaptive or error.abs().max() > 20
        return torch.stack([-error / sigma**2, (1 / sigma - error.clamp(-20, 20) ** 2 / sigma**3) * slope], 2)
    lower = torch.where((next_out[0, :, 0] < next_out[1, :, 0])[:, None], next_out[0], next_out[1])
    y_q = reward + discount * (lower[:, 0] - ALPHA * log_prob)
    y_z = y_q + discount * Z.clamp(-3, 3) * lower[:, 1].exp().log1p()
    sigma = out[:, :, 1].exp().log1p()
    m = sigma.mean(1, keepdim=True)
    w = (m**2 / (sigma**2 + 0.1)).clamp(0.1, 10)
    e = (y_z - q).clamp(-3 * m, 3 * m)
    return torch.stack(
        [-w * (y_q - q).clamp(-50, 50), -w * (e**2 - sigma**2) / (sigma + 0.1) * out[:, :, 1].sigmoid()], 2
    )


def slope_of_q(critics, which, state, action):
    action = action.detach().requires_grad_()
    q = critics(state, action)[:, :, 0]
    return torch.autograd.grad((q.amin(0) if which is None else q[which]).sum(), action)[0]


@pytest.mark.parametrize(("algo", "adaptive"), [*((algo, False) for algo in ONE_CAR), ("dsac-v1", True), ("td4", True)])
def test_gradients_are_those_derived_by_hand(algo, adaptive):
    """The gradient of a last layer's bias is the batch's mean gradient with respect to that output."""
    old, new = (prepared(algo, adaptive_bound=adaptive) for _ in range(2))
    rng = np.random.default_rng(0)
    transitions = random_transitions(FLAT, rng, COUNT)
    weight = rng.random(COUNT)
    new.learn(batch_for(new, transitions, weight), 0.0)

    expected = critic_gradients(algo, old, transitions, adaptive) * torch.tensor(weight).float()[:, None]
    assert len(expected) == (2 if algo in ("dsac", "sac", "double-q-sac", "td3") else 1)
    assert torch.allclose(new.critics.biases[-1].grad[:, 0], expected.mean(1), rtol=1e-3, atol=1e-4)

    state = torch.from_numpy(transitions.observation["observation"])
    actors = [(old.policy.actor, new.policy.actor, None)]
    if algo == "double-q-sac":
        actors = [(*actors[0][:2], 0), (old.second_actor, new.second_actor, 1)]
    for before, after, critic in actors:
        action, log_prob = (
            (before(state), None)
            if algo in DETERMINISTIC
            else gaussian(before, state, 3 if algo == "dsac-v1" else math.inf)
        )
        from_entropy = 0 if algo in DETERMINISTIC else 2 * ALPHA * action  # ∂(−log(1 − tanh² u))/∂u = 2 tanh u
        by_hand = from_entropy - slope_of_q(new.critics, critic, state, action) * (1 - action**2)
        assert after.layers[-1].bias.grad[0].item() == pytest.approx(by_hand.mean().item(), rel=1e-3, abs=1e-5)
        if algo in SOFT and not critic:
            assert new.log_alpha.grad.item() == pytest.approx(-(log_prob.mean().item() - 1), rel=1e-3)


def test_dsac_clips_its_weight_and_errors():
    q = torch.tensor([[1.0, 0.0, 0.0]], requires_grad=True)
    sigma = torch.tensor([[2.0, 0.1, 100.0]], requires_grad=True)
    targets = torch.tensor([3.0, 100.0, -1.0]), torch.tensor([4.0, 100.0, -5.0])
    critic_losses(q, sigma, *targets, torch.tensor([[2.0]])).sum().backward()
    w = [4 / 4.1, 10, 0.1]
    assert q.grad[0].tolist() == pytest.approx([-w[0] * 2, -w[1] * 50, w[2]])
    spread = [(9 - 4) / 2.1, (36 - 0.01) / 0.2, (25 - 10_000) / 100.1]  # the second error is clipped to 3m
    assert sigma.grad[0].tolist() == pytest.approx([-a * b for a, b in zip(w, spread, strict=True)])


@pytest.mark.parametrize("algo", ONE_CAR)
def test_the_actor_and_all_targets_move_only_at_every_delayed_update(algo):
    algorithm = prepared(algo, policy_delay=3, tau=0.25)
    rng = np.random.default_rng(0)
    for update in range(4):
        before = {name: value.clone() for name, value in algorithm.state_dict().items()}
        learn(algorithm, random_transitions(FLAT, rng, COUNT))
        after = algorithm.state_dict()
        for name, value in after.items():
            assert (not value.equal(before[name])) == (update % 3 == 0 or name.startswith(("critics", "typical"))), name
            if update % 3 == 0 and "target" in name:
                source = after[name.replace("second_target", "second_actor").removeprefix("target_")]
                assert torch.allclose(value, 0.75 * before[name] + 0.25 * source, atol=1e-6)


@pytest.mark.parametrize(("algo", "std"), [("dsac", 0.5), ("dsac", 5.0), ("dsac-v1", 5.0), ("td4", 2.0)])
def test_a_distributional_critic_recovers_a_known_mean_and_std(algo, std):
    algorithm = agent(algo, learning_rate=1e-2, policy_delay=100)
    rng = np.random.default_rng(0)
    for update in range(600):
        learn(algorithm, one_step_episodes(rng, lambda o, a: rng.normal(3, std, len(o))), update / 600)
    q, sigma = algorithm.predict(algorithm.critics, torch.linspace(-1, 1, 50)[:, None], torch.zeros(50, 1))
    assert q.mean().item() == pytest.approx(3, abs=0.05 * std)
    assert sigma.mean().item() == pytest.approx(std, rel=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algo", ONE_CAR)
def test_every_algorithm_learns_a_task_whose_reward_comes_a_step_late(algo, device):
    """The first action is remembered by the state, and the second step pays for it; the best one is half the cue."""
    changes = {"temperature_learning_rate": 0.05} if algo in SOFT else {}
    algorithm = agent(
        algo, space_spec_of(Field("observation", (2,))), device, learning_rate=3e-3, tau=0.1, gamma=0.9, **changes
    )
    rng = np.random.default_rng(0)
    second = np.arange(256) % 2 == 1
    for update in range(800):
        cue, action = rng.uniform(-1, 1, (2, 256)).astype("f4")
        states = np.stack([cue, second], 1), np.stack([(action - cue / 2) / 1.5, np.ones(256)], 1)
        before, after = ({"observation": each.astype("f4")} for each in states)
        reward = second * (2 - 4 * np.abs(cue))
        learn(algorithm, Transitions(before, action[:, None], reward, second, after, np.ones(256)), update / 800)
    cues = torch.linspace(-0.9, 0.9, 19, device=device)
    assert (algorithm.policy(Inputs((), torch.stack([cues, 0 * cues], 1)))[:, 0] - cues / 2).abs().mean() < 0.07


def test_the_temperature_brings_the_entropy_to_its_target():
    algorithm = agent(learning_rate=1e-2, temperature_learning_rate=0.05, policy_delay=1)
    rng = np.random.default_rng(0)
    logs = [learn(algorithm, one_step_episodes(rng, lambda o, a: -((a - o / 2) ** 2)), i / 800) for i in range(800)]
    assert np.mean([each["entropy"].item() for each in logs[-50:]]) == pytest.approx(-1, abs=0.1)


def test_a_fixed_temperature_stays_and_rates_are_annealed_by_a_cosine():
    algorithm = agent(learning_rate=0.01, final_lr_fraction=0.1, auto_temperature=False, policy_delay=1)
    rng = np.random.default_rng(0)
    for progress in (0, 0.25, 1):
        assert learn(algorithm, one_step_episodes(rng, lambda o, a: o), progress)["alpha"].item() == pytest.approx(0.1)
        expected = 0.001 + 0.009 * (1 + math.cos(math.pi * progress)) / 2
        assert algorithm.actor_optimizer.param_groups[0]["lr"] == pytest.approx(expected)


def test_a_parameter_group_that_a_subclass_adds_is_trained_and_annealed_at_its_own_rate():
    algorithm = agent(final_lr_fraction=0.5)
    extra = torch.nn.Parameter(torch.zeros(1))
    algorithm.critic_optimizer.add_param_group({"params": [extra], "lr": 0.1})
    algorithm.learn(batch_for(algorithm, random_transitions(FLAT, np.random.default_rng(0), COUNT)), progress=1.0)
    algorithm.optimizer_step(algorithm.critic_optimizer, extra.sum())
    assert extra.item() == pytest.approx(-0.05)  # Adam's first step is as long as its learning rate
