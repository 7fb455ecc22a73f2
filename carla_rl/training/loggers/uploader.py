"""A tracker's process. It sends what is new in the run's files, and notes how far it has come in loggers/NAME.json."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import math
import os
import pickle
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from carla_rl.files import check_format, write_json
from carla_rl.training.loggers import TRACKERS
from carla_rl.training.loggers.tracker import (
    Alive,
    CallFailed,
    Finish,
    Identity,
    Opened,
    Point,
    Tracker,
    TrackerJob,
    flatten,
)
from carla_rl.training.runtime import resources
from carla_rl.training.runtime.messages import Channel

FORMAT = 1
POLL_SECONDS = 1.0
RETRY_SECONDS = 30.0
READ_BYTES = 1 << 15  # of curves for one call, and then the rest of the last row


@dataclasses.dataclass
class Sent:
    """What the tracker's run has been given."""

    run: Identity = dataclasses.field(default_factory=dict)
    offsets: dict[str, int] = dataclasses.field(default_factory=dict)  # into the files of curves, in bytes
    videos: list[str] = dataclasses.field(default_factory=list)
    count: int = 0  # points and videos


class Uploader:
    def __init__(self, job: TrackerJob, tell: Callable[[object], None]) -> None:
        self._job = job
        self._tell = tell
        self._state_file = job.paths.loggers / f"{job.library}.json"
        self._sent = self._read_state()
        self._tracker: Tracker | None = None
        self._has_config = False

    def catch_up(self) -> Tracker:
        """After an exception, the next call goes on from where this one was."""
        if self._tracker is None:
            self._tracker = self._open()
        if not self._has_config:
            self._tracker.log_config(self._job.config)
            self._has_config = True
        self._send_curves(self._tracker, self._job.paths.metrics, "train/")
        self._send_curves(self._tracker, self._job.paths.evals, "eval/")
        self._send_videos(self._tracker)
        return self._tracker

    def finish(self, request: Finish) -> None:
        self.catch_up().finish(request.status, _numbers(request.best, "best/"))

    def _open(self) -> Tracker:
        tracker = make_tracker(self._job.library)
        self._tell(Alive())
        identity = tracker.open(self._job.name, self._sent.run)
        if identity["id"] != self._sent.run.get("id"):
            self._sent = Sent()
        self._sent.run = identity
        self._save_state()
        self._tell(Opened(tracker.location()))
        return tracker

    def _send_curves(self, tracker: Tracker, path: Path, prefix: str) -> None:
        while lines := _whole_lines(path, self._sent.offsets.get(path.name, 0)):
            points = []
            for line in lines:
                with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # a crash damaged the row
                    row = json.loads(line)
                    points.append(Point(row.pop("step"), _numbers(row, prefix)))
            tracker.log_points(points, self._sent.count)
            self._sent.count += len(points)
            self._sent.offsets[path.name] = self._sent.offsets.get(path.name, 0) + sum(map(len, lines))
            self._save_state()

    def _send_videos(self, tracker: Tracker) -> None:
        sent = set(self._sent.videos)
        videos = [(re.match(r"(?:step|best)-(\d+)-", path.name), path) for path in self._job.paths.videos.glob("*.mp4")]
        for step, path in sorted((int(match[1]), path) for match, path in videos if match and path.name not in sent):
            tracker.log_video(path.resolve(), step, self._sent.count)
            self._sent.count += 1
            self._sent.videos.append(path.name)
            self._save_state()

    def _read_state(self) -> Sent:
        try:
            values = json.loads(self._state_file.read_bytes())
            check_format(values.pop("format"), FORMAT, f"loggers/{self._state_file.name}")
            sent = Sent(**values)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return Sent()
        sent.offsets = {name: min(sent.offsets.get(name, 0), size) for name, size in self._job.sizes.items()}
        write_json(self._state_file, {"format": FORMAT, **dataclasses.asdict(sent)})
        return sent

    def _save_state(self) -> None:
        write_json(self._state_file, {"format": FORMAT, **dataclasses.asdict(self._sent)})
        self._tell(Alive())


def make_tracker(library: str) -> Tracker:
    """Imports the library."""
    module, _, name = TRACKERS[library].partition(":")
    return getattr(importlib.import_module(f"carla_rl.training.loggers.{module}"), name)()


def _whole_lines(path: Path, offset: int) -> list[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return [line for line in file.readlines(READ_BYTES) if line.endswith(b"\n")]
    except FileNotFoundError:
        return []


def _numbers(values: Mapping[str, Any], prefix: str) -> dict[str, float]:
    flat = flatten(values, "/", prefix)
    return {name: value for name, value in flat.items() if isinstance(value, (int, float)) and math.isfinite(value)}


def _attempt(work: Callable[[], object], channel: Channel, described: set[str]) -> bool:
    """Whether it worked. The traceback of each kind of failure goes to log.txt once."""
    try:
        work()
    except Exception as error:
        kind = type(error).__name__
        if kind not in described:
            described.add(kind)
            traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        channel.send(CallFailed(f"{kind}: {first_line}"))
        return False
    return True


def _follow(job: TrackerJob, channel: Channel) -> None:
    uploader = Uploader(job, channel.send)
    described: set[str] = set()
    retry_at = 0.0
    requests = channel.receive()
    while not requests and not channel.closed:
        if time.monotonic() >= retry_at and not _attempt(uploader.catch_up, channel, described):
            retry_at = time.monotonic() + RETRY_SECONDS
        channel.send(Alive())
        requests = channel.receive(POLL_SECONDS)
    request = requests[0] if requests else Finish("failed", {})  # the run was killed
    _attempt(lambda: uploader.finish(request), channel, described)


def main() -> None:
    """The arguments are the library (for `ps`) and the channel's file descriptor. The job is on standard input."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # a cluster signals every process, and the run then says Finish
    resources.end_with_parent()
    channel = Channel(socket.socket(fileno=int(sys.argv[-1])))
    channel.connection.set_inheritable(False)
    _follow(pickle.load(sys.stdin.buffer), channel)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)  # after a failure, the library's own exit handlers would try again


if __name__ == "__main__":
    main()
