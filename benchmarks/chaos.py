"""Trains Straight on four lite servers while breaking things at random, then scores the policy on 100 test episodes.

Three servers are restarted by the trainer. The fourth is this script's, which restarts it at once or slowly. The exit
status is 1 unless all faults were injected, of every kind, the run finished by itself, and the policy meets the
Straight figures.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from common import HEADER, isolate, lite_servers, meets_straight, module, row, scores

from carla_rl.fleet import record
from carla_rl.sim.carla.address import Server

STEPS = 50_000
# Short time-outs make the run quicker, not easier. Faults also hit parts that are starting, hence the retries.
SETTINGS = ["timeouts.tick=4", "faults.heartbeat_timeout=10", "faults.retries=20"]
SIGNALS = {"killed": signal.SIGKILL, "aborted": signal.SIGABRT, "frozen": signal.SIGSTOP}
FAULTS = [(part, how) for part in ("actor", "learner", "evaluator") for how in SIGNALS]
FAULTS += [("server", how) for how in ("killed", "frozen", "restarted on its port", "slow to start")]


class OwnServer:
    def __init__(self, port: int) -> None:
        self.address = Server("127.0.0.1", port)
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


def inject(part: str, how: str, trainer: psutil.Process, own: OwnServer, rng: random.Random) -> bool:
    """Returns False if no such part is there to break just now."""
    if how not in SIGNALS:
        if alive := own.address.version() is not None:
            own.restart(delay=8 if how == "slow to start" else 0)
        return alive
    with contextlib.suppress(psutil.Error, IndexError):
        if part == "server":
            victims = [psutil.Process(entry.pid) for entry in record.read() if entry.server.version(0.5)]
        else:
            victims = [child for child in trainer.children() if part in child.cmdline()]
        victim = rng.choice([each for each in victims if each.status() != psutil.STATUS_STOPPED])
        if how == "frozen" and time.time() - victim.create_time() < 15:
            return False  # a process that freezes while it starts is waited for for minutes
        victim.send_signal(SIGNALS[how])
        return True
    return False


def main(flags: argparse.Namespace) -> bool:
    rng = random.Random(flags.seed)
    run = flags.out / "run"
    injected = collections.Counter[tuple[str, str]]()
    with lite_servers(3, flags.port + 3), contextlib.closing(OwnServer(flags.port)) as own:
        servers = ",".join(f"127.0.0.1:{flags.port + 3 * i}" for i in range(4))
        arguments = ["--task", "Straight", "--servers", servers, "--steps", STEPS, "--out", run]
        arguments += [part for setting in SETTINGS for part in ("--set", setting)]
        began = time.monotonic()
        with (
            (flags.out / "output.txt").open("w") as output,
            psutil.Popen(module("train", *arguments), stdout=output) as trainer,
        ):
            try:
                while trainer.poll() is None:
                    time.sleep(rng.uniform(0.1, 0.6))
                    steps = json.loads((run / "run.json").read_text())["steps"] if (run / "run.json").exists() else 0
                    if injected.total() < flags.faults * min(steps / (0.8 * STEPS), 1):  # spread over most of the run
                        for fault in sorted(FAULTS, key=lambda fault: injected[fault] + 3 * rng.random()):
                            if inject(*fault, trainer, own, rng):
                                injected[fault] += 1
                                break
            finally:
                if trainer.poll() is None:
                    trainer.terminate()
        seconds = time.monotonic() - began

    summary = json.loads((run / "run.json").read_text())
    kinds = ", ".join(f"{count} {part} {how}" for (part, how), count in sorted(injected.items()))
    print(f"Injected {injected.total()} faults: {kinds}.")
    print(f"The run {summary['status']}, and counted these restarts: {summary['restarts']}.\n\n{HEADER}")
    with lite_servers(1, flags.port):
        result = scores(run)
        expert = scores("expert")
    complete = injected.total() == flags.faults and len(injected) == len(FAULTS)
    passed = complete and summary["status"] == "finished" and meets_straight(result)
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
