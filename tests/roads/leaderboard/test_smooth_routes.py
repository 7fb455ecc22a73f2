"""The line that a car follows, its corridor and its speed limits."""

import dataclasses

import numpy as np
import pytest
from city_lanes import (
    AVENUE,
    BIKE_STREET,
    CITY,
    HIGHWAY,
    LEFT_STREET,
    NEXT_AVENUE,
    OFF_RAMP,
    keypoint,
    random_places,
    route_through,
)

from carla_rl import CarlaRLError
from carla_rl.roads.graph import MIN_TURN_RADIUS, SPACING
from carla_rl.roads.leaderboard.planner import Span
from carla_rl.roads.leaderboard.smooth import line_along, route_along, speed_limit
from carla_rl.roads.routes import RUN_OUT
from carla_rl.sim.vehicle import GRIP

EDGES = ["road_left", "left", "right", "road_right"]


def goal_of(route):
    return route.points[round(route.length / SPACING)]


@pytest.mark.parametrize("seed", range(12))
def test_any_route_is_a_line_that_a_car_can_follow_within_its_corridor(seed):
    places = random_places(seed)
    route = route_through(*places)
    points = route.points
    dx = np.diff(points["x"])
    dy = np.diff(points["y"])
    assert np.hypot(dx, dy) == pytest.approx(SPACING, abs=0.01)
    assert np.cos(np.arctan2(dy, dx) - points["yaw"][1:]).min() > np.cos(0.1)
    assert np.abs(np.diff(points["yaw"])).max() / SPACING < 1 / MIN_TURN_RADIUS
    assert points["curvature"].sum() * SPACING == pytest.approx(points["yaw"][-1] - points["yaw"][0], abs=0.1)
    assert points[["x", "y", "z"]][0].tolist() == pytest.approx(keypoint(*places[0]), abs=0.01)
    assert goal_of(route)[["x", "y", "z"]].tolist() == pytest.approx(keypoint(*places[-1]), abs=0.3)
    assert (len(points) - 1) * SPACING == pytest.approx(route.length + RUN_OUT, abs=SPACING)

    corridor = route.corridor
    assert (corridor["road_left"] <= corridor["left"]).all()
    assert corridor["left"].max() < -1.4
    assert corridor["right"].min() > 1.4
    assert (corridor["right"] <= corridor["road_right"]).all()
    assert (corridor["junction"] == CITY.lanes["junction"][points["lane"]]).all()


@pytest.mark.parametrize(("lane", "goal"), [(HIGHWAY[0], HIGHWAY[1]), (HIGHWAY[2], HIGHWAY[0]), AVENUE])
def test_a_lane_change_at_the_speed_limit_takes_about_half_of_the_grip(lane, goal):
    route = route_through((lane, 30), (lane, 80), (goal, 200))
    driven = slice(round(route.length / SPACING))
    acceleration = np.abs(route.points["curvature"][driven]) * route.corridor["limit"][driven] ** 2
    assert 0.4 * GRIP < acceleration.max() < 0.55 * GRIP


def test_a_lane_change_begins_at_its_keypoint_and_the_lane_switches_half_way():
    route = route_through((HIGHWAY[0], 30), (HIGHWAY[0], 80), (HIGHWAY[1], 200))
    points = route.points
    aside = points["y"] - points["y"][0]
    assert np.interp([50, 75, 100], points["x"] - points["x"][0], aside) == pytest.approx([0, 1.75, 3.5], abs=0.02)
    driven = slice(round(route.length / SPACING))
    is_over = aside[driven] > 1.75
    assert (points["lane"][driven] == np.where(is_over, HIGHWAY[1], HIGHWAY[0])).all()
    assert (aside + route.corridor["centre"])[driven] == pytest.approx(3.5 * is_over, abs=0.02)
    assert (aside + route.corridor["left"])[driven] == pytest.approx(-1.75, abs=0.02)
    assert (aside + route.corridor["right"])[driven] == pytest.approx(8.75, abs=0.02)


def test_a_change_just_before_a_junction_is_made_earlier_and_stops_at_the_new_lanes_line():
    route = route_through((AVENUE[1], 100), (AVENUE[1], 240), (LEFT_STREET, 30))
    entrance = np.argmax(route.corridor["junction"] >= 0)
    assert route.points["lane"][entrance - 1] == AVENUE[0]
    assert route.corridor["centre"][entrance - 1] == pytest.approx(0, abs=0.02)
    stop_line = CITY.stop_lines[route.points["light"][0]]
    assert stop_line["lane"] == AVENUE[0]
    assert route.points["to_light"][0] == pytest.approx(stop_line["s"] - 100, abs=0.5)


