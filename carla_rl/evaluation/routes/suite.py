"""Evaluates a driver on routes with scenarios, on all cores or servers. Only the episodes' measures stay in memory."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import carla_rl
from carla_rl.cli import counted
from carla_rl.env.tasks.drive.config import DriveConfig
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import metrics
from carla_rl.evaluation.drivers import DriverChoice
from carla_rl.evaluation.routes import plan, results_file
from carla_rl.evaluation.routes.journal import FOLDER, Journal
from carla_rl.evaluation.routes.progress import RouteProgress
from carla_rl.evaluation.routes.worker import Job
from carla_rl.evaluation.routes.workers import Workers
from carla_rl.runs import episode_archive
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.seeds import SeedSet
from carla_rl.sim.carla.address import ServerAddress, simulator_name
from carla_rl.sim.labels import SIMULATOR_LABELS

METRES_FOR_A_WORKER = 2000.0  # less is driven before another process has started


@dataclasses.dataclass(frozen=True)
class RouteResult:
    """Like an EvalResult, with the episodes on disk."""

    scores: dict[str, Any]
    journal: Journal
    episodes_folder: Path | None  # which has their towns
    routes_digest: str | None  # of a file's routes

    @property
    def _drives(self) -> list[dict[str, Any]]:
        return [self.journal.finished[number] for number in sorted(self.journal.finished)]

    @property
    def towns(self) -> dict[str, str]:
        """The digest of each, by name."""
        return {drive["measures"]["row"]["town"]: drive["measures"].get("town_digest", "") for drive in self._drives}

    def rows(self) -> list[dict[str, Any]]:
        return [drive["measures"]["row"] for drive in self._drives]

    def results(self) -> dict[str, Any] | None:
        """The contents of results.json, if the drives went on to the Leaderboard's endings."""
        version = self.scores["leaderboard"]
        if version is None:
            return None
        return results_file.results([drive["record"] for drive in self._drives], version, self.scores["simulator"])

    def store(self, name: str, about: Mapping[str, Any]) -> EpisodeArchive | None:
        """None if the evaluation was finished earlier, and its archive has been deleted since."""
        assert self.episodes_folder is not None
        path = self.episodes_folder / f"{name}.zip"
        if self.journal.has_all_steps():
            rows = [drive["measures"]["row"] | drive["preview"] for drive in self._drives]
            parts = [self.journal.steps_file(row["episode"]) for row in rows]
            episode_archive.store_parts(path, {**about, "scores": self.scores}, rows, parts)
            self.journal.remove_steps()
        return EpisodeArchive(path) if path.exists() else None


@dataclasses.dataclass
class RouteSuite:
    task: DriveConfig
    seed: int
    servers: Sequence[ServerAddress]  # none for the built-in simulator
    max_workers: int  # there
    stack: contextlib.ExitStack  # holds the results' files
    is_quiet: bool = False

    def on_test_routes(self, driver: DriverChoice, episodes: int, episodes_folder: Path | None) -> RouteResult:
        drives = plan.plan_test_routes(self.task, episodes)
        self._simulator()
        return self._evaluate(driver, drives, self._scratch_journal(), episodes_folder)

    def on_every_route(
        self,
        driver: DriverChoice,
        repetitions: int,
        out: Path | None,
        episodes_folder: Path | None,
        warn: Callable[[str], None],
    ) -> RouteResult:
        """With `out`, it drives only what has not been finished there."""
        drives = plan.plan_every_route(self.task, repetitions, SeedSet.TEST.first(self.seed), warn)
        identity = {
            "the policy": driver.digest,
            "the routes": plan.routes_digest(self.task, drives),
            "the towns": [] if self.servers else plan.check_lanes(self.task),
            "--seed": self.seed,
            "--repetitions": repetitions,
            "--leaderboard": self.task.drive.leaderboard,
            "the simulator": self._simulator(),
            "the version of carla_rl": carla_rl.__version__,
            **_settings(self.task),
        }
        journal = self.stack.enter_context(Journal(out / FOLDER).opened(identity)) if out else self._scratch_journal()
        if journal.finished and driver.may_read_files:
            warn(
                f"these scores include {len(journal.finished):,} earlier drives. If anything that the policy loads has "
                f"changed since, such as its weights, they are wrong: delete {journal.folder} and evaluate again."
            )
        result = self._evaluate(driver, drives, journal, episodes_folder)
        result.scores["routes_apart"] = None  # every route is driven, whichever a policy was trained on
        for town in result.scores["by_town"].values():
            town["route_split"] = None
        return result

    def _scratch_journal(self) -> Journal:
        return Journal(Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="carla_rl-"))))

    def _simulator(self) -> str:
        names = {simulator_name(server.wait()) for server in self.servers} or {"builtin"}
        if len(names) > 1:
            raise CarlaRLError("a result is of one simulator, and these are lite and CARLA servers. Give one kind.")
        return names.pop()

    def _evaluate(
        self, driver: DriverChoice, drives: Sequence[plan.Planned], journal: Journal, episodes_folder: Path | None
    ) -> RouteResult:
        display = RouteProgress(len(drives), sum(drive.metres for drive in drives), self.is_quiet)
        left = [drive for drive in drives if drive.number not in journal.finished]
        for number in journal.finished:
            display.add(drives[number].metres)
        if journal.finished:
            display.say(f"{len(journal.finished):,} of {len(drives):,} drives are already in {journal.folder.parent}.")
        if left:
            servers = self._servers_for(left)
            workers = counted(len(servers), "worker")
            display.say(f"Drives to go: {len(left):,}, with {workers} on the {SIMULATOR_LABELS[self._simulator()]}.")
            first_seed = SeedSet.TEST.first(self.seed)
            job = Job(
                self.task, driver.make_driver, first_seed, episodes_folder, driver.is_batched, driver.can_be_pickled
            )
            try:
                with display.live():
                    Workers(job, left, servers, journal, display).run()
            except BaseException:
                if journal.finished and journal.folder.name == FOLDER:
                    kept = f"Finished drives: {len(journal.finished):,}."
                    display.say(f"{kept} Run the same command again to go on from there.")
                raise
        measures = [journal.finished[drive.number]["measures"] for drive in drives]
        scores = metrics.summarise_measures(self.task, measures)
        return RouteResult(scores, journal, episodes_folder, plan.file_digest(self.task))

    def _servers_for(self, drives: Sequence[plan.Planned]) -> Sequence[ServerAddress | None]:
        """One for each worker."""
        if self.servers:
            return self.servers[: len(drives)]
        worthwhile = math.ceil(sum(drive.metres for drive in drives) / METRES_FOR_A_WORKER)
        return [None] * min(self.max_workers, worthwhile, len(drives))


def _settings(task: DriveConfig) -> dict[str, Any]:
    """By dotted key, but for those that say where the routes are."""

    def flat(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in values.items():
            found |= flat(value, f"{prefix}.{key}") if isinstance(value, dict) else {f"{prefix}.{key}": value}
        return found

    left_out = {"towns": True, "drive": {"routes_file", "route_ids", "leaderboard"}}
    return flat(task.model_dump(mode="json", exclude=left_out), "task")  # type: ignore[arg-type]
