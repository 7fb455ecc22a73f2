"""Faults of real files, each with its relatives: the map is repaired, and says so."""

import math
import re

import gymnasium as gym
import numpy as np
import pytest
from compiled import case, compiled, linked_roads, town_of, warned
from xodr import lane, road, section

from carla_rl import Expert
from carla_rl.roads import graph, opendrive, routes
from carla_rl.roads.route_rule import RouteRule

carla = pytest.importorskip("carla")

ONE_WAY = section(lane(-1))
BOTH_BRANCHES = {(1, 2), (2, 3), (1, 4), (4, 5)}


def drive(town, episodes=8):
    """Whether the expert succeeds in each Navigate episode, and the x of the places where it stood."""
    traffic = {"signals": len(town.stop_lines) > 0}
    envs = gym.make_vec("CarlaRL/Navigate-v1", episodes, town=town, obs="vector", mode="eval", traffic=traffic)
    envs.reset(seed=0)
    expert = Expert(envs)
    success = np.zeros(episodes, bool)
    running = np.ones(episodes, bool)
    stops = [[] for _ in range(episodes)]
    while running.any():
        _, _, terminated, truncated, info = envs.step(expert())
        for world in np.flatnonzero(running & (info["speed"] < 0.1)):
            stops[world].append(info["x"][world])
        ended = running & (terminated | truncated)
        if ended.any():
            success[ended] = info["is_success"][ended]
        running &= ~ended
    return success, stops


def phases_by_road(town):
    lines = town.stop_lines
    assert len(set(lines["group"])) == 1
    return dict(zip(town.lanes["road"][lines["lane"]].tolist(), lines["phase"].tolist(), strict=True))


def roads_after(text, road_id):
    """As the client of a server that was sent this map finds them."""
    carla_map = carla.Map("map", opendrive.prepare(text).text)
    return {waypoint.road_id for waypoint in carla_map.get_waypoint_xodr(road_id, -1, 199).next(3)}


@pytest.mark.parametrize("name", ["control_crossing", "control_fork", "control_merge"])
def test_a_sound_map_has_no_warning_and_goes_to_a_server_as_it_is(name):
    assert len(compiled(case(name)).warnings) == 0
    assert opendrive.prepare(case(name)).text == case(name)


@pytest.mark.parametrize("length", ["0.45", "0.01", "0.9"])
def test_a_short_tight_piece_loads(length):
    town = compiled(case("short_tight_piece").replace("0.45", length))
    assert town.lanes["length"][-1] == pytest.approx(float(length) * (1 + 0.5 * 5.25), abs=0.06)


@pytest.mark.parametrize("light_type", [1000001, 1000002, *range(1000007, 1000021), "F", "W", "A"])
def test_every_type_that_carla_treats_as_a_light_is_one(light_type):
    town = compiled(case("arrow_lights").replace("1000011", str(light_type)))
    assert np.array_equal(town.stop_lines, compiled(case("control_crossing")).stop_lines)
    assert phases_by_road(town) == {1: 0, 4: 1}


def test_references_that_face_backwards_govern_the_only_traffic():
    town = compiled(case("backward_references"))
    assert phases_by_road(town) == {2: 0, 5: 1}
    assert warned(town, "Turned round", "signal 11")
    assert drive(town)[0].all()


def test_crossing_streets_with_one_controller_take_turns():
    town = compiled(case("one_controller"))
    assert phases_by_road(town) == {1: 0, 4: 1}
    assert warned(town, "separate phases", "controller 7")


def test_no_route_takes_a_u_turn_that_is_too_tight():
    town = compiled(case("u_turn"))
    found = routes.by_rule(town, RouteRule(min_length=50, junctions="any"))
    assert [set(town.lanes["road"][route.points["lane"]]) for route in found] in ([{1}, {3}], [{3}, {1}])
    assert warned(town, "No route takes", "road 2")


