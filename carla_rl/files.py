"""Where the package keeps its files, and how it reads and writes them safely."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from carla_rl.errors import CarlaRLError


def expand_path(path: str | os.PathLike[str]) -> Path:
    """A path that a user wrote, with a leading `~` or `~user` replaced by that home folder."""
    text = os.path.expanduser(path)  # noqa: PTH111 (Path would take "./~name" for "~name")
    if text.startswith("~"):
        prefix = text.partition("/")[0]
        cause = "HOME is not set" if prefix == "~" else f"there is no user '{prefix[1:]}'"
        raise CarlaRLError(f"cannot expand {prefix} in {text}: {cause}. Give the full path.")
    expanded = Path(text)
    # Path drops the "./" of "./~name", which would then be expanded the next time.
    return expanded.absolute() if str(expanded).startswith("~") else expanded


def home() -> Path:
    """The folder of the town cache and the record of running servers."""
    override = os.environ.get("CARLA_RL_HOME")
    if override:
        return expand_path(override).absolute()
    return Path.home() / ".cache" / "carla_rl"


def shipped(name: str) -> Path:
    """A data folder such as `envs`: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed_data = package / "_data"
    if installed_data.is_dir():
        return installed_data / name
    return package.parent / name


def read_text(path: Path, kind: str) -> str:
    """Reads a user's text file, whatever editor saved it: UTF-8, UTF-16 or Latin-1, with any line ending.

    `kind` names the file in the error message, such as "map".
    """
    from bs4.dammit import UnicodeDammit  # slow to import, and most processes read no such file

    try:
        data = path.read_bytes()
    except OSError as error:
        raise CarlaRLError(f"cannot read the {kind} {path}: {error.strerror}. Check the path.") from None
    # Latin-1 decodes any bytes, so UnicodeDammit never goes on to its statistical guess.
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "latin-1"]).unicode_markup
    assert text is not None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` on success, so that no reader ever sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Writes atomically."""
    with atomic(path) as partial:
        partial.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    """Writes atomically."""
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def check_format(found: Any, supported: int, what: str) -> None:
    """Raises if this release cannot read the format version `found`. `what` names the file in the message."""
    if not isinstance(found, int) or found < 1:
        raise CarlaRLError(f"{what} has the format version {found!r}, which does not exist. It should be {supported}.")
    if found > supported:
        raise CarlaRLError(
            f"{what} has format version {found}, and this carla_rl reads up to {supported}. Upgrade carla_rl."
        )


def lock(path: Path, *, wait: bool = False) -> IO[str] | None:
    """Takes an exclusive lock, or returns None if it is held. Closing the result or exiting releases it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a")
    operation = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # Some network file systems have no locks, and refusing to work there would be worse.
    return file
