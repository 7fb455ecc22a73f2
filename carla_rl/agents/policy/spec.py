"""All that decides the shape of a policy. A policy file stores it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from carla_rl.agents.config import AgentConfig, NetworkConfig, ObservationConfig
from carla_rl.agents.names import DETERMINISTIC, ON_POLICY
from carla_rl.agents.spaces import SpaceSpec


@dataclasses.dataclass(frozen=True)
class PolicySpec:
    algo: str
    space_spec: SpaceSpec
    network: NetworkConfig
    observation: ObservationConfig

    @staticmethod
    def of(algo: str, space_spec: SpaceSpec, agent: AgentConfig) -> PolicySpec:
        return PolicySpec(algo, space_spec, agent.network, agent.observation)

    @staticmethod
    def from_notes(notes: Mapping[str, Any]) -> PolicySpec:
        space_spec = SpaceSpec.from_dict(notes["layout"])
        return PolicySpec(
            notes["algo"],
            space_spec,
            NetworkConfig.parse(notes["network"]),
            ObservationConfig.parse(notes["observation"]),
        )

    def as_notes(self) -> dict[str, Any]:
        space_spec = dataclasses.asdict(self.space_spec)
        network = self.network.as_stored()
        observation = self.observation.as_stored()
        return {"algo": self.algo, "layout": space_spec, "network": network, "observation": observation}

    @property
    def deterministic(self) -> bool:
        return self.algo in DETERMINISTIC

    @property
    def on_policy(self) -> bool:
        return self.algo in ON_POLICY

    @functools.cached_property
    def inputs(self) -> SpaceSpec:
        """What the network takes: the observations of the history, joined field by field."""
        return self.space_spec.stacked(self.observation.history)
