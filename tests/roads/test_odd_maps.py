"""Maps as they really come: unusual, far away, oddly saved, or broken."""

import math
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import support
from xodr import lane, road, section, town, write

from carla_rl import CarlaRLError
from carla_rl.roads import catalog, graph, opendrive, routes
from carla_rl.roads.route_rule import RouteRule

pytest.importorskip("carla")

ONE_WAY = section(lane(-1))


def reset_straight(path, count=40, **options):
    return gym.make_vec("CarlaRL/Straight-v0", count, town=path, mode="eval", **options).reset(seed=0)


def expert_drives(path, task="Straight"):
    result = support.expert_scores(task, path, 20)
    return result["success_rate"] == 1 and result["lateral_error"] < 0.05


@pytest.mark.parametrize(("rule", "side"), [("RHT", 1), ("LHT", -1)])
def test_cars_keep_to_their_side_and_stop_short_of_dead_ends(rule, side, tmp_path):
    path = write(tmp_path, road(extra=f'rule="{rule}"'))
    _, info = reset_straight(path)
    eastwards = np.cos(info["yaw"]) > 0
    assert 0 < eastwards.sum() < len(eastwards)
    assert np.array_equal(np.sign(info["y"]), np.where(eastwards, side, -side))  # CARLA's y grows to the right
    for route in routes.by_rule(catalog.load(path), RouteRule(shape="straight", min_length=150)):
        assert route.length <= 300 - routes.END_MARGIN
    assert expert_drives(path)


def test_one_way_road_is_driven_one_way(tmp_path):
    path = write(tmp_path, road(lanes=section(lane(-1), lane(-2))))
    _, info = reset_straight(path)
    assert (np.cos(info["yaw"]) > 0.99).all()
    assert set(np.floor(info["y"] / 3.5)) == {0, 1}


def test_a_lane_that_appears_and_merges_is_used_only_where_the_car_fits(tmp_path):
    def links(number):
        return f'<predecessor id="{number}"/><successor id="{number}"/>'

    through = lane(-1, link=links(-1))
    lanes = section(through, lane(-2, 0, 3.5 / 50, link='<successor id="-2"/>'))
    lanes += section(through, lane(-2, link=links(-2)), s=50)
    lanes += section(through, lane(-2, 3.5, -3.5 / 50, link='<predecessor id="-2"/><successor id="-1"/>'), s=300)
    lanes += section(through, s=350)
    path = write(tmp_path, road(length=600, lanes=lanes))
    found = routes.by_rule(catalog.load(path), RouteRule(min_length=150))
    assert any(route.points["y"].max() > 5 for route in found)
    for route in found:
        assert route.points["width"].min() >= graph.MIN_LANE_WIDTH
        assert np.abs(np.diff(route.points["y"])).max() < 0.03
    assert expert_drives(path)
    assert expert_drives(path, "Lane")


def test_direct_junction_leads_to_both_roads(tmp_path):
    def connection(number, source):
        return (
            f'<connection id="{number}" incomingRoad="1" linkedRoad="{number}" contactPoint="start">'
            f'<laneLink from="{source}" to="-1"/></connection>'
        )

    onward = '<predecessor elementType="junction" elementId="9"/>'
    path = write(
        tmp_path,
        road(
            1, length=100, lanes=section(lane(-1), lane(-2)), link='<successor elementType="junction" elementId="9"/>'
        ),
        road(2, x=100, length=100, lanes=ONE_WAY, link=onward),
        road(3, x=100, y=-3.5, length=100, shape='<arc curvature="-0.01"/>', lanes=ONE_WAY, link=onward),
        f'<junction id="9" type="direct">{connection(2, -1)}{connection(3, -2)}</junction>',
    )
    loaded = catalog.load(path)
    named = [(lane["road"], lane["id"]) for lane in loaded.lanes]
    assert {(named[a], named[b]) for a, b in loaded.links} == {((1, -1), (2, -1)), ((1, -2), (3, -1))}
    assert expert_drives(path)
    assert expert_drives(path, "Curve")


@pytest.mark.parametrize("gap", [0.004, 0.2, -0.1])
def test_rounding_gaps_are_crossed_without_a_hole_in_the_view(gap, tmp_path):
    path = write(tmp_path, road(1, length=100, lanes=ONE_WAY), road(2, x=100 + gap, y=0.01, length=100, lanes=ONE_WAY))
    assert catalog.load(path).links.tolist() == [[0, 1]]
    assert expert_drives(path)
    if gap < 0.1:
        observation, _ = reset_straight(path, 200, spawn={"max_offset": 0, "max_heading": 0}, routes={"min_length": 90})
        assert observation["bev"][:, 0, :50, 32].all()


def test_a_bridge_is_neither_seen_from_below_nor_driven_onto(tmp_path):
    below = road(1, lanes=ONE_WAY)
    bridge = road(2, x=150, y=-50, heading=math.pi / 2, length=100, z=6)
    level = road(2, x=150, y=-50, heading=math.pi / 2, length=100, z=0)
    views = {
        name: reset_straight(write(tmp_path, *roads, name=name), 200, routes={"min_length": 120})[0]["bev"]
        for name, roads in {"alone": [below], "bridged": [below, bridge], "crossed": [below, level]}.items()
    }
    assert np.array_equal(views["alone"], views["bridged"])
    assert not np.array_equal(views["alone"], views["crossed"])
    env = gym.make("CarlaRL/Straight-v0", town=tmp_path / "bridged.xodr", mode="eval")
    heights = []

    def record_height_and_drive(_):
        heights.append(env.unwrapped.core.state.scene.ego["z"][0])
        return support.Expert(env)()

    support.drive(env, record_height_and_drive, 0)
    assert set(heights) == {0}


