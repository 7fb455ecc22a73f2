"""The messages that open and close a run."""

from __future__ import annotations

import shlex

from carla_rl.evaluation.summary import describe_endings, describe_place, describe_scores
from carla_rl.runs.folder import RunPaths
from carla_rl.training.config.resolve import ResolvedConfig
from carla_rl.training.coordinator import Coordinator
from carla_rl.training.display import format_duration

RELIABLE_SUCCESS_RATE = 0.9


def describe_start(resolved: ResolvedConfig, paths: RunPaths) -> str:
    config = resolved.config
    limits = []
    if config.steps:
        limits.append(f"{config.steps:,} steps")
    if config.minutes:
        limits.append(f"{config.minutes:g} minutes")
    observation = f" from {config.task.obs}" if config.task else ""
    learners = "learners" if config.learners > 1 else "learner"
    serial = "; all in one process" if config.serial else ""
    return (
        f"Training {config.algo} on {resolved.env_spec.name}{observation} for {' or '.join(limits)}, "
        f"into {paths.path}\n"
        f"{_describe_actors(resolved)}; {learners} on {', '.join(resolved.devices)}{serial}."
    )


def _describe_actors(resolved: ResolvedConfig) -> str:
    config = resolved.config
    count = resolved.num_actors
    actors = f"{count} actors" if count > 1 else "1 actor"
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
    steps = coordinator.shared.replay.steps
    duration = format_duration(coordinator.rate_limiter.seconds)
    reason = ", at the target score" if coordinator.target_reached else ""
    folder = shlex.quote(str(paths.path))
    lines = [
        f"Finished {steps:,} steps and {coordinator.shared.updates:,} updates in {duration}{reason}.",
        f"The best policy (step {best['step']:,}) over {best['episodes']} validation episodes{describe_place(best)}:",
        f"  {describe_scores(best)}",
    ]
    if best["town"] and best["success_rate"] < RELIABLE_SUCCESS_RATE:
        flags = f"--resume {folder} --steps {round(2 * steps + 100, -2)}"
        lines.append(f"It does not drive reliably yet (endings: {describe_endings(best)}). To train on: {flags}")
    if any(paths.videos.glob("*.mp4")):
        lines.append(f"  Videos:  {paths.videos}")
    lines.append(f"  Policy:  {paths.best}")
    lines.append(f"  Review:  python -m carla_rl.review {folder}, or open {paths.report}")
    lines.append(f"  Test it: python -m carla_rl.evaluate {folder}")
    return "\n".join(lines)


def how_to_resume(paths: RunPaths) -> str:
    return f"Continue with: python -m carla_rl.train --resume {shlex.quote(str(paths.path))}"
