"""Registers the shipped tasks with Gymnasium, without loading anything heavy."""

from __future__ import annotations

from pathlib import Path

import gymnasium

from carla_rl.files import shipped

LEGACY_ID = "carla-v0"


def shipped_tasks() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("envs").glob("*.toml"))}


def register_tasks() -> None:
    """Without Gymnasium's default wrappers. They would hide `state_space` and `compute_reward`, which other programs
    read from what `make` returns, and the environments check the order of calls themselves."""
    gymnasium.register(LEGACY_ID, "carla_rl.legacy:_carla_v0", order_enforce=False, disable_env_checker=True)
    for name in shipped_tasks():
        gymnasium.register(
            f"CarlaRL/{name}-v0",
            entry_point="carla_rl.env.gym_env:DrivingEnv",
            vector_entry_point="carla_rl.env.gym_env:DrivingVectorEnv",
            order_enforce=False,
            disable_env_checker=True,
            kwargs={"task": name},
        )
