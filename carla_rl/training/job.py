"""One training run, from its settings to its last message. The `train` command and `Trainer` both drive it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.errors import CarlaRLError, DivergedError, RunError
from carla_rl.files import expand_path, write_bytes
from carla_rl.fleet.selection import check_servers
from carla_rl.review.report import refresh_report
from carla_rl.runs.env_spec import EnvSpec
from carla_rl.runs.folder import MissingFileError, PinnedPaths, RunFolder, RunPaths, check_unused
from carla_rl.training import summary
from carla_rl.training.callbacks import Callbacks
from carla_rl.training.checkpointing import Checkpointer
from carla_rl.training.config import overrides
from carla_rl.training.config.named_code import with_folders
from carla_rl.training.config.overrides import Assignment
from carla_rl.training.config.resolve import ResolvedConfig, resolve
from carla_rl.training.config.schema import Config
from carla_rl.training.coordinator import Coordinator
from carla_rl.training.data.datasets import describe_datasets
from carla_rl.training.display import Display
from carla_rl.training.logger import RunLabels, RunLogger
from carla_rl.training.runtime.forking.client import ForkServer
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.messages import Failed
from carla_rl.training.runtime.supervisor import Supervisor
from carla_rl.training.runtime.suspension import RunClock
from carla_rl.training.shared_state import SharedState
from carla_rl.user_code import UserCodeError

DELETION_SECONDS = 3.0  # for a deletion that has begun with some file to reach the whole folder


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    path: Path  # the run folder
    finished: bool  # False if it was interrupted


def _warn(message: str) -> None:
    print(message, file=sys.stderr)


class TrainingJob:
    """Resolves a run's settings when it is made. Only within `run` does it hold anything."""

    def __init__(self, flags: Mapping[str, Any], assignments: Sequence[Assignment] = (), verbose: bool = True) -> None:
        """`flags` are those of the `train` command, by name. `assignments` are its --set values."""
        self._verbose = verbose
        self._out = expand_path(flags["out"]) if flags.get("out") else None
        self._existing: Path | None = None  # the folder that `run` continues
        if flags.get("resume") is None:
            config = overrides.new_config(flags, assignments, _warn)
        else:
            self._existing = self._folder_to_resume(flags)
            with contextlib.closing(RunFolder.reopen(self._existing)) as folder, folder.real_paths_in_errors():
                config = overrides.resumed_config(folder, flags, assignments)
        self._resolved = resolve(config, _warn, bool(flags["trust_code"]))

    @property
    def config(self) -> Config:
        """Every setting, with the defaults for this machine filled in."""
        return self._resolved.config

    @property
    def policy_spec(self) -> PolicySpec:
        return self._resolved.policy_spec

    def print_config(self) -> None:
        print(with_folders(self.config).as_toml(), end="")

    def run(
        self, interrupts: Interrupts, callbacks: Callbacks | None = None, fork_server: ForkServer | None = None
    ) -> TrainingResult:
        """Trains until the budget is used, a target or a callback ends it, or a signal arrives. Raises if it fails.

        Another call continues the same run. A `fork_server` that was started earlier saves time, and is closed.
        """
        display = Display(self._verbose)
        with contextlib.ExitStack() as stack:
            fork_server = stack.enter_context(contextlib.closing(fork_server or ForkServer()))
            if self.config.serial:
                fork_server.close()
            else:
                fork_server.start()
            folder = None
            if self._existing is not None:
                folder = stack.enter_context(contextlib.closing(RunFolder.reopen(self._existing)))
            elif self._out is not None:
                check_unused(self._out)
            resolved = self._claim_simulators(stack, display)
            shared = resolved.make_shared_state(display.say)  # before the folder, as a data set may prove damaged
            if folder is None:
                folder = stack.enter_context(contextlib.closing(RunFolder.create(self._out, resolved.env_spec.name)))
            working_folder = Path() if folder.path.is_absolute() else Path.cwd()  # a callback may leave it
            stack.callback(self._remember, folder, working_folder)
            stack.enter_context(interrupts)
            clock = stack.enter_context(RunClock())
            with folder.real_paths_in_errors():
                had_finished = folder.read_record().get("status") == "finished"
                callbacks = callbacks or Callbacks((), interrupts)
                coordinator = self._start_run(folder, resolved, shared, clock, display, callbacks)
                stack.callback(_finish_trackers, coordinator.logger, interrupts)
                if had_finished and coordinator.finished:
                    _leave_finished(coordinator, resolved, folder)
                else:
                    self._train_in(folder, resolved, coordinator, interrupts, fork_server)
            return TrainingResult(working_folder / folder.path, finished=coordinator.logger.status == "finished")

    def _folder_to_resume(self, flags: Mapping[str, Any]) -> Path:
        path = expand_path(flags["resume"])
        names_another_folder = self._out is not None and self._out.resolve() != path.resolve()
        if flags.get("config") or flags.get("init_from") or names_another_folder:
            raise CarlaRLError(
                "--resume uses the run's own folder and settings. Leave out --out, --config and --init-from."
            )
        return path

    def _remember(self, folder: RunFolder, working_folder: Path) -> None:
        if folder.config.exists():  # it was not discarded
            self._existing = working_folder / folder.path

    def _claim_simulators(self, stack: contextlib.ExitStack, display: Display) -> ResolvedConfig:
        """Checks that the simulators work. Returns the config with its servers claimed until `stack` closes."""
        resolved = self._resolved
        num_remote = resolved.num_actors if resolved.config.ray else 0
        remote = resolved.servers[:num_remote]  # their own nodes claim and check these
        local = tuple(stack.enter_context(server.claim()) for server in resolved.servers[num_remote:])
        if local:
            check_servers(local, display.say)
        else:
            _smoke_test(resolved.env_spec)
        return dataclasses.replace(resolved, servers=remote + local)

    def _train_in(
        self,
        folder: RunFolder,
        resolved: ResolvedConfig,
        coordinator: Coordinator,
        interrupts: Interrupts,
        fork_server: ForkServer,
    ) -> None:
        logger = coordinator.logger
        logger.log_datasets(describe_datasets(resolved.datasets))
        logger.log_start()
        logger.say(summary.describe_start(resolved, RunPaths(folder.path)))
        _start_trackers(logger, resolved.config, folder)
        try:
            with logger.display.live():
                self._run_loop(resolved, coordinator, folder.pinned, interrupts, fork_server)
                coordinator.record_progress(force=True)
            saved = coordinator.save_checkpoint()
            status = "finished" if coordinator.final_evaluation_done else "interrupted"
            callback_error = coordinator.callbacks.error
            logger.write_record(status, None if callback_error is None else f"a callback raised {callback_error!r}")
            _write_report(folder, logger)
        except Exception as error:
            failure = Failed.of(error)
            if failure.kind is MissingFileError and not folder.is_gone:
                time.sleep(DELETION_SECONDS)
            if folder.is_gone:
                raise _rescue(coordinator, folder) from None
            if failure.kind is CarlaRLError and self._existing is None and not coordinator.shared.updates:
                logger.trackers.close()
                folder.discard()  # bad input, found only once the workers had started
                raise
            _save_after_failure(coordinator, failure)
            _record_failure(logger, folder, failure.message)
            if failure.kind is Exception:
                raise
            has_checkpoint = coordinator.checkpointer.has_checkpoint
            kept = "The last good checkpoint is kept." if has_checkpoint else "Nothing was saved."
            if failure.kind in (UserCodeError, DivergedError):
                advice = summary.how_to_resume_after_fix(resolved, RunPaths(folder.path))
            else:
                advice = summary.how_to_resume(RunPaths(folder.path))
            raise failure.kind(f"{failure.message}\n{kept} {advice}") from None

        paths = RunPaths(folder.path)
        if coordinator.final_evaluation_done:
            logger.say(summary.describe_end(coordinator, paths))
            return
        and_saved = " and saved" if saved else ""
        shared = coordinator.shared
        logger.say(f"Stopped at {shared.step_name} {shared.steps:,}{and_saved}. {summary.how_to_resume(paths)}")

    def _start_run(
        self,
        folder: RunFolder,
        resolved: ResolvedConfig,
        shared: SharedState,
        clock: RunClock,
        display: Display,
        callbacks: Callbacks,
    ) -> Coordinator:
        """Builds the parts of the main process, and restores the folder's newest checkpoint if it has one."""
        config = resolved.config
        rate_limiter = resolved.make_rate_limiter(shared)
        env_spec = resolved.env_spec
        labels = RunLabels(env_spec.name, config.algo, ",".join(resolved.devices), env_spec.version, config.name)
        logger = RunLogger(labels, folder, shared, rate_limiter, display)
        checkpointer = Checkpointer(config.checkpoint, folder, shared, config.as_toml(), logger.say)
        state = checkpointer.restore(resolved.policy_spec, resolved.env_spec, with_actor_states=config.serial)
        coordinator = Coordinator(config.eval, shared, rate_limiter, logger, checkpointer, clock, callbacks)
        coordinator.start(state)
        return coordinator

    def _run_loop(
        self,
        resolved: ResolvedConfig,
        coordinator: Coordinator,
        paths: PinnedPaths,
        interrupts: Interrupts,
        fork_server: ForkServer,
    ) -> None:
        if resolved.config.serial:
            from carla_rl.training.runtime.serial import SerialRunner  # loads all three workers' code

            SerialRunner(resolved, coordinator, paths, interrupts).run()
        else:
            Supervisor(resolved, coordinator, paths, interrupts, fork_server).run()


