"""`train --routes`, and what can be done with such a run."""

import json

import pytest
from in_process import output_of, scores
from support import TINY, settings

from carla_rl import CarlaRLError, train
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import as_xml
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.metrics import read_rows
from carla_rl.scenarios.generator import generate
from carla_rl.settings import read_toml

TYPES = ["ControlLoss", "ControlLoss", "HardBreakRoute", "DynamicObjectCrossing"]
SHORT = settings(task__max_steps=30)


@pytest.fixture
def routes(tmp_path):
    path = tmp_path / "routes.xml"
    path.write_text(as_xml([generate(catalog.load("Grid"), n, [name]).spec for n, name in enumerate(TYPES)]))
    return path


def config_of(tmp_path, *arguments):
    path = tmp_path / "printed.toml"
    path.write_text(output_of(train, *arguments, "--print-config"))
    return read_toml(path, "config file")


def test_routes_bring_the_task_drive_and_their_towns(routes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = config_of(tmp_path, "--routes", routes.name, "--route-ids", "0-2", "--obs", "vector")
    task = config["task"]
    assert (task["name"], task["towns"], task["obs"], config["algo"]) == ("Drive", ["Grid"], "vector", "ppo")
    assert (task["drive"]["routes_file"], task["drive"]["route_ids"]) == (str(routes), "0-2")
    assert config_of(tmp_path, "--config", "printed.toml", "--routes", routes)["task"]["drive"]["route_ids"] == ""
    assert config_of(tmp_path, "--routes", routes, "--algo", "dsac")["agent"]["n_step"] == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "Town"], "takes no route file. Use Drive"),
        (["--env", "Pendulum-v1"], "needs a driving task"),
        (["--route-ids", "7"], "7"),
    ],
)
def test_flags_that_do_not_go_with_routes(flags, message, routes):
    with pytest.raises(CarlaRLError, match=message):
        output_of(train, "--routes", routes, *flags, "--print-config")
    with pytest.raises(CarlaRLError, match="--route-ids needs --routes"):
        output_of(train, "--task", "Drive", "--route-ids", "1", "--print-config")


def test_a_run_resumes_after_its_routes_have_moved_and_is_evaluated_without_them(routes, tmp_path):
    run = tmp_path / "run"
    flags = [*TINY[2:], *SHORT, "--algo", "dsac", "--serial", "--routes", routes, "--route-ids", "0-2"]
    output_of(train, *flags, "--steps", 400, "--out", run)
    output_of(train, "--resume", run, "--steps", 500)
    assert scores(run, "--episodes", 1, "--leaderboard", "off")["town"] == "Grid"

    moved = routes.rename(tmp_path / "moved.xml")
    elsewhere = scores(run, "--episodes", 2, "--leaderboard", "off")
    assert (elsewhere["town"], elsewhere["routes"]) == ("City", 2)
    assert "which is not on this machine, so it drives generated routes" in elsewhere["warnings"][0]
    assert scores(run, "--routes", moved, "--leaderboard", "off")["routes"] == len(TYPES)

    output_of(train, "--resume", run, "--routes", moved, "--steps", 600)
    drive = read_toml(run / "config.toml", "config file")["task"]["drive"]
    assert (drive["routes_file"], drive["route_ids"]) == (str(moved), "0-2")
    assert json.loads((run / "run.json").read_text())["steps"] >= 600
    evaluations = read_rows(run / "evals.jsonl")
    assert [set(each["by_scenario"]) for each in evaluations] == [{"ControlLoss", "HardBreakRoute"}] * 3
    (episode,) = EpisodeArchive(max(run.glob("episodes/step-*.zip"))).episodes([1])
    assert len(episode.critic["q"]) == len(episode.rewards)
