"""Finds the commit of a folder, and that of an installed package. It needs only the standard library."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import subprocess
from pathlib import Path
from typing import TypedDict

GIT_SECONDS = 10  # a large repository on a network file system must not hold up a run
BUILT_FROM = "provenance/commit.json"  # within the package; build_hook.py writes it

_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # set within a git hook


class Commit(TypedDict):
    hash: str
    dirty: bool | None  # whether tracked files differ from it; None if git could not tell


def commit_of(folder: Path) -> Commit | None:
    """That of the repository that the folder lies in. None without a repository, a commit or git."""
    head = _git(folder, "rev-parse", "--verify", "HEAD")
    if head is None:
        return None
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return Commit(hash=head, dirty=None if changes is None else bool(changes))


def package_commit(package: Path) -> Commit | None:
    """From its checkout, its wheel or pip's record of a git URL. Never that of a repository around site-packages."""
    root = package.parent
    if (root / ".git").exists():
        return commit_of(root)
    with contextlib.suppress(OSError, ValueError, KeyError):
        built_from = json.loads((package / BUILT_FROM).read_bytes())
        return Commit(hash=built_from["hash"], dirty=built_from["dirty"])
    for distribution in importlib.metadata.distributions(name=package.name, path=[str(root)]):
        with contextlib.suppress(ValueError, KeyError):
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            return Commit(hash=origin["vcs_info"]["commit_id"], dirty=False)
    return None


def _git(folder: Path, *arguments: str) -> str | None:
    """Its output, or None if it fails. It takes no lock, and starts no monitor of the file system."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", *arguments]
    environment = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=GIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()