def _smoke_test(env_spec: EnvSpec) -> None:
    """Finds an unsuitable town at once, and compiles the kernels once rather than in every process."""
    num_envs = 2 * env_spec.space_spec().agents
    for town_index in range(env_spec.num_towns):
        with contextlib.closing(env_spec.open(town_index, None, num_envs)) as env:
            env.reset(seed=0)
            env.step(env.action_space.sample())


def _leave_finished(coordinator: Coordinator, resolved: ResolvedConfig, folder: RunFolder) -> None:
    """It can still be renamed, and sent to a logger."""
    logger = coordinator.logger
    old_name = folder.read_record().get("name", "")
    logger.write_record("finished")
    if resolved.config.name != old_name:
        _rename_in_config(folder, resolved.config.name)
        _write_report(folder, logger)
        logger.say(f'The run is now named "{resolved.config.name}".')
    if coordinator.target_reached:
        remedy = "raise its eval.stop_at_* target with --set"
    else:
        remedy = "add a larger --steps or --minutes"
    logger.say(f"This run has already finished. To extend it, {remedy}.")
    _start_trackers(logger, resolved.config, folder)


def _rename_in_config(folder: RunFolder, name: str) -> None:
    """The rest stays as the run was trained, whatever else this resume was given."""
    first_table = re.compile(r"^(?=\[)|\Z", re.MULTILINE)
    keys, tables = first_table.split(folder.config.read_text("utf-8"), maxsplit=1)
    line = tomli_w.dumps({"name": name})
    keys, count = re.subn(r"^name *=.*\n", lambda _: line, keys, flags=re.MULTILINE)
    write_bytes(folder.config, (keys + ("" if count else line) + tables).encode())


def _start_trackers(logger: RunLogger, config: Config, folder: RunFolder) -> None:
    if config.logger:
        values = json.loads(json.dumps(config.as_dict() | logger.made_by))  # without the code that references carry
        logger.trackers.start(config.logger, config.name or folder.path.resolve().name, values)


def _finish_trackers(logger: RunLogger, interrupts: Interrupts) -> None:
    logger.trackers.finish("failed" if logger.status == "running" else logger.status, logger.best, interrupts)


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
        steps = coordinator.shared.steps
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
