"""Ships a run's best policy: copies it into models/, tests it, and writes its card.

python tools/make_model.py RUN "carla-rl train --task Straight --serial"
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from carla_rl.agents import serialization
from carla_rl.env.config.task import TaskConfig
from carla_rl.runs.policy_files import read_policy
from carla_rl.settings import read_toml

MODELS = Path(__file__).resolve().parent.parent / "models"
UNSEEN = {"Navigate": ("Town02", "Town10HD"), "Crossing": ("Village", "Town01")}
COLUMNS = {"success_rate": "Success", "return_mean": "Return", "speed_error": "Speed error, m/s"}
COLUMNS |= {"lateral_error": "Lateral error, m", "jerk": "Jerk, m/s³"}


def tested(driver: str, *arguments: str) -> dict[str, Any]:
    options = ["--sim", "builtin", "--leaderboard", "off", "--json"]
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "carla_rl.evaluate", driver, *arguments, *options])
    )


def line(driver: str, result: dict[str, Any]) -> str:
    forms = {key: "-" if result[key] is None else "{:.0%}" if key == "success_rate" else "{:.2f}" for key in COLUMNS}
    cells = [form.format(result[key]) for key, form in forms.items()]
    endings = ", ".join(f"{count} {name}" for name, count in result["endings"].items() if count)
    return f"| {driver} | {result['town']} | {' | '.join(cells)} | {endings} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("command", help="the one that trained it")
    flags = parser.parse_args()
    arrays, notes = serialization.decode("policy", read_policy(flags.run)[1], str(flags.run))
    record = json.loads((flags.run / "run.json").read_text())
    task = notes["task"]
    name = task["name"]
    notes["task"] = TaskConfig.parse(task).as_dict()
    (path := MODELS / f"{name}.safetensors").write_bytes(serialization.encode("policy", arrays, notes))
    seed = read_toml(flags.run / "config.toml", "config file")["seed"]
    rows = []
    minutes = math.ceil(record["seconds"] / 60)
    for town in ([], *(["--town", each] for each in UNSEEN.get(name, ()))):
        expert = tested("expert", "--task", name, *["--set", "task.obs=vector"] * (task["obs"] == "bev"), *town)
        rows += [line("Policy", tested(str(path), *town)), line("Expert", expert)]
    about = f"`{notes['algo']}` from `{task['obs']}`, trained in {', '.join(task['towns'])} on the built-in simulator."
    card = [
        f"# {name}\n",
        f"{about} It has never driven on Unreal.\n",
        f"```sh\n{flags.command}\n```\n",
        f"Seed {seed}; {record['steps']:,} steps and {record['updates']:,} updates, in {minutes} minutes on one core.",
        f"This is the best policy by validation, from step {notes['steps']:,}.\n",
        f"Over 100 test episodes (`carla-rl evaluate {name} --sim builtin`):\n",
        f"| Driver | Town | {' | '.join(COLUMNS.values())} | Endings |\n" + "|---" * (len(COLUMNS) + 3) + "|",
        *rows,
    ]
    path.with_suffix(".md").write_text("\n".join(card) + "\n")
    print("\n".join(rows))
