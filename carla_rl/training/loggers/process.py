"""The trackers' processes, as the run sees them. Nothing here raises, or waits before the run has been saved."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from carla_rl.runs.folder import RunFolder
from carla_rl.training.loggers import TRACKERS
from carla_rl.training.loggers.tracker import CallFailed, Finish, Opened, TrackerJob
from carla_rl.training.runtime.forking.client import child_environment
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.messages import Channel

SILENCE_SECONDS = 30.0  # after which a library counts as hung, unless it was computing, as it does when it starts
FINISH_SECONDS = 120.0  # for sending the rest after a run
INTERRUPTED_FINISH_SECONDS = 8.0  # clusters allow about 30 s after SIGTERM
ANNOUNCED_WAIT_SECONDS = 5.0
SAMPLE_SECONDS = 1.0  # between readings of a process's CPU time
MAX_SAMPLE_SECONDS = 3.0  # that one reading counts for, since the run may have been suspended
COMPUTING_SHARE = 0.02  # of a core
POLL_SECONDS = 0.05


class TrackerProcess:
    def __init__(self, job: TrackerJob, folder: RunFolder, say: Callable[[str], None]) -> None:
        self.library = job.library
        self._say = say
        self._has_warned = False
        self._is_over = False
        self._silent_seconds = 0.0
        self._cpu_seconds = 0.0
        self._sampled_at = time.monotonic()
        self._descendants: set[psutil.Process] = set()
        environment = child_environment()
        environment.pop("WANDB_SERVICE", None)  # of a wandb run that the caller has open, which must outlive ours
        own_end, child_end = socket.socketpair()
        self._channel = Channel(own_end)
        with child_end, tempfile.TemporaryFile() as job_file, folder.log.open("ab") as log:
            pickle.dump(job, job_file)
            job_file.seek(0)
            self._child = subprocess.Popen(
                [sys.executable, "-m", "carla_rl.training.loggers.uploader", job.library, str(child_end.fileno())],
                stdin=job_file,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[child_end.fileno(), folder.pinned.descriptor],
                start_new_session=True,
            )

    def poll(self) -> bool:
        """Reports what it has said. Returns whether it is still at work."""
        if self._is_over:
            return False
        status = self._child.poll()
        for message in self._channel.receive():
            self._silent_seconds = 0.0
            if isinstance(message, Opened):
                self._say(f"Logging to {self.library}: {message.location}")
                self._note_descendants()
            elif isinstance(message, CallFailed):
                self.warn(f"failed ({message.message.rstrip('.')})")
        if status is not None:
            if status:
                self.warn(f"ended with status {status}")
            self.kill()  # now, while the id of its group cannot be another's
            return False
        self._count_silence()
        if self._silent_seconds >= SILENCE_SECONDS:
            self.warn(f"has not answered for {SILENCE_SECONDS:g} s")
            return False
        return True

    def warn(self, problem: str) -> None:
        """Only the first problem is shown."""
        if not self._has_warned:
            self._has_warned = True
            self._say(
                f"WARNING: the logger {self.library} {problem}. The run does not depend on it, and its folder has "
                "everything. Whatever the logger lacks at the end is sent by `train --resume`."
            )

    def request_finish(self, request: Finish) -> None:
        self._channel.send(request)

    def kill(self) -> None:
        """With whatever the library has started."""
        if self._is_over:
            return
        self._is_over = True
        self._note_descendants()
        with contextlib.suppress(OSError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._channel.connection.close()

    def _note_descendants(self) -> None:
        if self._child.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._descendants.update(psutil.Process(self._child.pid).children(recursive=True))

    def _count_silence(self) -> None:
        elapsed = time.monotonic() - self._sampled_at
        if elapsed < SAMPLE_SECONDS:
            return
        self._sampled_at += elapsed
        before = self._cpu_seconds
        with contextlib.suppress(psutil.Error):
            times = psutil.Process(self._child.pid).cpu_times()
            self._cpu_seconds = times.user + times.system
        if self._cpu_seconds - before < COMPUTING_SHARE * elapsed:
            self._silent_seconds += min(elapsed, MAX_SAMPLE_SECONDS)


class Trackers:
    """Those of one run."""

    def __init__(self, folder: RunFolder, say: Callable[[str], None]) -> None:
        self._folder = folder
        self._say = say
        self._processes: list[TrackerProcess] = []

    def start(self, loggers: Sequence[str], name: str, config: dict[str, Any]) -> None:
        folder = self._folder
        for library in [library for library in TRACKERS if library in loggers]:
            try:
                sizes = {path.name: path.stat().st_size for path in (folder.metrics, folder.evals)}
                job = TrackerJob(library, folder.pinned, name, config, sizes)
                self._processes.append(TrackerProcess(job, folder, self._say))
            except OSError as error:
                self._say(f"WARNING: the logger {library} could not be started ({error.strerror}).")

    def poll(self) -> None:
        for process in self._processes:
            process.poll()

    def finish(self, status: str, best: Mapping[str, Any] | None, interrupts: Interrupts) -> None:
        """Lets them send the rest, for a while or until another Ctrl-C, and ends them."""
        signals_before = interrupts.count
        patience = INTERRUPTED_FINISH_SECONDS if interrupts.signal else FINISH_SECONDS
        started_at = time.monotonic()
        is_announced = False
        try:
            for process in self._processes:
                process.request_finish(Finish(status, best or {}))
            while working := [process for process in self._processes if process.poll()]:
                waited = time.monotonic() - started_at
                if waited > patience or interrupts.count > signals_before:
                    for process in working:
                        process.warn("had not sent everything when it was stopped")
                    break
                if waited > ANNOUNCED_WAIT_SECONDS and not is_announced:
                    is_announced = True
                    self._say(f"Waiting for {' and '.join(process.library for process in working)}. Ctrl-C skips that.")
                time.sleep(POLL_SECONDS)
        finally:
            self.close()

    def close(self) -> None:
        while self._processes:
            self._processes.pop().kill()