def test_a_steep_road_is_seen_to_the_top_of_the_view(tmp_path):
    path = write(tmp_path, road(slope=0.15))
    observation, _ = reset_straight(path, spawn={"max_heading": 0})
    assert observation["bev"][:, 0, 0, 32].all()
    assert expert_drives(path)


@pytest.mark.parametrize(
    ("shape", "curvature"),
    [
        ('<spiral curvStart="0.004" curvEnd="0.004"/>', 0.004),
        ('<spiral curvStart="0" curvEnd="0"/>', 0),
        ('<arc curvature="0"/>', 0),
        ('<arc curvature="1e-9"/>', 0),
    ],
)
def test_curves_that_carla_turns_into_nan(shape, curvature, tmp_path):
    path = write(tmp_path, road(length=600, shape=shape, lanes=ONE_WAY))
    line = catalog.load(path).centre_line(0)
    assert line["yaw"][-1] - line["yaw"][0] == pytest.approx(-600 * curvature, abs=1e-3)
    assert line["s"][-1] == pytest.approx(600 * (1 + 1.75 * curvature), abs=0.05)
    assert expert_drives(path, "Lane")


def test_survey_coordinates_keep_their_precision(tmp_path):
    near = write(tmp_path, road(x=0.123, y=0.456, heading=0.3), name="near")
    far = write(tmp_path, road(x=455_000.123, y=5_297_000.456, heading=0.3), name="far")
    a = catalog.load(near).points
    b = catalog.load(far).points
    assert np.allclose(b["x"] - 455_000, a["x"], atol=1e-3, rtol=0)
    assert np.allclose(b["y"] + 5_297_000, a["y"], atol=1e-3, rtol=0)
    assert expert_drives(far)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1"])
def test_encodings_line_endings_and_namespaces(encoding, tmp_path):
    text = (
        town(road(extra='name="Hauptstraße é"')).replace("\n", "\r\n").replace("<OpenDRIVE", '<OpenDRIVE xmlns="urn:x"')
    )
    path = tmp_path / "ma carte é.xodr"
    path.write_bytes(text.replace('"1.0"', f'"1.0" encoding="{encoding}"').encode(encoding))
    assert catalog.load(path).lanes["length"] == pytest.approx([300, 300], abs=0.01)


def test_memory_follows_the_length_of_road_and_not_its_extent(tmp_path):
    def peak(apart):
        path = write(tmp_path, road(1), road(2, x=apart, y=apart), name=str(apart))
        catalog.load(path)
        tracemalloc.start()
        reset_straight(path, 1)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    peak(50)  # pays for what is loaded once
    assert peak(15_000) < 1.2 * peak(100)


JUNCTION = '<junction id="4"><connection id="0" incomingRoad="7" connectingRoad="8" contactPoint="start"/></junction>'
BROKEN = {
    "": "is empty",
    "hello": "not complete XML",
    "\x89PNG\r\n\x1a\n\x00\x01": "not complete XML",
    town(road())[:200]: "not complete XML",
    "<html/>": "root element is <html>",
    town(): "no road",
    town(road(lanes="")): "no road with lanes",
    town(road(lanes=section(lane(-1, kind="sidewalk")))): "no lane of type",
    town(road(7).replace("planView", "other")): "road 7 has lanes but no <planView>",
    town(road(7, shape="")): "road 7 has a <geometry> that is none of",
    town(road(7, length=0)): "road 7 has a length of 0",
    town(road(7, x="nan")): 'road 7, <geometry> has x="nan"',
    town(road(7, x="1,5")): 'road 7, <geometry> has x="1,5"',
    town(road(7, shape="<arc/>")): "road 7, <arc> lacks 'curvature'",
    town(road(7).replace("<width", "<border")): "of road 7 has no <width>",
    town(road(7, lanes=section(lane(-1, width=1e9)))): "road 7",
    town(road(7), JUNCTION): "junction 4 names road 8",
    town(road(7), road(7, y=20)): "road 7 appears twice",
    town(road(length=1e8)): "the limit is 10,000 km",
    town(road(length=80)): "no road for the task Straight, which needs a straight of at least 150 m",
    town(road(lanes=section(lane(-1, width=2)))): "in lanes 2.4 m wide or more",
}


@pytest.mark.parametrize(("text", "reason"), BROKEN.items(), ids=range(len(BROKEN)))
def test_a_bad_map_is_refused_with_its_reason(text, reason, tmp_path):
    (tmp_path / "bad.xodr").write_text(text)
    with pytest.raises(CarlaRLError) as raised:
        reset_straight(tmp_path / "bad.xodr")
    assert reason in str(raised.value)
    assert "bad" in str(raised.value)


def test_roads_may_be_named_by_words(tmp_path):
    first = road("main", length=100, lanes=ONE_WAY, link='<successor elementType="road" elementId="side"/>')
    path = write(tmp_path, first, road("side", x=100, length=100, lanes=ONE_WAY))
    assert catalog.load(path).links.tolist() == [[0, 1]]


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.xodr").open("wb") as file:
        file.truncate(opendrive.MAX_BYTES + 1)
    with pytest.raises(CarlaRLError, match="limit of 200 MB"):
        catalog.load(tmp_path / "huge.xodr")
