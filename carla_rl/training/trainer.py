"""A training run from its first check to its last message."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
from pathlib import Path

from carla_rl.errors import CarlaRLError, DivergedError
from carla_rl.evaluation.summary import describe_endings, describe_place, describe_scores
from carla_rl.fleet.selection import check_servers
from carla_rl.review.report import refresh_report
from carla_rl.runs.env_spec import EnvSpec
from carla_rl.runs.folder import RunFolder, check_unused
from carla_rl.training.config.resolve import Plan
from carla_rl.training.display import Display, clock
from carla_rl.training.logger import RunLogger
from carla_rl.training.runtime.interrupts import Interrupts
from carla_rl.training.runtime.messages import Failed
from carla_rl.training.runtime.supervisor import Supervisor
from carla_rl.training.shared_state import share


def train(plan: Plan, out: Path | None, resumed: RunFolder | None, display: Display) -> int:
    """Trains in a new folder, or goes on in `resumed`. Returns the exit status."""
    with contextlib.ExitStack() as stack:
        if out is not None:
            check_unused(out)
        remote = plan.servers[: plan.actors] if plan.config.ray else ()  # their own nodes claim and check these
        local = tuple(stack.enter_context(server.claim()) for server in plan.servers[len(remote) :])
        plan = dataclasses.replace(plan, servers=remote + local)
        if local:
            check_servers(local, display.say)
        else:
            _try_out(plan.env_spec)
        folder = resumed or stack.enter_context(contextlib.closing(RunFolder.create(out, plan.env_spec.name)))
        interrupts = stack.enter_context(Interrupts())
        had_finished = folder.read_record().get("status") == "finished"
        logger = RunLogger(folder, share(plan), display)
        if had_finished and logger.finished:
            logger.write_record("finished")
            remedy = (
                "raise its eval.stop_at_* target with --set"
                if logger.target_reached
                else "add a larger --steps or --minutes"
            )
            logger.say(f"This run has already finished. To extend it, {remedy}.")
            return 0

        logger.say(_introduction(plan, folder.path))
        try:
            with display.live():
                _carry_out(logger, interrupts)
                logger.report(now=True)
            saved = logger.save()
            logger.write_record("finished" if logger.evaluated_at_end else "interrupted")
        except Exception as error:
            failure = Failed.of(error)
            if failure.kind is CarlaRLError and resumed is None and not logger.shared.updates:
                folder.discard()
                raise
            _give_up(logger, failure)
            if failure.kind is Exception:
                raise
            raise failure.kind(f"{failure.message}\n{_what_is_kept(logger)}") from None

        for remark in refresh_report(logger.paths):
            logger.say(remark)
        if logger.evaluated_at_end:
            logger.say(_conclusion(logger))
            return 0
        logger.say(f"Stopped at step {logger.shared.replay.steps:,}{' and saved' * saved}. {_how_to_resume(logger)}")
        return 128 + interrupts.signal


def _try_out(env_spec: EnvSpec) -> None:
    """Finds an unfit town at once, and compiles the kernels once rather than in every process."""
    for place in range(env_spec.num_towns):
        with contextlib.closing(env_spec.open(place, None, worlds=2 * env_spec.space_spec().agents)) as env:
            env.reset(seed=0)
            env.step(env.action_space.sample())


def _carry_out(logger: RunLogger, interrupts: Interrupts) -> None:
    if logger.shared.plan.config.serial:
        from carla_rl.training.runtime.serial import SerialRun  # loads torch, which a supervisor does without

        SerialRun(logger, interrupts).run()
    else:
        Supervisor(logger, interrupts).run()


def _give_up(logger: RunLogger, failure: Failed) -> None:
    """Saves what can be saved; the disk may be the trouble."""
    logger.log(f"error: {failure.message}")
    if not logger.checkpointer.has_checkpoint or (logger.has_advanced and failure.kind is not DivergedError):
        with contextlib.suppress(OSError):
            logger.save()
    with contextlib.suppress(OSError):
        logger.write_record("failed", failure.message)
    refresh_report(logger.paths)


def _what_is_kept(logger: RunLogger) -> str:
    kept = "The last good checkpoint is kept." if logger.checkpointer.has_checkpoint else "Nothing was saved."
    return f"{kept} {_how_to_resume(logger)}"


def _how_to_resume(logger: RunLogger) -> str:
    return f"Continue with: python -m carla_rl.train --resume {shlex.quote(str(logger.paths.path))}"


def _introduction(plan: Plan, path: Path) -> str:
    config = plan.config
    budget = [f"{config.steps:,} steps"] if config.steps else []
    budget += [f"{config.minutes:g} minutes"] if config.minutes else []
    actors = f"{plan.actors} actor{'s' * (plan.actors > 1)}"
    actors += f" on the Ray cluster at {config.ray}," * bool(config.ray)
    learners = f"learner{'s' * (config.learners > 1)} on {', '.join(plan.devices)}"
    senses = f" from {config.task.obs}" if config.task else ""
    if plan.servers:
        evaluator = "takes turns on" if plan.evaluator_takes_turns else "on"
        where = f"{actors} on {', '.join(config.servers[: plan.actors])}; evaluator {evaluator} {plan.evaluator_server}"
    elif config.env:
        where = f"{actors} with {plan.actors * plan.worlds} environments"
    else:
        where = f"{actors} on the built-in simulator, {plan.actors * plan.worlds // plan.space_spec.agents} worlds"
    return (
        f"Training {config.algo} on {plan.env_spec.name}{senses} for {' or '.join(budget)}, into {path}\n"
        f"{where}; {learners}{'; all in one process' * config.serial}."
    )


def _conclusion(logger: RunLogger) -> str:
    best = logger.best
    shared = logger.shared
    paths = logger.paths
    assert best is not None
    lines = [
        f"Finished {shared.replay.steps:,} steps and {shared.updates:,} updates in {clock(shared.seconds)}"
        f"{', at the target score' * logger.target_reached}.",
        f"The best policy (step {best['step']:,}) over {best['episodes']} validation episodes"
        f"{describe_place(best)}:\n  {describe_scores(best)}",
    ]
    if best["town"] and best["success_rate"] < 0.9:
        more = f"--resume {shlex.quote(str(paths.path))} --steps {round(2 * shared.replay.steps + 100, -2)}"
        lines.append(f"It does not drive reliably yet (endings: {describe_endings(best)}). To train on: {more}")
    if any(paths.videos.glob("*.mp4")):
        lines.append(f"  Videos:  {paths.videos}")
    lines.append(f"  Policy:  {paths.best}")
    lines.append(f"  Review:  python -m carla_rl.review {shlex.quote(str(paths.path))}, or open {paths.report}")
    lines.append(f"  Test it: python -m carla_rl.evaluate {shlex.quote(str(paths.path))}")
    return "\n".join(lines)
