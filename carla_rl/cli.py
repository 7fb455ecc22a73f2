"""What all commands share: how they parse arguments and how they exit."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import difflib
import errno
import gc
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from carla_rl.errors import CarlaRLError, RunError, SimulatorError
from carla_rl.files import expand_path, home

# Exit statuses.
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

FULL_COLLECTION_INTERVAL = 100  # in collections of the middle generation; Python's is 10, and starting up takes 85

Command = Callable[[Sequence[str] | None], int]


class Parser(argparse.ArgumentParser):
    """An argument parser that takes no abbreviations, since a later flag could make one ambiguous."""

    def __init__(self, prog: str, description: str | None = None, **options: object) -> None:
        options.update(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
        super().__init__(prog=prog, description=description, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        punctuation = "" if message.endswith("?") else "."
        suggestion = self._closest_flag(message)
        ending = f". Did you mean {suggestion}?" if suggestion else punctuation
        raise CarlaRLError(f"{message}{ending} See `{self.prog} --help`.")

    def _closest_flag(self, message: str) -> str | None:
        """The valid flag nearest to the unrecognized one in argparse's `message`, if there is one."""
        unrecognized = re.match(r"unrecognized arguments: (--[\w-]+)", message)
        if unrecognized is None:
            return None
        flags = re.findall(r"--[\w-]+", self.format_usage())
        matches = difflib.get_close_matches(unrecognized[1], flags, n=1)
        return matches[0] if matches else None


def add_simulator_flags(parser: Parser) -> None:
    parser.add_argument(
        "--sim", metavar="auto|builtin|carla", help="auto (default): servers from start_servers.sh, else built-in"
    )
    parser.add_argument("--servers", metavar="HOST:PORT,...", help="CARLA or lite servers to use")


def check_route_flags(path: str | None, ids: str | None) -> None:
    """For --routes and --route-ids, of which at least one was given."""
    if not path:
        raise CarlaRLError("--routes needs a route file, or a folder of them, and --route-ids needs --routes.")
    if ids is not None and not ids.strip():
        raise CarlaRLError("--route-ids is empty. Give ids such as 0,3-5, or leave it out for all routes.")


def add_trust_flag(parser: Parser) -> None:
    parser.add_argument(
        "--trust-code", action="store_true", help="let a stored run or policy run the code that it names"
    )


def path(text: str) -> Path:
    """An argparse type for paths. It expands `~`, which the shell leaves alone in `--out=~/run` and in quotes."""
    try:
        return expand_path(text)
    except CarlaRLError as error:
        raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from None


def bounded_int(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    """An argparse type for whole numbers in a range, written as 100, 1e2 or 1_00."""

    def convert(text: str) -> int:
        try:
            value = float(text)
        except ValueError:
            value = float("nan")
        in_range = value >= minimum and (maximum is None or value <= maximum)
        if not value.is_integer() or not in_range:
            bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
            raise argparse.ArgumentTypeError(f"must be a whole number {bounds}, not '{text}'")
        return int(value)

    return convert


def _is_in_home(filename: object) -> bool:
    """Whether it is our home folder, something in it, or a folder that was to be made for it."""
    with contextlib.suppress(CarlaRLError):
        if isinstance(filename, (str, Path)):
            is_missing_parent = home().is_relative_to(filename) and not os.path.lexists(filename)
            return is_missing_parent or Path(filename).is_relative_to(home())
    return False


def explain_os_error(error: OSError) -> CarlaRLError:
    """The error with its remedy. It is a RunError unless the input is at fault."""
    kind: type[CarlaRLError]
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Make room on the disk."
        kind = RunError
    elif _is_in_home(error.filename):
        remedy = "Set CARLA_RL_HOME to a folder that you can write to."
        kind = CarlaRLError
    elif error.filename:
        remedy = "Fix that, or choose another path."
        kind = CarlaRLError
    else:
        remedy = ""
        kind = RunError
    return kind(f"cannot use {error.filename or 'a file'}: {error.strerror}. {remedy}")


def _report(error: CarlaRLError) -> int:
    """Prints the error, and returns the exit status."""
    print(f"error: {error}", file=sys.stderr)
    return FAILED if isinstance(error, (RunError, SimulatorError)) else BAD_INPUT


def limit_garbage_collection() -> None:
    """Spares a process the full collections while torch and numba load, and those at exit.

    They search objects that never become garbage, and take a second in all. Young objects are collected as usual.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, FULL_COLLECTION_INTERVAL)
    atexit.register(gc.freeze)


def run(command: Command, arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command and exits, turning expected failures into a message and a status."""
    limit_garbage_collection()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an accent must not end a run in an ASCII locale
    try:
        status = command(arguments)
        sys.stdout.flush()
    except CarlaRLError as error:
        status = _report(error)
    except BrokenPipeError:  # the reader of our output has closed it, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = FAILED
    except OSError as error:
        if error.errno is None:
            raise
        status = _report(explain_os_error(error))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = INTERRUPTED
    sys.exit(status)


def counted(number: int, noun: str) -> str:
    """As in "1 episode" and "1,000 episodes"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
