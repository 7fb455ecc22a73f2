"""From keypoints to lanes, and to a dense route with road options."""

import itertools
import math

import numpy as np
import pytest
import xodr
from city_lanes import (
    AVENUE,
    BIKE_STREET,
    CITY,
    HIGHWAY,
    LEFT_STREET,
    NEXT_AVENUE,
    OFF_RAMP,
    RIGHT_STREET,
    keypoint,
    keypoints,
    random_places,
)

from carla_rl import CarlaRLError
from carla_rl.roads.leaderboard.nearest import nearest_lane, s_beside
from carla_rl.roads.leaderboard.planner import RoadOption, dense_route, plan
from carla_rl.roads.town import LaneType

CHANGES = (RoadOption.CHANGELANELEFT, RoadOption.CHANGELANERIGHT)
BROKEN = '<roadMark sOffset="0" type="broken" laneChange="both"/>'
SOLID = '<roadMark sOffset="0" type="solid" laneChange="none"/>'


def town_of(*roads):
    pytest.importorskip("carla")
    from carla_rl.roads.compiler import compile_town

    return compile_town(xodr.town(*roads))


def planned(*places):
    return [(lane, round(start), round(end)) for lane, start, end in plan(CITY, keypoints(*places))]


def options(*places):
    return [RoadOption(option) for option, _ in itertools.groupby(dense_route(CITY, keypoints(*places))["option"])]


def test_keypoints_on_one_lane_give_one_span():
    assert planned((HIGHWAY[1], 20), (HIGHWAY[1], 90), (HIGHWAY[1], 200)) == [(HIGHWAY[1], 20, 200)]


def test_a_lane_change_comes_at_the_keypoint_before_it():
    spans = planned((HIGHWAY[0], 20), (HIGHWAY[0], 90), (HIGHWAY[2], 200))
    assert spans == [(HIGHWAY[0], 20, 90), (HIGHWAY[1], 90, 90), (HIGHWAY[2], 90, 200)]


def test_the_route_crosses_the_highway_to_reach_its_exit():
    lanes = [lane for lane, _, _ in planned((HIGHWAY[0], 20), (OFF_RAMP, 50))]
    assert lanes[:3] == HIGHWAY
    assert lanes[-1] == OFF_RAMP
    assert (CITY.lanes["junction"][lanes[3:-1]] >= 0).all()


@pytest.mark.parametrize(("start", "goal", "option"), [(1, 0, CHANGES[0]), (1, 2, CHANGES[1])])
def test_a_dense_route_changes_lanes_in_a_jump_of_two_points(start, goal, option):
    route = dense_route(CITY, keypoints((HIGHWAY[start], 20), (HIGHWAY[start], 50), (HIGHWAY[goal], 100)))
    before, after = route[route["option"] != RoadOption.LANEFOLLOW]
    assert (before["option"], after["option"]) == (option, option)
    assert (before["lane"], after["lane"]) == (HIGHWAY[start], HIGHWAY[goal])
    assert (before["s"], after["s"]) == pytest.approx((50, 55))
    assert after["y"] - before["y"] == pytest.approx(3.5 * (goal - start), abs=0.01)


@pytest.mark.parametrize(
    ("start", "goal", "option"),
    [
        (AVENUE[0], LEFT_STREET, RoadOption.LEFT),
        (AVENUE[1], RIGHT_STREET, RoadOption.RIGHT),
        (AVENUE[0], NEXT_AVENUE[0], RoadOption.STRAIGHT),
        (HIGHWAY[2], OFF_RAMP, RoadOption.STRAIGHT),  # it turns by less than 35 degrees
    ],
)
def test_a_way_through_a_junction_has_one_option(start, goal, option):
    assert options((start, 200), (goal, 30)) == [RoadOption.LANEFOLLOW, option, RoadOption.LANEFOLLOW]
    route = dense_route(CITY, keypoints((start, 200), (goal, 30)))
    assert ((route["option"] == option) == (CITY.lanes["junction"][route["lane"]] >= 0)).all()


def test_a_turn_from_the_wrong_lane_changes_lanes_first():
    assert options((AVENUE[1], 100), (LEFT_STREET, 30))[:3] == [CHANGES[0], RoadOption.LANEFOLLOW, RoadOption.LEFT]


