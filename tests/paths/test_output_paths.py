"""An output path that a user names behaves as with `>` in a shell. Files that we name are replaced atomically."""

import contextlib
import csv
import io
import json
import os
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import support
import unprivileged
from PIL import Image

from carla_rl import CarlaRLError, calibrate, evaluate, export, files, maps
from carla_rl.sim.calibration import RmsErrors
from carla_rl.sim.config import VehicleConfig

ONE_EPISODE = ["random", "--episodes", "1"]
OLD = b"# old\nthrottle = 2\n" + b"#" * 2_000_000  # longer than any output, and a vehicle file, which calibrate wants


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


class Target:
    """An output path of one kind. `written` checks that it is still of that kind, and returns what arrived."""

    def __init__(self, kind, path, stack):
        self._kind = kind
        self._path = path
        self._other = path.with_name("other")
        if kind == "pipe":
            os.mkfifo(path)
            self._reading = stack.enter_context(ThreadPoolExecutor()).submit(path.read_bytes)
            stack.callback(self._release_reader)
        elif kind == "hard link":
            self._other.write_bytes(OLD)
            path.hardlink_to(self._other)
        else:
            path.symlink_to(self._other.name)
        if kind == "link":
            self._other.write_bytes(OLD)
            self._other.chmod(0o600)
        self._entry = path.lstat()

    def _release_reader(self):
        with contextlib.suppress(OSError):
            os.close(os.open(self._path, os.O_WRONLY | os.O_NONBLOCK))

    def written(self):
        assert os.path.samestat(self._entry, self._path.lstat())
        if self._kind == "pipe":
            return self._reading.result(support.PATIENCE)
        if self._kind == "link":
            assert mode(self._other) == 0o600
        return self._other.read_bytes()


@pytest.fixture(params=["link", "dangling link", "hard link", "pipe"])
def target(request):
    with contextlib.ExitStack() as stack:
        yield lambda path: Target(request.param, path, stack)


def test_the_table_of_evaluate(target, tmp_path):
    table = target(tmp_path / "table.csv")
    evaluate.main([*ONE_EPISODE, "--csv", str(tmp_path / "table.csv")])
    (row,) = csv.DictReader(io.StringIO(table.written().decode()))
    assert row["episode"] == "0"


@pytest.mark.parametrize(("name", "start"), [("scores.json", b'{\n  "format": 1'), ("episodes.csv", b"format,")])
def test_the_files_in_the_folder_of_evaluate(target, name, start, tmp_path):
    file = target(tmp_path / name)
    evaluate.main([*ONE_EPISODE, "--out", str(tmp_path)])
    assert file.written().startswith(start)


def test_a_video_in_the_folder_of_evaluate_which_is_a_dangling_link(tmp_path):
    (tmp_path / "out").symlink_to("scratch/out")
    arguments = [*ONE_EPISODE, "--videos", "1", "--out", str(tmp_path / "out")]
    evaluate.main(arguments)
    (path,) = (tmp_path / "scratch" / "out").glob("*.mp4")
    first = path.read_bytes()
    path.unlink()
    video = Target("link", path, None)
    evaluate.main(arguments)
    assert video.written() == first


def test_the_image_of_maps(target, tmp_path, monkeypatch):
    monkeypatch.setattr("carla_rl.review.town_summary.shipped_tasks", dict)  # planning their routes takes long
    image = target(tmp_path / "lot.png")
    maps.main(["show", "Lot", "--png", str(tmp_path / "lot.png")])
    Image.open(io.BytesIO(image.written())).verify()


def test_the_model_of_export(target, tmp_path, monkeypatch):
    monkeypatch.setattr("carla_rl.agents.policy.onnx_export.to_onnx", lambda policy: b"model")
    model = target(tmp_path / "policy.onnx")
    export.main(["Straight", "--onnx", str(tmp_path / "policy.onnx")])
    assert model.written() == b"model"


