"""Reading and writing the Leaderboard's route files."""

import dataclasses
import json

import numpy as np
import pytest

from carla_rl import CarlaRLError
from carla_rl.roads.leaderboard.route_file import DEFAULT_WEATHER, ScenarioSpec, as_xml, read_routes, town_name

pytestmark = pytest.mark.filterwarnings("error")

WAYPOINTS = '<waypoints><position x="1" y="2" z="0"/><position x="30.5" y="-2" z="1e-1"/></waypoints>'
TRIGGER = '<trigger_point x="5" y="2" z="0" yaw="-450"/>'
FULL = f"""<?xml version="1.0" encoding="UTF-8"?>
<routes>
  <!-- Children come in any order. -->
  <route id="7" town="City" road_id="3">
    <scenarios>
      <scenario name="Café_1" type="AccidentTwoWays">
        <distance value=" 40 "/>
        {TRIGGER}
        <frequency from="30" to="90"/>
      </scenario>
      <scenario type="Unheard">{TRIGGER}</scenario>
    </scenarios>
    <weathers>
      <weather route_percentage="100" precipitation="80"/>
      <weather route_percentage="0" sun_altitude_angle="-5"/>
    </weathers>
    {WAYPOINTS}
  </route>
  <route id="8" town="Town10HD_Opt">{WAYPOINTS}<scenarios/></route>
</routes>
"""
OLD = """<routes>
  <route id="0" town="Town01">
    <weather id="Wet" wetness="60"/>
    <waypoint x="1" y="2" z="0" pitch="0" roll="0" yaw="90"/>
    <waypoint x="1" y="50" z="0" pitch="0" roll="0" yaw="90"/>
  </route>
</routes>
"""


def route(body=WAYPOINTS, route_id="7", town="City"):
    return f'<route id="{route_id}" town="{town}">{body}</route>'


def routes(*elements):
    return f"<routes>{''.join(elements)}</routes>"


def with_scenario(body, attributes='name="First" type="Accident"'):
    return route(f"{WAYPOINTS}<scenarios><scenario {attributes}>{body}</scenario></scenarios>")


def events(kind, *xs):
    transforms = [{"transform": {"x": x, "y": "9", "z": 0, "yaw": "90", "pitch": "0"}} for x in xs]
    return {"scenario_type": kind, "available_event_configurations": transforms}


def scenario_json(**towns):
    return json.dumps({"available_scenarios": [towns]})


def content(specs):
    return [{**dataclasses.asdict(spec), "keypoints": spec.keypoints.tolist(), "source": ""} for spec in specs]


