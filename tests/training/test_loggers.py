"""wandb and MLflow: the real libraries offline, and stand-ins that fail."""

import json
import os
import signal
import struct
import sys

import isolation
import psutil
import pytest
import support
from test_trainer import SMALL, TINY, no_report, record  # noqa: F401

from carla_rl import CarlaRLError, Trainer
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.metrics import read_rows
from carla_rl.training.loggers import process, uploader
from carla_rl.training.loggers.tracker import TrackerJob

WANDB_BLOCK_BYTES = 32768
WANDB_HEADER_BYTES = 7  # of the file, and of each fragment of a record


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_", "OTEL_")):
            monkeypatch.delenv(name)
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_PROJECT": "driving",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db",
        "MLFLOW_EXPERIMENT_NAME": "driving",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def wandb_records(folder):
    """The records of an offline run, whose file is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = next(folder.glob("*.wandb")).read_bytes()
    position = WANDB_HEADER_BYTES
    pending = b""
    while position + WANDB_HEADER_BYTES <= len(data):
        left_in_block = -position % WANDB_BLOCK_BYTES
        if left_in_block < WANDB_HEADER_BYTES:
            position += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += WANDB_HEADER_BYTES + length
        pending += data[position - length : position]
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def curve(rows, name):
    return [(row["step"], row[name]) for row in rows if name in row]


def check_wandb(tmp_path, run):
    folders = sorted(tmp_path.glob("wandb/offline-run-*"))
    assert len(folders) == 2
    records = [each for folder in folders for each in wandb_records(folder)]
    starts = {(each.run.run_id, each.run.project, each.run.display_name) for each in records if each.HasField("run")}
    assert starts == {(json.loads((run.path / "loggers/wandb.json").read_text())["run"]["id"], "driving", "mine")}
    config = as_dict(item for each in records for item in each.config.update)
    assert (config["steps"], config["agent"]["batch_size"], config["commit"]) == (1200, 32, record(run.path)["commit"])

    history = [as_dict(each.history.item) for each in records if each.HasField("history")]
    assert [row["_step"] for row in history] == list(range(len(history)))
    rows = [{**row, "step": row["global_step"]} for row in history]
    assert curve(rows, "eval/return_mean") == curve(run.evaluations, "return_mean")
    assert curve(rows, "train/q") == curve(read_rows(run.path / "metrics.jsonl"), "q") != []
    videos = {path.read_bytes() for folder in folders for path in folder.rglob("*.mp4")}
    assert videos >= {path.read_bytes() for path in run.path.glob("videos/*.mp4")} != set()
    assert any(key.startswith("videos/best") for row in history for key in row)
    summary = as_dict(item for each in records for item in each.summary.update)
    assert summary["best/return_mean"] == record(run.path)["best"]["return_mean"]
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [255, 0]


def check_mlflow(run):
    import mlflow

    client = mlflow.MlflowClient()
    (stored,) = client.search_runs([client.get_experiment_by_name("driving").experiment_id])
    assert (stored.info.run_name, stored.info.status) == ("mine", "FINISHED")
    assert (stored.data.params["agent.batch_size"], stored.data.params["steps"]) == ("32", "1000")
    assert stored.data.tags["resumed.steps"] == "1200"

    def history(name):
        return sorted((point.step, point.value) for point in client.get_metric_history(stored.info.run_id, name))

    assert history("eval/return_mean") == curve(run.evaluations, "return_mean")
    assert history("train/q") == curve(read_rows(run.path / "metrics.jsonl"), "q")
    videos = {artifact.path: artifact.file_size for artifact in client.list_artifacts(stored.info.run_id, "videos")}
    assert videos == {f"videos/{path.name}": path.stat().st_size for path in run.path.glob("videos/*.mp4")}


@pytest.mark.slow
def test_the_real_libraries_store_one_run_through_a_resume(request, tmp_path, capsys):
    if not isolation.is_inside():
        pytest.importorskip("wandb")
        pytest.importorskip("mlflow")
        return isolation.run_inside(request)
    settings = {**SMALL, "task.max_steps": 5, "eval.every": 600, "eval.videos": 1, "eval.final_videos": 1}
    trainer = Trainer(**{**TINY, "settings": settings}, out="run", name="mine", logger=["wandb", "mlflow"])
    with pytest.raises(ZeroDivisionError):
        trainer.train(lambda evaluation: 1 / 0)
    run = Trainer(resume="run", steps=1200).train()
    output = capsys.readouterr().out
    assert "WARNING" not in output, (run.path / "log.txt").read_text()
    assert output.count("Logging to wandb") == output.count("Logging to mlflow") == 2
    assert [child for child in psutil.Process().children(recursive=True) if not support.is_gone(child.pid)] == []
    assert list(run.path.glob("tensorboard/events.*"))
    check_wandb(tmp_path, run)
    check_mlflow(run)


@pytest.mark.parametrize("library", ["wandb", "mlflow"])
def test_a_missing_library_is_an_error_before_anything_starts(library, tmp_path, monkeypatch):
    (tmp_path / "folder" / library).mkdir(parents=True)  # as wandb leaves one, which Python would import
    with monkeypatch.context() as patch:
        Trainer(**TINY)
        patch.setattr(sys, "path", [str(tmp_path / "folder")])
        patch.delitem(sys.modules, library, raising=False)
        with pytest.raises(CarlaRLError, match=f"pip install {library}"):
            Trainer(**TINY, logger=library)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("raise ConnectionError('no route')", "failed (ConnectionError: no route)"),
        (f"os.kill(os.getpid(), {signal.SIGKILL.value})", "ended with status -9"),
        ("time.sleep(1e6)", "has not answered"),
    ],
    ids=["fails", "crashes", "hangs"],
)
def test_a_broken_logger_costs_one_warning(code, problem, tmp_path, monkeypatch, capsys):
    start_helper = "open('pid', 'w').write(str(subprocess.Popen(['sleep', '600']).pid))"
    (tmp_path / "wandb.py").write_text(f"import os, subprocess, time\n{start_helper}\n{code}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(process, "SILENCE_SECONDS", 2.0 if "sleep" in code else support.PATIENCE)

    def wait_for_import(evaluation):
        support.wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())

    run = Trainer(**TINY, out="run", logger="wandb").train(wait_for_import)
    assert (run.finished, len(run.evaluations)) == (True, 4)
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "WARNING" in line]
    assert f"the logger wandb {problem}" in warning
    assert psutil.Process().children() == []
    support.wait_for(lambda: support.is_gone(int((tmp_path / "pid").read_text())))


class FlakyTracker:
    def __init__(self):
        self.steps = []
        self.is_down = False
        self.id = "first"

    def open(self, name, stored):
        return {"id": self.id}

    def location(self):
        return ""

    def log_config(self, config):
        pass

    def log_points(self, points, index):
        if self.is_down:
            raise ConnectionError
        assert all(point.values == {"train/q": 1.5} for point in points)
        self.steps += [point.step for point in points]


def test_each_row_is_sent_once_through_failures_crashes_and_a_new_store(tmp_path, monkeypatch):
    tracker = FlakyTracker()
    monkeypatch.setattr(uploader, "make_tracker", lambda library: tracker)
    paths = RunPaths(tmp_path)

    def write(*steps, unfinished=""):
        rows = [json.dumps({"step": step, "q": 1.5, "gap": float("nan"), "town": "Grid"}) + "\n" for step in steps]
        paths.metrics.write_text("".join(rows) + unfinished)

    def start():
        sizes = {paths.metrics.name: paths.metrics.stat().st_size}
        return uploader.Uploader(TrackerJob("wandb", paths, "mine", {}, sizes), lambda message: None)

    write(1, 2, unfinished='{"step": 3')
    sender = start()
    sender.catch_up()
    write(1, 2, 3, 4)
    tracker.is_down = True
    with pytest.raises(ConnectionError):
        sender.catch_up()
    tracker.is_down = False
    sender.catch_up()
    assert tracker.steps == [1, 2, 3, 4]

    write(1, 2)  # a resume has dropped the rows after its checkpoint
    sender = start()
    write(1, 2, 5, 6, 7)
    sender.catch_up()
    assert tracker.steps == [1, 2, 3, 4, 5, 6, 7]

    tracker.id = "second"
    start().catch_up()
    assert tracker.steps[7:] == [1, 2, 5, 6, 7]
