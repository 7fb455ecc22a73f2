"""Value bias: the critics' prediction beside the discounted soft return that the policy then earns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from carla_rl.agents.algorithms.base import Algorithm
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.networks.actors import StochasticActor
from carla_rl.agents.networks.inputs import CPU, Inputs, to_inputs
from carla_rl.agents.policy.history import History
from carla_rl.agents.policy.policy import Policy


class PolicyWithCritic(Policy):
    """A policy that also keeps, in `q_values`, the Q of its last actions, and σ if the critics have one."""

    def __init__(self, policy: Policy, algorithm: Algorithm[Any]) -> None:
        super().__init__(policy._network, policy._policy_spec, policy._notes)
        self._algorithm = algorithm
        self.q_values: dict[str, np.ndarray] = {}

    def _act(self, inputs: Inputs) -> torch.Tensor:
        actions = super()._act(inputs)
        q, sigma = self._algorithm.estimate(self._algorithm.policy.encoder(inputs), actions)
        self.q_values = {"q": q.numpy()}
        if sigma is not None:
            self.q_values["sigma"] = sigma.numpy()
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
    generator = torch.Generator().manual_seed(0)
    comparisons = []
    for offset in range(0, episodes, env.num_envs):
        for trace, truncated in _run_episodes(algorithm, env, first_seed + offset, generator, heartbeat):
            comparisons.append(_compare_with_returns(trace, truncated, algorithm.settings))
    predicted, sigma, realised, observed_fraction = np.concatenate(comparisons, 1)
    # Where an episode was truncated, the rest of its return is the critics' own, and hides that part of the bias.
    bias = (predicted - realised).sum() / observed_fraction.sum()
    metrics = {
        "q_predicted": predicted.mean(),
        "q_realised": predicted.mean() - bias,
        "q_bias": bias,
        "q_sigma": sigma.mean(),
        "q_scatter": (predicted - realised - bias * observed_fraction).std(),
    }
    return {name: float(value) for name, value in metrics.items() if np.isfinite(value)}


def _run_episodes(
    algorithm: Algorithm[Any],
    env: VectorEnv[Any, Any, Any],
    seed: int,
    generator: torch.Generator,
    heartbeat: Callable[[], None],
) -> Iterator[tuple[np.ndarray, bool]]:
    """One episode in each environment. Yields the trace of each, and whether it was truncated.

    A trace is (4, steps + 1). For each state, the final one included, it has the scaled reward that led there,
    −α log π there, Q, and σ or NaN.
    """
    policy_spec = algorithm.policy_spec
    space_spec = policy_spec.space_spec
    actor = algorithm.policy.actor
    num_envs = env.num_envs
    observation, info = env.reset(seed=seed)
    history = History(policy_spec.observation.steps_back, space_spec.pack(observation))
    inactive = space_spec.inactive_mask(num_envs, info)
    states = []
    lengths = np.zeros(num_envs, int)  # 0 until the episode ends
    was_truncated = np.zeros(num_envs, bool)
    reward = np.zeros(num_envs)
    while True:
        heartbeat()
        features = algorithm.policy.encoder(to_inputs(policy_spec.inputs, history.stacked(), CPU))
        if isinstance(actor, StochasticActor):
            noise = torch.randn(num_envs, space_spec.actions, generator=generator)
            action, log_prob = actor.sample(features, noise)
        else:
            action = actor(features)
            log_prob = torch.zeros(num_envs)
        q, sigma = algorithm.estimate(features, action)
        if sigma is None:
            sigma = torch.full_like(q, torch.nan)
        states.append(np.stack([reward, -algorithm.alpha * log_prob, q, sigma]))
        if lengths.all():
            break
        observation, reward, terminated, truncated, _ = env.step(space_spec.to_env(action.numpy()))
        reward = algorithm.settings.reward_scale * reward
        history.push(space_spec.pack(observation), np.zeros(num_envs, bool))
        just_ended = (lengths == 0) & (terminated | truncated)
        lengths[just_ended] = len(states)
        was_truncated[just_ended] = ~terminated[just_ended]
    traces = np.stack(states, 1)
    for i in np.flatnonzero(~inactive):
        yield traces[:, : lengths[i] + 1, i], was_truncated[i]


def _compare_with_returns(trace: np.ndarray, truncated: bool, settings: AgentConfig) -> np.ndarray:
    """(4, steps): Q, σ, the soft return, and the fraction of that return which was really observed."""
    reward, entropy_bonus, q, sigma = trace
    steps = len(q) - 1
    gamma = settings.gamma
    reward_return = np.zeros(steps + 1)
    entropy_return = np.zeros(steps + 1)
    reward_return[-1] = q[-1] * truncated
    entropy_bonus[-1] = entropy_bonus[-1] * truncated
    for step in reversed(range(steps)):
        reward_return[step] = reward[step + 1] + gamma * reward_return[step + 1]
        bootstrap = min(step + settings.td_steps, steps)  # an n-step target counts entropy only where it bootstraps
        entropy_return[step] = gamma ** (bootstrap - step) * (entropy_bonus[bootstrap] + entropy_return[bootstrap])
    soft_return = (reward_return + entropy_return)[:-1]
    observed_fraction = 1 - truncated * gamma ** np.arange(steps, 0, -1)
    return np.stack([q[:-1], sigma[:-1], soft_return, observed_fraction])
