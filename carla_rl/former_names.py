"""The setting keys of 0.1.0 that now have a standard name. The former keys keep working, everywhere."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from carla_rl.errors import CarlaRLError

FORMER_NAMES = {
    "agent.critic_warmup_updates": "held_updates",
    "agent.exploration.final_fraction": "final_share",
    "agent.exploration.std": "scale",
    "agent.final_lr_fraction": "final_rate",
    "agent.hindsight.horizon": "reach",
    "agent.hindsight.relabel_fraction": "share",
    "agent.network.masked_channels": "blind_to",
    "agent.policy_delay": "delay",
    "agent.ppo.clip_range": "clip",
    "agent.ppo.entropy_coef": "entropy_weight",
    "agent.ppo.max_grad_norm": "max_gradient",
    "agent.ppo.rollout_steps": "rollout",
    "agent.ppo.value_coef": "value_weight",
    "agent.priority.alpha": "exponent",
    "agent.priority.beta": "correction",
    "agent.target_noise_clip": "smoothing_clip",
    "agent.target_policy_noise": "smoothing",
    "agent.temperature_learning_rate": "temperature_rate",
    "collect.max_updates_per_step": "spare_updates",
    "collect.num_envs": "worlds",
    "faults.heartbeat_timeout": "silence",
    "task.budget_multiplier": "effort",
    "task.intersection": "meeting",
    "task.intersection.max_cars": "most",
    "task.intersection.min_cars": "fewest",
    "task.listed_routes": "listed",
}
"""For each current key, what its last part was called."""

_CURRENT_NAMES = {(key.rpartition(".")[0], former): key.rpartition(".")[2] for key, former in FORMER_NAMES.items()}


def with_current_names(values: Mapping[str, Any], group: str = "", source: str = "") -> dict[str, Any]:
    """Replaces former keys at any depth. Each layer of settings goes through this before layers are merged.

    `group` is where the values stand in a run's config, such as "task". `source` names their file in an error.
    """
    renamed: dict[str, Any] = {}
    for given, value in values.items():
        name = _CURRENT_NAMES.get((group, given), given)
        key = _join(group, name)
        if name != given and name in values:
            problem = f"{_join(group, given)} is the former name of {key}, and both are given. Keep one."
            raise CarlaRLError(f"{source}: {problem}" if source else problem)
        renamed[name] = with_current_names(value, key, source) if isinstance(value, Mapping) else value
    return renamed


def with_former_names(values: Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """The reverse. Policies, checkpoints and episodes hold the keys that their formats began with."""
    renamed: dict[str, Any] = {}
    for name, value in values.items():
        key = _join(group, name)
        renamed[FORMER_NAMES.get(key, name)] = with_former_names(value, key) if isinstance(value, Mapping) else value
    return renamed


def _join(group: str, name: str) -> str:
    return f"{group}.{name}" if group else name
