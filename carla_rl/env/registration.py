"""Registers the shipped tasks with Gymnasium, without loading anything heavy."""

from __future__ import annotations

from pathlib import Path

import gymnasium

from carla_rl.files import shipped

LEGACY_ID = "carla-v0"


def shipped_tasks() -> dict[str, Path]:
    """The file of each task's newest version, by the task's name."""
    return {path.stem: path for path in sorted(shipped("envs").glob("*.toml"))}


def shipped_versions() -> dict[str, Path]:
    """Every version's file, by a name such as Straight-v0. Earlier versions are in envs/v0 and so on.

    Only the tasks of 0.1.0 have a -v0.
    """
    versions = {}
    for name, newest in shipped_tasks().items():
        earlier = {int(path.parent.name[1:]): path for path in newest.parent.glob(f"v[0-9]*/{newest.name}")}
        for version, path in sorted(earlier.items()):
            versions[f"{name}-v{version}"] = path
        versions[f"{name}-v{max(earlier, default=0) + 1}"] = newest
    return versions


def register_tasks() -> None:
    """Without Gymnasium's default wrappers. They would hide `state_space` and `compute_reward`, which other programs
    read from what `make` returns, and the environments check the order of calls themselves."""
    gymnasium.register(LEGACY_ID, "carla_rl.legacy:_carla_v0", order_enforce=False, disable_env_checker=True)
    for name in shipped_versions():
        gymnasium.register(
            f"CarlaRL/{name}",
            entry_point="carla_rl.env.gym_env:DrivingEnv",
            vector_entry_point="carla_rl.env.gym_env:DrivingVectorEnv",
            order_enforce=False,
            disable_env_checker=True,
            kwargs={"task": name},
        )
