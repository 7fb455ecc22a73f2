"""How fast `collect` records each observation, how large the data is, and how fast it is read.

The expert drives with noise 0.2, in one worker. CPU seconds are the command's, less those of the same command for one
step, which leaves out its start. With --jobs, the last rows compare the wall time of that many workers with one's.
"""

from __future__ import annotations

import argparse
import resource
import time
from pathlib import Path

from common import command, isolate, table_header, table_row

import carla_rl
from carla_rl.agents.replay.buffer import transition_bytes

STEPS = {
    "vector": 100_000,
    "objects": 100_000,
    "bev": 50_000,
    "lidar": 10_000,
    "semantic": 10_000,
    "depth": 10_000,
    "camera": 10_000,
}


def cpu_seconds_of_commands() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def collect(out: Path, task: str, obs: str, steps: int, jobs: int = 1) -> tuple[float, float]:
    """Returns its CPU seconds and its wall seconds."""
    cpu_before = cpu_seconds_of_commands()
    started_at = time.monotonic()
    flags = ["--task", task, "--obs", obs, "--noise", 0.2, "--steps", steps, "--jobs", jobs, "--out", out]
    command("collect", "expert", *flags)
    return cpu_seconds_of_commands() - cpu_before, time.monotonic() - started_at


def measure(folder: Path, task: str, obs: str) -> list[str]:
    steps = STEPS[obs]
    collect(folder / "compiling", task, obs, 1)
    start, _ = collect(folder / "start", task, obs, 1)
    cpu, wall = collect(folder / "data", task, obs, steps)
    dataset = carla_rl.Dataset(folder / "data")
    cpu_before = time.process_time()
    for _ in dataset.chunks():
        pass
    reading = time.process_time() - cpu_before
    sizes = [dataset.summary()["bytes"] / steps, transition_bytes(dataset.space_spec)]
    rates = [round(steps / seconds, -2) for seconds in (cpu - start, reading)]
    return [f"`{obs}`", *(f"{value:,.0f}" for value in (steps, *sizes, *rates, wall))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="Town")
    parser.add_argument("--obs", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("collection-%Y%m%d-%H%M%S")))
    flags = parser.parse_args()
    isolate(flags.out)
    columns = ["Bytes a step on disk", "As packed rows", "Recorded a CPU second", "Read a CPU second", "Wall seconds"]
    print(table_header("Observation", "Steps", *columns))
    for obs in flags.obs:
        print(table_row(measure(flags.out / obs, flags.task, obs)), flush=True)
    if flags.jobs > 1:
        print(f"\n{table_header('Workers', 'Wall seconds for 200,000 steps of `bev`', 'Digest of the data')}")
        for jobs in (1, flags.jobs):
            out = flags.out / f"jobs-{jobs}"
            _, wall = collect(out, flags.task, "bev", 200_000, jobs)
            print(table_row([jobs, f"{wall:.0f}", carla_rl.Dataset(out).digest[:12]]), flush=True)
