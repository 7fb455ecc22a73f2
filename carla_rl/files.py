"""Where the package keeps its files, and how it reads and writes them safely."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import itertools
import json
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from carla_rl.errors import CarlaRLError

# Without HOME, `import carla` crashes the process. Docker, too, gives "/" to a user who has no home.
if "HOME" not in os.environ:
    try:
        os.environ["HOME"] = str(Path.home())
    except RuntimeError:
        os.environ["HOME"] = "/"


def expand_path(path: str | os.PathLike[str], variable: str = "") -> Path:
    """A path that a user wrote, with a leading `~` or `~user` replaced by that home folder.

    `variable` is the environment variable that held it, if any, for the error message.
    """
    text = os.path.expanduser(path)  # noqa: PTH111 (Path would take "./~name" for "~name")
    if text.startswith("~"):
        prefix = text.partition("/")[0]
        cause = "HOME is not set" if prefix == "~" else f"there is no user '{prefix[1:]}'"
        written = f"{variable}={text}" if variable else text
        raise CarlaRLError(f"cannot expand {prefix} in {written}: {cause}. Give the full path.")
    expanded = Path(text)
    # Path drops the "./" of "./~name", which would then be expanded the next time.
    return expanded.absolute() if str(expanded).startswith("~") else expanded


def preferred_home() -> Path:
    """CARLA_RL_HOME or its default, whether or not that can be written."""
    return expand_path(os.environ.get("CARLA_RL_HOME") or "~/.cache/carla_rl", "CARLA_RL_HOME").absolute()


def home() -> Path:
    """The folder of the town cache, the locks and the record of running servers.

    A temporary folder stands in for a default that cannot be written, but never for CARLA_RL_HOME.
    """
    preferred = preferred_home()
    if os.environ.get("CARLA_RL_HOME") or can_create_in(preferred):
        return preferred
    try:
        return temporary_home()
    except OSError:  # nothing is writable, which stops only those who write
        return preferred


def temporary_home() -> Path:
    """A temporary folder that all of this user's processes share, and that nobody else can write to."""
    name = f"carla_rl-{os.getuid()}"
    for attempt in itertools.count():
        folder = Path(tempfile.gettempdir(), f"{name}-{attempt}" if attempt else name)
        with contextlib.suppress(FileExistsError):
            folder.mkdir(stat.S_IRWXU)
        status = folder.lstat()
        is_private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if stat.S_ISDIR(status.st_mode) and is_private:
            break
    return folder


@functools.cache
def can_create_in(folder: Path) -> bool:
    """Whether the folder can be made, if need be, and written to. It is not made here."""
    try:
        _try_file_in(next(each for each in (folder, *folder.parents) if each.exists()))
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)  # that passes, and must not hide the record of servers
    return True


def _try_file_in(folder: Path) -> None:
    tempfile.TemporaryFile(dir=folder).close()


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
    """Yields a temporary path that replaces `path` on success, so that no reader ever sees half a file.

    It is for files that we name. The file keeps its mode, but a link is replaced: it may lead into another run.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        with contextlib.suppress(OSError):  # there is no file yet, or the file system has no modes
            partial.chmod(stat.S_IMODE(path.stat().st_mode))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Removes what killed processes left of `atomic(path)`. No other process may be writing that file."""
    for partial in path.parent.glob(f".{path.name}.*.partial"):
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Writes atomically."""
    with atomic(path) as partial:
        partial.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    """Writes atomically."""
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def write_output(path: Path, data: bytes) -> None:
    """Writes a file that a user named as `>` in a shell does: in place, through links, and into pipes and devices."""
    sys.stdout.flush()  # what was printed comes first, and shows while a pipe waits for its reader
    stream = _own_stream(path)
    try:
        # Opening our own output anew would empty a file that it is redirected to, and write over what we print.
        with open(stream.fileno() if stream else path, "wb", closefd=stream is None) as file:
            file.write(data)
    except OSError as error:
        error.filename = str(path)
        raise


def check_output(path: Path) -> None:
    """Raises if `write_output` would fail. It changes nothing, and opens no pipe, whose reader would see the end."""
    if _own_stream(path):
        return
    try:
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            _try_file_in(path.resolve().parent)  # for a dangling link, the folder of its target
            return
        if not (stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or stat.S_ISBLK(mode)):
            os.close(os.open(path, os.O_WRONLY))
        elif not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise CarlaRLError(f"cannot write {path}: {error.strerror}. Fix that, or choose another path.") from None


def make_output_folder(folder: Path) -> None:
    """Makes a folder that a user named, or the target of a link to one, unless it exists."""
    try:
        if not folder.exists():
            Path(os.path.realpath(folder)).mkdir(parents=True, exist_ok=True)
        elif not folder.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    except OSError as error:
        raise CarlaRLError(
            f"cannot make the folder {folder}: {error.strerror}. Fix that, or choose another path."
        ) from None


def holds_data(path: Path) -> bool:
    """Whether `write_output` would destroy something."""
    return path.is_file() and path.stat().st_size > 0 and _own_stream(path) is None


def message_stream(output: Path | None) -> TextIO:
    """Where a command that writes `output` prints: standard output, unless that would mix messages into the data."""
    if output is not None and _own_stream(output) is sys.stdout and not output.is_char_device():
        return sys.stderr
    return sys.stdout


def _own_stream(path: Path) -> TextIO | None:
    """Our standard output or error, if the path leads to it, as /dev/stdout does."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):  # the last while `print` is redirected
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or the stream is not one
            if stream and os.path.samestat(path.stat(), os.fstat(stream.fileno())):
                return stream
    return None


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
