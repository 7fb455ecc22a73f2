"""A run's code/ folder: a copy of the user's algorithm and encoder, which a resumed run goes on with."""

from __future__ import annotations

import itertools
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format, write_bytes, write_json
from carla_rl.user_code import Reference
from carla_rl.user_code.source_files import SourceFiles

FORMAT = 1
FOLDER = "code"
_ABOUT = "about.json"
_HOW_TO_NAME = {"algo": "--algo {}", "encoder": "--set agent.network.encoder={}"}


def read_copy(run: Path, role: str) -> Reference | None:
    """The run's "algo" or "encoder", if it has a copy of one. Runs nothing."""
    folder = run / FOLDER / role
    if not (folder / _ABOUT).is_file():
        return None
    try:
        about = json.loads((folder / _ABOUT).read_bytes())
        check_format(about["format"], FORMAT, str(folder))
        code = about["code"]
        if "entry" in code:
            code["files"] = {name: (folder / name).read_text("utf-8") for name in code["files"]}
        return Reference.from_stored(about["reference"], code)
    except (OSError, ValueError, KeyError, TypeError):
        raise CarlaRLError(
            f"{folder} is damaged. Restore it, or name the code with {_HOW_TO_NAME[role].format('FILE.py:NAME')}."
        ) from None


def write_copies(run: Path, references: Mapping[str, Reference]) -> None:
    """A copy that differs is kept beside the new one, as algo-1, algo-2 and so on."""
    for role, reference in references.items():
        if _is_copied(run, role, reference):
            continue
        folder = run / FOLDER / role
        partial = folder.with_name(f".{role}")
        shutil.rmtree(partial, ignore_errors=True)
        _write(partial, reference)
        if folder.exists():
            names = (folder.with_name(f"{role}-{number}") for number in itertools.count(1))
            folder.rename(next(name for name in names if not name.exists()))
        partial.rename(folder)


def describe_changes(run: Path, references: Mapping[str, Reference]) -> Iterator[str]:
    """Notes for a resumed run whose code is not what the user may take it for."""
    for role, reference in references.items():
        folder = run / FOLDER / role
        code = reference.code
        if not folder.exists():
            continue
        if not _is_copied(run, role, reference):
            yield f"Note: the run goes on with other code for {reference}. The earlier code stays in {folder.parent}."
        elif isinstance(code, SourceFiles) and code.path.exists() and not all(map(code.is_on_disk, code.files)):
            yield (
                f"Note: the run goes on with its copy in {folder}, which differs from {code.path} or a file that it "
                f"imports. To use those instead, add {_HOW_TO_NAME[role].format(reference.with_folder)}"
            )


def _is_copied(run: Path, role: str, reference: Reference) -> bool:
    try:
        copy = read_copy(run, role)
    except CarlaRLError:
        return False
    if copy is None or copy != reference:
        return False
    return {**copy.as_stored(), "root": ""} == {**reference.as_stored(), "root": ""}  # the files may have moved


def _write(folder: Path, reference: Reference) -> None:
    """Source files are read back from where they lie. The scripts or cells of a pickled class are only for reading."""
    code = reference.as_stored()
    texts = code.get("files", {})
    if isinstance(reference.code, SourceFiles):
        code["files"] = list(texts)
    else:
        texts = {f"source-{number}.py": text for number, text in enumerate(texts.values(), 1) if text}
    for name, text in texts.items():
        write_bytes(folder / name, text.encode())
    write_json(folder / _ABOUT, {"format": FORMAT, "reference": reference, "code": code})
