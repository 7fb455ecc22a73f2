"""Everything that decides the shape of a policy network. A policy file stores it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from carla_rl.agents.algorithms import algorithm_class
from carla_rl.agents.config import AgentConfig, NetworkConfig, PreprocessingConfig
from carla_rl.agents.spaces import SpaceSpec


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    algo: str
    space_spec: SpaceSpec
    network: NetworkConfig
    observation: PreprocessingConfig

    @staticmethod
    def of(algo: str, space_spec: SpaceSpec, agent: AgentConfig) -> PolicySpec:
        return PolicySpec(algo, space_spec, agent.network, agent.observation)

    @staticmethod
    def from_notes(notes: Mapping[str, Any]) -> PolicySpec:
        """From the metadata of a policy file."""
        return PolicySpec(
            notes["algo"],
            SpaceSpec.from_dict(notes["layout"]),
            NetworkConfig.parse(notes["network"]),
            PreprocessingConfig.parse(notes["observation"]),
        )

    def as_notes(self) -> dict[str, Any]:
        return {
            "algo": self.algo,
            "layout": dataclasses.asdict(self.space_spec),
            "network": self.network.as_stored(),
            "observation": self.observation.as_stored(),
        }

    @property
    def deterministic(self) -> bool:
        """Whether the actor outputs an action, rather than a distribution."""
        return algorithm_class(self.algo).DETERMINISTIC

    @functools.cached_property
    def inputs(self) -> SpaceSpec:
        """What the network takes: the observations of the history, stacked field by field."""
        return self.space_spec.stacked(self.observation.history)
