"""The route planner, and where a car is on its route."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carla_rl import CarlaRLError
from carla_rl.env.config.files import load_task
from carla_rl.env.route_set import route_set_for
from carla_rl.roads import catalog, routes
from carla_rl.roads.graph import SPACING
from carla_rl.roads.route_rule import RouteRule
from carla_rl.sim.scene import BODY

towns = st.sampled_from(["Grid", "Ring", "Roundabout"]).map(catalog.load)
rules = st.builds(
    RouteRule,
    shape=st.sampled_from(["straight", "bend", "any"]),
    min_length=st.floats(20, 200),
    max_length=st.floats(200, 700),
    min_turn=st.sampled_from([0.0, 60.0]),
    junctions=st.sampled_from(["ahead", "any"]),
)


def pose(point):
    return point["x"], point["y"], math.degrees(point["yaw"])


@settings(max_examples=15)
@given(towns, rules)
def test_routes_obey_their_rule_and_follow_the_lane_graph(town, rule):
    links = set(map(tuple, town.links.tolist()))
    for route in routes.by_rule(town, rule):
        points = route.points[: round(route.length / SPACING) + 1]
        assert rule.min_length <= route.length <= rule.max_length
        assert np.abs(np.hypot(np.diff(points["x"]), np.diff(points["y"])) - SPACING).max() < 0.02
        assert np.cos(np.arctan2(np.diff(points["y"]), np.diff(points["x"])) - points["yaw"][1:]).min() > 0.99
        assert math.degrees(np.abs(np.diff(points["yaw"])).sum()) >= rule.min_turn
        assert rule.shape != "straight" or np.ptp(points["yaw"]) <= routes.MAX_STRAIGHT_SPREAD
        lanes = points["lane"].tolist()
        assert {(a, b) for a, b in itertools.pairwise(lanes) if a != b} <= links


@given(towns, st.integers(0, 1000))
def test_the_route_between_two_poses_is_no_longer_than_any_other(town, number):
    known = route_set_for(load_task("Long"), town)
    index = number % len(known.lengths)
    first = known.points[known.bounds[index]]
    last = known.points[known.bounds[index] + 500]
    route = routes.between(town, pose(first), pose(last))
    assert route.length <= 500 * SPACING + 1
    for found, expected in ((route.points[0], first), (route.points[round(route.length / SPACING)], last)):
        assert math.dist(pose(found)[:2], pose(expected)[:2]) < SPACING


def test_poses_that_make_no_route_are_explained():
    ring = catalog.load("Ring")
    with pytest.raises(CarlaRLError, match="no lane within 3 m of the start"):
        routes.between(ring, (100, 50, 0), (200, 1.75, 0))
    with pytest.raises(CarlaRLError, match="no lanes lead from"):
        routes.between(ring, (100, 5.25, 0), (200, -5.25, 180))


@pytest.mark.parametrize(
    ("task", "town"),
    [
        ("Straight", "Town01"),
        ("Curve", "Town01"),
        ("Curve", "Town05"),
        ("Long", "Town01"),
        ("Long", "Town02"),
        ("Lane", "Town05"),
    ],
)
def test_listed_routes_run_from_their_starts_to_their_goals(task, town, real_map):
    task = load_task(task)
    route_set = route_set_for(task, catalog.load(real_map(town)))
    listed = [each for each in task.listed_routes if each.town == town]
    assert len(route_set.lengths) == len(listed) > 1
    for first, length, route in zip(route_set.bounds, route_set.lengths, listed, strict=False):
        assert math.dist(pose(route_set.points[first])[:2], route.start[:2]) < 0.6
        assert math.dist(pose(route_set.points[first + round(length / SPACING)])[:2], route.goal[:2]) < 1.0
        assert length < 2 * math.dist(route.start[:2], route.goal[:2])


@given(towns, st.lists(st.floats(0, 0.999), min_size=5, max_size=5))
def test_a_car_is_located_where_it_was_put(town, draws):
    route_set = route_set_for(load_task("Long"), town)
    frenet, reset_straight = route_set.task.kind.starts_from(route_set, np.array([draws]), evaluating=False)
    bodies = np.zeros((1, 1), BODY)
    for field in ("x", "y", "yaw"):
        bodies[field] = reset_straight[field]
    frenet["index"] = np.maximum(frenet["index"] - 6, frenet["first"])
    route_set.locate(frenet, bodies)
    assert frenet["s"][0] == pytest.approx(draws[1] * (frenet["goal"][0] - 5), abs=0.02)
    assert frenet["lateral"][0] == pytest.approx(draws[2] - 0.5, abs=0.002)
    assert frenet["heading"][0] == pytest.approx(math.radians(10 * draws[3] - 5), abs=0.002)


def test_the_target_falls_ahead_of_a_bend_to_what_the_car_can_take():
    route_set = route_set_for(load_task("Curve"), catalog.load("Grid"))
    for first, length in zip(route_set.bounds, route_set.lengths, strict=False):
        route = slice(first, first + round(length / SPACING))
        target = route_set.targets[route]
        curvature = np.abs(route_set.points["curvature"][route])
        assert (target**2 * curvature).max() == pytest.approx(4.0)
        assert np.diff(target**2).min() / (2 * SPACING) == pytest.approx(-4.0)
        assert target.max() == 15
    assert set(route_set_for(load_task("Straight"), catalog.load("Grid")).targets) == {15}
