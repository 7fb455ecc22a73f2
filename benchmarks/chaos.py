"""Trains Straight on four lite servers while breaking things at random, then scores the policy on 100 test episodes.

Three servers are restarted by the trainer. The fourth is this script's, which restarts it at once or slowly. The exit
status is 1 unless all faults were injected, of every kind, the run finished by itself, nothing was lost, and the policy
meets the targets for Straight.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from common import HEADER, isolate, lite_servers, meets_straight, module, row, scores, set_flags

from carla_rl.fleet import record
from carla_rl.sim.carla.address import ServerAddress

STEPS = 50_000
# Short time-outs make the run quicker, not easier.
SETTINGS = {"timeouts.tick": 4, "faults.heartbeat_timeout": 10}
SIGNALS = {"killed": signal.SIGKILL, "aborted": signal.SIGABRT, "frozen": signal.SIGSTOP}
FAULTS = [(part, how) for part in ("actor", "learner", "evaluator") for how in SIGNALS]
FAULTS += [("server", how) for how in ("killed", "frozen", "restarted on its port", "slow to start")]


class ExternalServer:
    """A server that this script restarts, and the trainer only waits for."""

    def __init__(self, port: int) -> None:
        self.address = ServerAddress("127.0.0.1", port)
        self._process = None
        self.restart(delay=0)

    def restart(self, delay: float) -> None:
        self.close()
        command = ["sh", "-c", f'sleep {delay}; exec "$@"', "sh", *module("server", "--port", self.address.port)]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


def inject(part: str, how: str, trainer: psutil.Process, external: ExternalServer, rng: random.Random) -> bool:
    """Returns False if no such part is there to break just now."""
    if how not in SIGNALS:
        alive = external.address.version() is not None
        if alive:
            external.restart(delay=8 if how == "slow to start" else 0)
        return alive
    with contextlib.suppress(psutil.Error, IndexError):
        if part == "server":
            victims = [psutil.Process(entry.pid) for entry in record.read() if entry.server.version(0.5)]
        else:
            victims = [child for child in trainer.children() if child.name().startswith(part)]
        victim = rng.choice([each for each in victims if each.status() != psutil.STATUS_STOPPED])
        if how == "frozen" and time.time() - victim.create_time() < 15:
            return False  # a process that freezes while it starts has minutes before it times out
        victim.send_signal(SIGNALS[how])
        return True
    return False


def faults_due(run: Path, total: int) -> float:
    """They are spread over the first 80% of the run."""
    record_file = run / "run.json"
    steps = json.loads(record_file.read_text())["steps"] if record_file.exists() else 0
    return total * min(steps / (0.8 * STEPS), 1)


def read_lines(path: Path) -> list[dict]:
    """Not `read_rows`, which would skip a damaged line in silence."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses(run: Path) -> list[str]:
    """What the run has lost. A copy of it is resumed on its servers, to see what its last checkpoint holds."""
    metrics = read_lines(run / "metrics.jsonl")
    steps = metrics[-1]["step"]
    pairs = list(itertools.pairwise(metrics))
    repeated = max(before["updates"] - after["updates"] for before, after in pairs)
    print(f"It made {metrics[-1]['updates']:,} updates, and a restart took their count back by at most {repeated}.")
    copy = shutil.copytree(run, run.with_name("resumed"))
    resume = module("train", "--resume", copy, "--steps", steps + 500)
    has_resumed = subprocess.run(resume, stdout=subprocess.DEVNULL, check=False).returncode == 0
    resumed = read_lines(copy / "metrics.jsonl")[-1]
    is_kept = {
        "the count of steps": all(before["step"] <= after["step"] for before, after in pairs),
        "steps of the replay buffer": metrics[-1]["replay_size"] == steps,
        "the last evaluation": read_lines(run / "evals.jsonl")[-1]["step"] == steps,
        "the last checkpoint": has_resumed and resumed["updates"] >= metrics[-1]["updates"],
        "steps of the stored replay buffer": resumed["replay_size"] == resumed["step"] > steps,
    }
    return [name for name, kept in is_kept.items() if not kept]


def main(flags: argparse.Namespace) -> bool:
    rng = random.Random(flags.seed)
    run = flags.out / "run"
    injected = collections.Counter[tuple[str, str]]()
    with lite_servers(3, flags.port + 3), contextlib.closing(ExternalServer(flags.port)) as external:
        servers = ",".join(f"127.0.0.1:{flags.port + 3 * i}" for i in range(4))
        arguments = ["--task", "Straight", "--servers", servers, "--steps", STEPS, "--out", run]
        # Faults can come faster than a worker starts, which the run would rightly take for a crash loop.
        arguments += set_flags(SETTINGS | {"faults.retries": flags.faults})
        started_at = time.monotonic()
        with (
            (flags.out / "output.txt").open("w") as output,
            psutil.Popen(module("train", *arguments), stdout=output) as trainer,
        ):
            try:
                while trainer.poll() is None:
                    time.sleep(rng.uniform(0.1, 0.6))
                    if injected.total() >= faults_due(run, flags.faults):
                        continue
                    rarest_first = sorted(FAULTS, key=lambda fault: injected[fault] + 3 * rng.random())
                    for part, how in rarest_first:
                        if inject(part, how, trainer, external, rng):
                            injected[part, how] += 1
                            break
            finally:
                if trainer.poll() is None:
                    trainer.terminate()
        seconds = time.monotonic() - started_at
        lost = losses(run)

    summary = json.loads((run / "run.json").read_text())
    kinds = ", ".join(f"{count} {part} {how}" for (part, how), count in sorted(injected.items()))
    print(f"Injected {injected.total()} faults: {kinds}.")
    print(f"The run {summary['status']}, and counted these restarts: {summary['restarts']}.")
    print(f"It lost {', '.join(lost) or 'nothing'}.\n\n{HEADER}")
    with lite_servers(1, flags.port):
        result = scores(run)
        expert = scores("expert")
    complete = injected.total() == flags.faults and len(injected) == len(FAULTS)
    passed = complete and summary["status"] == "finished" and not lost and meets_straight(result)
    return row(f"Straight, {injected.total()} faults", result, expert, seconds, passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=104)
    parser.add_argument("--seed", type=int, default=0, help="for the faults")
    parser.add_argument("--port", type=int, default=2400)
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("chaos-%Y%m%d-%H%M%S")))
    options = parser.parse_args()
    isolate(options.out)
    sys.exit(not main(options))