@pytest.mark.parametrize(("radius", "is_taken"), [(2.0, False), (2.6, True)])
def test_a_hairpin_outside_junctions_is_taken_only_if_the_car_can(radius, is_taken):
    inner = radius - 1.75
    town = town_of(
        road(1, x=-200, length=200, lanes=ONE_WAY),
        road(2, length=inner * math.pi, shape=f'<arc curvature="{1 / inner}"/>', lanes=ONE_WAY),
        road(3, y=2 * inner, heading=math.pi, length=200, lanes=ONE_WAY),
    )
    found = routes.by_rule(town, RouteRule(min_length=50))
    assert found
    assert any(route.length > 300 for route in found) == is_taken
    assert max(np.abs(route.points["curvature"]).max() for route in found) <= 1 / graph.MIN_TURN_RADIUS
    if is_taken:
        assert drive(town)[0].all()


@pytest.mark.parametrize("s", [0, 1, 4])
def test_the_expert_halts_at_a_sign_past_a_junction_and_arrives(s):
    success, stops = drive(compiled(case("sign_past_junction").replace('id="21" s="1"', f'id="21" s="{s}"')))
    assert success.all()
    for places in stops:
        assert s - 5 < max(places) + 2.45 < s  # the car's front


def test_two_lights_in_a_row_that_are_never_green_together_hold_nobody_for_ever():
    text = case("sign_past_junction").replace('type="206"', 'type="1000001"')
    signal = re.search("<signal .*?</signal>", text)[0]
    text = text.replace("<signals>", "<signals>" + signal.replace('id="21" s="1"', 'id="20" s="199"'), 1)
    controllers = "".join(f'<controller id="{n}"><control signalId="{n}"/></controller>' for n in (20, 21))
    text = text.replace(
        '<junction id="100">', controllers + '<junction id="100"><controller id="20"/><controller id="21"/>'
    )
    town = compiled(text)
    assert phases_by_road(town) == {1: 0, 3: 1}
    assert drive(town)[0].all()


@pytest.mark.parametrize("junction", ["3", "1", "fork"])
def test_a_junction_never_shares_its_id_with_a_road(junction):
    text = re.sub(r'(junction=|junction id=|"junction" elementId=)"3"', rf'\1"{junction}"', case("fork_shared_id"))
    town = compiled(text)
    assert linked_roads(town) == BOTH_BRANCHES
    assert roads_after(text, 1) == {2, 4}
    assert len(town.warnings) == 1
    assert warned(town, "Renumbered", f"junction {junction}")


def test_a_fork_without_its_link_has_both_branches():
    town = compiled(case("fork_unlinked"))
    assert linked_roads(town) == BOTH_BRANCHES
    assert roads_after(case("fork_unlinked"), 1) == {2, 4}
    assert warned(town, "missing links", "road 1")


def test_a_fork_without_any_link_has_both_branches():
    town = compiled(re.sub("<link>.*?</link>|<connection.*?</connection>", "", case("fork_unlinked")))
    assert linked_roads(town) == BOTH_BRANCHES
    assert warned(town, "Joined", "road 1 lane -1 to road 4 lane -1")


def test_a_very_short_lane_is_not_skipped_or_looped():
    town = town_of(
        road(1, length=100, lanes=ONE_WAY),
        road(2, x=100, length=0.2, lanes=ONE_WAY),
        road(3, x=100.2, length=100, lanes=ONE_WAY),
    )
    assert linked_roads(town) == {(1, 2), (2, 3)}


def test_a_link_between_lanes_that_do_not_meet_is_named():
    link = '<successor elementType="road" elementId="2" contactPoint="start"/>'
    first = road(1, length=100, lanes=section(lane(-1, link='<successor id="-1"/>')), link=link)
    town = town_of(first, road(2, x=105, lanes=ONE_WAY))
    assert linked_roads(town) == set()
    assert warned(town, "do not meet", "road 1 lane -1 to road 2 lane -1")


def test_sumos_left_hand_lanes_lie_on_the_left():
    town = compiled(case("control_crossing").replace("right>", "left>"))
    line = town.centre_line(0)
    assert line["y"] == pytest.approx(-1.75)  # CARLA's y grows to the right
    assert line["x"][0] < line["x"][-1]
    assert linked_roads(town) == {(1, 2), (2, 3), (4, 5), (5, 6)}
    assert phases_by_road(town) == {1: 0, 4: 1}


