"""Tells what kind of policy a path, a reference or an object is, and loads the foreign ones."""

from __future__ import annotations

import hashlib
import inspect
import json
import os
import sys
from pathlib import Path
from typing import Any

from carla_rl import user_code
from carla_rl.errors import CarlaRLError
from carla_rl.evaluation.foreign import sb3, vec_normalize
from carla_rl.evaluation.foreign.base import ForeignPolicy
from carla_rl.evaluation.foreign.calling import call_user_code
from carla_rl.evaluation.foreign.onnx_policy import OnnxPolicy
from carla_rl.evaluation.foreign.python_policy import PythonPolicy
from carla_rl.evaluation.scripted import SCRIPTED_DRIVERS
from carla_rl.files import expand_path
from carla_rl.runs.policy_files import shipped_policies


def load(source: Any, trust_code: bool, statistics: Any = None) -> Any:
    """A ForeignPolicy, or else what names or is one of our own policies and drivers: text or a Policy.

    `statistics` is the value of --vec-normalize, or a VecNormalize.
    """
    try:
        is_text = isinstance(source, (str, os.PathLike))
        policy = _from_text(os.fspath(source), trust_code) if is_text else _from_object(source, _label_of(source))
    except OSError as error:
        raise CarlaRLError(f"cannot read the policy {source}: {error.strerror}. Check the path.") from None
    if statistics is not None:
        _set_statistics(policy, statistics, trust_code)
    return policy


def _from_text(text: str, trust_code: bool) -> Any:
    path = expand_path(text)
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".safetensors":
        return text
    if suffix == ".py":
        raise CarlaRLError(f"say which function, object or class of {text} is the policy, as in {text}:policy.")
    if path.is_file():
        if suffix == ".onnx":
            return OnnxPolicy(path)
        return sb3.SB3Policy.read(path, trust_code) if suffix == ".zip" or _starts_as_zip(path) else text
    if suffix in (".onnx", ".zip"):
        raise CarlaRLError(f"cannot read the policy {path}: there is no such file. Check the path.")
    if ":" in path.name:
        return _from_reference(text)
    is_ours = text.lower() in ("random", *SCRIPTED_DRIVERS, *map(str.lower, shipped_policies()))
    zipped = Path(f"{path}.zip")  # SB3's `save` adds the suffix
    return sb3.SB3Policy.read(zipped, trust_code) if zipped.is_file() and not is_ours else text


def _starts_as_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _from_reference(text: str) -> Any:
    reference = user_code.reference_to(text)
    policy = _from_object(reference.load(), str(reference))
    if isinstance(policy, ForeignPolicy):
        code = json.dumps([reference, reference.as_stored().get("files")], sort_keys=True)
        policy.digest = hashlib.sha256(code.encode()).hexdigest()
        policy.may_read_files = True
    return policy


def _from_object(policy: Any, label: str) -> Any:
    make = None
    if inspect.isclass(policy):
        make = policy
        policy = call_user_code(label, make, "A class is made without arguments.")
    elif inspect.ismethod(policy) and policy.__name__ == "predict":
        policy = policy.__self__
    ours = sys.modules.get("carla_rl.agents.policy.policy")  # it is not imported here, since it needs torch
    if ours and isinstance(policy, ours.Policy):
        return policy
    return sb3.SB3Policy.in_memory(label, policy) if sb3.is_sb3(policy) else PythonPolicy(label, policy, make)


def _label_of(policy: Any) -> str:
    if inspect.ismethod(policy):
        policy = policy.__self__
    name = getattr(policy, "__name__", None)
    return name.strip("<>") if isinstance(name, str) else type(policy).__name__


def _set_statistics(policy: Any, statistics: Any, trust_code: bool) -> None:
    normalizer = None
    if not (isinstance(statistics, str) and statistics.lower() == vec_normalize.NONE):
        if not (isinstance(policy, sb3.SB3Policy) or (isinstance(policy, OnnxPolicy) and not policy.notes)):
            raise CarlaRLError("--vec-normalize is for an SB3 model, or its export to ONNX. Leave it out.")
        if isinstance(statistics, (str, os.PathLike)):
            normalizer = vec_normalize.Normalizer.read(expand_path(statistics), trust_code)
        else:
            normalizer = vec_normalize.Normalizer(statistics, "vec_normalize")
    if isinstance(policy, ForeignPolicy):
        policy.normalizer = normalizer
    if isinstance(policy, sb3.SB3Policy):
        policy.knows_normalizer = True
