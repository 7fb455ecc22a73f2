"""`evaluate` on routes with scenarios: from files, and generated."""

import csv
import dataclasses
import json
import os
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
import support
from in_process import output_of, scores

import carla_rl
from carla_rl import CarlaRLError, evaluate
from carla_rl.evaluation.routes import dispatcher, suite, workers
from carla_rl.evaluation.routes.plan import Planned
from carla_rl.files import lock
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import ScenarioSpec, as_xml
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.scenarios.generator import generate, types_in
from carla_rl.training.runtime import resources

ROUTES = [  # by id: the town and the scenario type
    ("City", "DynamicObjectCrossing"),
    ("Grid", "HardBreakRoute"),
    ("City", "PriorityAtJunction"),
    ("City", "DynamicObjectCrossing"),
    ("City", "OppositeVehicleRunningRedLight"),
]
EMPTY_ROAD = ["--set", "task.drive.background=false"]
CUT_SHORT = ["--leaderboard", "off", "--set", "task.max_steps=60"]


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """Starting a worker takes seconds."""
    monkeypatch.setattr(resources, "cores", lambda: 1)


@pytest.fixture(scope="module")
def specs():
    found = [generate(catalog.load(town), number, [name]).spec for number, (town, name) in enumerate(ROUTES)]
    unknown = ScenarioSpec("Ufo_1", "Ufo", found[2].scenarios[0].trigger)
    found[2] = dataclasses.replace(found[2], scenarios=(*found[2].scenarios, unknown))
    return found


@pytest.fixture(scope="module")
def routes(specs, tmp_path_factory):
    path = tmp_path_factory.mktemp("routes") / "routes.xml"
    path.write_text(as_xml(specs))
    return path


@pytest.fixture(scope="module")
def finished(routes, tmp_path_factory):
    """The folder of an evaluation in this process, and what it printed."""
    out = tmp_path_factory.mktemp("evaluation")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resources, "cores", lambda: 1)
        return out, output_of(evaluate, *arguments(routes, out))


def arguments(routes, out):
    return ["heedless", "--routes", str(routes), "--repetitions", "2", "--out", str(out), *EMPTY_ROAD]


def rows_in(out):
    with (out / "episodes.csv").open() as file:
        return list(csv.DictReader(file))


def read(out, name):
    return json.loads((out / name).read_text())


def archive_in(out):
    (path,) = (out / "episodes").glob("*.zip")
    return EpisodeArchive(path)


def test_every_route_is_driven_in_its_own_town_and_reported_by_type(finished):
    out, printed = finished
    result = read(out, "scores.json")
    rows = rows_in(out)
    driven = [(row["route_id"], row["repetition"], row["town"], row["scenario_type"]) for row in rows]
    assert driven == [(str(n), str(repetition), *route) for n, route in enumerate(ROUTES) for repetition in (0, 1)]
    assert (result["task"], result["leaderboard"], result["routes"], result["episodes"]) == ("Drive", "2.1", 5, 10)
    assert 0 < result["success_rate"] < 1
    assert set(result["by_scenario"]) == {name for _, name in ROUTES}
    for name, group in result["by_scenario"].items():
        own = [int(row["success"]) for row in rows if row["scenario_type"] == name]
        assert group == {"episodes": len(own), "success_rate": np.mean(own)}
    assert {name: group["episodes"] for name, group in result["abilities"].items()} == {
        "Emergency_Brake": 8,
        "Traffic_Signs": 2,
    }
    assert result["ability_mean"] is None
    skipped = {"route": "2", "source": "routes.xml", "name": "Ufo_1", "type": "Ufo", "reason": "its type is unknown"}
    assert (result["skipped_scenarios"], result["skipped"]) == (1, [skipped])

    assert "Ufo_1 (Ufo) on route 2 of routes.xml: its type is unknown" in printed
    assert "on the built-in simulator" in printed
    rates = [float(line.split()[-1][:-1]) for line in printed.splitlines() if line.split()[0] in result["by_scenario"]]
    assert rates == sorted(100 * group["success_rate"] for group in result["by_scenario"].values())


