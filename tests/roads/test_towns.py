"""The shipped towns, real maps, the catalog and the spatial index."""

import collections
import json
import math
import runpy
import shutil

import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_array, csgraph

from carla_rl import CarlaRLError, maps
from carla_rl.files import home
from carla_rl.roads import catalog, opendrive, town_cache, town_file
from carla_rl.roads.grid import Grid
from carla_rl.roads.town import LaneType, Signal, Surface

SHIPPED = ["City", "Grid", "Ring", "Roundabout", "Village"]
REAL = ["Town01", "Town02", "Town03", "Town05", "Town10HD", "e6mini-lht", "fabriksgatan_traffic_lights"]


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_town_is_what_its_source_compiles_to(name, tmp_path):
    pytest.importorskip("carla")
    town_cache.compile_to(tmp_path / "fresh.npz", catalog.read(catalog.find(name)), name)
    fresh = town_file.load(tmp_path / "fresh.npz", name)
    shipped = town_file.load(town_cache.shipped_folder() / f"{name}.npz", name)
    assert fresh.digest == shipped.digest
    assert np.array_equal(fresh.links, shipped.links)
    assert np.allclose(fresh.lanes["length"], shipped.lanes["length"], atol=0.01)
    assert len(fresh.stop_lines) == len(shipped.stop_lines)


def test_shipped_towns_are_what_the_script_builds(monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT / "tools")
    for build in runpy.run_path(str(support.ROOT / "tools" / "make_towns.py"))["TOWNS"]:
        builder = build()
        assert opendrive.digest(builder.text()) == catalog.load(builder.name).digest


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_lanes_are_3_to_4_m_wide_and_join_up(name):
    town = catalog.load(name)
    for lane in town.driving_lanes:
        line = town.centre_line(lane)
        assert 2.999 < line["width"].min() <= line["width"].max() < 4.001
        assert town.successors[lane]
        for successor in town.successors[lane]:
            start = town.centre_line(successor)[0]
            assert math.hypot(start["x"] - line["x"][-1], start["y"] - line["y"][-1]) < 0.02
            assert math.cos(start["yaw"] - line["yaw"][-1]) > 0.999


def test_every_approach_to_a_grid_junction_has_a_light():
    town = catalog.load("Grid")
    approaches = {a for a, b in town.links.tolist() if town.lanes["junction"][b] >= 0}
    assert len(approaches) == 6 * 3 + 2 * 4
    assert set(town.stop_lines["lane"]) == approaches


@pytest.fixture
def city():
    return catalog.load("City")


def _turn(town, lane):
    """In degrees, positive to the right."""
    yaw = town.centre_line(lane)["yaw"]
    return math.degrees(yaw[-1] - yaw[0])


def _limit(town, lane):
    """In km/h, halfway along."""
    return round(3.6 * town.speed_limit(lane, town.lanes["length"][lane] / 2))


def _side_of_road(town, lane):
    """The types of the lanes on this lane's side of its road, from the centre outwards."""
    lanes = town.lanes
    side = np.flatnonzero((lanes["road"] == lanes["road"][lane]) & (lanes["id"] * lanes["id"][lane] > 0))
    return " ".join(LaneType(town.layout["type"][each]).name for each in side[np.argsort(abs(lanes["id"][side]))])


def _approaches(town):
    """The lanes that lead into each junction."""
    approaches = collections.defaultdict(set)
    for lane, successor in town.links.tolist():
        if town.lanes["junction"][successor] >= 0:
            approaches[town.lanes["junction"][successor]].add(lane)
    return approaches


def test_city_is_small_and_has_no_warnings_and_a_signed_limit_everywhere(city):
    assert not len(city.warnings)
    assert catalog.find("City").stat().st_size < 700_000
    assert max(np.ptp(city.points["x"]), np.ptp(city.points["y"])) < 1500
    assert set(city.speed_limits["lane"]) == set(city.driving_lanes)
    assert set(np.round(3.6 * city.speed_limits["signed"])) == {30, 50, 80, 90}


def test_every_city_lane_is_reachable_from_every_other(city):
    edges = city.links.tolist()
    for lane in city.driving_lanes[city.lanes["junction"][city.driving_lanes] < 0]:
        assert city.predecessors[lane]
        for side, is_open in zip(("left", "right"), city.may_change(lane, 50.0), strict=True):
            neighbour = city.layout[side][lane]
            runs_alongside = neighbour in city.driving_lanes and not city.layout[f"{side}_is_oncoming"][lane]
            assert is_open == runs_alongside
            if is_open:
                edges.append([lane, neighbour])
    graph = coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(len(city.lanes),) * 2)
    _, component = csgraph.connected_components(graph, connection="strong")
    assert len(set(component[city.driving_lanes])) == 1


