"""Scenarios for which the road lacks something are adapted, and say so."""

import dataclasses
import math

import drive_support as drives
import numpy as np
import support

from carla_rl.roads import catalog
from carla_rl.scenarios.program import compile_route


def moved_trigger(spec, right):
    scenario = spec.scenarios[0]
    x, y, z, yaw = scenario.trigger
    trigger = x - right * math.sin(math.radians(yaw)), y + right * math.cos(math.radians(yaw)), z, yaw
    return dataclasses.replace(spec, scenarios=(dataclasses.replace(scenario, trigger=trigger),))


def test_a_trigger_in_the_next_lane_is_moved_and_one_further_off_is_skipped():
    original = drives.program("HardBreakRoute")
    town = catalog.load("City")
    beside = compile_route(town, moved_trigger(original.spec, 3.5))
    assert original.placed[0].adapted == ""
    assert beside.placed[0].adapted == "its trigger is in a lane beside the route's"
    assert abs(beside.tables.scenarios["trigger"][0] - original.tables.scenarios["trigger"][0]) <= 0.5
    assert "not within 8 m" in compile_route(town, moved_trigger(original.spec, 9)).skipped[0].reason


def test_at_a_t_junction_a_left_turns_flow_comes_from_another_arm():
    town = catalog.load("Grid")
    stems = (drives.program("T_Junction", town="Grid", number=number) for number in range(30))
    spec = next(
        each for each in stems if not each.junctions[0].has_arm("opposite") and each.junctions[0].turn < -1
    ).spec
    scenario = dataclasses.replace(spec.scenarios[0], type="NonSignalizedJunctionLeftTurn", parameters={})
    program = compile_route(town, dataclasses.replace(spec, scenarios=(scenario,)))
    assert "no opposite arm" in program.placed[0].adapted
    flow = program.tables.paths[:, None]
    assert np.hypot(flow["x"] - program.route.points["x"], flow["y"] - program.route.points["y"]).min() < 1


def test_walkers_cross_where_there_is_no_pavement():
    original = drives.program("InterurbanActorFlow")
    scenario = dataclasses.replace(original.spec.scenarios[0], type="PedestrianCrossing", parameters={})
    program = compile_route(catalog.load("City"), dataclasses.replace(original.spec, scenarios=(scenario,)))
    assert "no pavement" in program.placed[0].adapted


def test_evaluate_lists_them(tmp_path):
    path = drives.write(tmp_path, moved_trigger(drives.program("HardBreakRoute").spec, 3.5))
    (adapted,) = support.scores("full-throttle", "--routes", path, "--leaderboard", "off")["adapted"]
    assert (adapted["route"], adapted["type"]) == ("0", "HardBreakRoute")
    assert "beside the route's" in adapted["adapted"]
