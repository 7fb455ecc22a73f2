"""Describe a data set, or convert it to or from Minari's format. `carla-rl collect` makes one.

examples:
  carla-rl dataset show data/curve
  carla-rl dataset export data/curve --minari curve/expert-v0
  carla-rl dataset import mujoco/hopper/medium-v0 --out data/hopper
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from carla_rl import cli
from carla_rl.errors import CarlaRLError

OLDEST_MINARI = (0, 5, 4)  # the release before it stores images as JPEG, and cannot be told not to


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl dataset", __doc__)
    commands = parser.add_subparsers(required=True, metavar="show|export|import")

    show = commands.add_parser("show", help="read all of a data set to check it, and print its summary")
    show.add_argument("dataset", metavar="DIR", type=cli.path, help="the data set's folder")
    show.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    show.set_defaults(run=_show)

    export = commands.add_parser("export", help="copy a data set into Minari's local store")
    export.add_argument("dataset", metavar="DIR", type=cli.path, help="the data set's folder")
    export.add_argument("--minari", metavar="ID", required=True, help="its id there, such as curve/expert-v0")
    cli.add_trust_flag(export)
    export.set_defaults(run=_export)

    import_ = commands.add_parser("import", help="copy a Minari data set into a folder that `train --dataset` takes")
    import_.add_argument("source", metavar="ID|DIR", help="an id in Minari's local store, or that data set's folder")
    import_.add_argument("--out", metavar="DIR", type=cli.path, required=True, help="the new data set's folder")
    import_.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    cli.add_trust_flag(import_)
    import_.set_defaults(run=_import)
    return parser


def _show(flags: argparse.Namespace) -> None:
    from carla_rl.runs.datasets.reader import Dataset

    dataset = Dataset(flags.dataset)
    for number in range(len(dataset.index.chunks)):
        dataset.recordings(number)
    _print_summary(flags.dataset, flags.json)


def _export(flags: argparse.Namespace) -> None:
    from carla_rl.runs.datasets.reader import Dataset

    dataset = Dataset(flags.dataset)
    _require_minari()
    from carla_rl.dataset.minari_export import export_dataset

    folder = export_dataset(dataset, flags.minari, flags.trust_code)
    print(f"Wrote {dataset.steps:,} steps to {folder}. Read them with minari.load_dataset({flags.minari!r}).")


def _import(flags: argparse.Namespace) -> None:
    _require_minari()
    from carla_rl.dataset.minari_import import import_dataset

    for message in import_dataset(flags.source, flags.out, flags.trust_code):
        print(f"WARNING: {message}", file=sys.stderr)
    _print_summary(flags.out, flags.json)


def _require_minari() -> None:
    try:
        importlib.metadata.version("h5py")
        version = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("minari"))))
    except importlib.metadata.PackageNotFoundError:
        version = ()
    if version < OLDEST_MINARI:
        oldest = ".".join(map(str, OLDEST_MINARI))
        raise CarlaRLError(f'this needs Minari, and Python 3.11 or newer. Run `pip install "minari[hdf5]>={oldest}"`.')


def _print_summary(folder: Path, as_json: bool) -> None:
    from carla_rl.runs.datasets.description import describe
    from carla_rl.runs.datasets.reader import Dataset

    summary = Dataset(folder).summary()
    print(json.dumps(summary) if as_json else describe(summary))


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    flags.run(flags)
    return 0


if __name__ == "__main__":
    cli.run(main)