def test_city_has_long_roads_of_every_kind(city):
    roads = collections.defaultdict(set)
    for lane in city.driving_lanes[city.lanes["length"][city.driving_lanes] >= 200]:
        roads[_side_of_road(city, lane), _limit(city, lane)].add(city.lanes["road"][lane])
    least = {
        ("DRIVING PARKING SIDEWALK", 30): 2,
        ("DRIVING PARKING SIDEWALK", 50): 3,
        ("DRIVING SHOULDER SIDEWALK", 50): 3,
        ("DRIVING BIKING SHOULDER SIDEWALK", 50): 2,
        ("DRIVING SHOULDER", 80): 4,
        ("DRIVING DRIVING PARKING SIDEWALK", 50): 2,
        ("DRIVING DRIVING BIKING SHOULDER SIDEWALK", 50): 2,
        ("DRIVING DRIVING DRIVING SHOULDER SIDEWALK", 50): 1,
        ("DRIVING DRIVING DRIVING SHOULDER", 90): 5,
    }
    for kind, count in least.items():
        assert len(roads[kind]) >= count, kind
    parking = city.points["width"][city.layout["type"][city.lane_of_point] == LaneType.PARKING]
    assert 2.299 < parking.min() < parking.max() < 2.801


def test_city_has_junctions_of_every_kind(city):
    lit = set(city.stop_lines["lane"][city.stop_lines["kind"] == Signal.LIGHT])
    signed = set(city.stop_lines["lane"]) - lit
    kinds = collections.Counter()
    rural = 0
    for lanes in _approaches(city).values():
        turns = [_turn(city, way) for lane in lanes for way in city.successors[lane]]
        if min(turns) > -45:  # either end of a ramp has no left turn
            continue
        assert max(turns) > 45
        assert min(map(abs, turns)) < 35
        if lanes & lit:
            assert lanes <= lit
            control = "lights"
        else:
            control = "all stop" if lanes <= signed else "minor stop" if lanes & signed else "none"
        arms = len({city.lanes["road"][lane] for lane in lanes})
        kinds[control, arms] += 1
        rural += arms == 3 and all(_limit(city, lane) == 80 and city.lanes["length"][lane] > 150 for lane in lanes)
    assert all(kinds[control, arms] for control in ("all stop", "minor stop", "none") for arms in (3, 4))
    assert min(kinds["lights", 3], kinds["lights", 4]) >= 4
    assert rural == 2


def test_city_bike_lanes_run_through_junctions_beside_right_turns(city):
    carla = pytest.importorskip("carla")
    carla_map = carla.Map("City", catalog.read(catalog.find("City")))
    crossed = set()
    for lane in np.flatnonzero((city.layout["type"] == LaneType.BIKING) & (city.lanes["junction"] >= 0)):
        road, _, lane_id, junction = city.lanes[lane].tolist()[:4]
        waypoint = carla_map.get_waypoint_xodr(road, lane_id, 1.0)
        for (beyond,) in (waypoint.previous(50.0), waypoint.next(50.0)):
            assert beyond.lane_type == carla.LaneType.Biking
            assert not beyond.is_junction
            assert beyond.transform.location.distance(waypoint.transform.location) == pytest.approx(50, abs=2)
        (approach,) = city.predecessors[city.layout["left"][lane]]
        if any(_turn(city, way) > 45 for way in city.successors[approach]):
            crossed.add(junction)
    assert len(crossed) == 3


def test_city_ramps_meet_the_highways_rightmost_lane_at_a_shallow_angle(city):
    ramps = collections.Counter()
    for way in city.driving_lanes[city.lanes["junction"][city.driving_lanes] >= 0]:
        (before,) = city.predecessors[way]
        (after,) = city.successors[way]
        for kind, highway, ramp in (("on", after, before), ("off", before, after)):
            if _limit(city, highway) == 90 and _limit(city, ramp) < 90 and abs(_turn(city, way)) < 20:
                assert city.layout["type"][city.layout["right"][highway]] == LaneType.SHOULDER
                assert city.lanes["length"][ramp] >= 120
                (through,) = set((city.predecessors if kind == "on" else city.successors)[highway]) - {way}
                assert city.lanes["length"][city.predecessors[through] + city.successors[through]].min() >= 250
                ramps[kind] += 1
    assert ramps == {"on": 3, "off": 3}


