"""All that decides the shape of a policy. A policy file stores it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from carla_rl.agents.config import Agent, Network, Senses
from carla_rl.agents.names import DETERMINISTIC, ON_POLICY
from carla_rl.agents.spaces import Layout


@dataclasses.dataclass(frozen=True)
class Design:
    algo: str
    layout: Layout
    network: Network
    senses: Senses

    @staticmethod
    def of(algo: str, layout: Layout, agent: Agent) -> Design:
        return Design(algo, layout, agent.network, agent.observation)

    @staticmethod
    def from_notes(notes: Mapping[str, Any]) -> Design:
        layout = Layout.from_dict(notes["layout"])
        return Design(notes["algo"], layout, Network.parse(notes["network"]), Senses.parse(notes["observation"]))

    def as_notes(self) -> dict[str, Any]:
        layout, network, senses = dataclasses.asdict(self.layout), self.network.as_dict(), self.senses.as_dict()
        return {"algo": self.algo, "layout": layout, "network": network, "observation": senses}

    @property
    def deterministic(self) -> bool:
        return self.algo in DETERMINISTIC

    @property
    def on_policy(self) -> bool:
        return self.algo in ON_POLICY

    @functools.cached_property
    def inputs(self) -> Layout:
        """What the network takes: the observations of the history, joined field by field."""
        return self.layout.stacked(self.senses.history)
