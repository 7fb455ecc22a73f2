"""Time to a policy, beside the peers and release 0.1.0; and how much of the learner's speed a real run keeps."""

from __future__ import annotations

import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common import meets_straight, module

from carla_rl.runs.metrics import read_rows
from rows import Row, rate_between, training, wait_for_metrics

SEEDS = range(5)
TIMEOUT_SECONDS = 240.0  # a peer that has not solved it by then, or within its steps, counts as if it had
RELEASE = "e3c6f38"  # 0.1.0
BENCHMARKS = Path(__file__).resolve().parent.parent


class Peer(NamedTuple):
    name: str
    seeds: int
    target: float | None


PEERS = {"sb3_sac": Peer("SB3's SAC", 5, 4), "sbx_sac": Peer("SBX's SAC", 2, None)}


def our_seconds(out: Path, seed: int) -> float:
    started_at = time.monotonic()
    with training(out, "--seed", seed, "--device", "cpu") as run:
        while not any(map(meets_straight, read_rows(out / "evals.jsonl"))):
            if run.poll() is not None:
                return float("inf")
            time.sleep(0.1)
        return time.monotonic() - started_at


def peer_seconds(peer: str, settings: dict[str, Any]) -> float:
    """Without its evaluations but the last: ours run beside the learner, and a peer's hold it up."""
    started_at = time.monotonic()
    command = [sys.executable, "-m", f"peers.{peer}", json.dumps(settings)]
    try:
        done = subprocess.run(command, cwd=BENCHMARKS, timeout=TIMEOUT_SECONDS, capture_output=True)
        assert done.returncode in (0, 1), done.stderr.decode()
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        evaluation_times = done.stdout
        is_solved = done.returncode == 0
    except subprocess.TimeoutExpired as error:
        evaluation_times = error.stdout or b""
        is_solved = False
    if not is_solved:
        print(f"{peer} did not solve it with seed {settings['seed']}.", file=sys.stderr)
    return time.monotonic() - started_at - sum(map(float, evaluation_times.split()))


def solving(folder: Path) -> Iterator[Row]:
    from carla_rl import Trainer

    _compile_kernels(folder, BENCHMARKS.parent)
    ours = []
    theirs: dict[str, list[float]] = {"sb3_sac": []}
    if importlib.util.find_spec("sbx"):
        theirs["sbx_sac"] = []
    for seed in SEEDS:
        ours.append(our_seconds(folder / f"solve-{seed}", seed))
        for peer, seconds in theirs.items():
            if seed < PEERS[peer].seeds:
                seconds.append(peer_seconds(peer, Trainer(task="Straight", seed=seed).settings))
    for peer, seconds in theirs.items():
        name, seeds, target = PEERS[peer]
        yield Row(
            f"Seconds to solve Straight from `bev`, 5 seeds; {name}, tuned, {seeds} seeds",
            ours,
            seconds,
            target,
            inverse=True,
        )


def _compile_kernels(folder: Path, source: Path) -> None:
    seconds_to_exit(folder / f"warm-{source.name}-{time.time_ns()}", source, "--steps", 1000)


def seconds_to_exit(out: Path, source: Path, *arguments: object) -> float:
    """Of `train --task Straight`, with the package that lies in `source`."""
    started_at = time.monotonic()
    command = module("train", "--task", "Straight", "--out", out.resolve(), *arguments)
    subprocess.run(command, cwd=source, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started_at


def whole_run(folder: Path) -> Iterator[Row]:
    """A run of ours that ends unsolved, or without its videos, counts as endless. It needs a clone with its history."""
    release = folder / "release"
    release.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=BENCHMARKS.parent)
    subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
    for source in (BENCHMARKS.parent, release):
        _compile_kernels(folder, source)
    ours = []
    released = []
    for seed in range(3):
        out = folder / f"whole-{seed}"
        seconds = seconds_to_exit(out, BENCHMARKS.parent, "--seed", seed)
        is_solved = meets_straight(json.loads((out / "run.json").read_text())["best"])
        has_videos = len(list(out.glob("videos/best-*.mp4"))) == 3
        ours.append(seconds if is_solved and has_videos else float("inf"))
        released.append(seconds_to_exit(folder / f"released-{seed}", release, "--seed", seed))
    yield Row("Seconds of `train --task Straight`, from the command to its exit; 0.1.0", ours, released, max_ratio=0.5)


def update_rate_alone(seconds: float, device: str = "cpu", draws: bool = False, **settings: Any) -> float:
    """Updates a second on Straight, with the threads that a run's learner gets. Unless it `draws`, on one batch."""
    from rows.parts import Parts

    parts = Parts(task="Straight", device=device, settings=settings)
    while parts.rate_limiter.warming_up:
        parts.actor.step()
    batch = None if draws else parts.next_batch()
    return 1 / parts.seconds_per_update(seconds, batch)


def updating(folder: Path) -> Iterator[Row]:
    in_a_run = []
    on_one_batch = []
    for repeat in range(3):
        on_one_batch.append(update_rate_alone(4))
        out = folder / f"update-{repeat}"
        with training(out, "--device", "cpu", "--minutes", 5) as run:
            points = wait_for_metrics(run, out, count=10, after_updates=50)
        in_a_run.append(rate_between(points[0], points[-1], "updates"))
        on_one_batch.append(update_rate_alone(4))
    name = "Updates a second in a run, with evaluations and videos; alone on one batch"
    yield Row(name, in_a_run, on_one_batch, min_ratio=0.9)
