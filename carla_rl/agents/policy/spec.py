"""Everything that decides the shape of a policy network. A policy file stores it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from carla_rl.agents.algorithms import algorithm_class
from carla_rl.agents.config import AgentConfig, NetworkConfig, PreprocessingConfig
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.user_code import Reference, is_reference


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    algo: str
    space_spec: SpaceSpec
    network: NetworkConfig
    observation: PreprocessingConfig
    user_actor_is_deterministic: bool | None = None  # so that acting needs none of a user's algorithm's code

    @staticmethod
    def of(algo: str, space_spec: SpaceSpec, agent: AgentConfig) -> PolicySpec:
        deterministic = algorithm_class(algo).DETERMINISTIC if isinstance(algo, Reference) else None
        return PolicySpec(algo, space_spec, agent.network, agent.observation, deterministic)

    @staticmethod
    def from_notes(notes: Mapping[str, Any]) -> PolicySpec:
        """From the metadata of a policy file. Runs none of the code in it."""
        code = notes.get("code", {})
        algo = notes["algo"]
        deterministic = None
        if is_reference(algo):
            algo = Reference.from_stored(algo, code.get("algo"))
            deterministic = bool(notes["deterministic"])
        network = dict(notes["network"])
        if network.get("encoder"):
            network["encoder"] = Reference.from_stored(network["encoder"], code.get("encoder"))
        return PolicySpec(
            algo,
            SpaceSpec.from_dict(notes["layout"]),
            NetworkConfig.parse(network),
            PreprocessingConfig.parse(notes["observation"]),
            deterministic,
        )

    def as_notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = {
            "algo": self.algo,
            "layout": self.space_spec.as_dict(),
            "network": self.network.as_stored(),
            "observation": self.observation.as_stored(),
        }
        if self.code:
            notes["code"] = {role: reference.as_stored() for role, reference in self.code.items()}
            notes["deterministic"] = self.deterministic
        return notes

    @property
    def code(self) -> dict[str, Reference]:
        """The user's "algo" and "encoder", where they are not ours."""
        named = {"algo": self.algo, "encoder": self.network.encoder}
        return {role: value for role, value in named.items() if isinstance(value, Reference)}

    def by_class_names(self) -> PolicySpec:
        """For comparing: the user's classes are the same wherever they have moved."""
        names = {role: reference.name for role, reference in self.code.items()}
        network = self.network.model_copy(update={"encoder": names.get("encoder", "")})
        return dataclasses.replace(self, algo=names.get("algo", self.algo), network=network)

    @property
    def deterministic(self) -> bool:
        """Whether the actor outputs an action, rather than a distribution."""
        if self.user_actor_is_deterministic is not None:
            return self.user_actor_is_deterministic
        return algorithm_class(self.algo).DETERMINISTIC

    @functools.cached_property
    def inputs(self) -> SpaceSpec:
        """What the network takes: the observations of the history, stacked field by field."""
        return self.space_spec.stacked(self.observation.history)
