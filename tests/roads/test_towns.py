"""The shipped towns, real maps, the catalog and the spatial index."""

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

from carla_rl import CarlaRLError, maps
from carla_rl.files import home
from carla_rl.roads import catalog, opendrive
from carla_rl.roads.grid import Grid
from carla_rl.roads.town import Town

SHIPPED = ["Grid", "Ring", "Roundabout", "Village"]
REAL = ["Town01", "Town02", "Town03", "Town05", "Town10HD", "e6mini-lht", "fabriksgatan_traffic_lights"]


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_town_is_what_its_source_compiles_to(name, tmp_path):
    pytest.importorskip("carla")
    catalog.compile_to(tmp_path / "fresh.npz", catalog.read(catalog.find(name)), name)
    fresh = Town.load(tmp_path / "fresh.npz", name)
    shipped = Town.load(catalog.shipped_folder() / f"{name}.npz", name)
    assert fresh.digest == shipped.digest
    assert np.array_equal(fresh.links, shipped.links)
    assert np.allclose(fresh.lanes["length"], shipped.lanes["length"], atol=0.01)
    assert len(fresh.stop_lines) == len(shipped.stop_lines)


def test_shipped_towns_are_what_the_script_builds():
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
    compile_to = catalog.compile_to

    def counting_compile_to(*arguments):
        compiled.append(arguments)
        compile_to(*arguments)

    monkeypatch.setattr(catalog, "compile_to", counting_compile_to)

    def load():
        catalog.from_text.cache_clear()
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
