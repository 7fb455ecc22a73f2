"""Stores tiny runs as tests/stored/VERSION, which every later release must open. Run it when a format changes."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from carla_rl import __version__

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "stored" / __version__
SMALL = "agent.network.width=8 agent.batch_size=16 collect.num_envs=2 eval.episodes=2 eval.videos=0 eval.final_videos=0"
VIEW = "task.view.size=16 agent.network.filters=2 agent.network.features=4 task.max_steps=30"
RUNS = {
    "dsac": ("--task follow.toml", f"{VIEW} agent.priority.enabled=true collect.replay_size=1000"),
    "ppo": ("--task Park --algo ppo", "agent.ppo.rollout_steps=64 task.max_steps=30"),
    "maddpg": ("--task Crossing --algo maddpg", "task.max_steps=30"),
}
FILES = {
    "car.toml": "format = 1\nthrottle = 0.9\n",
    "follow.toml": 'format = 1\ntowns = ["Ring"]\nvehicle = "car.toml"\n\n[traffic]\nleader = true\n',
}


def command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "carla_rl", *arguments], cwd=FOLDER, check=True)


if __name__ == "__main__":
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists, and must stay as it is. Raise carla_rl.__version__ first.")
    FOLDER.mkdir(parents=True)
    for name, text in FILES.items():
        (FOLDER / name).write_text(text)
    for name, (flags, changes) in RUNS.items():
        assignments = [part for change in f"{SMALL} {changes}".split() for part in ("--set", change)]
        command("train", *flags.split(), *assignments, "--steps", "200", "--serial", "--sim", "builtin", "--out", name)
        shutil.rmtree(FOLDER / name / "tensorboard")  # its file is named after this machine
        for derived in ("report.html", "log.txt", ".lock"):
            (FOLDER / name / derived).unlink()
