"""Has the official evaluator drive routes on lite servers, and keeps each drive as it ends."""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from carla_rl.errors import CarlaRLError
from carla_rl.files import write_json
from carla_rl.roads.leaderboard.route_file import town_name
from judging import routes
from judging.drives import COMPARED, Drive
from judging.installation import EVALUATOR, INSIDE, Installation

NAMESPACE = ("unshare", "--map-root-user", "--net")
NEW_ROUTE = "========= Preparing"  # the evaluator prints this before each route,
EACH_TICK = "=== [Agent]"  # and this at each tick
COLOUR = re.compile(r"\x1b\[\d+m")
ANSWER_SECONDS = 120  # that the evaluator waits for the server or the agent
SILENT_SECONDS = 300  # after which it has hung, as the Traffic Manager now and then does when a town is loaded


class Evaluator:
    def __init__(self, installation: Installation) -> None:
        if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*NAMESPACE, "true"]).returncode:
            raise CarlaRLError(
                "cannot make a network namespace, which keeps the Traffic Manager off the network. Install `unshare` "
                "and `ip`, and allow unprivileged user namespaces."
            )
        self._installation = installation
        self._client_version = installation.client_version()
        self._sessions: list[subprocess.Popen[str]] = []
        self._is_stopping = threading.Event()

    def drive(self, drives: Sequence[Drive], jobs: int) -> None:
        """One evaluator takes the routes that a driver has in a town, or those of all erratic drivers."""
        batches: dict[tuple[str, str], list[Drive]] = {}
        for drive in drives:
            group = drive.driver if drive.driver in COMPARED else "erratic"
            batches.setdefault((group, town_name(drive.spec)), []).append(drive)
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            try:
                list(pool.map(self._drive_batch, batches.values()))
            except BaseException:
                self._is_stopping.set()
                for session in self._sessions:
                    _end(session)
                raise

    def _drive_batch(self, drives: list[Drive]) -> None:
        """The evaluator gives up when the simulation crashes, and then another takes the rest."""
        while drives and not self._is_stopping.is_set():
            with tempfile.TemporaryDirectory() as folder:
                attempted = self._run_session(drives, Path(folder))
            drives = drives[attempted:]

    def _run_session(self, drives: list[Drive], folder: Path) -> int:
        """Returns how many of the drives were begun."""
        session = subprocess.Popen(
            self._prepare(drives, folder),
            cwd=folder,
            env=self._installation.environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._sessions.append(session)
        outputs = _output_by_route(session)
        _, opening = next(outputs)
        attempted = 0
        for seconds, printed in outputs:
            if not self._is_stopping.is_set():
                self._keep(drives[attempted], attempted, folder, seconds, printed)
            attempted += 1
        session.wait()
        if not attempted and not self._is_stopping.is_set():
            raise CarlaRLError(f"the evaluator did not start. It printed:\n{opening}")
        return attempted

    def _prepare(self, drives: list[Drive], folder: Path) -> list[str]:
        """Writes a session's files, and returns its command."""
        routes.write_batch([drive.route_file for drive in drives], folder / "routes.xml")
        listed = [{"driver": each.driver, "recording": str(folder / f"{n}.npz")} for n, each in enumerate(drives)]
        write_json(folder / "job.json", {"checkpoint": str(folder / "results.json"), "drives": listed})
        flags = {
            "host": "127.0.0.1",
            "routes": folder / "routes.xml",
            "agent": INSIDE / "recording_agent.py",
            "agent-config": folder / "job.json",
            "track": "MAP",
            "checkpoint": folder / "results.json",
            "timeout": ANSWER_SECONDS,
        }
        session = [sys.executable, str(Path(__file__).with_name("session.py"))]
        server = [town_name(drives[0].spec), self._client_version, str(folder / "server.log")]
        evaluator = [self._installation.python, "-u", str(self._installation.leaderboard / EVALUATOR)]
        return [*NAMESPACE, *session, *server, *evaluator, *(f"--{name}={value}" for name, value in flags.items())]

    def _keep(self, drive: Drive, index: int, folder: Path, seconds: float, printed: str) -> None:
        records = json.loads((folder / "results.json").read_text())["_checkpoint"]["records"]
        record = records[index] if index < len(records) else {"status": "Failed - The evaluator died or hung"}
        drive.official_file("").parent.mkdir(parents=True, exist_ok=True)
        drive.official_file(".npz").unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.move(folder / f"{index}.npz", drive.official_file(".npz"))
        write_json(
            drive.official_file(".json"), record | {"wall_seconds": seconds, "version": self._installation.version}
        )
        if not drive.is_judged:
            printed += f"The server printed:\n{(folder / 'server.log').read_text()}"
        drive.official_file(".log").write_text(printed)
        print(f"{drive}: {record['status']}, in {seconds:.0f} s", file=sys.stderr, flush=True)


def _output_by_route(session: subprocess.Popen[str]) -> Iterator[tuple[float, str]]:
    """The seconds taken and what was printed: before the first route, and then for each."""
    lines: list[str] = []
    started_at = time.monotonic()
    for line in _lines_of(session):
        if NEW_ROUTE in line:
            yield time.monotonic() - started_at, "".join(lines)
            lines = []
            started_at = time.monotonic()
        if not line.startswith(EACH_TICK):
            lines.append(COLOUR.sub("", line))
    yield time.monotonic() - started_at, "".join(lines)


def _lines_of(session: subprocess.Popen[str]) -> Iterator[str]:
    """Ends a session that has fallen silent."""
    assert session.stdout is not None
    heard_at = time.monotonic()

    def watch() -> None:
        while session.poll() is None and time.monotonic() - heard_at < SILENT_SECONDS:
            time.sleep(1)
        _end(session)

    threading.Thread(target=watch, daemon=True).start()
    for line in session.stdout:
        heard_at = time.monotonic()
        yield line


def _end(session: subprocess.Popen[str]) -> None:
    if session.poll() is None:
        os.killpg(session.pid, signal.SIGKILL)