def test_results_json_agrees_with_the_rows_and_the_events(finished):
    out, _ = finished
    results = read(out, "results.json")
    checkpoint = results["_checkpoint"]
    assert (results["simulator"], results["entry_status"]) == ("carla_rl builtin", "Finished")
    assert checkpoint["progress"] == [10, 10]
    score = read(out, "scores.json")["driving_score"]
    assert float(results["values"][0]) == pytest.approx(score, abs=1e-5)
    assert len(results["labels"]) == len(results["values"]) == 15
    collisions = []
    for row, record in zip(rows_in(out), checkpoint["records"], strict=True):
        assert record["route_id"] == f"RouteScenario_{row['route_id']}_rep{row['repetition']}"
        own = record["scores"]
        assert own["score_composed"] == pytest.approx(float(row["driving_score"]), abs=1e-5)
        assert own["score_composed"] == pytest.approx(own["score_route"] * own["score_penalty"], abs=1e-3)
        for key, column in [("collisions_pedestrian", "walker"), ("collisions_vehicle", "vehicle")]:
            assert len(record["infractions"][key]) == int(row[f"leaderboard_{column}"])
        collisions += record["infractions"]["collisions_pedestrian"]
    assert collisions
    assert all(text.startswith("Agent collided against object with type=walker.") for text in collisions)


def test_a_stored_drive_is_that_of_a_single_environment_with_its_seed(finished, routes):
    archive = archive_in(finished[0])
    episode, repeated = archive.episodes([6, 7])
    log = episode.route_log
    assert (log.id, log.number, log.source) == ("3", 3, "routes.xml")
    assert log.seed != repeated.route_log.seed

    rules = {"leaderboard": "2.1", "background": False}
    env = gym.make("CarlaRL/Drive-v1", routes_file=routes, drive=rules, mode="test", warn=False)
    env.reset(seed=log.seed, options={"route": 3})
    core = env.unwrapped.core
    driver = carla_rl.env.expert.TrafficBlindExpert(env)
    phases = [core.scenarios.engine.phases[0, 0]]
    counts = [0]
    while not core.state.ending[0]:
        env.step(driver())
        phases.append(core.scenarios.engine.phases[0, 0])
        counts.append(core.state.criteria["counts"][0].sum())
    assert len(episode.rewards) == len(phases)
    assert episode.states.scene.ego["x"][-1] == pytest.approx(core.state.scene.ego["x"][0], abs=1e-3)

    steps = {event.kind: event.step for event in log.events}
    assert (steps["trigger"], steps["scenario_end"]) == (phases.index(2), phases.index(3))
    offences = [event.step for event in log.events if event.is_infraction and event.kind != "contact"]
    assert offences
    assert offences == np.repeat(np.arange(len(counts)), np.diff(counts, prepend=0)).tolist()

    stored = episode.states.route_set
    size = len(stored.points)
    assert stored.limits.max() < core.task.target_speed
    assert stored.limits == pytest.approx(core.route_set.limits[:size], abs=1e-3)
    assert stored.targets == pytest.approx(core.route_set.targets[:size], abs=0.05)
    for field in stored.corridor.dtype.names:
        assert stored.corridor[field] == pytest.approx(core.route_set.corridor[field][:size], abs=1e-3, nan_ok=True)


@pytest.mark.parametrize("driver", ["heedless", "random"])
def test_a_drive_does_not_depend_on_the_others_or_on_the_batch(driver, routes, tmp_path, monkeypatch):
    def drives(ids, worlds, *more):
        monkeypatch.setattr(workers, "MAX_WORLDS", worlds)
        table = tmp_path / "episodes.csv"
        scores(driver, "--routes", routes, "--route-ids", ids, *CUT_SHORT, "--csv", table, *more)
        return {row["route_id"]: (row["return"], row["seconds"], row["metres"]) for row in rows_in(tmp_path)}

    together = drives("0,2-4", 12)
    assert drives("0,2-4", 2) == together
    assert drives("3", 1) == {"3": together["3"]}
    assert drives("3", 1, "--seed", 1) != {"3": together["3"]}


