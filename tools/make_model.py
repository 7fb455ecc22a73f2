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
UNSEEN_TOWNS = {"Navigate": ("Town02", "Town10HD"), "Crossing": ("Village", "Town01")}
"""For each task, the towns in which it is tested besides its own."""
METRIC_HEADINGS = {
    "success_rate": "Success",
    "return_mean": "Return",
    "speed_error": "Speed error, m/s",
    "lateral_error": "Lateral error, m",
    "jerk": "Jerk, m/s³",
}


def evaluate(policy: str, *arguments: str) -> dict[str, Any]:
    options = ["--sim", "builtin", "--leaderboard", "off", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "carla_rl.evaluate", policy, *arguments, *options])
    return json.loads(output)


def format_metric(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0%}" if key == "success_rate" else f"{value:.2f}"


def table_row(driver: str, result: dict[str, Any]) -> str:
    metrics = " | ".join(format_metric(key, result[key]) for key in METRIC_HEADINGS)
    endings = ", ".join(f"{count} {name}" for name, count in result["endings"].items() if count)
    return f"| {driver} | {result['town']} | {metrics} | {endings} |"


def result_rows(policy_path: Path, task: dict[str, Any]) -> list[str]:
    """A row for the policy and one for the expert, in the task's own town and in each unseen one."""
    expert_flags = ["--task", task["name"]]
    if task["obs"] == "bev":
        expert_flags += ["--set", "task.obs=vector"]  # the expert does not look at images
    flags_by_town: list[list[str]] = [[]]
    for town in UNSEEN_TOWNS.get(task["name"], ()):
        flags_by_town.append(["--town", town])

    rows = []
    for town_flags in flags_by_town:
        rows.append(table_row("Policy", evaluate(str(policy_path), *town_flags)))
        rows.append(table_row("Expert", evaluate("expert", *expert_flags, *town_flags)))
    return rows


def model_card(run: Path, command: str, metadata: dict[str, Any], rows: list[str]) -> str:
    record = json.loads((run / "run.json").read_text())
    seed = read_toml(run / "config.toml", "config file")["seed"]
    minutes = math.ceil(record["seconds"] / 60)
    task = metadata["task"]
    towns = ", ".join(task["towns"])
    summary = f"`{metadata['algo']}` from `{task['obs']}`, trained in {towns} on the built-in simulator."
    headings = ["Driver", "Town", *METRIC_HEADINGS.values(), "Endings"]
    lines = [
        f"# {task['name']}\n",
        f"{summary} It has never driven on Unreal.\n",
        f"```sh\n{command}\n```\n",
        f"Seed {seed}; {record['steps']:,} steps and {record['updates']:,} updates, in {minutes} minutes on one core.",
        f"This is the best policy by validation, from step {metadata['steps']:,}.\n",
        f"Over 100 test episodes (`carla-rl evaluate {task['name']} --sim builtin`):\n",
        f"| {' | '.join(headings)} |",
        "|---" * len(headings) + "|",
        *rows,
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("command", help="the command that trained it")
    flags = parser.parse_args()

    policy_bytes = read_policy(flags.run)[1]
    arrays, metadata = serialization.decode("policy", policy_bytes, str(flags.run))
    task = metadata["task"]
    shipped_metadata = {**metadata, "task": TaskConfig.parse(task).as_stored()}
    policy_path = MODELS / f"{task['name']}.safetensors"
    policy_path.write_bytes(serialization.encode("policy", arrays, shipped_metadata))

    rows = result_rows(policy_path, task)
    policy_path.with_suffix(".md").write_text(model_card(flags.run, flags.command, metadata, rows))
    print("\n".join(rows))


if __name__ == "__main__":
    main()