def test_lane_ids_may_skip_a_number():
    town = town_of(road(lanes=section(lane(-1), lane(-3))))
    assert town.points["y"][town.lanes["first"]] == pytest.approx([1.75, 5.25])
    assert town.layout["right"].tolist() == [1, -1]


def test_lane_sections_out_of_order_give_the_town_of_sorted_ones():
    sections = [section(lane(-1)), section(lane(-1), lane(-2), s=100)]
    clean = town_of(road(lanes="".join(sections)))
    town = town_of(road(lanes="".join(reversed(sections))))
    assert (town.lanes.tolist(), town.points.tolist()) == (clean.lanes.tolist(), clean.points.tolist())
    assert warned(town, "out of order", "road 1")


def test_a_repeated_lane_id_is_read_once_and_named():
    town = town_of(road(lanes=section(lane(-1), lane(-1, width=5))))
    assert set(town.points["width"]) == {3.5}
    assert len(town.lanes) == 1
    assert warned(town, "repeat the id", "road 1 lane -1")


def test_references_to_nothing_do_not_reach_carlas_reader():
    text = case("control_crossing").replace("<signals></signals>", '<signals><signalReference id="9" s="0"/></signals>')
    text = text.replace("<junction ", '<controller id="7"><control signalId="8"/></controller><junction ')
    text = text.replace("</junction>", '<controller id="6"/></junction>')
    assert opendrive.prepare(text).warnings.sentences() == [
        "Removed references to what is not in the file: signal 9, signal 8, controller 6."
    ]
    assert phases_by_road(compiled(text)) == {1: 0, 4: 1}


@pytest.mark.parametrize("junction", ["none", "cut_off", "-1.0"])
def test_a_road_that_names_a_missing_junction_is_in_none(junction):
    town = compiled(case("control_crossing").replace('junction="-1"', f'junction="{junction}"'))
    assert town.lanes["junction"].tolist() == [-1, 100, -1, -1, 100, -1]
    assert town.warnings.tolist() == [f"Removed references to what is not in the file: junction {junction}."]


def test_a_way_through_a_junction_that_has_no_lanes_is_removed_from_it():
    town = compiled(re.sub(r'(<road id="2".*?)<right>.*?</right>', r"\1", case("control_crossing"), flags=re.S))
    assert linked_roads(town) == {(4, 5), (5, 6)}
    assert warned(town, "without lanes", "road 2")


def test_a_sidewalk_that_has_only_a_border_is_named():
    sidewalk = lane(-2, kind="sidewalk").replace("<width", "<border")
    assert warned(town_of(road(lanes=section(lane(-1), sidewalk))), "<border>", "road 1 lane -2")


@pytest.mark.parametrize(
    ("odd", "cause"), [(lane(-1, width=2.3), "narrower"), (lane(-1, kind="bidirectional"), "bidi")]
)
def test_a_road_that_no_route_takes_is_named(odd, cause):
    with_turning_lane = section(lane(1), lane(-1, kind="bidirectional"), lane(-2))
    town = town_of(road(1, lanes=with_turning_lane), road(2, y=50, lanes=section(odd)))
    found = routes.by_rule(town, RouteRule())
    assert {town.lanes["road"][route.points["lane"][0]] for route in found} == {1}
    (warning,) = town.warnings
    assert re.fullmatch(f"No route takes .*{cause}.*: road 2( lane -1)?.", warning)


@pytest.mark.parametrize("ids", [("cluster_" * 5 + "1", "cluster_" * 5 + "2"), ("0", "0"), ("é", "è")])
def test_lights_stay_apart_whatever_their_ids(ids):
    town = compiled(case("one_controller").replace('"11"', f'"{ids[0]}"').replace('"12"', f'"{ids[1]}"'))
    assert len(set(town.stop_lines["signal"])) == 2
    assert phases_by_road(town) == {1: 0, 4: 1}
    assert warned(town, "Renumbered signals")
