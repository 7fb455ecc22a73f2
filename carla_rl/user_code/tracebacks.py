"""An error in the user's code, shown as the user's own traceback."""

from __future__ import annotations

import importlib
import linecache
import os
import traceback
from pathlib import Path
from types import TracebackType

from carla_rl.errors import CarlaRLError, RunError

MAX_LIBRARY_FRAMES = 3  # the innermost that are shown, of those below the user's code and ours

_OURS = str(Path(__file__).parent.parent) + os.sep
_IMPORT_MACHINERY = ("<frozen", str(Path(importlib.__file__).parent))
_TORCH_CALLS = ("_call_impl", "_wrapped_call_impl", "decorate_context")
_DEVICE_ERRORS = ("OutOfMemoryError", "AcceleratorError")  # torch's
_COLLECTIVES = str(Path("torch", "distributed"))

_USER_FILES: dict[str, list[str]] = {}
"""The lines of each file of the user's that was loaded, as they were then."""


class UserCodeError(RunError):
    """The user's code raised an exception. The message holds its traceback. Trying again would not help."""


def remember(filename: str, text: str) -> None:
    """Marks frames in this file as the user's."""
    lines = text.splitlines(keepends=True)
    _USER_FILES[filename] = lines
    if not Path(filename).exists():  # `inspect` looks here too
        linecache.cache.setdefault(filename, (len(text), None, lines, filename))


class reported:
    """Turns an exception inside it into a UserCodeError that says that `what` failed."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, (Exception, SystemExit)) and not _has_another_cause(error):
            raise UserCodeError(_describe(self._what, error)) from None


def as_user_error(error: Exception) -> Exception:
    """A UserCodeError if the error came through code of the user's that we loaded, or else the error itself."""
    if _has_another_cause(error) or not any(filename in _USER_FILES for filename in _filenames(error)):
        return error
    return UserCodeError(_describe("your code", error))


def _filenames(error: BaseException) -> list[str]:
    return [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]


def _has_another_cause(error: BaseException) -> bool:
    """Whether it is already explained, or is a fault of the machine or of another learner."""
    if isinstance(error, (CarlaRLError, MemoryError)) or type(error).__name__ in _DEVICE_ERRORS:
        return True
    return isinstance(error, RuntimeError) and any(_COLLECTIVES in filename for filename in _filenames(error))


def _describe(what: str, error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack = traceback.StackSummary.from_list(_frames_to_show(link.stack))
        link = link.__cause__ or link.__context__
    return f"{what} failed.\n{''.join(summary.format()).rstrip()}"


def _frames_to_show(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """From the user's first frame on. Ours are left out, but for the one that raised or that called a library."""
    frames = [
        frame
        for frame in frames
        if not frame.filename.startswith((*_IMPORT_MACHINERY, str(Path(__file__).parent)))
        and frame.name not in _TORCH_CALLS
    ]
    first = next((i for i, frame in enumerate(frames) if frame.filename in _USER_FILES), 0)
    frames = frames[first:]
    known = [i for i, frame in enumerate(frames) if frame.filename in _USER_FILES or frame.filename.startswith(_OURS)]
    if not known:
        return frames
    callers = [frame for frame in frames[: known[-1]] if not frame.filename.startswith(_OURS)]
    libraries = frames[known[-1] + 1 :]
    return [_as_loaded(frame) for frame in (*callers, frames[known[-1]], *libraries[-MAX_LIBRARY_FRAMES:])]


def _as_loaded(frame: traceback.FrameSummary) -> traceback.FrameSummary:
    """The frame with the line that ran, although its file may have been edited since."""
    lines = _USER_FILES.get(frame.filename, [])
    if not frame.lineno or frame.lineno > len(lines) or lines[frame.lineno - 1].strip() == frame.line:
        return frame
    return traceback.FrameSummary(frame.filename, frame.lineno, frame.name, line=lines[frame.lineno - 1])
