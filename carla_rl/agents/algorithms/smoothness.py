"""A penalty on the actor's change of action, after the temporal term of CAPS (Mysore et al., arXiv:2012.06644).

CAPS compares the policy's actions in two states. This compares its action with the one that was taken a step before,
which a task's observation holds. So the actor learns a low-pass filter, and no second state has to be encoded.
"""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.algorithms.base import Algorithm, BatchType, GoalRewardFactory, UpdateInfo
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.errors import CarlaRLError
from carla_rl.settings import setting


class SmoothnessConfig(AgentConfig):
    smoothness: float = setting(
        0.0, "Weight of the squared change of action in the actor's loss, in scaled reward", ge=0, le=1000
    )

    @property
    def smoothness_weight(self) -> float:
        return self.smoothness


class Smoothed(Algorithm[BatchType]):
    """An algorithm that takes `agent.smoothness`. Without that setting it adds nothing."""

    _was_penalised = False  # in this update

    @classmethod
    def check_env(
        cls, settings: AgentConfig, env_name: str, space_spec: SpaceSpec, make_goal_reward_fn: GoalRewardFactory
    ) -> None:
        if settings.smoothness_weight and space_spec.discrete:
            raise CarlaRLError(f"agent.smoothness needs continuous actions, and {env_name} has none. Leave it out.")
        super().check_env(settings, env_name, space_spec, make_goal_reward_fn)

    @property
    def _penalty_is_due(self) -> bool:
        return bool(self.settings.smoothness_weight) and not self.critic_is_warming_up

    def _action_change(self, action: Tensor, previous_action: Tensor | None) -> Tensor:
        """The mean of ‖π(s) − a₋₁‖², where `action` is the deterministic one: exploring costs nothing."""
        assert previous_action is not None
        self._was_penalised = True
        return (action - previous_action).square().sum(1).mean()

    def _update_with_user_code(self, batch: BatchType) -> UpdateInfo:
        self._was_penalised = False
        info = super()._update_with_user_code(batch)
        if self._penalty_is_due and (self._added_losses or not self._was_penalised):
            raise CarlaRLError(
                f"{type(self).__name__} bypasses agent.smoothness. Have its `update` and `loss` call the inherited "
                "ones, and take every step with `self.optimizer_step`. Or leave out the setting."
            )
        return info