def test_a_change_just_before_the_goal_is_finished_there():
    route = route_through((HIGHWAY[0], 30), (HIGHWAY[0], 190), (HIGHWAY[1], 200))
    assert goal_of(route)["y"] == pytest.approx(keypoint(HIGHWAY[1], 200)[1], abs=0.01)


def test_a_change_is_finished_before_the_change_back():
    route = route_through((HIGHWAY[0], 30), (HIGHWAY[0], 100), (HIGHWAY[1], 115), (HIGHWAY[0], 250))
    assert np.ptp(route.points["y"][: round(route.length / SPACING)]) == pytest.approx(3.5, abs=0.01)


@pytest.mark.parametrize(
    ("lane", "edges", "next_lanes"),
    [
        (HIGHWAY[0], [-1.75, -1.75, 8.75, 8.75], [np.nan, 3.5]),  # neither the median nor the shoulder is road
        (HIGHWAY[2], [-8.75, -8.75, 1.75, 1.75], [-3.5, np.nan]),
        (AVENUE[0], [-10.625, -1.625, 7.375, 7.375], [-3.25, 3.25]),  # parking lanes are, on both sides
        (AVENUE[1], [-13.875, -4.875, 4.125, 4.125], [-3.25, 2.875]),
        (BIKE_STREET, [-4.875, -1.625, 1.625, 1.625], [-3.25, np.nan]),  # bike lanes are not
    ],
)
def test_the_corridor_has_the_legal_lanes_and_the_whole_road(lane, edges, next_lanes):
    row = route_through((lane, 100), (lane, 150)).corridor[20]
    assert row[EDGES].tolist() == pytest.approx(edges, abs=0.02)
    assert row[["left_lane", "right_lane"]].tolist() == pytest.approx(next_lanes, abs=0.02, nan_ok=True)
    assert row[["lane_s", "centre", "junction"]].tolist() == pytest.approx((110, 0, -1), abs=0.02)


def test_a_limit_holds_from_its_sign():
    route = route_through((HIGHWAY[2], 200), (OFF_RAMP, 100))
    (sign,) = CITY.sign_lines[CITY.sign_lines["lane"] == OFF_RAMP]
    driven = slice(round(route.length / SPACING))
    is_past = (route.points["lane"] == OFF_RAMP) & (route.corridor["lane_s"] >= sign["s"])
    assert route.corridor["limit"][driven] * 3.6 == pytest.approx(np.where(is_past, 50, 90)[driven])


@pytest.mark.parametrize(
    ("name", "signed", "recorded", "limit"),
    [
        ("Mine", 25, 20, 25),
        ("Mine", np.nan, 20, 20),
        ("Mine", np.nan, np.nan, 30 / 3.6),
        ("Town01", 25, 20, 25),
        ("Town01", np.nan, 20, 30 / 3.6),
        ("Town01_Opt", np.nan, 20, 30 / 3.6),
    ],
)
def test_a_sign_comes_before_the_roads_record_which_carlas_towns_ignore(name, signed, recorded, limit):
    limits = CITY.speed_limits.copy()
    limits["signed"] = signed
    limits["recorded"] = recorded
    town = dataclasses.replace(CITY, name=name, speed_limits=limits)
    assert speed_limit(town, AVENUE[0], 100) == pytest.approx(limit)


def test_a_line_follows_the_centres_of_its_lanes():
    (way,) = set(CITY.successors[AVENUE[0]]) & set(CITY.predecessors[NEXT_AVENUE[0]])
    lengths = CITY.lanes["length"]
    spans = [Span(AVENUE[0], lengths[AVENUE[0]] - 9, lengths[AVENUE[0]]), Span(way, 0, lengths[way])]
    line = line_along(CITY, spans, 2.0)
    assert line["lane"].tolist() == [AVENUE[0]] * 5 + [way] * int((lengths[way] + 1) // 2)
    assert line[["x", "y", "z"]][6].tolist() == pytest.approx(keypoint(way, 3))


@pytest.mark.parametrize("follow", [route_along, line_along])
@pytest.mark.parametrize("spans", [[], [Span(-1, 0, 5)], [Span(AVENUE[0], 9, 5)], [Span(AVENUE[0], 0, np.nan)]])
def test_spans_that_cannot_be_followed_are_refused(follow, spans):
    with pytest.raises(CarlaRLError, match="cannot follow"):
        follow(CITY, spans)
