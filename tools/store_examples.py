"""Stores tiny runs as tests/stored/VERSION, which every later release must open. Run it when a format changes."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from carla_rl import __version__

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "stored" / __version__
COMMON_FLAGS = ["--steps", "200", "--serial", "--sim", "builtin"]
COMMON_SETTINGS = [
    "agent.network.width=8",
    "agent.batch_size=16",
    "collect.num_envs=2",
    "eval.episodes=2",
    "eval.videos=0",
    "eval.final_videos=0",
    "task.max_steps=30",
]
DSAC_SETTINGS = [
    "task.view.size=16",
    "agent.network.filters=2",
    "agent.network.features=4",
    "agent.priority.enabled=true",
    "collect.replay_size=1000",
]
INPUT_FILES = {
    "car.toml": "format = 1\nthrottle = 0.9\n",
    "follow.toml": 'format = 1\ntowns = ["Ring"]\nvehicle = "car.toml"\n\n[traffic]\nleader = true\n',
}


def store_run(algorithm: str, task: str, settings: Sequence[str] = ()) -> None:
    """Trains into a folder named after the algorithm, and deletes what need not be kept."""
    command = [sys.executable, "-m", "carla_rl", "train", "--task", task, "--algo", algorithm, *COMMON_FLAGS]
    for setting in [*COMMON_SETTINGS, *settings]:
        command += ["--set", setting]
    subprocess.run([*command, "--out", algorithm], cwd=FOLDER, check=True)

    run = FOLDER / algorithm
    shutil.rmtree(run / "tensorboard")  # its file is named after this machine
    for name in ("report.html", "log.txt", ".lock"):
        (run / name).unlink()


def main() -> None:
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists, and must stay as it is. Raise carla_rl.__version__ first.")
    FOLDER.mkdir(parents=True)
    for name, text in INPUT_FILES.items():
        (FOLDER / name).write_text(text)
    store_run("dsac", "follow.toml", DSAC_SETTINGS)
    store_run("ppo", "Park", ["agent.ppo.rollout_steps=64"])
    store_run("maddpg", "Crossing")


if __name__ == "__main__":
    main()
