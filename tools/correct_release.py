"""After a wrong fact about the world is corrected, adds the pinned numbers that it changes to corrections.json.

python tools/correct_release.py 0.1.0 "The car's box was another Lincoln's."

First check that tests/release passes without the correction, since every difference is put down to it.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parent.parent / "tests"


def measure_changes(release: str, scratch: Path) -> dict[str, dict[str, dict[str, Any]]]:
    """By file and case, the parts that are no longer as expected."""
    import pins
    import release_facts as facts

    measures = {
        "rollouts": facts.rollout,
        "legacy_rollouts": facts.legacy_rollout,
        "updates": lambda case: facts.updates(case, scratch / f"run {case}"),
        "stored_runs": lambda case: facts.stored_run(release, case, scratch),
    }
    changes: dict[str, dict[str, dict[str, Any]]] = {}
    for name, measure in measures.items():
        for case, expected in pins.expected(release, name).items():
            for part, found in measure(case).items():
                if part not in pins.NAME_LISTS and any(pins.differences(found, expected[part], pins.TOLERANCES[name])):
                    changes.setdefault(name, {}).setdefault(case, {})[part] = found
                    print(f"{name}: {case}: {part}", flush=True)
    return changes


def as_text(corrections: list[Any]) -> str:
    """Indented JSON, with each innermost list on one line."""
    text = json.dumps(corrections, indent=2)
    return re.sub(r"\[\n[^\[\]{}]*\]", lambda match: json.dumps(json.loads(match[0])), text) + "\n"


def main() -> None:
    sys.path[:0] = [str(TESTS), str(TESTS / "release")]
    import pins

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", choices=pins.RELEASES)
    parser.add_argument("reason", help="the fact that was wrong, and how it changes these numbers")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CARLA_RL_HOME"] = str(Path(scratch, "home"))
        changes = measure_changes(flags.release, Path(scratch))
    if not changes:
        sys.exit(f"Every number is as {flags.release} pinned it, or as already corrected. Nothing was written.")
    correction = {"release": flags.release, "reason": flags.reason, "changes": changes}
    pins.CORRECTIONS.write_text(as_text([*pins.corrections(), correction]))


if __name__ == "__main__":
    main()
