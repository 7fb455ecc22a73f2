"""A user's own scenario type, in one file."""

import re
import shutil
from typing import Literal

import drives
import gymnasium as gym
import pytest
import support

import carla_rl
from carla_rl import maps
from carla_rl.roads import catalog
from carla_rl.scenarios.generator import generate
from carla_rl.scenarios.generator.placing import SITES
from carla_rl.scenarios.registry import scenario_types

pytestmark = pytest.mark.usefixtures("scenario_registry")

EXAMPLE = support.ROOT / "examples" / "lost_load.py"
MANUAL = (support.ROOT / "docs" / "scenarios.md").read_text()


@pytest.fixture
def plugin(tmp_path):
    """A copy, since a file is imported only once."""
    return shutil.copy(EXAMPLE, tmp_path)


def make(plugin, **options):
    return gym.make("CarlaRL/Drive-v1", obs="vector", mode="test", plugins=[str(plugin)], **options)


def test_the_example_is_a_hazard_on_generated_routes(plugin):
    env = make(plugin, drive={"types": ["LostLoad"], "background": False})
    assert support.drive(env, carla_rl.Expert(env), 0)[2][-1]["is_success"]
    (drive,) = drives.record(drives.careless, [0], ["LostLoad"], background=False, leaderboard="2.0")
    assert drive.first_hit().model == "static.prop.haybalelb"


def test_it_is_written_to_a_route_file_and_takes_its_parameters_from_there(plugin, tmp_path):
    routes = tmp_path / "lost.xml"
    maps.main(["routes", "City", "--plugin", plugin, "--types", "LostLoad", "--count", "1", "--out", str(routes)])
    routes.write_text(routes.read_text().replace('walking_speed value="1.5"', 'walking_speed value="2.25"'))
    env = make(plugin, routes_file=routes)
    env.reset(seed=0)
    program = env.unwrapped.core.state.route_set.programs[0]
    assert [each.type for each in program.placed] == ["LostLoad"]
    assert program.tables.sources["speed"].tolist() == [2.25, 0]


@pytest.mark.slow
def test_it_reaches_the_processes_that_train_and_evaluate(plugin, tmp_path):
    run = tmp_path / "run"
    task = support.settings(task__plugins=plugin, task__drive__types="LostLoad", task__max_steps=100)
    support.command("train", *support.TINY, "--task", "Drive", "--algo", "dsac", *task, "--steps", 1000, "--out", run)
    assert "--trust-code" in support.command("evaluate", run, status=2).stderr
    assert list(support.scores(run, "--episodes", 2, "--trust-code")["by_scenario"]) == ["LostLoad"]


def write(tmp_path, body, head='@carla_rl.register_scenario("Mine")\ndef mine(scenario):'):
    """The head is on lines 2 and 3, and the body on line 4."""
    path = tmp_path / "mine.py"
    path.write_text(f"import carla_rl\n{head}\n    {body}\n    scenario.end(scenario.wait(5))\n")
    return path


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("scenario.plaec('car', scenario.trigger)", "no attribute 'plaec'"),
        ("scenario.place('walkr', scenario.trigger)", "Did you mean 'walker'?"),
        ("scenario.place('car', 30)", "30 in place of a waypoint or a pose"),
        ("scenario.mover('car', scenario.trigger, 5)", "the type Waypoint in place of a path"),
        ("scenario.wait(5, after=scenario.place('car', scenario.trigger))", "the type Actor in place of a cue"),
        ("scenario.driven(5, scenario.started)", "the type Cue in place of an actor"),
        ("scenario.wait('5')", "'5' in place of a number"),
        ("scenario.wait(float('nan'))", "nan where a finite number is needed"),
        ("scenario.hold_lights(None, {'ego': 'gren'})", "Did you mean 'green'?"),
        ("scenario.background(clear_ahaed=30)", "clear_ahaed"),
        ("[scenario.wait(1) for _ in range(40)]", "may have 32 cues"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, body, message):
    path = write(tmp_path, body)
    with pytest.raises(carla_rl.CarlaRLError, match=re.escape(message)) as caught:
        make(path, drive={"types": ["Mine"]}).reset(seed=0)
    assert str(caught.value).endswith(f"({path}, line 4).")


@pytest.mark.parametrize(
    ("head", "body", "message"),
    [
        ("@carla_rl.register_scenario\ndef mine(scenario):", "pass", r"name the type.*line 2"),
        ("@carla_rl.register_scenario('Mine')\ndef mine():", "pass", r"takes no argument.*line [23]"),
        ("@carla_rl.register_scenario('Mine')\ndef mine(scenario, a: list = ()):", "pass", r"parameter 'a'.*line [23]"),
        ("@carla_rl.register_scenario('Mine')\ndef mine(scenario):", "return", r"never says when it ends.*line 2"),
        ("@carla_rl.register_scenario('Mine')\ndef mine(scenario, a):", "pass", r"'a'. Give that a default"),
        ("@carla_rl.register_scenario('Mine', site='rood')\ndef mine(scenario):", "pass", r"Did you mean 'road'"),
        ("@carla_rl.register_scenario('Mine')\ndef mine(scenario):", "scenario.skip('it is wet')", r"since it is wet"),
    ],
)
def test_a_type_that_cannot_work_is_refused(tmp_path, head, body, message):
    with pytest.raises(carla_rl.CarlaRLError, match=message):
        make(write(tmp_path, body, head), drive={"types": ["Mine"]}).reset(seed=0)


def test_parameters_of_every_kind_come_through_a_route_as_they_were():
    seen = []

    @carla_rl.register_scenario("Mine")
    def mine(scenario, a=1.5, b: int = 2, c=True, d="x", e: Literal["y", "z"] = "z", f=(1.0, 2.0), g=(1.0, 2.0, 3.0)):
        seen.append((a, b, c, d, e, f, g))
        scenario.end(scenario.started)

    generate(catalog.load("City"), 0, ["Mine"])
    assert repr(seen[-1]) == repr(mine.__defaults__)


def test_a_type_can_be_put_at_every_site():
    for site in SITES.keys() - {"two_way_cyclists"}:  # that one is for HazardAtSideLaneTwoWays
        carla_rl.register_scenario("Mine", site=site)(lambda scenario: scenario.end(scenario.wait(5)))
        assert [each.type for each in generate(catalog.load("City"), 0, ["Mine"]).placed] == ["Mine"]
        assert f"`{site}`" in MANUAL or f"`{site.removeprefix('un')}`" in MANUAL


def test_the_manual_has_the_example_and_every_type_with_its_parameters():
    assert EXAMPLE.read_text() in MANUAL
    for name, scenario_type in scenario_types().items():
        (section,) = [each for each in MANUAL.split("\n## ")[1:7] if f"`{name}`" in each]
        assert all(f"`{each}`" in section for each in scenario_type.parameters), name
