"""Checkpoints, and resuming from them after every kind of stop."""

import functools
import json
import math
import resource
import shutil
import signal
import zipfile

import psutil
import pytest
import support
from in_process import output_of
from support import TINY, settings

from carla_rl import CarlaRLError, train
from carla_rl.agents import serialization
from carla_rl.runs.metrics import read_rows

FREQUENT_CHECKPOINTS = settings(checkpoint__seconds=0.3)


def checkpoints(out):
    return sorted((out / "checkpoints").glob("*.zip"))


def state(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("state.json"))


def learner(path):
    with zipfile.ZipFile(path) as file:
        return file.read("learner.safetensors")


def steps(path):
    return sum(shard["steps"] for shard in state(path)["replay"])


def damage(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["ppo on Crossing", "overlapped ppo on Straight", "maddpg on Crossing", "dsac on Park"]
)
def test_every_kind_of_learning_resumes_exactly_and_is_reviewed(kind, trainer, tmp_path):
    *_, algo, _, task = kind.split()
    arguments = [
        "--task",
        task,
        "--algo",
        algo,
        "--serial",
        "--device",
        "cpu",
        "--steps",
        12_000,
        *FREQUENT_CHECKPOINTS,
    ]
    arguments += settings(collect__num_envs=4, eval__episodes=3, eval__every=5000, eval__videos=0, eval__final_videos=1)
    if kind.startswith("overlapped"):
        arguments += settings(agent__ppo__overlap="true")
    uninterrupted = trainer(*arguments, out=tmp_path / "uninterrupted")
    run = trainer(*arguments)
    run.until(lambda: checkpoints(run.out) and steps(checkpoints(run.out)[-1]) > 4000)
    run.kill()
    assert steps(checkpoints(run.out)[-1]) < 12_000
    assert "WARNING" not in trainer("--resume", run.out).ends_with(0)
    uninterrupted.ends_with(0)
    assert learner(checkpoints(run.out)[-1]) == learner(checkpoints(uninterrupted.out)[-1])
    assert "expert/0/step-" in (run.out / "report.html").read_text()
    assert len(list(run.out.glob("videos/best-*.mp4"))) == 1


@pytest.mark.slow
def test_a_serial_run_stopped_in_three_ways_equals_an_uninterrupted_one(trainer, tmp_path):
    # Two actors, a view, a replay that wraps round, and every setting that keeps a state of its own.
    arguments = [*TINY, "--obs", "bev", "--serial", "--actors", 2, "--steps", 9000, *FREQUENT_CHECKPOINTS]
    arguments += settings(collect__replay_size=1500, eval__every=1000, agent__priority__enabled="true", agent__n_step=2)
    arguments += ["--algo", "td3", *settings(agent__exploration__kind="ou", agent__observation__history=2)]
    uninterrupted = trainer(*arguments, out=tmp_path / "uninterrupted")
    run = trainer(*arguments)
    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGTERM, 143)):
        earlier = set(checkpoints(run.out))
        run.until(lambda: len(set(checkpoints(run.out)) - earlier) >= 2)  # noqa: B023
        run.process.send_signal(stop)
        run.ends_with(status)
        assert 0 < steps(checkpoints(run.out)[-1]) < 9000
        run = trainer("--resume", run.out)
    run.ends_with(0)
    uninterrupted.ends_with(0)
    for name in ("last", "best"):
        assert len({(each.out / "policies" / f"{name}.safetensors").read_bytes() for each in (run, uninterrupted)}) == 1
    assert learner(checkpoints(run.out)[-1]) == learner(checkpoints(uninterrupted.out)[-1])
    ours, theirs = (
        [{**row, "seconds": 0} for row in read_rows(each.out / "evals.jsonl")] for each in (run, uninterrupted)
    )
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_supervised_run_resumes_and_its_children_never_outlive_it(stop, status, trainer):
    run = trainer(*TINY, "--steps", "1e7", *FREQUENT_CHECKPOINTS, *settings(eval__every=1000))
    run.until(lambda: run.record.get("best") and checkpoints(run.out) and steps(checkpoints(run.out)[-1]) > 2000)
    children = run.children()
    best = run.record["best"]
    for pid in [run.process.pid, *(children if stop == signal.SIGTERM else [])]:  # a cluster signals them all
        psutil.Process(pid).send_signal(stop)
    run.ends_with(status)
    support.wait_for(lambda: all(map(support.is_gone, children)))  # and with them the last hold on shared memory

    saved = checkpoints(run.out)[-1]
    done = steps(saved)
    updates = serialization.decode("learner", learner(saved), "")[1]["updates"]
    resumed = trainer("--resume", run.out, "--steps", done + 800, "--actors", 2)
    assert f"Resuming at step {done:,} and update {updates:,}" in resumed.ends_with(0)
    record = resumed.record
    assert record["status"] == "finished"
    assert record["updates"] == (done + 500) // 8
    assert set(record["restarts"].values()) == {0}
    new_best = record["best"]
    assert (new_best["success_rate"], new_best["return_mean"]) >= (best["success_rate"], best["return_mean"])
    rows = read_rows(run.out / "metrics.jsonl")
    assert [row["step"] for row in rows] == sorted(row["step"] for row in rows)
    assert rows[-1]["replay_size"] > 0.9 * record["steps"]


