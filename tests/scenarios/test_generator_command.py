"""`maps routes` writes generated routes, and `maps show` lists a town's scenario types."""

import json

import pytest
import xodr

from carla_rl import maps
from carla_rl.env.tasks.drive.sources import GENERATED
from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import read_routes, town_name
from carla_rl.scenarios.program import compile_route


def write(path, *arguments):
    maps.main(["routes", *map(str, arguments), "--out", str(path)])
    return read_routes(path)


def test_it_writes_training_routes_of_the_chosen_types(tmp_path, capsys):
    flags = ["Grid", "--count", 4, "--types", "ControlLoss, PedestrianCrossing", "--scenarios", 2]
    specs = write(tmp_path / "new" / "routes.xml", *flags)
    assert [len(spec.scenarios) for spec in specs] == [2] * 4
    assert {each.type for spec in specs for each in spec.scenarios} == {"ControlLoss", "PedestrianCrossing"}
    assert all(int(spec.id) in GENERATED["train"] for spec in specs)
    assert not capsys.readouterr().err

    write(tmp_path / "again.xml", *flags)
    assert (tmp_path / "again.xml").read_text() == (tmp_path / "new" / "routes.xml").read_text()
    others = write(tmp_path / "other.xml", *flags, "--seed", maps.MAX_SEED)
    assert all(int(spec.id) in GENERATED["train"] for spec in others)
    assert not {spec.keypoints.tobytes() for spec in specs} & {spec.keypoints.tobytes() for spec in others}


def test_it_names_the_types_that_the_leaderboard_lacks(tmp_path, capsys):
    write(tmp_path / "routes.xml", "Grid", "--count", 2, "--types", "T_Junction,ControlLoss")
    assert "Bench2Drive's evaluator and carla_rl know T_Junction." in capsys.readouterr().err


def test_the_routes_of_a_file_find_their_town_again(tmp_path):
    (spec,) = write(tmp_path / "routes.xml", xodr.write(tmp_path, xodr.road()), "--count", 1)
    assert len(compile_route(catalog.load(town_name(spec)), spec).placed) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--types", ","], "must name a type"), (["--count", 0], "from 1 to"), (["--types", "HighwayExit"], "no place")],
)
def test_a_refusal_writes_nothing(tmp_path, flags, message):
    with pytest.raises(CarlaRLError, match=message):
        write(tmp_path / "routes.xml", "Grid", *flags)
    assert not list(tmp_path.iterdir())


def test_show_lists_the_types_for_drive(capsys):
    maps.main(["show", "Ring", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert "Accident" in facts["scenario_types"]
    assert "Drive" not in facts["routes"]
    maps.main(["show", "Ring"])
    assert f"scenario types for Drive: {len(facts['scenario_types'])}\n" in capsys.readouterr().out
