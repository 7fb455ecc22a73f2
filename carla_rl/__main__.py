"""The `carla-rl` entry point: `carla-rl NAME` is `python -m carla_rl.NAME`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from carla_rl import __version__, cli
from carla_rl.errors import CarlaRLError, unknown

# Each command's module and its one-line summary.
COMMANDS = {
    "train": ("train", "train a driving policy"),
    "evaluate": ("evaluate", "score a policy and record videos"),
    "collect": ("collect.__main__", "record a driver's episodes as a data set"),
    "dataset": ("dataset.__main__", "describe a data set, or convert it to or from Minari"),
    "sweep": ("sweep.__main__", "train several seeds of several variants"),
    "compare": ("compare.__main__", "make a table and a figure of runs, over their seeds"),
    "review": ("review.__main__", "watch runs and their episodes in a browser"),
    "export": ("export", "write a policy as ONNX"),
    "maps": ("maps", "list, show and fetch towns"),
    "server": ("server.__main__", "run one lite server"),
    "calibrate": ("calibrate", "fit the built-in car to a server's"),
    "fleet": ("fleet.__main__", "start and stop several servers"),
    "doctor": ("doctor", "check this machine and its servers"),
}


def _print_usage() -> None:
    print("usage: carla-rl COMMAND [--help]\n")
    for command, (_, summary) in COMMANDS.items():
        print(f"  {command:11}{summary}")


def _dispatch(arguments: Sequence[str] | None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        _print_usage()
        return 0
    name, *command_arguments = arguments
    if name == "--version":
        print(__version__)
        return 0
    if name not in COMMANDS:
        raise CarlaRLError(unknown("command", name, COMMANDS))
    module_name, _ = COMMANDS[name]
    module = importlib.import_module(f"carla_rl.{module_name}")
    return module.main(command_arguments)


def main() -> None:
    cli.run(_dispatch)


if __name__ == "__main__":
    main()
