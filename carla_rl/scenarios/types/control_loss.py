"""Debris on the lane upsets the ego's controls."""

from __future__ import annotations

from carla_rl.scenarios.builder import Scenario
from carla_rl.scenarios.registry import register_scenario


@register_scenario("ControlLoss")
def control_loss(scenario: Scenario) -> None:
    """Patches that would lie beyond the next junction are one, at its edge."""
    for patch in dict.fromkeys(scenario.trigger.ahead(metres, before_junction=True).pose for metres in (14, 48, 74)):
        scenario.place("static.prop.dirtdebris01", patch, start=scenario.built)
        throttle, steer = scenario.rng.choice([-1, 1], 2) * (0.03, 0.055)
        scenario.noise(throttle, steer, start=scenario.near(patch, 2), stop=scenario.passed(patch.moved(2)))
    scenario.end(scenario.driven(110))
