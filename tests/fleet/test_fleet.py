"""Starting and stopping servers, with stand-ins for Unreal, Docker and the GPU driver."""

import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import stand_ins
import support

from carla_rl import CarlaRLError
from carla_rl.errors import RunError
from carla_rl.fleet import control, record
from carla_rl.fleet.__main__ import main

pytestmark = pytest.mark.usefixtures("fleet")


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A machine with three GPUs and Docker, on which Unreal servers start without their usual stagger."""
    stand_ins.install(tmp_path / "bin", "nvidia-smi", stand_ins.NVIDIA_SMI)
    stand_ins.install(tmp_path / "bin", "docker", stand_ins.DOCKER)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("carla_rl.fleet.__main__.STAGGER_SECONDS", {"unreal": 0.1, "docker": 0.1})
    previous_handler = signal.getsignal(signal.SIGTERM)
    yield tmp_path / "bin"
    signal.signal(signal.SIGTERM, previous_handler)
    main(["stop"])


@pytest.fixture
def unreal(tools, tmp_path, monkeypatch):
    root = stand_ins.install(tmp_path / "CARLA 0.9.16", "CarlaUE4.sh", stand_ins.LAUNCHER)
    monkeypatch.setenv("CARLA_ROOT", str(root))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    return root


def run_launch_script(name, *arguments):
    environment = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}  # noqa: PTH120
    return subprocess.run(
        [support.ROOT / "launch" / name, *map(str, arguments)],
        env=environment,
        text=True,
        capture_output=True,
        check=True,
    ).stdout


def test_the_scripts_start_lite_servers_say_so_and_stop_only_those(lite):
    unmanaged = lite()
    port = support.free_port(2)
    output = run_launch_script("start_servers.sh", 2, "--port", port)
    assert "2 lite servers, because CARLA_ROOT is not set" in output
    entries = record.read()
    assert [entry.port for entry in entries] == [port, port + 3]
    for entry in entries:
        assert entry.server.version().endswith("-lite")
        assert any(str(entry.server) in line and str(entry.log) in line for line in output.splitlines())
        assert "listening" in entry.log.read_text()
    assert support.scores("expert", "--episodes", 1)["simulator"] == "lite"
    assert support.scores("expert", "--episodes", 1, "--sim", "builtin")["simulator"] == "builtin"
    overlapping = support.command("fleet", "start", "--port", port + 1, status=2)
    assert f"add servers with --port {port + 6}" in overlapping.stderr

    os.kill(entries[0].pid, signal.SIGSTOP)
    run_launch_script("stop_servers.sh")
    assert all(support.is_gone(entry.pid) for entry in entries)
    assert unmanaged.version
    assert "No servers" in run_launch_script("stop_servers.sh")


def test_unreal_is_spread_over_the_gpus_and_stopped_with_its_children(unreal):
    port = support.free_port(3)
    main(["start", "3", "--port", str(port), "--gpus", "2,0"])
    assert (unreal / "calls").read_text().splitlines() == [
        f"-carla-rpc-port={port + 3 * i} -RenderOffScreen -nosound -graphicsadapter={gpu}"
        for i, gpu in enumerate((2, 0, 2))
    ]
    entries = record.read()
    children = [child.pid for entry in entries for child in psutil.Process(entry.pid).children(recursive=True)]
    assert len(children) == 3
    assert all(entry.server.version() for entry in entries)
    os.kill(entries[0].pid, signal.SIGKILL)  # only the wrapper
    main(["stop"])
    assert all(map(support.is_gone, children))


def test_docker_containers_get_a_gpu_and_a_log_and_are_stopped_by_id(tools):
    port = support.free_port(2)
    main(["start", "2", "--port", str(port), "--docker"])
    runs = [line for line in (tools / "calls").read_text().splitlines() if line.startswith("run")]
    entries = record.read()
    for i, (line, entry) in enumerate(zip(runs, entries, strict=True)):
        assert f"--net=host --runtime=nvidia --env=NVIDIA_VISIBLE_DEVICES={('GPU-aaa', 'GPU-bbb')[i]} " in line
        assert f" bash CarlaUE4.sh -carla-rpc-port={port + 3 * i} -RenderOffScreen" in line
        support.wait_for(lambda entry=entry: "listening" in entry.log.read_text())
    assert control.memory_megabytes(entries[0].server) == pytest.approx(1610.6, abs=0.1)
    main(["stop"])
    for entry in entries:
        assert f"rm --force {entry.container}" in (tools / "calls").read_text()
        assert entry.server.version() is None
        assert support.is_gone(entry.pid)


def test_one_server_that_crashes_on_start_is_reported_and_takes_the_rest_down(unreal):
    port = support.free_port(2)
    (unreal / f"crash-{port + 3}").touch()
    with pytest.raises(RunError, match=rf"(?s)port {port + 3} exited while starting.*Signal 11"):
        main(["start", "2", "--port", str(port)])
    assert record.read() == []
    assert control.first_port_in_use(port) is None


def test_a_dry_run_prints_the_commands_and_starts_nothing(unreal, capsys):
    main(["start", "4", "--no-render", "--dry-run", "--", "-quality-level=Low"])
    assert capsys.readouterr().out.splitlines() == [
        f"'{unreal}/CarlaUE4.sh' -carla-rpc-port={2000 + 3 * i} -nullrhi -nosound "
        f"-quality-level=Low -graphicsadapter={i % 3}"
        for i in range(4)
    ]
    assert not (unreal / "calls").exists()


def test_what_cannot_work_is_refused_before_anything_starts(unreal, monkeypatch):
    port = support.free_port()

    def refused(message, *arguments):
        with pytest.raises(CarlaRLError, match=message):
            main(["start", "--port", str(port), *arguments])

    refused("there is no GPU 5", "--gpus", "0,5")
    refused("whole number from 1", "0")
    with socket.create_server(("127.0.0.1", port + 2)):
        refused(f"port {port + 2} is in use")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    refused("refuses to run as root")
    monkeypatch.setenv("CARLA_ROOT", str(unreal.parent))
    refused("has no CarlaUE4.sh")
    assert not (unreal / "calls").exists()


def test_a_cancelled_restart_is_no_failure_even_on_the_last_try():
    entry = record.ServerEntry("lite", support.free_port(), ["sleep", "600"])
    with record.edit() as entries:
        entries[entry.port] = entry
    cancelled = threading.Event()
    cancelled.set()
    control.restart_or_wait(entry.server, timeout=600, retries=0, cancelled=cancelled)
    (restarted,) = record.read()
    assert control.is_running(restarted)
    with pytest.raises(control.WaitCancelled):
        control.wait_until_up(restarted, 600, cancelled)
    with pytest.raises(RunError, match="did not answer within 0 s"):
        control.wait_until_up(restarted, -0.0123)


def test_a_dead_server_is_an_error_and_its_reused_process_id_is_left_alone(tmp_path):
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as unrelated:
        try:
            entry = record.ServerEntry("lite", support.free_port(), ["true"], pid=unrelated.pid, token="old")
            with record.edit() as entries:
                entries[entry.port] = entry
            stored = json.loads((tmp_path / "home" / "servers.json").read_text())
            assert stored["servers"] == [dataclasses.asdict(entry)]
            error_output = support.command("train", "--task", "Straight", "--out", tmp_path / "run", status=2).stderr
            assert f"port {entry.port} is no longer running" in error_output
            assert "does not answer. See" in support.command("doctor", status=1).stdout
            main(["stop"])
            assert unrelated.poll() is None
        finally:
            unrelated.kill()
