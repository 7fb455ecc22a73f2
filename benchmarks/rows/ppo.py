"""PPO's steps a second on Drive from `objects`, beside Stable-Baselines3 and the machine's limit.

A tiny learning rate keeps the first policy in all three. One that learns changes how long episodes are, and a
reset costs as much as fifty steps. No evaluation falls in the timed steps. Only our run leaves resets out of its count.
"""

from __future__ import annotations

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import module, set_flags

from rows import Row, rate_between, wait_for_metrics

FLAGS = {"task": "Drive", "obs": "objects", "algo": "ppo"}
# Plain PPO in one town, which SB3 can match: none of the recipe's teacher, random cars or replayed failures.
SETTINGS = {
    "teacher": "",
    "task.towns": "City",
    "task.drive.replay_failures": 0,
    **{f"task.randomise.{key}": 0 for key in ("gains", "drag", "lag", "shift_gap")},
    "collect.num_envs": 128,
    "agent.batch_size": 1024,
    "agent.network.features": 64,
    "agent.network.width": 128,
    "agent.network.depth": 2,
    "agent.learning_rate": 1e-12,
    "agent.ppo.critic_learning_rate": 1e-12,
}
WARMUP_ROLLOUTS = 2
ROLLOUTS = 8


def our_rate(out: Path, device: str = "cpu", **settings: Any) -> float:
    """In a real run."""
    flags = [f"--{name}={value}" for name, value in FLAGS.items()]
    command = module(
        "train", *flags, "--device", device, "--minutes", 60, "--out", out, *set_flags(SETTINGS | settings)
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        try:
            points = wait_for_metrics(run, out, count=15, after_updates=50)
        finally:
            run.terminate()
    return rate_between(points[0], points[-1], "step")


def sb3_rate(threads: int, device: str = "cpu", rollouts: int = ROLLOUTS, **settings: Any) -> float:
    import torch
    from peers.sb3_ppo import make_ppo

    from carla_rl import Trainer

    torch.set_num_threads(threads)
    ours = Trainer(**FLAGS, settings=SETTINGS | settings).settings
    rollout_steps = ours["agent"]["ppo"]["rollout_steps"]
    model = make_ppo(ours, device).learn(WARMUP_ROLLOUTS * rollout_steps)
    started_at = time.monotonic()
    model.learn(rollouts * rollout_steps, reset_num_timesteps=False)
    return rollouts * rollout_steps / (time.monotonic() - started_at)


def throughput_bound() -> float:
    """If every core did nothing but step the simulator and run the networks, each as fast as on one core alone."""
    import torch

    from carla_rl.agents.networks.inputs import CPU, to_inputs
    from carla_rl.training.runtime import resources
    from rows.parts import Parts

    parts = Parts(**FLAGS, device="cpu", actors=1, settings=SETTINGS)
    torch.set_num_threads(1)
    actor = parts.actor
    agent = parts.config.agent
    algorithm = parts.learner.algorithm
    while parts.rate_limiter.actors_may_step:
        actor.step()
    parts.learner.update(0.5)
    batch = parts.next_batch()
    learning = agent.ppo.epochs * parts.seconds_per_update(2, batch)
    with torch.no_grad():
        started_at = time.monotonic()
        for _ in range(100):
            algorithm.evaluate_actions(batch.observation, batch.action)
        learning += (time.monotonic() - started_at) / 100

    envs = actor._env
    space_spec = algorithm.policy_spec.space_spec
    steps = (WARMUP_ROLLOUTS + ROLLOUTS) * agent.rollout_steps // envs.num_envs
    observation = actor._observation
    times = []
    for _ in range(steps):
        inputs = to_inputs(space_spec, space_spec.pack(observation), CPU)
        noise = torch.randn(envs.num_envs, space_spec.actions)
        started_at = time.monotonic()
        with torch.inference_mode():
            actions, _ = actor._network.actor.sample(actor._network.encoder(inputs), noise)
        observation, *_ = envs.step(actions.numpy())
        times.append(time.monotonic() - started_at)
    timed = times[steps * WARMUP_ROLLOUTS // (WARMUP_ROLLOUTS + ROLLOUTS) :]
    return resources.cores() / (sum(timed) / len(timed) / envs.num_envs + learning / agent.batch_size)


def rows(folder: Path) -> Iterator[Row]:
    from carla_rl.training.runtime import resources

    ours = []
    theirs = []
    limits = []
    for repeat in range(3):
        limits.append(throughput_bound())
        ours.append(our_rate(folder / f"ppo-{repeat}"))
        theirs.append(sb3_rate(resources.cores()))
    yield Row("PPO's steps a second on Drive from `objects`; SB3's PPO", ours, theirs, min_ratio=2.5)
    yield Row("The same; the limit", ours, limits, min_ratio=0.8)
