"""The messages that open and close a run."""

from __future__ import annotations

import shlex
from pathlib import Path

from carla_rl.cli import counted
from carla_rl.env.config.task import versioned_name
from carla_rl.evaluation.summary import describe_endings, describe_failures, describe_place, describe_scores
from carla_rl.runs import code_copy
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.trust_code import modules_named_in
from carla_rl.training.config.resolve import ResolvedConfig
from carla_rl.training.coordinator import Coordinator
from carla_rl.training.display import format_duration
from carla_rl.user_code import Reference

RELIABLE_SUCCESS_RATE = 0.9


def describe_start(resolved: ResolvedConfig, paths: RunPaths) -> str:
    config = resolved.config
    limits = []
    if config.steps:
        limits.append(f"{config.steps:,} {'updates' if config.algorithm.OFFLINE else 'steps'}")
    if config.minutes:
        limits.append(f"{config.minutes:g} minutes")
    observation = f" from {' and '.join(config.task.obs_names)}" if config.task else ""
    name = versioned_name(resolved.env_spec.name, resolved.env_spec.version)
    label = f' as "{config.name}"' if config.name else ""
    learners = "learners" if config.learners > 1 else "learner"
    teacher = f"; taught by {config.teacher}" if config.teacher else ""
    serial = "; all in one process" if config.serial else ""
    return (
        f"Training {config.algo} on {name}{observation} for {' or '.join(limits)}{label}, "
        f"into {paths.path}\n"
        f"{_describe_actors(resolved)}{teacher}; {learners} on {', '.join(resolved.devices)}{serial}."
    )


def _describe_actors(resolved: ResolvedConfig) -> str:
    config = resolved.config
    count = resolved.num_actors
    if not count:
        place = f" on {resolved.servers[-1]}" if resolved.servers else ""
        return f"No actors: only the evaluator drives{place}"
    actors = counted(count, "actor")
    if config.ray:
        actors += f" on the Ray cluster at {config.ray},"
    if resolved.servers:
        evaluator = "takes turns on" if resolved.evaluator_takes_turns else "on"
        return f"{actors} on {', '.join(config.servers[:count])}; evaluator {evaluator} {resolved.servers[-1]}"
    num_envs = count * resolved.envs_per_actor
    if config.env:
        return f"{actors} with {num_envs} environments"
    return f"{actors} on the built-in simulator, {num_envs // resolved.space_spec.agents} worlds"


def describe_end(coordinator: Coordinator, paths: RunPaths) -> str:
    best = coordinator.logger.best
    assert best is not None
    steps = coordinator.shared.steps
    duration = format_duration(coordinator.rate_limiter.seconds)
    reason = ""
    if coordinator.target_reached:
        reason = ", at the target score"
    elif coordinator.callbacks.stop_requested:
        reason = ", as a callback asked"
    folder = shlex.quote(str(paths.path))
    shared = coordinator.shared
    of_steps = "" if shared.is_offline else f"{steps:,} steps and "
    lines = [
        f"Finished {of_steps}{shared.updates:,} updates in {duration}{reason}.",
        f"The best policy ({shared.step_name} {best['step']:,}) over "
        f"{counted(best['episodes'], 'validation episode')}{describe_place(best)}:",
        f"  {describe_scores(best)}",
    ]
    if best["town"] and best["success_rate"] < RELIABLE_SUCCESS_RATE:
        flags = f"--resume {folder} --steps {round(2 * steps + 100, -2)}"
        reasons = describe_failures(best) if "failure_reasons" in best else describe_endings(best)  # as 0.1.0 scored it
        lines.append(f"It does not drive reliably yet ({reasons}). To train on: {flags}")
        if shared.is_offline:
            lines.append("More varied data, as from `collect --noise`, may help more than further updates.")
    if any(paths.videos.glob("*.mp4")):
        lines.append(f"  Videos:  {paths.videos}")
    lines.append(f"  Policy:  {paths.best}")
    lines.append(f"  Review:  python -m carla_rl.review {folder}, or open {paths.report}")
    lines.append(f"  Test it: python -m carla_rl.evaluate {folder}{_trust_flag(paths)}")
    return "\n".join(lines)


def how_to_resume(paths: RunPaths) -> str:
    return f"Continue with: python -m carla_rl.train --resume {shlex.quote(str(paths.path))}{_trust_flag(paths)}"


def how_to_resume_after_fix(resolved: ResolvedConfig, paths: RunPaths) -> str:
    """Names the user's code again, because the run's own copy keeps the mistake."""
    code = resolved.policy_spec.code
    if not code:
        return how_to_resume(paths)
    needs_trust = bool(modules_named_in(resolved.config.as_dict()))
    if any(reference.place == "__main__" for reference in code.values()):  # only Python can name such a class
        keywords = [f"resume={str(paths.path)!r}"]
        if "algo" in code:
            keywords.append(f"algo={_in_python(code['algo'])}")
        if "encoder" in code:
            keywords.append(f"settings={{'agent.network.encoder': {_in_python(code['encoder'])}}}")
        if needs_trust:
            keywords.append("trust_code=True")
        return f"Fix your code, then continue with: carla_rl.Trainer({', '.join(keywords)}).train()"
    arguments = ["--resume", str(paths.path)]
    if "algo" in code:
        arguments += ["--algo", _from_here(code["algo"])]
    if "encoder" in code:
        arguments += ["--set", f"agent.network.encoder={_from_here(code['encoder'])}"]
    if needs_trust:
        arguments.append("--trust-code")
    return f"Fix your code, then continue with: python -m carla_rl.train {shlex.join(arguments)}"


def _from_here(reference: Reference) -> str:
    name = Path(reference.with_folder)
    return str(name.relative_to(Path.cwd()) if name.is_relative_to(Path.cwd()) else name)


def _in_python(reference: Reference) -> str:
    return reference.name if reference.place == "__main__" else repr(_from_here(reference))


def _trust_flag(paths: RunPaths) -> str:
    return " --trust-code" if (paths.path / code_copy.FOLDER).is_dir() else ""
