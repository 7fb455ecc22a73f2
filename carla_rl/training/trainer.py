"""The Trainer: one training run, from its settings to its last message."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from carla_rl.errors import CarlaRLError, DivergedError, RunError
from carla_rl.files import expand_path
from carla_rl.fleet.selection import check_servers
from carla_rl.review.report import refresh_report
from carla_rl.runs.env_spec import EnvSpec
from carla_rl.runs.folder import MissingFileError, PinnedPaths, RunFolder, RunPaths, check_unused
from carla_rl.training import summary
from carla_rl.training.checkpointing import Checkpointer
from carla_rl.training.config import overrides
from carla_rl.training.config.resolve import ResolvedConfig, resolve
from carla_rl.training.config.schema import Config
from carla_rl.training.coordinator import Coordinator
from carla_rl.training.display import Display
from carla_rl.training.logger import RunLabels, RunLogger
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.messages import Failed
from carla_rl.training.runtime.supervisor import Supervisor
from carla_rl.training.runtime.suspension import RunClock

DELETION_SECONDS = 3.0  # for a deletion that has begun with some file to reach the whole folder


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    path: Path  # the run folder
    finished: bool  # False if it was interrupted
    signal: int = 0  # the signal that interrupted it


class Trainer:
    """Resolves a run's settings when it is made, and runs it in `train`. Close it, to unlock a resumed folder."""

    def __init__(self, flags: Mapping[str, Any], assignments: Sequence[str] = ()) -> None:
        """`flags` are those of the `train` command, by name. `assignments` are its --set values."""
        self._display = Display()
        self._out = expand_path(flags["out"]) if flags.get("out") else None
        self._resumed: RunFolder | None = None
        try:
            if flags.get("resume") is None:
                config = overrides.new_config(flags, assignments)
            else:
                self._resumed = self._reopen(flags)
                with self._resumed.real_paths_in_errors():
                    config = overrides.resumed_config(self._resumed, flags, assignments)
            self._resolved = resolve(config, warn=lambda message: print(message, file=sys.stderr))
        except BaseException:
            self.close()
            raise

    @property
    def config(self) -> Config:
        """Every setting, with the defaults for this machine filled in."""
        return self._resolved.config

    def close(self) -> None:
        if self._resumed is not None:
            self._resumed.close()

    def train(self) -> TrainingResult:
        """Trains until the budget is used, the target is reached or a signal arrives. Raises if the run fails."""
        with contextlib.ExitStack() as stack:
            if self._resumed is None and self._out is not None:
                check_unused(self._out)
            resolved = self._claim_simulators(stack)
            folder = self._resumed
            if folder is None:
                folder = stack.enter_context(contextlib.closing(RunFolder.create(self._out, resolved.env_spec.name)))
            interrupts = stack.enter_context(Interrupts())
            clock = stack.enter_context(RunClock())
            with folder.real_paths_in_errors():
                return self._train_in(folder, resolved, interrupts, clock)

    def _reopen(self, flags: Mapping[str, Any]) -> RunFolder:
        path = expand_path(flags["resume"])
        names_another_folder = self._out is not None and self._out.resolve() != path.resolve()
        if flags.get("config") or flags.get("init_from") or names_another_folder:
            raise CarlaRLError(
                "--resume uses the run's own folder and settings. Leave out --out, --config and --init-from."
            )
        return RunFolder.reopen(path)

    def _claim_simulators(self, stack: contextlib.ExitStack) -> ResolvedConfig:
        """Checks that the simulators work. Returns the config with its servers claimed until `stack` closes."""
        resolved = self._resolved
        num_remote = resolved.num_actors if resolved.config.ray else 0
        remote = resolved.servers[:num_remote]  # their own nodes claim and check these
        local = tuple(stack.enter_context(server.claim()) for server in resolved.servers[num_remote:])
        if local:
            check_servers(local, self._display.say)
        else:
            _smoke_test(resolved.env_spec)
        return dataclasses.replace(resolved, servers=remote + local)

    def _train_in(
        self, folder: RunFolder, resolved: ResolvedConfig, interrupts: Interrupts, clock: RunClock
    ) -> TrainingResult:
        had_finished = folder.read_record().get("status") == "finished"
        coordinator = self._start_run(folder, resolved, clock)
        logger = coordinator.logger
        if had_finished and coordinator.finished:
            logger.write_record("finished")
            if coordinator.target_reached:
                remedy = "raise its eval.stop_at_* target with --set"
            else:
                remedy = "add a larger --steps or --minutes"
            logger.say(f"This run has already finished. To extend it, {remedy}.")
            return TrainingResult(folder.path, finished=True)

        logger.say(summary.describe_start(resolved, RunPaths(folder.path)))
        try:
            with self._display.live():
                self._run_loop(resolved, coordinator, folder.pinned, interrupts)
                coordinator.record_progress(force=True)
            saved = coordinator.save_checkpoint()
            logger.write_record("finished" if coordinator.final_evaluation_done else "interrupted")
            _write_report(folder, logger)
        except Exception as error:
            failure = Failed.of(error)
            if failure.kind is MissingFileError and not folder.is_gone:
                time.sleep(DELETION_SECONDS)
            if folder.is_gone:
                raise _rescue(coordinator, folder) from None
            if failure.kind is CarlaRLError and self._resumed is None and not coordinator.shared.updates:
                folder.discard()  # bad input, found only once the workers had started
                raise
            _save_after_failure(coordinator, failure)
            _record_failure(logger, folder, failure.message)
            if failure.kind is Exception:
                raise
            has_checkpoint = coordinator.checkpointer.has_checkpoint
            kept = "The last good checkpoint is kept." if has_checkpoint else "Nothing was saved."
            raise failure.kind(f"{failure.message}\n{kept} {summary.how_to_resume(RunPaths(folder.path))}") from None

        paths = RunPaths(folder.path)
        if coordinator.final_evaluation_done:
            logger.say(summary.describe_end(coordinator, paths))
            return TrainingResult(paths.path, finished=True)
        and_saved = " and saved" if saved else ""
        logger.say(f"Stopped at step {coordinator.shared.replay.steps:,}{and_saved}. {summary.how_to_resume(paths)}")
        return TrainingResult(paths.path, finished=False, signal=interrupts.signal)

    def _start_run(self, folder: RunFolder, resolved: ResolvedConfig, clock: RunClock) -> Coordinator:
        """Builds the parts of the main process, and restores the folder's newest checkpoint if it has one."""
        config = resolved.config
        shared = resolved.make_shared_state()
        rate_limiter = resolved.make_rate_limiter(shared)
        labels = RunLabels(resolved.env_spec.name, config.algo, ",".join(resolved.devices))
        logger = RunLogger(labels, folder, shared, rate_limiter, self._display)
        checkpointer = Checkpointer(config.checkpoint, folder, shared, config.as_toml(), logger.say)
        state = checkpointer.restore(resolved.policy_spec, resolved.env_spec, with_actor_states=config.serial)
        coordinator = Coordinator(config.eval, shared, rate_limiter, logger, checkpointer, clock)
        coordinator.start(state)
        return coordinator

    def _run_loop(
        self, resolved: ResolvedConfig, coordinator: Coordinator, paths: PinnedPaths, interrupts: Interrupts
    ) -> None:
        if resolved.config.serial:
            from carla_rl.training.runtime.serial import SerialRunner  # loads all three workers' code

            SerialRunner(resolved, coordinator, paths, interrupts).run()
        else:
            Supervisor(resolved, coordinator, paths, interrupts).run()


