"""The numbers that a release is held to: its pinned files, with corrections.json laid over them."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parent
CORRECTIONS = FOLDER / "corrections.json"
RELEASES = sorted(path.parent.name for path in FOLDER.glob("*/interface.json"))

TOLERANCES = {"rollouts": 1e-5, "legacy_rollouts": 1e-5, "updates": 2e-3, "stored_runs": 2e-3}
"""For each file of numbers. They are relative, and allow for another processor's rounding and no more."""
NAME_LISTS = ("info", "keys")
"""The parts of a case that are interface rather than numbers, and so cannot be corrected."""


def pinned(release, name):
    return json.loads((FOLDER / release / f"{name}.json").read_text())


def corrections():
    """Oldest first. Each has a `release`, a `reason`, and `changes`: by file and case, the parts that it replaces."""
    return json.loads(CORRECTIONS.read_text()) if CORRECTIONS.exists() else []


def expected(release, name):
    """The cases of a pinned file, as corrected."""
    cases = pinned(release, name)
    for correction in corrections():
        if correction["release"] == release:
            for case, parts in correction["changes"].get(name, {}).items():
                cases[case].update(parts)
    return cases


def differences(found, expected, rel, where=""):
    """Describes each place where nested values differ, floats by more than `rel`."""
    if isinstance(expected, dict) and found.keys() == expected.keys():
        for key, value in expected.items():
            yield from differences(found[key], value, rel, f"{where}/{key}")
    elif isinstance(expected, list) and len(found) == len(expected):
        for index, value in enumerate(expected):
            yield from differences(found[index], value, rel, f"{where}/{index}")
    elif found != (pytest.approx(expected, rel=rel, abs=1e-7) if isinstance(expected, float) else expected):
        yield f"{where}: {found} is not {expected}"
