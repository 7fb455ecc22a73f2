"""What lies beside each lane, where it may be left, crosswalks, and the geometry of large towns."""

import math

import numpy as np
import pytest
from compiled import compiled, lane_index, named_lanes, town_of, warned
from xodr import lane, road, section

from carla_rl.roads import compiler
from carla_rl.roads.town import LaneType


def mark(kind, s=0, change=None):
    return f'<roadMark sOffset="{s}" type="{kind}"' + (f' laneChange="{change}"/>' if change else "/>")


def sides(town, road_id, lane_id):
    """The id of the lane on the left and on the right, with "oncoming" after each that is."""
    row = town.layout[lane_index(town, road_id, lane_id)]
    names = []
    for side in ("left", "right"):
        name = str(town.lanes["id"][row[side]]) if row[side] >= 0 else ""
        names.append(f"{name} oncoming" if row[f"{side}_is_oncoming"] else name)
    return tuple(names)


def test_lanes_know_their_type_and_their_neighbours():
    kinds = ["driving", "driving", "biking", "parking", "border", "sidewalk"]
    town = town_of(road(lanes=section(lane(2), lane(1), *(lane(-n, kind=kind) for n, kind in enumerate(kinds, 1)))))
    assert [LaneType(town.layout["type"][lane_index(town, 1, n)]).name for n in (-2, -3, -4, -6)] == [
        "DRIVING",
        "BIKING",
        "PARKING",
        "SIDEWALK",
    ]
    assert sides(town, 1, -1) == ("1 oncoming", "-2")
    assert sides(town, 1, 1) == ("-1 oncoming", "2")
    assert sides(town, 1, -2) == ("-1", "-3")
    assert sides(town, 1, -4) == ("-3", "")  # a kerb lies between it and the sidewalk


def test_in_left_hand_traffic_the_oncoming_lane_is_on_the_right():
    town = town_of(road(lanes=section(lane(2), lane(1), lane(-1)), extra='rule="LHT"'))
    assert sides(town, 1, 1) == ("2", "-1 oncoming")


@pytest.mark.parametrize(("width", "left"), [(0, "1 oncoming"), (2, "")])
def test_a_median_separates_lanes_unless_it_has_no_width(width, left):
    town = town_of(road(lanes=section(lane(1), lane(-1, width, kind="median"), lane(-2))))
    assert sides(town, 1, -2) == (left, "")


@pytest.mark.parametrize(("gap", "expected"), [(0, [(2, -1)]), (3, [])])
def test_an_oncoming_lane_may_be_a_road_of_its_own(gap, expected):
    one_way = section(lane(-1))
    town = town_of(road(1, lanes=one_way), road(2, x=300, y=gap, heading=math.pi, lanes=one_way))
    row = town.layout[:1]
    assert named_lanes(town, row["left"][row["left_is_oncoming"]]) == expected


def test_markings_allow_changes_where_and_how_the_file_says():
    marks = mark("broken") + mark("solid", 100) + mark("solid broken", 150) + mark("broken", 200, "decrease")
    lanes = section(
        lane(2), lane(1, records=marks), lane(-1, records=marks), lane(-2), centre_marks=mark("solid solid")
    )
    town = town_of(road(lanes=lanes))

    def changes(lane_id):
        places = (50, 120, 170, 250)  # along the road
        return [town.may_change(lane_index(town, 1, lane_id), s if lane_id < 0 else 300 - s) for s in places]

    neither = (False, False)
    left = (True, False)
    right = (False, True)
    assert changes(-1) == [right, neither, neither, right]
    assert changes(-2) == [left, neither, left, neither]
    assert changes(1) == [right, neither, neither, neither]
    assert changes(2) == [left, neither, left, left]


