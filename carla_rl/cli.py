"""What all commands share: how they parse arguments and how they exit."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import errno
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


def add_trust_flag(parser: Parser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="let a stored run import the modules that it names")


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


def _report_os_error(error: OSError) -> int:
    """Prints the error with its remedy, and returns the exit status."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Make room on the disk."
        status = FAILED
    elif _is_in_home(error.filename):
        remedy = "Set CARLA_RL_HOME to a folder that you can write to."
        status = BAD_INPUT
    elif error.filename:
        remedy = "Fix that, or choose another path."
        status = BAD_INPUT
    else:
        remedy = ""
        status = FAILED
    print(f"error: cannot use {error.filename or 'a file'}: {error.strerror}. {remedy}", file=sys.stderr)
    return status


def run(command: Command, arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command and exits, turning expected failures into a message and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an accent must not end a run in an ASCII locale
    try:
        status = command(arguments)
        sys.stdout.flush()
    except CarlaRLError as error:
        print(f"error: {error}", file=sys.stderr)
        status = FAILED if isinstance(error, (RunError, SimulatorError)) else BAD_INPUT
    except BrokenPipeError:  # the reader of our output has closed it, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = FAILED
    except OSError as error:
        if error.errno is None:
            raise
        status = _report_os_error(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = INTERRUPTED
    sys.exit(status)
