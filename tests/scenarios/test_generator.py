"""Generated routes are drivable, and their scenarios stand where they make sense."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import xodr

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog, town_cache
from carla_rl.roads.graph import SPACING
from carla_rl.roads.leaderboard.route_file import as_xml, read_routes
from carla_rl.roads.town import Signal
from carla_rl.scenarios import registry
from carla_rl.scenarios.generator import generate, types_in
from carla_rl.scenarios.program import compile_route
from carla_rl.scenarios.runtime.cues import Condition
from carla_rl.scenarios.waypoints import CannotPlace

ROUTES_OF_A_TYPE = 6
OBSTACLES = ("Accident", "ParkedObstacle", "ConstructionObstacle")
load = functools.cache(catalog.load)


@functools.cache
def routes_of(name):
    return [generate(load("City"), number, [name]) for number in range(ROUTES_OF_A_TYPE)]


def ours(*words):
    types = registry.scenario_types()
    return [name for name in types if types[name].family != "custom" and any(word in name for word in words)]


def value(program, name, key="value"):
    return float(program.spec.scenarios[0].parameters[name][key])


def trigger_of(program):
    return program.tables.scenarios["trigger"][0]


def junction_of(program):
    return next(junction for junction in program.junctions if junction.leave > trigger_of(program))


def stretch(array, start, end):
    return array[int(start / SPACING) : int(end / SPACING)]


def distances(path, points):
    """From each point of the path to the nearest of the others."""
    return np.hypot(path["x"][:, None] - points["x"], path["y"][:, None] - points["y"]).min(1)


def assert_same(one, other):
    np.testing.assert_array_equal(one.route.points, other.route.points)
    for table, other_table in zip(one.tables, other.tables, strict=True):
        np.testing.assert_array_equal(table, other_table)


def assert_drivable(program):
    route = program.route
    assert not program.skipped
    assert route.length > 95
    assert (stretch(route.corridor, 0, 10)["junction"] < 0).all()
    assert route.points["to_light"][0] > 10
    assert route.corridor["junction"][int(route.length / SPACING)] < 0
    cues = program.tables.cues
    assert cues["value"][cues["condition"] == Condition.PROGRESS].max() < route.length


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", dict(registry.scenario_types()))
    return registry.register_scenario


@functools.cache
def one_road():
    return town_cache.from_text(xodr.town(xodr.road()), "Own", "a test's map")


def test_city_has_every_type_and_consecutive_numbers_take_them_in_turn():
    types = types_in(load("City"))
    assert len(types) == 46
    programs = [generate(load("City"), 10**9 - 46 + step) for step in range(46)]
    assert sorted(program.placed[0].type for program in programs) == types
    chosen = ["ControlLoss", "Accident"]
    assert [generate(load("City"), number, chosen).placed[0].type for number in (4, 5)] == chosen


@pytest.mark.parametrize("name", ours(""))
def test_each_type_gets_different_drivable_routes(name):
    programs = routes_of(name)
    for program in programs:
        assert [placed.type for placed in program.placed] == [name]
        assert program.spec.scenarios[0].parameters.keys() == registry.scenario_types()[name].parameters.keys()
        assert program.route.length < 600
        assert_drivable(program)
    assert len({program.start for program in programs}) == ROUTES_OF_A_TYPE


@pytest.mark.parametrize("name", ["Grid", "Village", "Ring", "Roundabout"])
def test_the_other_towns_get_routes_of_their_types(name):
    types = types_in(load(name))
    assert "ControlLoss" in types
    assert "HighwayExit" not in types
    for number in range(len(types)):
        assert_drivable(generate(load(name), number))


@pytest.mark.parametrize(
    ("name", "has"), [("Town01", "AccidentTwoWays"), ("Town03", "ParkingExit"), ("Town04", "HighwayExit")]
)
@pytest.mark.slow
def test_carlas_towns_get_routes(real_map, name, has):
    town = catalog.load(str(real_map(name)))
    assert has in types_in(town)
    for number in range(100):
        assert_drivable(generate(town, number, count=2))


def test_a_number_gives_one_route_whatever_came_before():
    fresh = dataclasses.replace(load("Ring"))
    first = generate(fresh, 7, ["Accident", "StaticCutIn"], count=2, parked=0.5)
    types_in(load("Ring"))
    generate(load("Ring"), 3)
    assert_same(first, generate(load("Ring"), np.int64(7), ["Accident", "StaticCutIn"], count=2, parked=0.5))


def test_a_file_of_the_routes_gives_the_same_programs(tmp_path):
    city = load("City")
    programs = [generate(city, number, count=1 + number % 3, parked=0.3) for number in range(46)]
    (tmp_path / "routes.xml").write_text(as_xml([program.spec for program in programs]))
    for program, spec in zip(programs, read_routes(tmp_path / "routes.xml"), strict=True):
        assert (spec.id, spec.town, spec.weathers) == (program.spec.id, "City", program.spec.weathers)
        assert_same(program, compile_route(city, spec, parked=0.3))
    assert len({program.spec.weathers[0]["sun_altitude_angle"] for program in programs}) > 10


@pytest.mark.parametrize("name", ["City", "Grid"])
def test_scenarios_follow_one_another(name):
    later_types = set()
    for number in range(8):
        program = generate(load(name), number, count=5)
        assert len(program.placed) == len({placed.name for placed in program.placed}) == 5
        assert_drivable(program)
        rows = program.tables.scenarios
        for row, following in zip(rows[:-1], rows["trigger"][1:], strict=True):
            cues = program.tables.cues[row["cue_first"] :][: row["cue_count"]]
            assert max(row["trigger"] + 30, *cues["value"][cues["condition"] == Condition.PROGRESS]) < following
        later_types |= {placed.type for placed in program.placed[1:]}
    assert len(later_types) > 10


@pytest.mark.parametrize("name", ours(*OBSTACLES, "HazardAtSideLane", "OpensDoor"))
def test_an_obstacle_has_a_lane_to_pass_in(name):
    for program in routes_of(name):
        site = trigger_of(program) + value(program, "distance")
        corridor = stretch(program.route.corridor, site - 25, site + 40)
        is_left = program.spec.scenarios[0].parameters.get("direction") == {"value": "left"}
        passing_side = "right" if is_left else "left"
        assert (corridor["junction"] < 0).all()
        assert (np.abs(corridor[f"road_{passing_side}"]) > 4).all()
        assert ((np.abs(corridor[passing_side]) < 2.5) == name.endswith("TwoWays")).all()
        assert np.abs(stretch(program.route.points, site - 25, site + 40)["curvature"]).max() < 1 / 25


def test_both_directions_come_up():
    for name in ("Accident", "StaticCutIn", "OppositeVehicleRunningRedLight"):
        specs = [generate(load("City"), number, [name]).spec for number in range(16)]
        assert {"left", "right"} <= {spec.scenarios[0].parameters["direction"]["value"] for spec in specs}


@pytest.mark.parametrize("name", ours("Flow", "Merger", "JunctionLeft", "JunctionRight", "HighwayExit"))
def test_a_flow_comes_onto_the_route_and_has_gaps(name):
    for program in routes_of(name):
        route = stretch(program.route.points, trigger_of(program), program.route.length)
        source = program.tables.sources[0]
        path = program.tables.paths[: source["path_count"]]
        is_on_route = distances(path, route) < 1.2
        assert is_on_route.any()
        assert is_on_route.argmax() > 15
        assert source["max_gap"] / source["speed"] > 2.4


@pytest.mark.parametrize("name", ["SignalizedJunctionLeftTurn", "SignalizedJunctionRightTurn"])
def test_a_turn_at_lights_has_both_drawn_flows_and_the_leaderboards_default(name):
    speeds = [program.tables.sources[0]["speed"] for program in routes_of(name)]
    assert min(speeds) <= 16
    assert max(speeds) == 20


@pytest.mark.parametrize("name", ours("LeftTurn", "RightTurn", "Vanilla"))
def test_a_turn_goes_the_way_of_its_name_under_the_signal_of_its_name(name):
    for program in routes_of(name):
        junction = junction_of(program)
        assert abs(junction.turn) > math.radians(45)
        assert ("Left" if junction.turn > 0 else "Right") not in name
        assert (junction.light < 0) == ("NonSignalized" in name)
        if name.startswith("VanillaNon"):
            point = program.route.points[int((junction.enter - 8) / SPACING)]
            has_sign = point["to_light"] < 15 and load("City").stop_lines["kind"][point["light"]] == Signal.STOP_SIGN
            assert has_sign == name.endswith("Stopsign")


def test_the_ego_can_make_way_for_an_emergency_vehicle():
    for program in routes_of("YieldToEmergencyVehicle"):
        corridor = stretch(program.route.corridor, trigger_of(program), trigger_of(program) + 300)
        assert (corridor["right"] - corridor["left"] > 6).all()
        assert distances(program.tables.paths[:1], stretch(program.route.points, trigger_of(program), 1000)) > 100


def test_routes_have_ordinary_lane_changes_and_turns():
    programs = [generate(load("City"), number, ["ControlLoss"]) for number in range(40)]
    driven = [stretch(program.route.corridor, 0, program.route.length) for program in programs]
    assert 3 < sum(np.abs(corridor["centre"]).max() > 1 for corridor in driven) < 30
    assert any(abs(j.turn) > 1 and j.leave < program.route.length for program in programs for j in program.junctions)
    for program in routes_of("SequentialLaneChange"):
        centre = stretch(program.route.corridor, trigger_of(program), program.route.length)["centre"]
        assert (np.abs(np.diff(centre)) > 2).sum() >= 2


def test_a_road_with_dead_ends_gets_routes():
    town = one_road()
    assert {"AccidentTwoWays", "ControlLoss"} <= set(types_in(town))
    for number in range(20):
        assert_drivable(generate(town, number))


def test_a_users_type_is_placed_by_its_site(register):
    @register("FallenTree", site="two_way")
    def fallen_tree(scenario, distance=70.5, size="big"):
        tree = scenario.trigger.ahead(distance)
        scenario.place("static.prop.container", tree)
        scenario.end(scenario.passed(tree.ahead(50)))

    @register("Fussy", site="turn")
    def fussy(scenario):
        raise CannotPlace("it likes no junction")

    assert "FallenTree" in types_in(load("Roundabout"))
    assert "FallenTree" not in types_in(load("Ring"))
    assert "Fussy" not in types_in(load("Grid"))
    program = generate(load("Roundabout"), 0, ["FallenTree"])
    assert program.spec.scenarios[0].parameters == {"distance": {"value": "70.5"}, "size": {"value": "big"}}
    assert_drivable(program)


def test_a_users_mistakes_are_named(register):
    register("Lost", site="two_ways")(lambda scenario: None)
    register("Needy")(lambda scenario, height: None)
    with pytest.raises(CarlaRLError, match=r"Lost has an unknown site 'two_ways'\. Did you mean 'two_way'"):
        generate(load("Grid"), 0)
    with pytest.raises(CarlaRLError, match=r"Needy.*'height'\. Give that a default"):
        generate(load("Grid"), 0, ["Needy"])


@pytest.mark.parametrize(
    ("town", "arguments", "message"),
    [
        ("Grid", (0, ["Acident"]), "Did you mean 'Accident'"),
        ("Grid", (0, ["ControlLoss", "HighwayExit"]), "Grid has no place for HighwayExit, which needs a ramp"),
        ("Lot", (0,), "Lot has no place for any scenario"),
        ("Grid", (-1,), "number is -1"),
        ("Grid", (0, (), 0), "count of scenarios is 0"),
        ("City", (0, ["ParkingExit"], 2), "can only begin with ParkingExit"),
    ],
)
def test_what_cannot_be_generated_is_refused(town, arguments, message):
    with pytest.raises(CarlaRLError, match=message):
        generate(load(town), *arguments)


def test_more_scenarios_than_fit_are_refused():
    with pytest.raises(CarlaRLError, match=r"no route in Own with 4 scenarios.*Ask for fewer"):
        generate(one_road(), 0, ["ControlLoss"], count=4)
