"""Value bias, measured where it is known."""

import numpy as np
import pytest
import torch
import toys  # noqa: F401 (registers them)
from small_agents import agent

from carla_rl.env.config.external_env import ExternalEnvConfig
from carla_rl.evaluation.value_bias import measure_bias


@pytest.mark.parametrize("offset", [0.0, 3.0])
@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("algo", ["ddpg", "dsac"])
def test_a_known_bias_is_measured_whether_episodes_terminate_or_are_truncated(algo, ends, offset):
    algorithm = agent(algo, gamma=0.9, reward_scale=2)
    env = ExternalEnvConfig(id="Steady-v0", options={"ends": ends}).make_vec(3)
    bonus = 0.1 * 4 if algo == "dsac" else 0.0  # −α log π
    algorithm.policy.actor.sample = lambda features, noise: (0 * noise, torch.full((3,), -4.0))

    def estimate(features, action):
        left = 10 - 10 * features[:, 0] if ends else torch.full((3,), np.inf)
        return (2 + bonus) * (1 - 0.9**left) / 0.1 - bonus + offset, torch.ones(3) if algo == "dsac" else None

    algorithm.estimate = estimate
    metrics = measure_bias(algorithm, env, 0, 4, lambda: None)
    assert metrics["q_bias"] == pytest.approx(offset, abs=1e-4)
    assert metrics["q_scatter"] == pytest.approx(0, abs=1e-4)
    assert ends or metrics["q_realised"] == pytest.approx(20 + 9 * bonus, abs=1e-4)
    assert metrics.get("q_sigma") == (1 if algo == "dsac" else None)


def test_an_n_step_critic_is_not_blamed_for_the_entropy_that_it_never_counts():
    algorithm = agent("sac", gamma=0.9, n_step=2)
    env = ExternalEnvConfig(id="Steady-v0", options={"ends": True}).make_vec(1)
    algorithm.policy.actor.sample = lambda features, noise: (0 * noise, torch.full((1,), -4.0))

    def estimate(features, action):
        left = round(10 - 10 * features.item())
        return torch.tensor([sum(0.9**k * (1 + 0.4 * (k > 0 and k % 2 == 0)) for k in range(left))]).float(), None

    algorithm.estimate = estimate
    assert measure_bias(algorithm, env, 0, 1, lambda: None)["q_bias"] == pytest.approx(0, abs=1e-5)
