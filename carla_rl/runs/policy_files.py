"""Finding a stored policy, and reading its metadata. Does not import torch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from carla_rl.agents import serialization
from carla_rl.errors import CarlaRLError
from carla_rl.files import expand_path, shipped
from carla_rl.runs.folder import RunPaths


def shipped_policies() -> dict[str, Path]:
    """The pretrained policies that come with the package, by name."""
    return {path.stem: path for path in sorted(shipped("models").glob("*.safetensors"))}


def find_policy(source: str | os.PathLike[str]) -> Path:
    """A policy file, the best policy of a run folder (else its last), or failing those a shipped one of that name."""
    path = expand_path(source)
    run = RunPaths(path)
    for file in (path, run.best, run.last):
        if file.is_file():
            return file
    for name, file in shipped_policies().items():
        if name.lower() == os.fspath(source).lower():
            return file
    if path.is_dir():
        raise CarlaRLError(f"{path} holds no policy. Give a run folder that has policies/, or a .safetensors file.")
    raise CarlaRLError(
        f"cannot read the policy {path}: there is no such file. Give a run folder, a .safetensors file, or one of "
        f"ours: {', '.join(shipped_policies())}."
    )


def read_policy(source: str | os.PathLike[str]) -> tuple[Path, bytes]:
    """The path that `find_policy` gives, and the file's bytes."""
    try:
        path = find_policy(source)
        return path, path.read_bytes()
    except OSError as error:
        raise CarlaRLError(f"cannot read the policy {source}: {error.strerror}. Check the path.") from None


def policy_notes(source: str | os.PathLike[str]) -> dict[str, Any]:
    """A stored policy's metadata, such as its task and algorithm."""
    path, data = read_policy(source)
    _, metadata = serialization.decode("policy", data, str(path))
    return metadata