def test_a_finished_run_is_left_as_it_is_or_extended_and_old_checkpoints_are_pruned(run_copy):
    kept = [run_copy / "policies" / "last.safetensors", run_copy / "config.toml", run_copy / "evals.jsonl"]
    before = [path.read_bytes() for path in kept]
    assert "already finished" in output_of(train, "--resume", run_copy, "--minutes", 1e-4)
    assert [path.read_bytes() for path in kept] == before

    changes = settings(checkpoint__keep=2, collect__replay_size=1000, collect__steps_per_update=4)
    output_of(train, "--resume", run_copy, "--steps", 6000, *changes)
    record = json.loads((run_copy / "run.json").read_text())
    assert record["updates"] == pytest.approx(2700 / 8 + 3000 / 4, abs=3)
    assert len(checkpoints(run_copy)) == 2
    needed = {
        name for path in checkpoints(run_copy) for shard in state(path)["replay"] for name, *_ in shard["segments"]
    }
    assert {path.name for path in (run_copy / "checkpoints" / "replay").iterdir()} == needed


def test_a_damaged_checkpoint_falls_back_and_the_result_is_the_same(run_copy, finished_run):
    *_, older, newest = checkpoints(run_copy)
    expected = f"Resuming at step {steps(older):,}"
    damage(newest)
    (run_copy / "run.json").write_text("{ torn")
    with (run_copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 12')
    output = support.command("train", "--resume", run_copy).stdout
    assert f"{newest} is damaged" in output
    assert expected in output
    assert learner(checkpoints(run_copy)[-1]) == learner(checkpoints(finished_run)[-1])
    assert all(json.loads(line) for line in (run_copy / "metrics.jsonl").read_text().splitlines())


def test_lost_replay_costs_only_its_transitions(run_copy):
    *others, largest = sorted((run_copy / "checkpoints" / "replay").iterdir(), key=lambda path: path.stat().st_size)
    damage(largest)  # the middle of a tiny one can be a part of a header that nothing reads
    for path in others:
        path.unlink()
    output = output_of(train, "--resume", run_copy, "--steps", 4000, *settings(checkpoint__replay="false"))
    assert "going on without its transitions" in output
    assert "with 0 transitions in replay" in output
    assert json.loads((run_copy / "run.json").read_text())["updates"] == 3700 // 8
    assert state(checkpoints(run_copy)[-1])["replay"][0]["segments"] == []


def test_a_run_is_never_overwritten_or_changed_under_its_networks(run_copy, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in run_copy.rglob("*") if path.is_file() and path.name != "log.txt"}

    def refused(message, *arguments):
        before = contents()
        with pytest.raises(CarlaRLError, match=message):
            train.main(list(map(str, arguments)))
        assert contents() == before

    refused("already holds a run. Continue it with --resume", "--task", "Straight", "--out", run_copy)
    refused("not an empty folder", "--task", "Straight", "--out", run_copy / "policies")
    refused("is not a run", "--resume", tmp_path)
    refused("learns Straight, not Curve", "--resume", run_copy, "--task", "Curve")
    refused("task.obs cannot change", "--resume", run_copy, "--obs", "bev")
    refused("task.raw_steer cannot change", "--resume", run_copy, "--set", "task.raw_steer=true")
    config = (run_copy / "config.toml").read_text()
    (run_copy / "config.toml").write_text(config.replace("width = 32", "width = 8"))
    refused("agent.network cannot change", "--resume", run_copy)
    for path in checkpoints(run_copy):
        damage(path)
    refused("every checkpoint in .* is damaged", "--resume", run_copy)
    shutil.rmtree(run_copy / "checkpoints")
    refused("has no checkpoint to go on from", "--resume", run_copy)


def test_a_run_resumed_on_other_routes_starts_new_episodes_and_a_new_best_policy(run_copy):
    old = (run_copy / "policies" / "best.safetensors").read_bytes()
    changes = settings(task__listed_routes='[{town="Grid", start=[30,2,0], goal=[300,2,0]}]', task__reward__lane=1000)
    output = output_of(train, "--resume", run_copy, "--steps", 3400, *changes)
    assert "replay keeps what the old ones paid" in output
    assert [path.read_bytes() for path in run_copy.glob("policies/best-at-30??.safetensors")] == [old]
    assert json.loads((run_copy / "run.json").read_text())["best"]["return_mean"] < -100


@pytest.mark.slow
def test_a_serial_evaluation_can_be_interrupted_and_minutes_then_extend_the_run(trainer):
    run = trainer(*TINY, "--serial", "--steps", 1000, *settings(eval__episodes=1000, eval__final_videos=1000))
    run.until(lambda: list(run.out.glob("videos/*.mp4")))
    run.process.terminate()
    run.ends_with(143)
    assert len(list(run.out.glob("videos/*"))) < 1000

    run = trainer("--resume", run.out, "--minutes", 100, *settings(eval__episodes=1, eval__final_videos=0))
    run.until(lambda: run.record["steps"] > 1100)
    run.process.terminate()
    run.ends_with(143)
    seconds = math.ceil(run.record["seconds"]) + 1
    output_of(train, "--resume", run.out, "--minutes", seconds / 60)
    assert run.record["status"] == "finished"
    assert run.record["seconds"] >= seconds


def test_a_broken_encoder_costs_only_the_videos(run_copy, monkeypatch, capsys):
    monkeypatch.setattr("carla_rl.rendering.video.CODEC", "absent")
    assert train.main(["--resume", str(run_copy), "--steps", "3100", *settings(eval__final_videos=1)]) == 0
    assert "WARNING: no video was made" in capsys.readouterr().out


@pytest.mark.slow
def test_two_trainers_share_neither_a_folder_nor_a_server(trainer, lite, tmp_path):
    server = lite()
    run = trainer(*TINY, "--serial", "--steps", "1e7", "--servers", server.address, *settings(eval__every=400))
    run.until(lambda: run.record.get("best"))
    assert "another trainer is using" in support.command("train", "--resume", run.out, status=2).stderr
    second = support.command("train", *TINY, "--servers", f"localhost:{server.port}", "--out", tmp_path / "b", status=2)
    assert "in use by another" in second.stderr
    run.makes_progress()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["true", "false"])