def test_no_city_sidewalk_lies_on_a_driving_lane(city):
    driving = city.pieces(Surface.DRIVING)
    grid = Grid(city.outlines(driving), reach=3.0, cell=8.0, ids=driving)
    points = city.points[city.lanes["surface"][city.lane_of_point] == Surface.SIDEWALK]
    for point, (first, end) in zip(points, grid.near(points["x"].copy(), points["y"].copy()), strict=True):
        pieces = grid.items[first:end]
        _, distance = city.project(pieces, point["x"], point["y"])
        assert np.all(distance > (city.points["width"][pieces] + point["width"]) / 2)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.slow
def test_real_map_has_carlas_geometry_shows_and_is_driven(name, real_map, tmp_path, capsys):
    import carla

    path = real_map(name)
    town = catalog.load(path)
    lanes = {tuple(lane)[:3]: i for i, lane in enumerate(town.lanes.tolist())}
    for waypoint in carla.Map(name, path.read_text()).generate_waypoints(7.0):
        line = town.centre_line(lanes[waypoint.road_id, waypoint.section_id, waypoint.lane_id])
        s = np.linspace(0, line["s"][-1], int(line["s"][-1] * 20) + 2)
        at = waypoint.transform.location
        gaps = [np.interp(s, line["s"], line[axis]) - getattr(at, axis) for axis in "xyz"]
        assert np.linalg.norm(gaps, axis=0).min() < 0.06

    maps.main(["show", str(path), "--png", str(tmp_path / "map.png"), "--json"])
    routes = json.loads(capsys.readouterr().out)["routes"]
    assert len(np.unique(np.asarray(Image.open(tmp_path / "map.png")).reshape(-1, 3)[::7], axis=0)) > 20
    assert routes["Straight"]
    for task in (task for task, count in routes.items() if count):
        assert support.expert_scores(task, path, 30)["success_rate"] == 1


def test_names_ignore_case_and_come_from_every_source(tmp_path, monkeypatch):
    folders = {"Mine": tmp_path / "maps", "Town99": tmp_path / "carla/CarlaUE4/Content/Carla/Maps/OpenDrive"}
    for name, folder in folders.items():
        folder.mkdir(parents=True)
        shutil.copy(catalog.find("Ring"), folder / f"{name}.xodr")
    monkeypatch.setenv("CARLA_RL_MAPS", f"{tmp_path / 'absent'}:{tmp_path / 'maps'}")
    monkeypatch.setenv("CARLA_ROOT", str(tmp_path / "carla"))
    assert [catalog.load(name).name for name in ("grid", "MINE", "town99")] == ["Grid", "Mine", "Town99"]
    with pytest.raises(CarlaRLError, match="Did you mean 'Roundabout'"):
        catalog.load("Roundabuot")


def test_a_map_is_compiled_once_and_again_if_the_cache_is_damaged(tmp_path, monkeypatch):
    pytest.importorskip("carla")
    import xodr

    path = xodr.write(tmp_path, xodr.road(length=271))
    compiled = []
    compile_to = town_cache.compile_to

    def counting_compile_to(*arguments):
        compiled.append(arguments)
        compile_to(*arguments)

    monkeypatch.setattr(town_cache, "compile_to", counting_compile_to)

    def load():
        town_cache.forget()
        return catalog.load(path)

    digest = load().digest
    assert load().digest == digest
    assert len(compiled) == 1
    next((home() / "towns").glob(f"{digest}*")).write_bytes(b"PK\x03\x04 torn")
    assert load().lanes["length"] == pytest.approx(271, abs=0.01)
    assert len(compiled) == 2


coordinate = st.floats(-300, 300)


@given(st.lists(st.tuples(coordinate, coordinate), min_size=1, max_size=30), st.floats(0, 2 * math.pi), st.floats(0, 1))
def test_grid_finds_every_shape_within_reach(centres, angle, fraction):
    corners = np.array(centres)[:, None] + [(-3, -1), (3, -1), (3, 1), (-3, 1)]
    grid = Grid(corners, reach=20, cell=8)

    def at(x, y):
        start, end = grid.near(np.array([x], float), np.array([y], float))[0]
        return grid.items[start:end]

    for shape, (x, y) in enumerate(corners[:, 2]):
        assert shape in at(x + 20 * fraction * math.cos(angle), y + 20 * fraction * math.sin(angle))
    assert len(at(400, 400)) == 0
