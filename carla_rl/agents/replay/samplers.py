"""Transitions that take more from replay than one agent's own steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from carla_rl.agents.config import Agent
from carla_rl.agents.replay.buffer import Cutter, Shard, Transitions, Window
from carla_rl.agents.replay.her import Judge, Relabelling


def cutter_for(algo: str, settings: Agent, judge: Callable[[], Judge]) -> Cutter:
    window = Window(settings.observation.steps_back, settings.n_step, settings.gamma)
    if settings.hindsight.enabled:
        return Relabelling(window, settings.hindsight, judge())
    return Joint(window) if algo == "maddpg" else window


@dataclasses.dataclass(frozen=True)
class Joint:
    """Adds `others`: the `observation`, `action` and `next_observation` of the world's other agents, from the next seat
    round. Each array is (transitions, agents − 1, size)."""

    window: Window

    def cut(
        self, shard: Shard, row: np.ndarray, world: np.ndarray, rng: np.random.Generator
    ) -> tuple[Transitions, np.ndarray]:
        (own, whole), agents = self.window.cut(shard, row, world, rng), shard.layout.agents
        theirs = world[:, None] // agents * agents + (world[:, None] + np.arange(1, agents)) % agents
        others: dict[str, object] = {"action": shard.data["action"][row[:, None] % shard.rows, theirs]}
        for name, when in (("observation", row - 1), ("next_observation", row - 1 + own.span)):
            seen, earliest = shard.observations(np.repeat(when, agents - 1), theirs.ravel(), self.window.steps_back)
            others[name] = {field: values.reshape(*theirs.shape, values.shape[1]) for field, values in seen.items()}
            whole = whole & (earliest.reshape(theirs.shape).min(1) >= shard.oldest)
        return own._replace(others=others), whole
