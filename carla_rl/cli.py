"""What all commands share: how they parse arguments and how they end."""

from __future__ import annotations

import argparse
import difflib
import errno
import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from carla_rl.errors import CarlaRLError, RunError, SimulatorError

BAD_INPUT = 2
FAILED = 1
INTERRUPTED = 130

Command = Callable[[Sequence[str] | None], int]


class Parser(argparse.ArgumentParser):
    """An argument parser that takes no abbreviations, since a later flag could make one ambiguous."""

    def __init__(self, prog: str, description: str | None = None, **options: object) -> None:
        options.update(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
        super().__init__(prog=prog, description=description, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        if stray := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            flags = re.findall(r"--[\w-]+", self.format_usage())
            message += "".join(f". Did you mean {flag}?" for flag in difflib.get_close_matches(stray[1], flags, n=1))
        raise CarlaRLError(f"{message}{'' if message.endswith('?') else '.'} See `{self.prog} --help`.")


def add_simulator_flags(parser: Parser) -> None:
    parser.add_argument(
        "--sim", metavar="auto|builtin|carla", help="auto (default): servers from start_servers.sh, else built-in"
    )
    parser.add_argument("--servers", metavar="HOST:PORT,...", help="CARLA or lite servers to use")


def add_trust_flag(parser: Parser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="let a stored run import the modules that it names")


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    """An argparse type for whole numbers in a range, written as 100, 1e2 or 1_00."""

    def convert(text: str) -> int:
        try:
            value = float(text)
        except ValueError:
            value = float("nan")
        if not value.is_integer() or value < least or (most is not None and value > most):
            bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be a whole number {bounds}, not '{text}'")
        return int(value)

    return convert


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
    except BrokenPipeError:  # the reader of our output has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = FAILED
    except OSError as error:
        if error.errno is None:
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Make room on the disk." if full else "Mend that, or choose another path." if error.filename else ""
        print(f"error: cannot use {error.filename or 'a file'}: {error.strerror}. {remedy}", file=sys.stderr)
        status = BAD_INPUT if error.filename and not full else FAILED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = INTERRUPTED
    sys.exit(status)
