"""The process that trains or tests one run of a sweep."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from carla_rl.sweep.runs import SweepRun
from carla_rl.sweep.slots import Slot
from carla_rl.training.runtime.resources import CORES_VARIABLE, PR_SET_PDEATHSIG

TRAIN = "train"
EVALUATE = "evaluate"
STOP_SIGNALS = {TRAIN: signal.SIGTERM, EVALUATE: signal.SIGINT}  # on which each saves, or leaves its server clean
TEST_GRACE_SECONDS = 15.0  # a test has nothing to save


class Job:
    def __init__(self, command: str, arguments: Sequence[str], run: SweepRun, slot: Slot, lock: int) -> None:
        """The process inherits `lock`, so that the sweep's folder stays taken until the last of its runs has saved."""
        self.command = command
        self.run = run
        self.slot = slot
        self._stopped_at: float | None = None
        run.output.parent.mkdir(exist_ok=True)
        environment = {"OMP_NUM_THREADS": str(slot.cores), "OPENBLAS_NUM_THREADS": "1", **os.environ}
        with run.output.open("ab") as output:
            self._output_start = output.tell()
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"carla_rl.{command}", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**environment, CORES_VARIABLE: str(slot.cores)},
                pass_fds=[lock],
                preexec_fn=_detach(STOP_SIGNALS[command]),
            )

    def poll(self) -> int | None:
        """Its exit status, once it has one."""
        is_overdue = self._stopped_at is not None and time.monotonic() > self._stopped_at + TEST_GRACE_SECONDS
        if is_overdue and self.command == EVALUATE:
            self.kill()
        return self._process.poll()

    def stop(self) -> None:
        self._stopped_at = self._stopped_at or time.monotonic()
        self._process.send_signal(STOP_SIGNALS[self.command])
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        """Its workers end by themselves."""
        self._process.kill()

    def signal_group(self, number: int) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def explain_failure(self) -> str:
        status = self._process.returncode
        if status < 0:
            return f"`{self.command}` was killed by signal {-status} ({signal.strsignal(-status)})."
        text = ""
        with contextlib.suppress(OSError), self.run.output.open("rb") as output:
            output.seek(self._output_start)
            text = output.read().decode(errors="replace")
        _, found, message = f"\n{text}".rpartition("\nerror: ")
        lines = [line for line in message.strip().splitlines() if "--resume" not in line]
        if found:
            return "\n".join(lines)
        return " ".join([f"`{self.command}` ended with status {status}.", *lines[-1:]])


def _detach(stop_signal: int) -> Callable[[], None]:
    """Makes the function that a new process runs first.

    In a group of its own, it gets the terminal's signals only from the sweep. It stops if the sweep is killed.
    """
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def detach() -> None:
        os.setpgid(0, 0)
        if prctl is not None:
            prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(stop_signal))

    return detach