def test_a_killed_evaluation_goes_on_where_it_stopped(finished, routes, tmp_path, capsys):
    program = (
        "from carla_rl import cli, evaluate; from carla_rl.evaluation.routes import suite, workers;"
        "from carla_rl.training.runtime import resources; resources.cores = lambda: 2;"
        "suite.METRES_FOR_A_WORKER = workers.MAX_WORLDS = 1; cli.run(evaluate.main)"
    )
    process = subprocess.Popen([sys.executable, "-c", program, *arguments(routes, tmp_path)], stderr=subprocess.PIPE)
    try:
        support.wait_for(lambda: list(tmp_path.glob("drives/[0-9]*.json")) or process.poll() is not None)
        children = psutil.Process(process.pid).children()
    finally:
        process.kill()
    assert b"with 2 workers" in process.communicate(timeout=support.PATIENCE)[1]
    assert len(children) == 2
    support.wait_for(lambda: all(support.is_gone(child.pid) for child in children))
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("drives/[0-9]*.json")}
    assert 0 < len(kept) < 10

    for expected in (len(kept), 10):
        output_of(evaluate, *arguments(routes, tmp_path))
        assert f"{expected} of 10 drives are already in" in capsys.readouterr().err
        assert {path: path.stat().st_mtime_ns for path in kept} == kept
        assert rows_in(tmp_path) == rows_in(finished[0])
        assert read(tmp_path, "scores.json") == read(finished[0], "scores.json")
        assert len(archive_in(tmp_path).episodes(range(10))) == 10
        assert not list(tmp_path.glob("drives/*.zip"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--seed", 1], "--seed"),
        (["--repetitions", 3], "--repetitions"),
        (["--route-ids", "0-3"], "the routes"),
        (["--leaderboard", "2.0"], "--leaderboard"),
        (["--set", "task.drive.parked=0"], "task.drive.parked"),
    ],
)
def test_another_evaluation_is_refused_in_the_same_folder(change, named, finished, routes):
    with pytest.raises(CarlaRLError, match=f"differs from this one in {named}. Give another --out"):
        output_of(evaluate, *arguments(routes, finished[0]), *change)


def test_another_driver_or_a_second_writer_is_refused_but_not_a_moved_file(finished, routes, tmp_path):
    out, printed = finished
    with pytest.raises(CarlaRLError, match="differs from this one in the policy"):
        output_of(evaluate, "standing", *arguments(routes, out)[1:])
    with lock(out / "drives" / "lock"), pytest.raises(CarlaRLError, match="another evaluation is writing"):
        output_of(evaluate, *arguments(routes, out))
    (tmp_path / routes.name).write_bytes(routes.read_bytes())
    assert output_of(evaluate, *arguments(tmp_path / routes.name, out)) == printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--episodes", 3], "leave out --episodes"),
        (["--task", "Town"], "takes no route file. Use Drive"),
        (["--env", "Pendulum-v1"], "needs a driving task"),
        (["--route-ids", "9"], "9"),
        (["--route-ids", ""], "--route-ids is empty"),
        (["--town", "Ring"], "has no route in Ring"),
    ],
)
def test_flags_that_do_not_go_with_routes(flags, message, routes):
    with pytest.raises(CarlaRLError, match=message):
        scores("expert", "--routes", routes, *flags)


def test_flags_that_need_routes_and_a_route_without_lanes(specs, tmp_path):
    for flag in ("--route-ids", "--repetitions"):
        with pytest.raises(CarlaRLError, match=f"{flag} is for the routes of a file"):
            scores("expert", "--task", "Drive", flag, 2)
    astray = dataclasses.replace(specs[3], keypoints=specs[3].keypoints + 5000)
    (tmp_path / "bad.xml").write_text(as_xml([specs[0], astray]))
    with pytest.raises(CarlaRLError, match=r"route 3 of bad\.xml"):
        scores("expert", "--routes", tmp_path / "bad.xml", "--out", tmp_path / "out")
    assert not (tmp_path / "out" / "drives").exists()


def test_a_blocked_drive_and_the_time_limit_of_1_0(routes, tmp_path):
    flags = ["--routes", routes, "--town", "Grid", *EMPTY_ROAD]
    result = scores("standing", *flags, "--out", tmp_path / "2.1")
    (record,) = read(tmp_path / "2.1", "results.json")["_checkpoint"]["records"]
    assert result["warnings"][0] == "left out 4 of the 5 routes, which are in other towns: City."
    assert (record["status"], record["meta"]["duration_game"]) == (
        "Failed - Agent got blocked",
        pytest.approx(180, 1e-3),
    )
    assert record["infractions"]["vehicle_blocked"][0].startswith("Agent got blocked at (x=")
    assert (result["driving_score"], result["bench2drive_success_rate"]) == (pytest.approx(0, abs=0.1), 0)

    result = scores("standing", *flags, "--leaderboard", "1.0", "--out", tmp_path / "1.0")
    (record,) = read(tmp_path / "1.0", "results.json")["_checkpoint"]["records"]
    assert (record["status"], len(record["infractions"])) == ("Failed - Agent timed out", 9)
    assert record["meta"]["duration_game"] == pytest.approx(5 + 0.8 * record["meta"]["route_length"], abs=0.11)
    assert result["abilities"] is None


