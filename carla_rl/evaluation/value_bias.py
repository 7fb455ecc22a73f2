"""Value bias: the critics' prediction beside the discounted soft return that the policy then earns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from carla_rl.agents.algorithms.base import Algorithm
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.networks.actors import GaussianActor
from carla_rl.agents.networks.inputs import CPU, Inputs, to_inputs
from carla_rl.agents.policy.history import History
from carla_rl.agents.policy.policy import Policy


class PolicyWithCritic(Policy):
    """A policy that also notes, in `q_values`, the Q of its last actions, and σ if the critics have one."""

    def __init__(self, policy: Policy, algorithm: Algorithm[Any]) -> None:
        super().__init__(policy._network, policy._policy_spec, policy._notes)
        self._algorithm = algorithm
        self.q_values: dict[str, np.ndarray] = {}

    def _act(self, inputs: Inputs) -> torch.Tensor:
        actions = super()._act(inputs)
        q, sigma = self._algorithm.estimate(self._algorithm.policy.encoder(inputs), actions)
        self.q_values = {"q": q.numpy()} | ({} if sigma is None else {"sigma": sigma.numpy()})
        return actions


@torch.inference_mode()
def measure_bias(
    algorithm: Algorithm[Any],
    env: VectorEnv[Any, Any, Any],
    first_seed: int,
    episodes: int,
    heartbeat: Callable[[], None],
) -> dict[str, float]:
    """Runs at least `episodes` of the policy that Q describes: sampled if it is stochastic, without noise if not."""
    policy_spec = algorithm.policy_spec
    generator = torch.Generator().manual_seed(0)
    rows = []
    for done in range(0, episodes, env.num_envs):
        observation, info = env.reset(seed=first_seed + done)
        history = History(policy_spec.observation.steps_back, policy_spec.space_spec.pack(observation))
        absent = policy_spec.space_spec.inactive_mask(env.num_envs, info)
        log = []
        lengths = np.zeros(env.num_envs, int)
        truncated = np.zeros(env.num_envs, bool)
        reward = np.zeros(env.num_envs)
        while True:
            heartbeat()
            actor = algorithm.policy.actor
            features = algorithm.policy.encoder(to_inputs(policy_spec.inputs, history.stacked(), CPU))
            if isinstance(actor, GaussianActor):
                action, log_prob = actor.sample(
                    features, torch.randn(env.num_envs, policy_spec.space_spec.actions, generator=generator)
                )
            else:
                action = actor(features)
                log_prob = torch.zeros(env.num_envs)
            q, sigma = algorithm.estimate(features, action)
            log.append(np.stack([reward, -algorithm.alpha * log_prob, q, q * np.nan if sigma is None else sigma]))
            if lengths.all():
                break
            observation, reward, terminated, cut, _ = env.step(policy_spec.space_spec.to_env(action.numpy()))
            reward = algorithm.settings.reward_scale * reward
            history.push(policy_spec.space_spec.pack(observation), np.zeros(env.num_envs, bool))
            ending = (lengths == 0) & (terminated | cut)
            lengths[ending] = len(log)
            truncated[ending] = ~terminated[ending]
        moments = np.stack(log, 1)
        for i in np.flatnonzero(~absent):
            rows.append(_realise(moments[:, : lengths[i] + 1, i], truncated[i], algorithm.settings))
    predicted, sigmas, realised, observed = np.concatenate(rows, 1)
    # Where an episode was cut short, the rest of its return is the critics' own, and hides that share of the bias.
    bias = (predicted - realised).sum() / observed.sum()
    figures = {
        "q_predicted": predicted.mean(),
        "q_realised": predicted.mean() - bias,
        "q_bias": bias,
        "q_sigma": sigmas.mean(),
        "q_scatter": (predicted - realised - bias * observed).std(),
    }
    return {name: float(value) for name, value in figures.items() if np.isfinite(value)}


def _realise(moments: np.ndarray, truncated: bool, settings: AgentConfig) -> np.ndarray:
    """For each step of one episode: Q, σ, the soft return, and the share of that return which was really observed.

    `moments` includes the final one. For each it has the reward that led there, −α log π there, Q and σ.
    """
    reward, bonus, q, sigma = moments
    steps = len(q) - 1
    gamma = settings.gamma
    rewards, bonuses = np.zeros((2, steps + 1))
    rewards[-1] = q[-1] * truncated
    bonus[-1] = bonus[-1] * truncated
    for step in reversed(range(steps)):
        rewards[step] = reward[step + 1] + gamma * rewards[step + 1]
        landing = min(step + settings.n_step, steps)  # an n-step target counts entropy only where it bootstraps
        bonuses[step] = gamma ** (landing - step) * (bonus[landing] + bonuses[landing])
    realised = (rewards + bonuses)[:-1]
    return np.stack([q[:-1], sigma[:-1], realised, 1 - truncated * gamma ** np.arange(steps, 0, -1)])
