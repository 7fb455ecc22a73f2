"""A run that is suspended: by Ctrl-Z in a real shell, or by SIGSTOP as a scheduler does."""

import contextlib
import itertools
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import threading
import time
import types

import psutil
import pytest
import support
from support import HEARTBEAT_TIMEOUT, TICK_TIMEOUT, TINY, settings, wait_for

from carla_rl.runs.metrics import read_rows
from carla_rl.training.runtime import suspension
from carla_rl.training.runtime.worker import PROBE_SECONDS

CTRL_Z = "\x1a"
HIDE_CURSOR = "\x1b[?25l"
SHOW_CURSOR = "\x1b[?25h"
ERASE_LINE = "\x1b[2K"


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def signal_all(pids, number):
    for pid in pids:
        os.kill(pid, number)


@pytest.fixture
def machine(monkeypatch):
    """The machine's clock, set by hand."""
    state = types.SimpleNamespace(seconds=100.0)
    monkeypatch.setattr(suspension, "time", types.SimpleNamespace(monotonic=lambda: state.seconds, sleep=time.sleep))
    return state


def test_the_clock_counts_slow_work_but_not_a_suspension(machine):
    with suspension.RunClock() as clock:
        machine.seconds += 50
        assert (clock.now(), clock.suspensions) == (50, 0)
        machine.seconds += 1000
        signal.raise_signal(signal.SIGCONT)
        machine.seconds += 7
        assert (clock.now(), clock.suspensions, clock.suspended_seconds) == (57, 1, 1000)
        assert clock.count_suspensions() == 1
    assert signal.getsignal(signal.SIGCONT) == signal.SIG_DFL


def test_a_watched_clock_notices_a_freeze_that_sends_no_signal(machine):
    with suspension.RunClock() as clock, clock.watched():
        machine.seconds += 1
        assert clock.now() == 1
        machine.seconds += 1000
        wait_for(lambda: clock.suspensions)
        assert clock.now() == 1


class Shell:
    """An interactive bash on a terminal of its own."""

    def __init__(self):
        self._terminal, device = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noprofile", "-i"],
            stdin=device,
            stdout=device,
            stderr=device,
            env={**os.environ, "TERM": "xterm", "COLUMNS": "120", "HISTFILE": ""},
        )
        os.close(device)
        self.screen = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._terminal, 4096):
                self.screen += data.decode(errors="replace")

    def type(self, keys, until):
        """Returns what appears on the screen, once that includes `until`."""
        start = len(self.screen)
        os.write(self._terminal, keys.encode())
        wait_for(lambda: until in self.screen[start:])
        return self.screen[start:]

    def close(self):
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()
        self._reader.join(support.PATIENCE)
        os.close(self._terminal)


@pytest.mark.slow
def test_ctrl_z_pauses_the_whole_run_and_fg_bg_and_kill_continue_it(tmp_path):
    out = tmp_path / "run"
    arguments = [*TINY, "--steps", "1e8", "--out", str(out)]
    arguments += settings(faults__heartbeat_timeout=HEARTBEAT_TIMEOUT, eval__every=1000)

    def record():
        return json.loads((out / "run.json").read_text())

    def makes_progress():
        before = record()["updates"]
        wait_for(lambda: record()["updates"] > before)

    with contextlib.closing(Shell()) as shell:
        shell.type(shlex.join([sys.executable, "-m", "carla_rl.train", *arguments]) + "\n", until="Evaluation at")
        makes_progress()
        workers = [process["pid"] for process in record()["processes"]]
        written_at = (out / "run.json").stat().st_mtime
        seconds = record()["seconds"]
        restarts = record()["restarts"]
        shell.type(CTRL_Z, until="Stopped")
        wait_for(lambda: all(map(is_stopped, workers)))
        assert shell.screen.rfind(SHOW_CURSOR) > shell.screen.rfind(HIDE_CURSOR)
        time.sleep(HEARTBEAT_TIMEOUT + 1)
        shell.type("fg\n", until="Going on after a pause")
        makes_progress()
        assert record()["seconds"] - seconds < time.time() - written_at - HEARTBEAT_TIMEOUT

        shell.type(CTRL_Z, until="Stopped")
        start = len(shell.screen)
        shell.type("bg\n", until="Evaluation at")
        makes_progress()
        assert ERASE_LINE not in shell.screen[start:]
        shell.type("fg\n", until="steps/s")
        assert [process["pid"] for process in record()["processes"]] == workers

        shell.type(CTRL_Z, until="Stopped")
        shell.type("kill %1\n", until="and saved")
    assert record()["status"] == "interrupted"
    assert record()["restarts"] == restarts
    assert all(map(support.is_gone, workers))


@pytest.mark.slow
@pytest.mark.parametrize("serial", [False, True])
def test_a_time_out_that_expires_in_a_suspension_is_no_fault(serial, lite, trainer):
    server = lite()
    changes = settings(serial=str(serial).lower(), timeouts__tick=TICK_TIMEOUT, eval__every="1e8")
    run = trainer(*TINY, "--minutes", 100, "--servers", server.address, *changes)
    run.makes_progress()
    processes = [run.process.pid, *run.children()]
    written_at = (run.out / "run.json").stat().st_mtime
    seconds = run.record["seconds"]
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(PROBE_SECONDS + 0.5)  # so that a call is under way, even from an actor that waits for the learner
    signal_all(processes, signal.SIGSTOP)
    time.sleep(TICK_TIMEOUT + 1)
    signal_all(reversed(processes), signal.SIGCONT)
    time.sleep(0.5)
    server.process.send_signal(signal.SIGCONT)
    run.until(lambda: "Connecting again after a pause" in (run.out / "log.txt").read_text())
    run.makes_progress("steps")
    run.makes_progress("steps")
    assert set(run.record["restarts"].values()) == {0}
    assert run.record["seconds"] - seconds < time.time() - written_at - TICK_TIMEOUT
    for before, after in itertools.pairwise(read_rows(run.out / "metrics.jsonl")):
        rate = (after["step"] - before["step"]) / (after["seconds"] - before["seconds"])
        assert after["steps_per_second"] >= 0.98 * rate  # `seconds` is rounded

    # A run that is ended while suspended still tidies up, and leaves no stopped orphan.
    signal_all(processes, signal.SIGSTOP)
    if serial:
        run.process.send_signal(signal.SIGINT)
        run.process.send_signal(signal.SIGCONT)
        assert "and saved" in run.ends_with(130)
    else:
        wait_for(lambda: all(map(is_stopped, processes)))
        run.process.kill()
        wait_for(lambda: all(map(support.is_gone, processes)))
    support.assert_left_clean(server.port)
