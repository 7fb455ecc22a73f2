"""The settings of a cost limit, for the algorithms that take one. Loads without torch."""

from __future__ import annotations

from carla_rl.agents.config import AgentConfig
from carla_rl.errors import CarlaRLError
from carla_rl.settings import Settings, setting


class MultiplierConfig(Settings):
    """The table `agent.multiplier`. It applies with `agent.cost_limit`."""

    initial: float = setting(0.0, "The Lagrange multiplier at the start, in scaled reward for each unit of cost", ge=0)
    maximum: float = setting(100.0, "The multiplier never exceeds this", gt=0)
    learning_rate: float = setting(2.5e-3, "Greatest relative change of 1 + the multiplier in an update", ge=0, le=1)
    episodes: int = setting(50, "The latest training episodes whose mean cost is held to the limit", ge=1, le=10_000)


class CostLimitConfig(AgentConfig):
    cost_limit: float | None = setting(None, "The most that an episode's summed info['cost'] may be, on average", ge=0)
    multiplier: MultiplierConfig = MultiplierConfig()

    @property
    def cost_episodes(self) -> int:
        return 0 if self.cost_limit is None else self.multiplier.episodes


def cost_limit_of(settings: AgentConfig) -> float | None:
    """None for a run without one."""
    return settings.cost_limit if isinstance(settings, CostLimitConfig) else None


def check_limit_is_kept(had_limit: bool, settings: AgentConfig) -> None:
    """For a resume: the cost critic exists from the start of a run, or not at all."""
    if isinstance(settings, CostLimitConfig) and had_limit != (settings.cost_limit is not None):
        raise CarlaRLError(
            f"agent.cost_limit cannot be {'removed' if had_limit else 'added'} when a run is resumed, only changed. "
            "Start a new run from this one with --init-from."
        )