def _smoke_test(env_spec: EnvSpec) -> None:
    """Finds an unsuitable town at once, and compiles the kernels once rather than in every process."""
    num_envs = 2 * env_spec.space_spec().agents
    for town_index in range(env_spec.num_towns):
        with contextlib.closing(env_spec.open(town_index, None, num_envs)) as env:
            env.reset(seed=0)
            env.step(env.action_space.sample())


def _write_report(folder: RunFolder, logger: RunLogger) -> None:
    """Writes it again if the folder moves meanwhile, because the report's reader goes by the folder's name."""
    while True:
        path = folder.path
        notices = refresh_report(folder.pinned)
        logger.follow_folder()
        if folder.path == path:
            break
    for notice in notices:
        logger.say(notice)


def _rescue(coordinator: Coordinator, folder: RunFolder) -> RunError:
    """Saves a run whose folder is gone from memory to a new folder, and returns the error that says so."""
    cause = f"the run's folder {folder.path} was deleted, or moved to another file system."
    try:
        folder.rescue()
        coordinator.checkpointer.write_config()
        saved = coordinator.save_checkpoint()
    except OSError as error:
        return RunError(f"{cause} The run could not be saved elsewhere ({error.strerror}). Resume any copy of it.")
    _record_failure(coordinator.logger, folder, cause)
    if saved:
        steps = coordinator.shared.replay.steps
        kept = f"The run was saved at step {steps:,} in {folder.path}, without its videos and recorded episodes."
    else:
        kept = f"Learning had not begun, so {folder.path} has only the settings."
    return RunError(f"{cause}\n{kept} {summary.how_to_resume(RunPaths(folder.path))}")


def _save_after_failure(coordinator: Coordinator, failure: Failed) -> None:
    """Saves what can be saved; the disk may be the trouble."""
    has_good_progress = coordinator.has_advanced and failure.kind is not DivergedError
    if has_good_progress or not coordinator.checkpointer.has_checkpoint:
        with contextlib.suppress(OSError):
            coordinator.save_checkpoint()


def _record_failure(logger: RunLogger, folder: RunFolder, message: str) -> None:
    logger.log(f"error: {message}")
    with contextlib.suppress(OSError):
        logger.write_record("failed", folder.with_real_paths(message))
    refresh_report(folder.pinned)
