"""A worker's loop: it asks for routes, drives them and hands in each result. It also runs as a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from carla_rl.cli import limit_garbage_collection
from carla_rl.env.gym_env import make_vector_env
from carla_rl.env.tasks.drive.config import DriveConfig
from carla_rl.env.tasks.drive.sources import SkippedScenarioWarning, routes_of
from carla_rl.errors import CarlaRLError, RunError
from carla_rl.evaluation import metrics
from carla_rl.evaluation.rollouts import MAX_EPISODES_WITH_IMAGES
from carla_rl.evaluation.routes import results_file
from carla_rl.evaluation.routes.driving import Drive, drive_routes, drives_in_split
from carla_rl.evaluation.routes.plan import Planned
from carla_rl.evaluation.suites import DriverFactory
from carla_rl.runs import episode_archive
from carla_rl.runs.episode import Episode
from carla_rl.sim.carla.address import ServerAddress

REPORT_SECONDS = 1.0  # between reports of progress, at which a worker also learns that its parent is gone


class Job(NamedTuple):
    task: DriveConfig
    make_driver: DriverFactory
    first_seed: int
    episodes_folder: Path | None  # where the archive will be, if the steps are to be kept
    is_batched: bool = True  # whether the driver can drive several worlds at once
    can_be_pickled: bool = True  # if not, there is one worker, in this process


class FirstBatch(NamedTuple):
    """Asks for a list of Planned in one town. An empty one means that all is done."""


class NextDrive(NamedTuple):
    """Asks for another Planned in that town, or None."""


class Underway(NamedTuple):
    metres: float  # completed of the routes that are being driven


class Finished(NamedTuple):
    number: int
    drive: dict[str, Any]  # its `measures`, and perhaps its `record` for results.json and its `preview`
    steps: bytes | None


Ask = Callable[[Any], Any]
"""Takes one of the four messages above, and returns the answer."""


def work(job: Job, server: ServerAddress | None, ask: Ask) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkippedScenarioWarning)  # the results name them
        while batch := ask(FirstBatch()):
            _work_in_town(job, server, ask, batch)


def _work_in_town(job: Job, server: ServerAddress | None, ask: Ask, batch: Sequence[Planned]) -> None:
    env = make_vector_env(job.task, batch[0].town, server, len(batch), "test")
    started_at = {}
    counts = {False: 0, True: 0}  # of failures and successes; the first of each keep a server's images
    reported_at = time.monotonic()

    def drives() -> Iterator[Drive]:
        for planned in itertools.chain(batch, iter(lambda: ask(NextDrive()), None)):
            started_at[planned.number] = time.monotonic()
            if planned.route is None:
                yield from drives_in_split(env, job.first_seed, [planned.number])
            else:
                yield Drive(planned.number, planned.seed, planned.route, planned.repetition)

    def report() -> None:
        nonlocal reported_at
        if time.monotonic() > reported_at + REPORT_SECONDS:
            state = env.core.state
            ask(Underway(float(state.criteria["furthest"][state.ending == 0].sum())))
            reported_at = time.monotonic()

    with contextlib.closing(env):
        for episode in drive_routes(env, job.make_driver(env), drives(), report):
            counts[episode.success] += 1
            if counts[episode.success] > MAX_EPISODES_WITH_IMAGES:
                episode = dataclasses.replace(episode, images={})
            ask(_result(job, episode, time.monotonic() - started_at.pop(episode.number)))


def _result(job: Job, episode: Episode, wall_seconds: float) -> Finished:
    drive: dict[str, Any] = {"measures": metrics.measure(episode)}
    if episode.leaderboard:
        drive["record"] = results_file.record_of(episode, wall_seconds)
    if job.episodes_folder is None:
        return Finished(episode.number, drive, None)
    episode_archive.store_town(job.episodes_folder, episode.town)
    drive["preview"] = episode_archive.preview(episode)
    return Finished(episode.number, drive, episode_archive.as_part(episode))


def main(descriptor: int) -> None:
    """Its parent sends the Job and the server, answers each message, and raises any error that it is sent."""
    limit_garbage_collection()
    connection = Connection(descriptor)

    def ask(message: Any) -> Any:
        try:
            connection.send(message)
            return connection.recv()
        except (EOFError, ConnectionError):
            sys.exit()  # its parent is gone

    job, server = ask(None)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    try:
        if job.task.drive.routes_file:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # its parent has said what is odd about the files
                routes_of(job.task.drive)
        work(job, server, ask)
    except (CarlaRLError, OSError) as error:
        ask(error)
    except Exception:
        ask(RunError(f"a worker failed:\n{traceback.format_exc()}"))