def test_a_nan_loss_stops_cleanly_and_the_last_good_checkpoint_resumes(mode, run_copy):
    good = learner(checkpoints(run_copy)[-1])
    poison = settings(serial=mode, task__reward__speed="3e38", checkpoint__seconds=1000)  # sums of it overflow
    failure = support.command("train", "--resume", run_copy, "--steps", 9000, *poison, status=1).stderr
    assert "the loss became NaN or infinite" in failure
    assert "The last good checkpoint is kept" in failure
    assert json.loads((run_copy / "run.json").read_text())["status"] == "failed"
    assert learner(checkpoints(run_copy)[-1]) == good
    poison = settings(serial="true", task__reward__speed="1e45")
    failure = support.command("train", "--resume", run_copy, "--steps", 9000, *poison, status=1).stderr
    assert "a reward is NaN or too large" in failure
    output_of(train, "--resume", run_copy, "--steps", 4000)  # the changes that failed were not kept


@pytest.mark.slow
def test_a_full_disk_stops_cleanly_and_the_last_good_checkpoint_resumes(trainer):
    run = trainer(*TINY, "--steps", "1e7", *FREQUENT_CHECKPOINTS)
    run.until(lambda: checkpoints(run.out) and steps(checkpoints(run.out)[-1]) > 500)
    children = run.children()
    psutil.Process(run.process.pid).rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))  # larger files fail part-way
    assert "cannot write the run's files" in run.ends_with(1)
    assert all(map(support.is_gone, children))
    assert not list(run.out.rglob("*.partial"))
    still_full = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100, 100))
    assert "Make room" in support.command("train", "--resume", run.out, status=1, preexec_fn=still_full).stderr
    done = steps(checkpoints(run.out)[-1])
    output = output_of(train, "--resume", run.out, "--serial", "--steps", done + 200)
    assert f"Resuming at step {done:,}" in output
    assert "damaged" not in output
