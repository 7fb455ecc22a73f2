"""Only the lights are set, or nothing is: the route and the background are the test."""

from __future__ import annotations

from carla_rl.scenarios.builder import Scenario
from carla_rl.scenarios.registry import register_scenario


@register_scenario("PriorityAtJunction", site="signalized")
def priority_at_junction(scenario: Scenario) -> None:
    junction = scenario.next_junction(signalized=True)
    scenario.hold_lights(junction, {"ego": "green"})
    scenario.end(scenario.passed(junction))


@register_scenario("VanillaSignalizedTurnEncounterRedLight", site="signalized_turn")
def encounter_red_light(scenario: Scenario) -> None:
    junction = scenario.next_junction(signalized=True)
    green = scenario.wait(5)
    scenario.hold_lights(junction, {}, stop=green)
    scenario.hold_lights(junction, {"ego": "green"}, start=green)
    scenario.end(scenario.driven(10, after=scenario.passed(junction)))


@register_scenario("VanillaSignalizedTurnEncounterGreenLight", site="signalized_turn")
def encounter_green_light(scenario: Scenario) -> None:
    junction = scenario.next_junction(signalized=True)
    red = scenario.wait(5)
    scenario.hold_lights(junction, {"ego": "green"}, stop=red)
    scenario.hold_lights(junction, {}, start=red)
    scenario.end(scenario.wait(5, red))


@register_scenario("VanillaNonSignalizedTurn", site="unsignalized_turn")
@register_scenario("VanillaNonSignalizedTurnEncounterStopsign", site="stop_sign_turn")
@register_scenario("T_Junction", site="t_junction")
@register_scenario("SequentialLaneChange", site="lane_changes")
def nothing(scenario: Scenario) -> None:
    scenario.end(scenario.started)
