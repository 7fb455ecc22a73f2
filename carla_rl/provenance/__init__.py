"""The code that makes a result: its commits, and the versions of the packages that it runs on."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

from carla_rl import __version__
from carla_rl.provenance.commits import commit_of, package_commit

PACKAGES = ("torch", "gymnasium", "numpy", "numba", "scipy", "carla")


def provenance() -> dict[str, Any]:
    """The `commit` and `versions` entries of a record."""
    commit = {"carla_rl": package_commit(Path(__file__).resolve().parent.parent), "working_folder": commit_of(Path())}
    return {"commit": commit, "versions": package_versions()}


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "carla_rl": __version__}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
