"""The environments of ManUtdMoon/Gym-Carla and cjy1992/gym-carla, for programs that were written for them.

`make` is public, as is the id `carla-v0`. docs/migrating.md describes both.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

__all__ = ["make"]


def make(params: Mapping[str, Any], branch: str | None = None) -> Any:
    """An environment with the original's own forms of reset, four-value step, action and observation.

    `params["task_mode"]` says which original is meant. `branch` is one of ManUtdMoon/Gym-Carla's: "image" (the
    default), "vectorized_state", "master" or "turn-dev".
    """
    from carla_rl.errors import CarlaRLError
    from carla_rl.legacy import cjy1992, manutdmoon
    from carla_rl.legacy.params import is_gym_carla

    if not is_gym_carla(params):
        return manutdmoon.OriginalEnv(params, branch or "image")
    if branch is not None:
        raise CarlaRLError("`branch` is for ManUtdMoon/Gym-Carla, and this task_mode is gym-carla's. Leave it out.")
    return cjy1992.OriginalEnv(params)


def _carla_v0(params: Mapping[str, Any] | None = None, render_mode: str | None = None) -> Any:
    from carla_rl.legacy import cjy1992, manutdmoon
    from carla_rl.legacy.params import is_gym_carla

    return (cjy1992.Env if is_gym_carla(params) else manutdmoon.Env)(params or {}, render_mode)
