"""Stores tiny runs and a data set as tests/stored/VERSION, which every later release must open."""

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
DRIVE_SETTINGS = [
    "teacher=expert",
    "task.towns=Grid",
    "task.drive.types=ParkedObstacleTwoWays",
    "agent.network.features=8",
    "agent.ppo.rollout_steps=64",
]
DISCRETE_SETTINGS = ["task.obs=vector", "task.actions=discrete", "teacher=expert", "collect.replay_size=1000"]
INPUT_FILES = {
    "car.toml": "format = 1\nthrottle = 0.9\n",
    "follow.toml": 'format = 2\ntowns = ["Ring"]\nvehicle = "car.toml"\n\n[traffic]\nleader = true\n',
}


def run_command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "carla_rl", *arguments], cwd=FOLDER, check=True)


def store_run(name: str, task: str, algorithm: str, settings: Sequence[str] = ()) -> None:
    """Trains, and deletes what need not be kept."""
    flags = [word for setting in [*COMMON_SETTINGS, *settings] for word in ("--set", setting)]
    run_command("train", "--task", task, "--algo", algorithm, *COMMON_FLAGS, *flags, "--out", name)

    run = FOLDER / name
    shutil.rmtree(run / "tensorboard")  # its file is named after this machine
    for file in ("report.html", "log.txt", ".lock"):
        (run / file).unlink()


def store_dataset() -> None:
    flags = ["--task", "Curve", "--steps", "150", "--noise", "0.2", "--jobs", "1", "--sim", "builtin"]
    run_command("collect", "expert", *flags, "--out", "dataset")
    (FOLDER / "dataset" / ".lock").unlink()


def main() -> None:
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists, and must stay as it is. Raise carla_rl.__version__ first.")
    FOLDER.mkdir(parents=True)
    for name, text in INPUT_FILES.items():
        (FOLDER / name).write_text(text)
    store_run("dsac", "follow.toml", "dsac", DSAC_SETTINGS)
    store_run("drive", "Drive", "ppo", DRIVE_SETTINGS)
    store_run("maddpg", "Crossing", "maddpg")
    store_run("discrete", "Lane", "dagger", DISCRETE_SETTINGS)
    store_dataset()


if __name__ == "__main__":
    main()
