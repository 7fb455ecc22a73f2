"""What each release stored opens, whole. tools/store_examples.py adds a release; none is ever changed."""

import json
import shutil

import numpy as np
import pytest
import support

from carla_rl import Dataset, evaluate, train
from carla_rl.env import termination
from carla_rl.env.config.files import load_task
from carla_rl.evaluation import metrics
from carla_rl.evaluation.video.frames import frames
from carla_rl.review.report import write_report
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.metrics import read_rows

RELEASES = sorted((support.ROOT / "tests" / "stored").iterdir())
RUNS = [path.parent for release in RELEASES for path in sorted(release.glob("*/run.json"))]
DATASETS = [path.parent for release in RELEASES for path in sorted(release.glob("*/dataset.json"))]


@pytest.fixture(params=RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def run(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_it_resumes_with_its_counts_replay_and_curves(run, capsys):
    before = json.loads((run / "run.json").read_text())
    curves = read_rows(run / "evals.jsonl")
    replay = read_rows(run / "metrics.jsonl")[-1]["replay_size"]
    assert train.main(["--resume", str(run), "--steps", str(before["steps"] + 150)]) == 0
    said = f"step {before['steps']:,} and update {before['updates']:,}, with "
    assert f"{said}{replay:,} transitions" in capsys.readouterr().out
    assert json.loads((run / "run.json").read_text())["updates"] > before["updates"]
    assert read_rows(run / "evals.jsonl")[: len(curves)] == curves


def test_its_episodes_give_their_own_figures_and_frames_and_its_policy_drives(run, capsys):
    (archive,) = map(EpisodeArchive, run.glob("episodes/*.zip"))
    for episode in archive.episodes(list(archive.rows)):
        cost = float(episode.ending in ("collision", "red_light", "off_route"))  # 0.1.0 stored none
        stored = {"cost": cost} | archive.rows[episode.number]
        if archive.task.name == "Crossing":  # its row has the mean of all cars, and this episode follows one
            stored["cost"] = cost
        for key, value in metrics.row(episode).items():
            assert value == pytest.approx(stored[key], abs=0.02), key
        assert np.ptp(next(frames(episode, ""))) > 200
    write_report(RunPaths(run))
    assert f"episode/0/{archive.name}/0" in (run / "report.html").read_text()
    evaluate.main([str(run), "--episodes", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["task"] == archive.task.name


@pytest.mark.parametrize("folder", DATASETS, ids=lambda folder: folder.parent.name)
def test_a_data_set_gives_all_its_steps_and_can_be_learnt_from(folder, tmp_path):
    chunks = json.loads((folder / "dataset.json").read_text())["chunks"]
    episodes = list(Dataset(folder))
    assert sum(map(len, episodes)) == sum(chunk["steps"] for chunk in chunks)
    earned = sum(each.rewards.sum() for each in episodes if each.ending != "cut")
    assert earned == pytest.approx(sum(chunk["return_sum"] for chunk in chunks), rel=1e-5)
    assert all(each.observations["bev"].any() and (each.actions != each.labels).any() for each in episodes)
    settings = support.settings(eval__episodes=1, eval__videos=0, eval__final_videos=0, agent__batch_size=8)
    flags = ["--algo", "bc", "--dataset", str(folder), "--steps", "100", "--serial", "--sim", "builtin"]
    assert train.main([*flags, *settings, "--out", str(tmp_path / "run")]) == 0


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_task_and_vehicle_files_mean_what_they_did(release):
    task = load_task(release / "follow.toml")
    assert (task.towns, task.vehicle.throttle, task.traffic.leader) == (("Ring",), 0.9, True)
    assert termination.NAMES[:8] == (
        "",
        "goal",
        "time_limit",
        "blocked",
        "off_route",
        "red_light",
        "collision",
        "halted",
    )
