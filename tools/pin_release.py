"""Stores what this release offers and computes as tests/release/VERSION, which every later release is held to."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from carla_rl import __version__

TESTS = Path(__file__).resolve().parent.parent / "tests"
FOLDER = TESTS / "release" / __version__


def not_yet_pinned(file: str, cases: Iterable[str]) -> list[str]:
    """A case that an earlier release pinned is held to that."""
    earlier = {case for path in FOLDER.parent.glob(f"*/{file}.json") for case in json.loads(path.read_text())}
    return [case for case in cases if case not in earlier]


def pin(scratch: Path) -> None:
    import release_facts as facts

    stored_runs = sorted(path.parent.name for path in (TESTS / "stored" / __version__).glob("*/run.json"))
    if not stored_runs:
        sys.exit("Store this release's runs first, with tools/store_examples.py.")
    rollouts = not_yet_pinned("rollouts", facts.ROLLOUTS)
    legacy_rollouts = not_yet_pinned("legacy_rollouts", facts.LEGACY_ROLLOUTS)
    updates = not_yet_pinned("updates", facts.UPDATES)
    pinned = {
        "interface": {
            "names": facts.names(),
            "signatures": facts.signatures(),
            "flags": {command: facts.flags(command) for command in facts.COMMANDS},
            "json_keys": facts.json_keys(),
        },
        "rollouts": {name: facts.rollout(name) for name in rollouts},
        "legacy_rollouts": {name: facts.legacy_rollout(name) for name in legacy_rollouts},
        "updates": {name: facts.updates(name, scratch / f"run {name}") for name in updates},
        "stored_runs": {name: facts.stored_run(__version__, name, scratch) for name in stored_runs},
    }
    configs = {name: facts.config_text(name) for name in facts.CONFIGS}
    FOLDER.mkdir()
    for name, cases in pinned.items():
        lines = [f"  {json.dumps(case)}: {json.dumps(values)}" for case, values in cases.items()]
        (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, text in configs.items():
        (FOLDER / f"{name}.toml").write_text(text)


if __name__ == "__main__":
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists, and must stay as it is. Raise carla_rl.__version__ first.")
    sys.path.insert(0, str(TESTS))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CARLA_RL_HOME"] = str(Path(scratch, "home"))
        pin(Path(scratch))
