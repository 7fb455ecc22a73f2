"""Our settings for Straight, as the keywords of the peers' SAC."""

from __future__ import annotations

import math
from typing import Any


def sac_keywords(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` are those of `Trainer.settings`."""
    agent = settings["agent"]
    collect = settings["collect"]

    def learning_rate(progress_remaining: float) -> float:
        """Our cosine schedule."""
        final = agent["final_lr_fraction"]
        return agent["learning_rate"] * (final + (1 - final) * (1 - math.cos(math.pi * progress_remaining)) / 2)

    return {
        "learning_rate": learning_rate,
        "buffer_size": settings["steps"],
        "learning_starts": collect["warmup"],
        "batch_size": agent["batch_size"],
        "tau": agent["tau"] / agent["policy_delay"],
        "gamma": agent["gamma"],
        "n_steps": agent["n_step"],
        "gradient_steps": round(collect["num_envs"] / collect["steps_per_update"]),
        "ent_coef": f"auto_{agent['temperature']}",
        "seed": settings["seed"],
    }