@pytest.mark.parametrize("seed", range(12))
def test_any_route_passes_its_keypoints_by_links_and_allowed_changes(seed):
    places = random_places(seed)
    spans = plan(CITY, keypoints(*places))
    for span, following in itertools.pairwise(spans):
        if following.lane in CITY.successors[span.lane]:
            assert (span.end, following.start) == (CITY.lanes["length"][span.lane], 0)
        else:
            side = CITY.layout[["left", "right"]][span.lane].tolist().index(following.lane)
            assert CITY.may_change(span.lane, span.end)[side]

    route = dense_route(CITY, keypoints(*places))
    steps = np.hypot(np.diff(route["x"]), np.diff(route["y"]))
    is_change = np.isin(route["option"], CHANGES)
    assert steps[~(is_change[1:] & is_change[:-1])].max() < 1.5
    assert np.abs(np.diff(route["yaw"])).max() < 0.5
    passed = [np.hypot(route["x"] - x, route["y"] - y).min() for x, y, _ in keypoints(*places)]
    assert max(passed) < 0.75


def test_a_keypoint_at_a_fork_does_not_decide_the_way():
    for goal in (LEFT_STREET, NEXT_AVENUE[0]):
        direct = planned((AVENUE[0], 200), (goal, 30))
        for branch in CITY.successors[AVENUE[0]]:
            assert planned((AVENUE[0], 200), (branch, 2), (goal, 30)) == direct


def test_a_keypoint_just_behind_the_last_is_passed_over_and_one_far_behind_is_driven_round_to():
    assert planned((BIKE_STREET, 20), (BIKE_STREET, 100), (BIKE_STREET, 95)) == [(BIKE_STREET, 20, 100)]
    first, *round_the_block, last = planned((BIKE_STREET, 100), (BIKE_STREET, 50))
    assert first[:2] == (BIKE_STREET, 100)
    assert last == (BIKE_STREET, 0, 50)
    assert len(round_the_block) > 4


@pytest.mark.parametrize(("right", "up", "end"), [(1.5, 0, 100), (0, -1.5, 100), (2.5, 0, 284), (0, -2.5, 284)])
def test_as_in_carla_a_route_that_misses_its_goal_by_two_metres_goes_on_to_the_end_of_the_lane(right, up, end):
    assert planned((HIGHWAY[2], 20, right, up), (HIGHWAY[2], 100, right, up)) == [(HIGHWAY[2], 20, end)]


def test_a_solid_line_is_not_crossed():
    def two_lanes(marking):
        return town_of(xodr.road(lanes=xodr.section(xodr.lane(-1, records=marking), xodr.lane(-2))))

    across = [(10, 1.75, 0), (100, 5.25, 0)]
    assert len(plan(two_lanes(BROKEN), across)) == 2
    with pytest.raises(CarlaRLError, match=r"no lanes lead from keypoint 1 \(10, 1.75, 0\) to keypoint 2 \(100,"):
        plan(two_lanes(SOLID), across)


def test_the_oncoming_lane_is_never_changed_to():
    town = town_of(xodr.road(lanes=xodr.section(xodr.lane(1), xodr.lane(-1), centre_marks=BROKEN)))
    with pytest.raises(CarlaRLError, match="no lanes lead"):
        plan(town, [(100, 1.75, 0), (50, -1.75, 0)])


def test_height_chooses_between_a_bridge_and_the_road_below():
    town = town_of(xodr.road(1), xodr.road(2, x=150, y=-150, heading=math.pi / 2, z=6))
    roads = [town.lanes["road"][nearest_lane(town, 151.75, 1.75, z).lane] for z in (0, 6)]
    assert roads == [1, 2]


def test_the_nearest_lane_is_of_the_type_asked_for():
    beside = keypoint(AVENUE[1], 100, right=2.875)
    assert nearest_lane(CITY, *beside) == pytest.approx((AVENUE[1], 100, 2.875), abs=0.02)
    parking = nearest_lane(CITY, *beside, [LaneType.PARKING])
    assert parking == pytest.approx((CITY.layout["right"][AVENUE[1]], 100, 0), abs=0.02)
    assert s_beside(CITY, AVENUE[1], 100, CITY.layout["left"][AVENUE[0]]) == pytest.approx(146, abs=1)
    with pytest.raises(CarlaRLError, match="City has no bidirectional lane"):
        nearest_lane(CITY, *beside, [LaneType.BIDIRECTIONAL])


START = keypoint(HIGHWAY[0], 20)


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        ([START], "two or more keypoints"),
        ([START[:2], START[:2]], "each as x, y and z"),
        ([START, [1, 2]], "each as x, y and z"),
        ([START, [math.nan, 0, 0]], r"keypoint 2 \(nan, 0, 0\) is no place"),
        ([START, [1e200, 0, 0]], r"keypoint 2 \(1e\+200, 0, 0\) is no place"),
        ([START, [300, 220, 0]], r"in City, keypoint 2 \(300, 220, 0\) is \d+ m from the nearest driving lane"),
        ([START, START], "keypoint 2 .* is not ahead of keypoint 1"),
    ],
)
def test_keypoints_that_make_no_route_are_refused(points, cause):
    with pytest.raises(CarlaRLError, match=cause):
        plan(CITY, points)