def test_a_policy_of_another_task_and_several_drivers(routes, tmp_path):
    flags = ["--routes", routes, "--route-ids", 1, *CUT_SHORT, "--out", tmp_path, "--json"]
    results = [json.loads(line) for line in output_of(evaluate, "Town", "heedless", *flags).splitlines()]
    assert [(result["task"], result["driving_score"]) for result in results] == [("Drive", None)] * 2
    assert [read(tmp_path / name, "scores.json")["return_mean"] for name in ("Town", "heedless")] == [
        result["return_mean"] for result in results
    ]
    assert archive_in(tmp_path / "Town").task.view.size == carla_rl.load_policy("Town").task["view"]["size"]
    assert not (tmp_path / "Town" / "results.json").exists()


@pytest.mark.slow
def test_a_policy_reaches_the_workers(routes, monkeypatch, capsys):
    flags = ["Town", "--routes", routes, "--route-ids", "0-1", *CUT_SHORT]
    alone = scores(*flags)
    monkeypatch.setattr(resources, "cores", lambda: 2)
    monkeypatch.setattr(suite, "METRES_FOR_A_WORKER", 1)
    assert scores(*flags) == alone  # each town has a batch of one either way
    assert "with 2 workers" in capsys.readouterr().err


def test_generated_routes_take_the_types_in_turn(tmp_path):
    result = scores(
        "heedless", "--task", "Drive", "--episodes", 46, "--leaderboard", "off", "--set", "task.max_steps=1"
    )
    assert {name: group["episodes"] for name, group in result["by_scenario"].items()} == dict.fromkeys(
        types_in(catalog.load("City")), 1
    )
    types = 'task.drive.types=["ControlLoss","PedestrianCrossing"]'
    result = scores(
        "heedless", "--task", "Drive", "--episodes", 4, "--set", types, "--seed", 1, "--out", tmp_path, *EMPTY_ROAD
    )
    assert [group["episodes"] for group in result["by_scenario"].values()] == [2, 2]
    assert (result["leaderboard"], result["routes"], result["routes_apart"]) == ("2.1", 4, True)
    assert len(read(tmp_path, "results.json")["_checkpoint"]["records"]) == 4
    assert min(int(row["route"]) for row in rows_in(tmp_path)) > 46


def test_workers_keep_to_a_town_and_hold_few_long_routes():
    short = [Planned(number, 0, 100.0 + number) for number in range(30)]
    long = [Planned(30 + number, 1, 10_000.0) for number in range(3)]
    work = dispatcher.Dispatcher(short + long, workers=2)
    assert work.first_batch(0) == long[:2]
    assert work.next_drive(0) == long[2]
    assert work.first_batch(1) == short[:-13:-1]
    assert work.next_drive(0) is None
    assert work.first_batch(0) == short[17:8:-1]  # half of what is left
    assert work.next_drive(1) == short[8]


@pytest.mark.slow
def test_each_server_has_a_worker_and_the_others_take_over_from_a_lost_one(lite, routes, tmp_path, monkeypatch, capsys):
    servers = [lite(), lite()]
    answer = workers.Workers._answer

    def kill_the_first_server(self, worker, message):
        if worker == 0 and isinstance(message, workers.Underway) and servers[0].process.poll() is None:
            os.kill(servers[0].process.pid, signal.SIGKILL)
        return answer(self, worker, message)

    monkeypatch.setattr(workers.Workers, "_answer", kill_the_first_server)
    addresses = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    flags = ["--route-ids", "0-2", "--servers", addresses, "--set", "timeouts.tick=3", "--out", tmp_path / "out"]
    result = scores("heedless", "--routes", routes, *flags)
    assert (result["simulator"], result["episodes"], result["route_completion"]) == ("lite", 3, 1)
    assert f"going on without the server 127.0.0.1:{servers[0].port}" in capsys.readouterr().err
    assert read(tmp_path / "out", "results.json")["simulator"] == "carla_rl lite"
