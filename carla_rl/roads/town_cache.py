"""Compiles each OpenDRIVE text once, however many processes want it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from carla_rl.files import home, shipped, write_bytes
from carla_rl.roads import opendrive, town_file
from carla_rl.roads.cache import locks
from carla_rl.roads.cache.child import compile_to
from carla_rl.roads.town import Town

LARGE_TEXT_BYTES = 5_000_000  # a larger file is recognised by its bytes, without being decoded
HASH_BLOCK_BYTES = 1 << 20

_unsaved: dict[str, bytes] = {}  # by digest: the compiled towns that the cache could not take


class _NotCompiledError(Exception):
    """An exception rather than None, which `lru_cache` would remember."""


def shipped_folder() -> Path:
    """Where the towns that ship with the package are."""
    return shipped("envs") / "towns"


def cache_path(text: str) -> Path:
    """Where the compiled town of an OpenDRIVE text is cached."""
    return _path_of(opendrive.digest(text))


def _path_of(digest: str) -> Path:
    return home() / "towns" / f"{digest}.v{town_file.FORMAT}.npz"


def from_file(path: Path, read: Callable[[Path], str]) -> Town:
    """The town of an OpenDRIVE file. `read` gives its text, and is not called for a large file that is cached."""
    file_hash = _hash_if_large(path)
    if file_hash is None:
        return from_text(read(path), path.stem, str(path))
    digest_path = home() / "towns" / f"{file_hash}.digest"
    with contextlib.suppress(OSError, ValueError, _NotCompiledError):
        return _compiled(digest_path.read_text(), path.stem)
    town = from_text(read(path), path.stem, str(path))
    if _hash_if_large(path) == file_hash:  # it was not edited meanwhile
        with contextlib.suppress(OSError):
            write_bytes(digest_path, town.digest.encode())
    return town


def _hash_if_large(path: Path) -> str | None:
    """None also for a file that `read` will refuse."""
    with contextlib.suppress(OSError):
        if LARGE_TEXT_BYTES < path.stat().st_size <= opendrive.MAX_BYTES:
            file_hash = hashlib.sha256()
            with path.open("rb") as file:
                while block := file.read(HASH_BLOCK_BYTES):
                    file_hash.update(block)
            return file_hash.hexdigest()[:32]
    return None


def from_text(text: str, name: str, source: str) -> Town:
    """The town of an OpenDRIVE text: shipped, cached, or compiled now. `source` names the text in messages."""
    digest = opendrive.digest(text)
    with contextlib.suppress(_NotCompiledError):
        return _compiled(digest, name)
    path = _path_of(digest)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # writing will fail too, and say so
            stack.enter_context(locks.sole_writer(path, f"compiling the map {source}"))
        with contextlib.suppress(_NotCompiledError):
            return _compiled(digest, name)  # by the process that we waited for
        compiled = _compile(text, source)
        try:
            write_bytes(path, compiled)
        except OSError as error:
            locks.note_no_cache(path.parent, error.strerror)
            _unsaved[digest] = compiled
    return _compiled(digest, name)


def _compile(text: str, source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="carla_rl-") as folder:
        path = Path(folder, "town.npz")
        compile_to(path, text, source)
        return path.read_bytes()


def forget() -> None:
    """Drops the towns that this process holds, so that they are read again."""
    _compiled.cache_clear()


@functools.lru_cache(maxsize=8)
def _compiled(digest: str, name: str) -> Town:
    for path in sorted(shipped_folder().glob("*.npz")):
        town = town_file.load(path, path.stem)
        if town is not None and town.digest == digest:
            return town if name == opendrive.GENERATED_MAP_NAME else dataclasses.replace(town, name=name)
    if digest in _unsaved:
        return town_file.from_bytes(_unsaved[digest], name, name)
    town = town_file.load(_path_of(digest), name)
    if town is None or town.digest != digest:
        raise _NotCompiledError
    return town
