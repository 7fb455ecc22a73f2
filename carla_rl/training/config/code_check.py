"""Builds the user's algorithm and encoder once, so that what is wrong with them shows before anything starts."""

from __future__ import annotations

from torch import nn

from carla_rl.agents.algorithms import algorithm_class
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.policy.policy import make_inference_network
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.errors import CarlaRLError
from carla_rl.user_code import reported


def check_user_code(policy_spec: PolicySpec, agent: AgentConfig) -> None:
    if not policy_spec.code:
        return
    with reported(f"building {policy_spec.algo}"):
        algorithm = algorithm_class(policy_spec.algo)(policy_spec, agent, seed=0, learns=False)
    if _structure(algorithm.policy) != _structure(make_inference_network(policy_spec)):
        raise CarlaRLError(
            f"{policy_spec.algo} changes `self.policy`, which the actors and stored policies build for themselves. "
            "Put new layers in an encoder (agent.network.encoder), or in attributes of the algorithm."
        )


def _structure(network: nn.Module) -> tuple[object, ...]:
    classes = {name: type(module).__qualname__ for name, module in network.named_modules()}
    shapes = {name: value.shape for name, value in network.state_dict().items()}
    return classes, shapes
