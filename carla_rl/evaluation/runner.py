"""One evaluation of one policy, from what was asked for to its scores and files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.tasks.drive.config import DriveConfig
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation import record
from carla_rl.evaluation.drivers import EnvRequest, choose_driver
from carla_rl.evaluation.foreign import choice, loading
from carla_rl.evaluation.foreign.base import ForeignPolicy
from carla_rl.evaluation.metrics import mark_other_split
from carla_rl.evaluation.outputs import Outputs
from carla_rl.evaluation.routes.suite import RouteResult, RouteSuite
from carla_rl.evaluation.suites import EvalResult, make_suite
from carla_rl.files import expand_path
from carla_rl.fleet.config import SimulatorChoice
from carla_rl.fleet.selection import check_servers, choose_servers, claim_all_free, claim_first_free
from carla_rl.provenance import provenance
from carla_rl.runs.env_spec import EnvSpec, TaskEnvSpec
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.seeds import SeedSet
from carla_rl.sim.carla.address import ServerAddress

LATEST_LEADERBOARD = "2.1"

Scores = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Options:
    """What the policies of one command share. Most are the flags of the same names."""

    env: EnvRequest
    simulator: SimulatorChoice
    episodes: int
    repetitions: int
    seed: int
    leaderboard: str | None
    videos: int
    csv: Path | None
    vec_normalize: Any
    max_workers: int
    say: Callable[[str], None] | None  # None for no messages and no progress


class Evaluation:
    """Making it checks all that needs no simulator."""

    def __init__(self, source: Any, name: str, out: Path | None, options: Options) -> None:
        """`source` is text or a path as the command takes it, or a policy."""
        self._options = options
        self._say = options.say or (lambda _: None)
        self._name = name
        self._source = os.fspath(source) if isinstance(source, (str, os.PathLike)) else None

        load = functools.partial(loading.load, source, options.env.trust_code, options.vec_normalize)
        policy = load()
        self._foreign = policy if isinstance(policy, ForeignPolicy) else None
        with warnings.catch_warnings(record=True) as of_files:
            if self._foreign is None:
                self._driver = choose_driver(policy, options.env, options.seed)
            else:
                can_reload = self._source is not None and isinstance(options.vec_normalize, str | None)
                self._driver = choice.choose(self._foreign, options.env, load if can_reload else None)
                self._driver = self._driver._replace(caption=name or self._driver.caption)
        self._warnings = [*self._driver.warnings, *dict.fromkeys(str(each.message) for each in of_files)]
        env_spec = self._driver.env_spec
        self._task = env_spec.task if isinstance(env_spec, TaskEnvSpec) else None
        self._leaderboard = _leaderboard_version(options.leaderboard, self._task)

        if self._task is None and (options.simulator.servers or options.simulator.sim == "carla"):
            raise CarlaRLError("--env goes with no task, town, --obs or server. Leave those out.")
        run = RunPaths(expand_path(policy)) if isinstance(policy, str) else None
        self._outputs = Outputs(out, run.path if run and run.record.is_file() else None, options.csv, options.videos)
        self._outputs.check_writable()

    @property
    def title(self) -> str:
        return self._name or self._source or self._driver.about["label"]

    def run(self, show: Callable[[Scores], None]) -> Scores:
        """`show` gets the scores before the files are written, which may take long or fail."""
        simulator = self._options.simulator
        servers = choose_servers(simulator.sim, simulator.servers, simulator.timeouts) if self._task else []
        is_users_own = self._foreign is not None and self._foreign.kind == "python"
        with contextlib.nullcontext() if is_users_own else _one_torch_thread():
            if isinstance(self._task, DriveConfig):
                return self._run_on_routes(self._task, servers, show)
            return self._run_in_process(servers, show)

    def _run_in_process(self, servers: Sequence[ServerAddress], show: Callable[[Scores], None]) -> Scores:
        options = self._options
        driver = self._driver
        with contextlib.ExitStack() as stack:
            server = None
            if servers:
                server = claim_first_free(servers, stack)
                check_servers([server], self._say)
            suite = make_suite(
                driver.env_spec, server, options.episodes, heartbeat=lambda **_: None, is_batched=driver.is_batched
            )
            stack.callback(suite.close)
            first_seed = driver.env_spec.seed(SeedSet.TEST, options.seed)
            result = suite.evaluate(driver.make_driver, first_seed, self._leaderboard)
        self._complete(result.scores)
        show(result.scores)
        self._write_record(result, driver.env_spec)
        self._outputs.write(result, driver.label, options.seed, self._about(driver.env_spec), self._say)
        return result.scores

    def _run_on_routes(
        self, task: DriveConfig, servers: Sequence[ServerAddress], show: Callable[[Scores], None]
    ) -> Scores:
        options = self._options
        driver = self._driver
        every_route = options.env.routes is not None
        rules = task.drive.model_copy(update={"leaderboard": self._leaderboard})
        task = task.model_copy(update={"drive": rules, "split_routes": task.split_routes and not every_route})
        with contextlib.ExitStack() as stack:
            with contextlib.ExitStack() as claims:
                if servers and not driver.can_be_pickled:
                    servers = [claim_first_free(servers, claims)]
                else:
                    servers = claim_all_free(servers, claims)
                if servers:
                    check_servers(servers, self._say)
                max_workers = options.max_workers if driver.can_be_pickled else 1
                suite = RouteSuite(task, options.seed, servers, max_workers, stack, is_quiet=options.say is None)
                folder = self._outputs.episodes_folder(stack, self._say)
                if every_route:
                    out = self._outputs.out if driver.digest else None  # to go on, it must be the same policy
                    result = suite.on_every_route(driver, options.repetitions, out, folder, self._warnings.append)
                else:
                    result = suite.on_test_routes(driver, options.episodes, folder)
            self._complete(result.scores)
            show(result.scores)
            env_spec = TaskEnvSpec(task)
            self._write_record(result, env_spec)
            self._outputs.write_routes(result, driver.label, options.seed, self._about(env_spec), self._say)
        return result.scores

    def _complete(self, scores: Scores) -> None:
        """Adds to the scores what no suite knows."""
        mark_other_split(scores, self._driver.other_split_towns)
        if self._foreign:
            self._foreign.finish()
            self._warnings += self._foreign.warnings
        if self._warnings:
            scores["warnings"] = [*self._warnings, *scores.get("warnings", ())]

    def _about(self, env_spec: EnvSpec) -> dict[str, Any]:
        first_seed = env_spec.seed(SeedSet.TEST, self._options.seed)
        return {"caption": self._driver.caption, "first_seed": str(first_seed), **env_spec.notes()}

    def _write_record(self, result: EvalResult | RouteResult, env_spec: EnvSpec) -> None:
        if self._outputs.out is None:
            return
        options = self._options
        scores = result.scores
        run = self._outputs.run
        normalizer = self._foreign.normalizer if self._foreign else None
        values = {
            "name": self._name,
            "policy": {
                "algo": None,
                "steps": None,
                **self._driver.about,
                "source": self._source,
                "digest": self._driver.digest,
                "run": str(run.resolve()) if run else None,
                "vec_normalize": normalizer.source if normalizer else None,
            },
            **{key: scores.get(key) for key in ("task", "task_version", "simulator", "leaderboard")},
            "towns": dict(result.towns),
            "test_set": {
                "seed": options.seed,
                "episodes": scores["episodes"],
                "routes": result.routes_digest if isinstance(result, RouteResult) else None,
                "repetitions": options.repetitions if options.env.routes else None,
            },
            "rules": record.rules_of(env_spec.as_config()),
            **provenance(),
        }
        self._outputs.write_record(values)


def _leaderboard_version(asked: str | None, task: TaskConfig | None) -> str | None:
    if asked:
        return None if asked == "off" else asked
    if task and task.endings.must_arrive and task.kind.has_driving_score:
        return LATEST_LEADERBOARD
    return None


@contextlib.contextmanager
def _one_torch_thread() -> Iterator[None]:
    """More would spin on the cores that the servers need."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
