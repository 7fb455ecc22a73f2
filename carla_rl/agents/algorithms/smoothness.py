"""Penalties on the actor's change of action.

The off-policy algorithms have the temporal term of CAPS (Mysore et al., arXiv:2012.06644), which compares the policy's
actions in the two states of a transition. A batch of PPO or of cloning has only one state. There the action is compared
with the one that was taken a step before, which a task's observation holds, so the actor learns a low-pass filter.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from carla_rl.agents.algorithms.base import Algorithm, BatchType, GoalRewardFactory, UpdateInfo
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.errors import CarlaRLError
from carla_rl.settings import Settings, setting


class CapsWeightConfig(Settings):
    """The table `agent.caps`."""

    weight: float = setting(
        0.0, "Weight of the squared change of action over a transition, in scaled reward", ge=0, le=1000
    )
    ramp: float = setting(0.5, "Fraction of the run over which the weight rises from 0, quadratically", ge=0, le=1)


class CapsConfig(AgentConfig):
    SMOOTHNESS_KEY = "agent.caps.weight"

    caps: CapsWeightConfig = CapsWeightConfig()

    @property
    def smoothness_weight(self) -> float:
        return self.caps.weight

    def smoothness_at(self, progress: float) -> float:
        if progress >= self.caps.ramp:
            return self.caps.weight
        return self.caps.weight * (progress / self.caps.ramp) ** 2


class SmoothnessConfig(AgentConfig):
    SMOOTHNESS_KEY = "agent.smoothness"

    smoothness: float = setting(
        0.0, "Weight of the squared change from the last action in the actor's loss", ge=0, le=1000
    )

    @property
    def smoothness_weight(self) -> float:
        return self.smoothness


class Smoothed(Algorithm[BatchType]):
    """An algorithm whose config may have either penalty. With a weight of 0 it adds nothing."""

    _was_penalised = False  # in this update

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # A tensor, so that a captured update reads each new value.
        self._smoothness = torch.tensor(self.settings.smoothness_weight, device=self.device)

    @classmethod
    def check_env(
        cls, settings: AgentConfig, env_name: str, space_spec: SpaceSpec, make_goal_reward_fn: GoalRewardFactory
    ) -> None:
        if settings.smoothness_weight and space_spec.discrete:
            raise CarlaRLError(
                f"{settings.SMOOTHNESS_KEY} needs continuous actions, and {env_name} has none. Leave it out."
            )
        super().check_env(settings, env_name, space_spec, make_goal_reward_fn)

    def learn(self, batch: BatchType, progress: float) -> UpdateInfo:
        if self._penalty_is_due:
            self._smoothness.fill_(self.settings.smoothness_at(progress))
        return super().learn(batch, progress)

    @property
    def _penalty_is_due(self) -> bool:
        return bool(self.settings.smoothness_weight) and not self.critic_is_warming_up

    def _action_change(self, action: Tensor, other_action: Tensor | None) -> Tensor:
        """The mean squared distance, where `action` is the deterministic one: exploring costs nothing."""
        assert other_action is not None
        self._was_penalised = True
        return (action - other_action).square().sum(1).mean()

    def _update_with_user_code(self, batch: BatchType) -> UpdateInfo:
        self._was_penalised = False
        info = super()._update_with_user_code(batch)
        if self._penalty_is_due and (self._added_losses or not self._was_penalised):
            key = self.settings.SMOOTHNESS_KEY
            raise CarlaRLError(
                f"{type(self).__name__} bypasses {key}, which is {self.settings.smoothness_weight:g} in this run. Have "
                "its `update` and `loss` call the inherited ones, and take every step with `self.optimizer_step`. "
                f"Or give --set {key}=0, to its baselines too."
            )
        return info
