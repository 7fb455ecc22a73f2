"""Finds the numbers that give away the car's last action, so that imitation can hide them from a policy."""

from __future__ import annotations

from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import SOLE_FIELD
from carla_rl.env.obs.ego_state import LAST_ACTION
from carla_rl.runs.env_spec import EnvSpec, TaskEnvSpec

EGO_FIELDS = ("state", SOLE_FIELD)  # every observation has one of these, which begins with the ego's state


def last_action_inputs(env_spec: EnvSpec, policy_spec: PolicySpec) -> tuple[int, ...]:
    """Positions among the numbers of the stacked observations. Of another environment, none are known."""
    if not isinstance(env_spec, TaskEnvSpec):
        return ()
    positions: list[int] = []
    for field in policy_spec.space_spec.vector_fields:
        if field.name in EGO_FIELDS:
            first = policy_spec.inputs.vector_offset(field.name)
            for frame in range(policy_spec.observation.history):
                positions += [first + frame * field.packed_size + column for column in LAST_ACTION]
    return tuple(positions)
