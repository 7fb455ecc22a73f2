"""A scenario type of your own: a bale of hay lies in the ego's lane, until somebody comes and takes it away."""

import math

import carla_rl


@carla_rl.register_scenario("LostLoad", site="roadside")
def lost_load(scenario: carla_rl.Scenario, distance: float = 50, walking_speed: float = 1.5) -> None:
    site = scenario.trigger.ahead(distance)
    pavement = site.roadside("right")
    start = site.pose.moved(ahead=-2, right=pavement, turn=-math.pi / 2)

    go = scenario.near(site, 25, seconds=3)
    walker = scenario.mover("walker", scenario.straight_path(start, pavement), walking_speed, go)
    is_cleared = scenario.wait(3, after=scenario.driven(pavement, walker, after=go))
    scenario.place("static.prop.haybalelb", site, stop=is_cleared)

    scenario.background(clear_ahead=distance + 20)
    scenario.end(scenario.passed(site), times_out=True)
