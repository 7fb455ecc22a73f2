"""Ships a run's best policy: copies it into models/, tests it, and writes its card.

python tools/make_model.py RUN "carla-rl train --task Straight --serial"
python tools/make_model.py RUN COMMAND --name DriveBev    # a task's second policy
python tools/make_model.py --rescore Crossing Park    # tests shipped policies again, and replaces their cards' scores
"""

from __future__ import annotations

import argparse
import json
import math
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from carla_rl.agents import serialization
from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import TaskConfig, versioned_name, without_training_settings
from carla_rl.runs.policy_files import read_policy, shipped_policies
from carla_rl.settings import read_toml
from carla_rl.training.runtime import resources

MODELS = Path(__file__).resolve().parent.parent / "models"
UNSEEN_TOWNS = ("Town02", "Town07")
"""Where a policy is tested besides its task's own town. It must not have been trained there."""
OTHER_UNSEEN_TOWNS = {
    "Drive": ("Town04", "Town05"),
    "Follow": ("Town02", "Town04"),
    "Lane": ("Town02", "Town04"),
    "Straight": ("Town01", "Town04"),
    "Crossing": ("Town02", "Town04"),
    "Roundabout": ("Town03",),
    "Park": (),
}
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
    expert_flags = ["--task", versioned_name(task["name"], task.get("version", 0))]
    if task["obs"] in ("bev", "objects"):
        expert_flags += ["--set", "task.obs=vector"]  # the expert observes nothing
    flags_by_town: list[list[str]] = [[]]
    for town in OTHER_UNSEEN_TOWNS.get(task["name"], UNSEEN_TOWNS):
        flags_by_town.append(["--town", town])

    rows = []
    for town_flags in flags_by_town:
        rows.append(table_row("Policy", evaluate(str(policy_path), *town_flags)))
        rows.append(table_row("Expert", evaluate("expert", *expert_flags, *town_flags)))
    return rows


def model_card(name: str, run: Path, command: str, metadata: dict[str, Any], rows: list[str]) -> str:
    record = json.loads((run / "run.json").read_text())
    config = read_toml(run / "config.toml", "config file")
    cores = "one core" if config["serial"] else f"{resources.cores()} cores"
    minutes = math.ceil(record["seconds"] / 60)
    task = metadata["task"]
    towns = ", ".join(dict.fromkeys(task["towns"]))
    version = versioned_name(task["name"], task["version"])
    taught = f", taught by `{Path(config['teacher']).name}`" if config.get("teacher") else ""
    method = f"`{metadata['algo']}` from `{task['obs']}`{taught}"
    summary = f"{method}. It was trained on `{version}` in {towns}, on the built-in simulator,"
    effort = f"{record['steps']:,} steps and {record['updates']:,} updates, in {minutes} minutes on {cores}"
    headings = ["Driver", "Town", *METRIC_HEADINGS.values(), "Endings"]
    lines = [
        f"# {name}\n",
        f"{summary} and has never driven on Unreal.\n",
        f"```sh\n{command}\n```\n",
        f"Seed {config['seed']}; {'the last command took ' if config.get('init_from') else ''}{effort}.",
        f"This is the best policy by validation, from step {metadata['steps']:,}.\n",
        f"Over 100 test episodes (`carla-rl evaluate {name} --sim builtin`):\n",
        f"| {' | '.join(headings)} |",
        "|---" * len(headings) + "|",
        *rows,
    ]
    return "\n".join(lines) + "\n"


def rescore(name: str) -> None:
    """Replaces the rows of a shipped policy's card, and keeps the rest of it."""
    policy_path = MODELS / f"{name}.safetensors"
    _, metadata = serialization.decode("policy", policy_path.read_bytes(), name)
    rows = "".join(f"{row}\n" for row in result_rows(policy_path, metadata["task"]))
    card = policy_path.with_suffix(".md")
    card.write_text(re.sub(r"(\| (Policy|Expert) \|.*\n)+", rows, card.read_text()))
    print(f"{name}\n{rows}", flush=True)


def ship(run: Path, command: str, name: str | None) -> None:
    policy_bytes = read_policy(run)[1]
    arrays, metadata = serialization.decode("policy", policy_bytes, str(run))
    task = metadata["task"]
    own = load_task(versioned_name(task["name"], task["version"]))
    in_own_towns = {**task, "towns": own.towns, "carla_town": own.carla_town}
    as_shipped = without_training_settings(in_own_towns)  # so that its name means that task
    shipped_metadata = {**metadata, "task": TaskConfig.parse(as_shipped).as_stored()}
    policy_path = MODELS / f"{name or task['name']}.safetensors"
    policy_path.write_bytes(serialization.encode("policy", arrays, shipped_metadata))

    rows = result_rows(policy_path, task)
    policy_path.with_suffix(".md").write_text(model_card(policy_path.stem, run, command, metadata, rows))
    print("\n".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, nargs="?")
    parser.add_argument("command", nargs="?", help="the command that trained it, or several with a line each")
    parser.add_argument("--name", help="default: its task's")
    parser.add_argument("--rescore", nargs="*", choices=shipped_policies(), help="these policies, or else all of them")
    flags = parser.parse_args()
    if flags.rescore is not None and flags.run is None:
        for name in flags.rescore or shipped_policies():
            rescore(name)
    elif flags.rescore is None and flags.command is not None:
        ship(flags.run, flags.command, flags.name)
    else:
        parser.error("give either a run and its command, or --rescore")


if __name__ == "__main__":
    main()
