"""A run whose folder is renamed, moved or deleted while it trains."""

import contextlib
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from support import TINY, settings

from carla_rl import CarlaRLError, train
from carla_rl.errors import RunError
from carla_rl.runs.folder import RunFolder
from carla_rl.runs.metrics import read_rows
from carla_rl.training.coordinator import Coordinator

SERIAL = [*TINY, "--serial", "--steps", "1000", *settings(eval__every=400, checkpoint__seconds=0.01)]


@pytest.fixture
def after_first_evaluation(monkeypatch):
    """Has a serial run in this process call a function, once."""

    def arrange(change):
        mark_evaluation = Coordinator.mark_evaluation

        def mark_and_change(coordinator):
            monkeypatch.setattr(Coordinator, "mark_evaluation", mark_evaluation)
            mark_evaluation(coordinator)
            change()

        monkeypatch.setattr(Coordinator, "mark_evaluation", mark_and_change)

    return arrange


@pytest.mark.parametrize("renamed", ["work/runs/a", "work/runs", "work"])
@pytest.mark.slow
def test_a_serial_run_follows_its_folder(renamed, after_first_evaluation, tmp_path, monkeypatch, capsys):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    after_first_evaluation(lambda: (tmp_path / renamed).rename(tmp_path / "new"))
    assert train.main([*SERIAL, "--out", "runs/a"]) == 0
    moved = tmp_path / "new" / Path("work/runs/a").relative_to(renamed)
    output = capsys.readouterr().out
    assert output.count(f"The run's folder has moved to {moved}.") == 1
    assert f"carla_rl.evaluate {moved}\n" in output
    assert not (tmp_path / renamed).exists()
    assert json.loads((moved / "run.json").read_text())["status"] == "finished"
    assert len(read_rows(moved / "evals.jsonl")) == len(list(moved.glob("episodes/*.zip"))) == 3
    assert max(moved.glob("episodes/*.zip")).stem in (moved / "report.html").read_text()


@pytest.mark.parametrize(("deleted", "rescued"), [("runs/a", "runs/a-rescued"), ("runs", "a-rescued")])
def test_a_serial_run_whose_folder_is_deleted_is_saved_nearby(
    deleted, rescued, after_first_evaluation, tmp_path, capsys
):
    out = tmp_path / "runs" / "a"
    best = []

    def delete():
        best.append((out / "policies" / "best.safetensors").read_bytes())
        shutil.rmtree(tmp_path / deleted)

    after_first_evaluation(delete)
    with pytest.raises(RunError, match=f"{out} was deleted, or moved to another file system") as error:
        train.main([*SERIAL, "--out", str(out)])
    rescued = tmp_path / rescued
    assert str(error.value).endswith(f"--resume {rescued}")
    assert not (tmp_path / deleted).exists()
    assert [(rescued / "policies" / "best.safetensors").read_bytes()] == best
    assert len(read_rows(rescued / "evals.jsonl")) == 1
    assert "Training dsac on Straight" in (rescued / "log.txt").read_text()

    steps = json.loads((rescued / "run.json").read_text())["steps"]
    assert train.main(["--resume", str(rescued)]) == 0
    output = capsys.readouterr().out
    assert f"Resuming at step {steps:,}" in output
    assert "missing or damaged" not in output


def test_deleted_checkpoints_and_tensorboard_events_are_written_again(after_first_evaluation, tmp_path, capsys):
    def make_room():
        shutil.rmtree(tmp_path / "checkpoints")
        shutil.rmtree(tmp_path / "tensorboard")

    after_first_evaluation(make_room)
    assert train.main([*SERIAL, "--out", str(tmp_path)]) == 0
    assert train.main(["--resume", str(tmp_path)]) == 0
    assert "missing or damaged" not in capsys.readouterr().out
    assert list(tmp_path.glob("tensorboard/events.*"))


def test_the_lock_moves_with_the_folder_and_a_new_run_of_the_old_name_is_left_alone(tmp_path):
    with contextlib.closing(RunFolder.create(tmp_path / "a", "")) as first:
        first.config.touch()
        (tmp_path / "a").rename(tmp_path / "b")
        with pytest.raises(CarlaRLError, match="another trainer is using"):
            RunFolder.reopen(tmp_path / "b")
        with contextlib.closing(RunFolder.create(tmp_path / "a", "")) as second:
            second.write_record({"status": "second"})
            first.write_record({"status": "first"})
            first.discard()
            assert second.read_record()["status"] == "second"
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_a_deletion_is_noticed_although_the_run_wrote_meanwhile_and_one_lost_file_is_none(tmp_path):
    with contextlib.closing(RunFolder.create(tmp_path, "")) as folder:
        folder.config.touch()
        folder.write_log("started")
        (tmp_path / ".lock").unlink()
        assert not folder.is_gone
        folder.log.unlink()
        folder.write_log("going on")
        assert folder.is_gone


def test_errors_name_the_folder_as_the_user_knows_it(tmp_path):
    out = tmp_path / "a"
    out.mkdir()
    (out / "config.toml").write_text("= broken")
    with pytest.raises(CarlaRLError, match=str(out / "config.toml")):
        train.main(["--resume", str(out)])
    with contextlib.closing(RunFolder.reopen(out)) as folder:
        moved = out.rename(out.with_name("b"))
        with pytest.raises(FileNotFoundError) as error, folder.real_paths_in_errors():
            folder.checkpoints.read_bytes()
    assert error.value.filename == str(moved / "checkpoints")


@pytest.mark.slow
def test_every_process_follows_a_renamed_folder_and_a_deleted_one_is_rescued(trainer, tmp_path):
    run = trainer(*TINY, "--steps", "1e8", *settings(eval__every=500, eval__videos=1, checkpoint__seconds=0.3))
    run.until(lambda: list(run.out.glob("videos/.*.partial")))
    old = run.out
    run.out = old.rename(tmp_path / "renamed")
    old.mkdir()  # as another run would
    run.until(lambda: f"has moved to {run.out}." in run.output)
    os.kill(run.pid("evaluator"), signal.SIGKILL)  # its replacement must find the folder too
    run.until(lambda: run.record["restarts"]["evaluator"])
    videos = set(run.out.glob("videos/*.mp4"))
    run.until(lambda: set(run.out.glob("videos/*.mp4")) - videos)
    assert not list(old.iterdir())
    assert "WARNING" not in run.output

    steps = run.record["steps"]
    shutil.rmtree(run.out, ignore_errors=True)  # the run may add a file meanwhile
    output = run.ends_with(1)
    assert f"error: the run's folder {run.out} was deleted, or moved to another file system" in output
    run.out = tmp_path / "renamed-rescued"
    assert output.endswith(f"--resume {run.out}\n")
    assert run.record["steps"] >= steps
    assert run.record["status"] == "failed"
    assert "/proc/" not in output + (run.out / "log.txt").read_text()
    assert list(run.out.glob("checkpoints/replay/*.npz"))