@pytest.mark.slow
def test_neighbours_markings_and_crosswalks_agree_with_carlas_reader(real_map):
    import carla

    text = real_map("Town10HD").read_text()
    town = compiled(text)
    carla_map = carla.Map("map", text)
    index_of = {key: index for index, key in enumerate(town.lanes[["road", "section", "id"]].tolist())}
    allowed = 0
    for waypoint in carla_map.generate_waypoints(5.3):
        index = index_of[waypoint.road_id, waypoint.section_id, waypoint.lane_id]
        pieces = np.arange(town.lanes["first"][index], town.lanes["end"][index] - 1)
        fraction, distance = town.project(pieces, waypoint.transform.location.x, waypoint.transform.location.y)
        s = np.interp(
            pieces[distance.argmin()] + fraction[distance.argmin()], np.arange(len(town.points)), town.points["s"]
        )
        sides = [
            ("left", waypoint.get_left_lane(), carla.LaneChange.Left),
            ("right", waypoint.get_right_lane(), carla.LaneChange.Right),
        ]
        for ours, (side, beside, flag) in zip(town.may_change(index, s), sides, strict=True):
            if (
                beside is not None
                and beside.lane_type == carla.LaneType.Driving
                and 0.1 < s < town.lanes["length"][index] - 0.1
            ):
                assert town.layout[side][index] == index_of[beside.road_id, beside.section_id, beside.lane_id]
                assert ours == bool(waypoint.lane_change & flag)
                allowed += ours
    assert allowed > 100

    theirs = np.array([(point.x, point.y) for point in carla_map.get_crosswalks()])
    assert len(town.crosswalks) == 16
    for corner in town.crosswalks["corners"].reshape(-1, 2):
        assert np.hypot(*(theirs - corner).T).min() < 1.5  # CARLA stretches each by a metre at both ends


@pytest.mark.parametrize(
    "crosswalk",
    [
        'type="crosswalk" hdg="1.5707963" length="8" width="2">',
        'type="-1" name="CContinentalCrosswalk" hdg="1.5707963"><outline>'
        + "".join(f'<cornerLocal u="{u}" v="{v}"/>' for u, v in [(4, 1), (4, -1), (0, -1), (-4, -1), (-4, 1), (4, 1)])
        + "</outline>",
        'type="crosswalk"><outlines><outline>'
        + "".join(f'<cornerRoad s="{s}" t="{t}"/>' for s, t in [(49, -3), (51, -3), (51, 5), (49, 5)])
        + "</outline></outlines>",
    ],
    ids=["box", "local outline", "road outline"],
)
def test_a_crosswalk_in_each_of_its_forms(crosswalk):
    town = town_of(
        road(heading=math.pi / 2, records=f'<objects><object id="1" s="50" t="1" {crosswalk}</object></objects>')
    )
    (corners,) = town.crosswalks["corners"]
    assert sorted(corners.round(2).tolist()) == [[-5, -51], [-5, -49], [3, -51], [3, -49]]
    assert sorted(np.hypot(*(corners - np.roll(corners, 1, 0)).T).round(2)) == [2, 2, 8, 8]


def test_a_crosswalk_without_a_size_is_named():
    town = town_of(road(records='<objects><object id="4" s="50" t="0" type="crosswalk"/></objects>'))
    assert len(town.crosswalks) == 0
    assert warned(town, "crosswalks", "object 4")


def test_sparse_samples_give_the_same_lanes_as_dense_ones(monkeypatch):
    widths = '<width sOffset="61.3" a="3.5" b="0.2" c="0" d="0"/><width sOffset="66" a="4.44" b="0" c="0" d="0"/>'
    lanes = section(lane(1), lane(-1, records=widths), lane(-2))
    spiral = road(x=9000, y=-7000, heading=3, length=150, shape='<spiral curvStart="0" curvEnd="0.08"/>', lanes=lanes)
    dense = town_of(spiral)
    monkeypatch.setattr(compiler, "LARGE_TOWN_METRES", 0)
    sparse = town_of(spiral)
    assert not np.array_equal(dense.points, sparse.points)
    for index in range(3):
        expected = dense.centre_line(index)
        line = sparse.centre_line(index)
        for field, tolerance in {"x": 0.03, "y": 0.03, "yaw": 0.06, "width": 0.06}.items():
            assert np.interp(expected["s"], line["s"], line[field]) == pytest.approx(expected[field], abs=tolerance)