@pytest.fixture
def write(tmp_path):
    def write_file(data, name="routes.xml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    return write_file


def test_a_file_gives_keypoints_scenarios_and_weathers(write):
    first, second = read_routes(write(FULL))
    assert (first.id, first.town, first.source, first.optional_scenarios) == ("7", "City", "routes.xml", False)
    assert first.keypoints.tolist() == [[1, 2, 0], [30.5, -2, 0.1]]
    parameters = {"distance": {"value": "40"}, "frequency": {"from": "30", "to": "90"}}
    assert first.scenarios == (
        ScenarioSpec("Café_1", "AccidentTwoWays", (5, 2, 0, -450), parameters),
        ScenarioSpec("Unheard_2", "Unheard", (5, 2, 0, -450)),
    )
    assert first.weathers == (
        {**DEFAULT_WEATHER, "route_percentage": 0, "sun_altitude_angle": -5},
        {**DEFAULT_WEATHER, "route_percentage": 100, "precipitation": 80},
    )
    assert (second.scenarios, second.weathers) == ((), ())


def test_a_misspelt_weather_of_the_published_files_is_read(write):
    weathers = '<weathers><weathis route_percentage="0" wetness="9"/></weathers>'
    assert read_routes(write(route(WAYPOINTS + weathers)))[0].weathers[0]["wetness"] == 9


@pytest.mark.parametrize(
    ("written", "name"),
    [("town10hd_opt", "Town10HD"), ("Carla/Maps/Town03", "Town03"), ("Mine_Opt", "Mine_Opt"), ("a/b.xodr", "a/b.xodr")],
)
def test_a_town_is_named_as_the_catalog_names_it(write, written, name):
    assert town_name(read_routes(write(route(town=written)))[0]) == name


SAVED = {
    "windows": FULL.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": FULL.replace("\n", "\r").encode(),
    "utf-16 that declares utf-8": FULL.encode("utf-16"),
    "latin-1": FULL.replace("UTF-8", "ISO-8859-1").encode("latin-1"),
    "pasted": f"\n\n  {FULL}\n \n".encode(),
    "namespace": FULL.replace("<routes>", '<routes xmlns="urn:routes">').encode(),
    "single quotes": FULL.replace('"', "'").encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_same_routes(write, data):
    assert content(read_routes(write(data, "my routes (2)/é.XML"))) == content(read_routes(write(FULL)))


def test_written_routes_are_read_back_whole(write):
    write(scenario_json(Town01=[events("Scenario1", 1)]), "scenarios.json")
    specs = read_routes(write(FULL)) + read_routes(write(OLD))
    specs[0] = dataclasses.replace(specs[0], id='<"&>', keypoints=np.random.default_rng(0).normal(size=(3, 3)))
    assert content(read_routes(write(as_xml(specs)))) == content(specs)


def test_old_routes_get_their_towns_scenarios_with_the_highest_number_first(write):
    towns = {"Town01": [events("Scenario1", 1, "2.5"), events("Scenario10", 3)], "Town02": [events("Scenario3", 4)]}
    write(scenario_json(**towns), "scenarios.json")
    write('{"_checkpoint": {}}', "results.json")
    (spec,) = read_routes(write(OLD))
    assert spec.keypoints.tolist() == [[1, 2, 0], [1, 50, 0]]
    assert spec.weathers == ({**DEFAULT_WEATHER, "route_percentage": 0, "wetness": 60},)
    assert spec.optional_scenarios
    assert spec.scenarios == (
        ScenarioSpec("Scenario10_1", "OppositeVehicleTakingPriority", (3, 9, 0, 90)),
        ScenarioSpec("Scenario1_1", "ControlLoss", (1, 9, 0, 90)),
        ScenarioSpec("Scenario1_2", "ControlLoss", (2.5, 9, 0, 90)),
    )


def test_several_scenario_files_need_a_choice(write):
    write(scenario_json(Town01=[events("Scenario1", 1)]), "a.json")
    chosen = write(scenario_json(Town01=[events("Scenario3", 1)]), "b.json")
    with pytest.raises(CarlaRLError, match=r"several scenario files: a\.json, b\.json"):
        read_routes(write(OLD))
    assert read_routes(write(OLD), scenarios_json=chosen)[0].scenarios[0].type == "DynamicObjectCrossing"


def test_an_old_route_with_scenarios_of_its_own_gets_no_others(write):
    write(scenario_json(Town01=[events("Scenario1", 1)]), "scenarios.json")
    own = f'<scenarios><scenario type="Accident">{TRIGGER}</scenario></scenarios></route>'
    (spec,) = read_routes(write(OLD.replace("</route>", own)))
    assert [scenario.type for scenario in spec.scenarios] == ["Accident"]
    assert not spec.optional_scenarios


def test_scenarios_that_are_missing_or_unused_are_told_of(write):
    with pytest.warns(UserWarning, match="has no scenarios: Leaderboard 1.0 keeps them in a JSON file"):
        read_routes(write(OLD))
    other_town = write(scenario_json(Town02=[events("Scenario1", 1)]), "scenarios.json")
    with pytest.warns(UserWarning, match="no scenarios in Town01"):
        read_routes(write(OLD))
    with pytest.warns(UserWarning, match="scenarios.json is not used"):
        read_routes(write(FULL), scenarios_json=other_town)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"available_scenarios": [', "not complete JSON"),
        ("", "it is empty"),
        ("{}", "'available_scenarios' is missing"),
        ('{"available_scenarios": [3]}', "must be a list of objects"),
        (scenario_json(Town01=[{"scenario_type": "Scenario1"}]), "'available_event_configurations' is missing"),
        (scenario_json(Town01=[events("Scenario1", 1, "1,5")]), 'event 2 of Scenario1 in Town01 has x="1,5"'),
    ],
)
def test_a_broken_scenario_file_is_refused(write, text, cause):
    with pytest.raises(CarlaRLError, match=rf"scenario file .*broken\.json: .*{cause}"):
        read_routes(write(OLD), scenarios_json=write(text, "broken.json"))


def test_a_folder_is_read_at_any_depth_and_through_links_but_without_hidden_files(write, tmp_path):
    for name in ("set/b.xml", "set/a/deep/c.XML", "elsewhere/d.xml"):
        write(routes(route()), name)
    for name in ("set/._b.xml", "set/.checkpoints/b.xml", "set/notes.txt"):
        write(b"\0\5", name)
    (tmp_path / "set/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    assert [spec.source for spec in read_routes(tmp_path / "set")] == ["a/deep/c.XML", "b.xml", "linked/d.xml"]


def test_a_folder_leaves_out_a_route_without_keypoints_and_says_so(write, tmp_path):
    write(routes(route("<waypoints/>", "bare")), "a.xml")
    with pytest.warns(UserWarning, match="left out route bare"), pytest.raises(CarlaRLError, match="no route in"):
        read_routes(tmp_path)
    write(routes(route()), "b.xml")
    with pytest.warns(UserWarning, match="left out route bare"):
        assert [spec.id for spec in read_routes(tmp_path)] == ["7"]


@pytest.mark.parametrize(
    ("ids", "selected"),
    [("9", "9"), ("3, 0", "0 3"), ("0-3", "0 9 3"), ("a-b", "a-b"), ("3 - a-b,3", "3 a-b")],
)
def test_ids_select_routes_in_the_order_of_the_file(write, ids, selected):
    path = write(routes(*(route(route_id=each) for each in ("0", "9", "3", "a-b"))))
    assert [spec.id for spec in read_routes(path, ids)] == selected.split()


def test_a_range_in_a_folder_follows_the_numbers_and_not_the_file_names(write, tmp_path):
    for number in (1, 2, 3, 10):
        write(route(route_id=f"r{number}"), f"{number}.xml")
    assert [spec.id for spec in read_routes(tmp_path, "r1-r3")] == ["r1", "r2", "r3"]


@pytest.mark.parametrize("ids", ["9", "8-7", "7-9", "7,,8", ""])
def test_unknown_ids_are_refused_with_the_known_ones(write, ids):
    with pytest.raises(CarlaRLError, match=r"neither the id of a route .* Choose from 7, 8,"):
        read_routes(write(FULL), ids)


@pytest.mark.parametrize(
    ("element", "cause"),
    [
        (route(town=" "), "it has no 'town'"),
        (route(""), "it has no keypoints"),
        (route('<waypoints><position x="1" y="2" z="0"/></waypoints>'), "fewer than two keypoints"),
        (route(WAYPOINTS.replace(' z="1e-1"', "")), "keypoint 2 has no 'z'"),
        (route(WAYPOINTS.replace("30.5", "30,5")), 'keypoint 2 has x="30,5"'),
        (route(WAYPOINTS.replace("30.5", "nan")), 'keypoint 2 has x="nan"'),
        (route(WAYPOINTS.replace("position", "point")), "its <waypoints> holds a <point>"),
        (route(f'{WAYPOINTS}<waypoint x="1" y="2" z="0"/>'), "both <waypoints> and a <waypoint>"),
        (route(f"{WAYPOINTS}<scenarios><hazard/></scenarios>"), "its <scenarios> holds a <hazard>"),
        (route(f'{WAYPOINTS}<weathers><weather wetness="1"/></weathers>'), "a weather has no 'route_percentage'"),
        (route(f'{WAYPOINTS}<weather wetness="wet"/>'), 'a weather has wetness="wet"'),
        (with_scenario(TRIGGER, 'name="First"'), "scenario First has no 'type'"),
        (with_scenario(""), "scenario First has no trigger"),
        (with_scenario(TRIGGER.replace(' yaw="-450"', "")), "the trigger point of scenario First has no 'yaw'"),
        (route(WAYPOINTS.replace("</waypoints>", "")), "not complete XML \\(mismatched tag, at line 1\\)"),
    ],
)
def test_a_broken_route_is_refused_with_its_id_and_the_cause(write, element, cause):
    with pytest.raises(CarlaRLError, match=rf"cannot read route 7 of .*routes\.xml: .*{cause}"):
        read_routes(write(routes(route(route_id="6"), element)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        ("<OpenDRIVE/>", "has no <route> in its <OpenDRIVE>"),
        (routes(route(), route(route_id="")), "route number 2 of .*: it has no 'id'"),
        ("\n\n" + FULL[: FULL.index("<weathers>")], "route 7 of .*: it is not complete XML .* at line 15"),
        (FULL + FULL, "cannot read the route file .* at line 21"),
        ("x,y,z\n1,2,0\n", "cannot read the route file .*: it is not complete XML"),
    ],
    ids=["empty", "another format", "no id", "cut short", "two files in one", "table"],
)
def test_a_broken_file_is_refused_with_the_cause(write, text, cause):
    with pytest.raises(CarlaRLError, match=cause):
        read_routes(write(text))


def test_a_path_without_routes_is_refused(write, tmp_path):
    with pytest.raises(CarlaRLError, match=r"missing\.xml: No such file"):
        read_routes(tmp_path / "missing.xml")
    with pytest.raises(CarlaRLError, match="is an archive"):
        read_routes(write(b"\x1f\x8b", "routes.tar.gz"))
    with pytest.raises(CarlaRLError, match="has no route files"):
        read_routes(tmp_path)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (routes(route(), '<Route id="8"/>'), "ignored <Route>"),
        (routes(route(), route()), "2 routes in .* have the id 7"),
        (route(f"{WAYPOINTS}<scenario/>"), "ignored <scenario> in route 7"),
        (route(f'{WAYPOINTS}<weather rain="1"/>'), "ignored 'rain'"),
        (route(f'{WAYPOINTS}<weather id="WetNoon"/>'), "ignored the weather 'WetNoon'"),
        (with_scenario(TRIGGER * 2), "scenario First in route 7 .* several trigger points"),
        (with_scenario(TRIGGER + '<distance value="1"/>' * 2), "scenario First in route 7 .* several <distance>"),
    ],
    ids=lambda value: value[:20],
)
def test_nothing_is_ignored_in_silence(write, text, warning):
    with pytest.warns(UserWarning, match=warning):
        assert read_routes(write(text))[0].id == "7"
