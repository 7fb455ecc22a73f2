"""A cost for the actor's change of action, after the temporal term of CAPS (Mysore et al., arXiv:2012.06644).

CAPS compares the policy's actions in two states. This compares its action with the one that was taken a step before,
which a task's observation holds. So the actor learns a low-pass filter, and no second state has to be encoded.
"""

from __future__ import annotations

from torch import Tensor

from carla_rl.agents.config import AgentConfig
from carla_rl.settings import setting


class SmoothnessConfig(AgentConfig):
    smoothness: float = setting(
        0.0, "The actor's cost for the squared change of a continuous action, in scaled reward", ge=0, le=1000
    )

    @property
    def action_change_cost(self) -> float:
        return self.smoothness


def squared_change(action: Tensor, previous_action: Tensor | None) -> Tensor:
    """‖a − a₋₁‖², as a mean over the batch."""
    assert previous_action is not None
    return (action - previous_action).square().sum(1).mean()