def test_the_vehicle_file_of_calibrate(target, tmp_path, monkeypatch):
    measured = mock.Mock(fit=lambda: VehicleConfig(brake=3), rms_errors=lambda config: RmsErrors(0, 0))
    monkeypatch.setattr("carla_rl.fleet.selection.check_servers", lambda servers, report: None)
    monkeypatch.setattr(calibrate, "_measure", lambda *arguments: ("a car", measured, measured))
    file = target(tmp_path / "car.toml")
    calibrate.main(["--server", "127.0.0.1:1", "--out", str(tmp_path / "car.toml")])
    assert file.written().decode().endswith(VehicleConfig(brake=3).as_toml())


@pytest.fixture
def own_stdout(tmp_path):
    """A link of our own that leads where /dev/stdout does."""
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")
    return tmp_path / "stdout"


def test_scores_and_table_both_arrive_whole_on_a_redirected_standard_output(own_stdout, tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open("a") as stdout:
        command = [sys.executable, "-m", "carla_rl.evaluate", *ONE_EPISODE, "--json", "--csv", own_stdout]
        subprocess.run(command, stdout=stdout, check=True, timeout=support.PATIENCE)
    earlier, scores, header, row = log.read_text().splitlines()
    assert (earlier, json.loads(scores)["episodes"]) == ("earlier", 1)
    assert next(csv.DictReader([header, row]))["episode"] == "0"
    assert own_stdout.is_symlink()


def test_messages_stay_out_of_a_table_on_standard_output(tmp_path, capsys):
    with (tmp_path / "stdout").open("w") as stdout, contextlib.redirect_stdout(stdout):
        evaluate.main([*ONE_EPISODE, "--csv", stdout.name])
    header, _ = (tmp_path / "stdout").read_text().splitlines()
    assert header.startswith("format,")
    assert "Straight" in capsys.readouterr().err


def test_the_early_check_changes_nothing_and_waits_for_no_reader(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("target")
    (tmp_path / "file").write_text("kept")
    for name in ("pipe", "dangling", "file", "new"):
        files.check_output(tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {"pipe", "dangling", "file"}
    assert (tmp_path / "file").read_text() == "kept"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("folder", "Is a directory"),
        ("absent/table.csv", "No such file"),
        ("dangling", "No such file"),
        ("loop", "Too many levels"),
        ("socket", "No such device"),
    ],
)
def test_a_path_that_cannot_be_written_is_refused_before_the_drive(name, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "dangling").symlink_to("absent/table.csv")
    (tmp_path / "loop").symlink_to("loop")
    with socket.socket(socket.AF_UNIX) as unix_socket:
        unix_socket.bind("socket")
    with pytest.raises(CarlaRLError, match=f"cannot write {name}: {cause}"):
        evaluate.main([*ONE_EPISODE, "--csv", name])
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_the_mode_of_the_file_decides_and_not_that_of_its_folder(tmp_path):
    protected = tmp_path / "protected.csv"
    protected.write_text("kept")
    protected.chmod(0o444)
    command = [sys.executable, "-m", "carla_rl.evaluate", *ONE_EPISODE, "--csv"]
    refusal = unprivileged.run(*command, protected, status=2)
    assert f"cannot write {protected}: Permission denied" in refusal.stderr
    assert (refusal.stdout, protected.read_text()) == ("", "kept")

    writable = tmp_path / "writable.csv"
    writable.touch()
    tmp_path.chmod(0o555)
    unprivileged.run(*command, writable)
    assert writable.read_text().startswith("format,")


def test_a_file_of_ours_is_whole_at_every_moment_and_keeps_its_mode(tmp_path):
    path = tmp_path / "checkpoint"
    path.write_text("old")
    path.chmod(0o600)
    with files.atomic(path) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), mode(path)) == ("new", 0o600)


def test_a_file_of_ours_is_not_written_through_a_link_into_another_run(tmp_path):
    (tmp_path / "theirs").write_text("kept")
    (tmp_path / "best").symlink_to("theirs")
    files.write_bytes(tmp_path / "best", b"new")
    assert ((tmp_path / "best").read_text(), (tmp_path / "theirs").read_text()) == ("new", "kept")
