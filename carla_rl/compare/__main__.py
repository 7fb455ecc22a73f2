"""Compare runs over their seeds: means, interquartile means and bootstrap intervals, as a table and a figure.

examples:
  carla-rl compare sweeps/caution
  carla-rl compare sweeps/caution baselines/ppo --latex table.tex --plot figure.pdf
  carla-rl compare runs --test --json       # first scores the runs that have no test scores
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.files import check_output, make_output_folder, message_stream, write_output

FIGURE_FORMATS = ("pdf", "png", "svg")


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl compare", __doc__)
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group().add_argument
    add("runs", metavar="RUN|DIR", nargs="+", type=cli.path, help="a run, an --out of evaluate, or a folder of those")
    one_of("--json", action="store_true", help="print a list with one object for each group")
    one_of("--csv", metavar="FILE", type=cli.path, help="write a row for each group")
    one_of("--latex", metavar="FILE", type=cli.path, help="write a table that needs only booktabs")
    add("--plot", metavar="FILE", type=cli.path, help="draw learning curves and final scores: .pdf, .png or .svg")
    add("--scores", metavar="NAME,...", help="such as success_rate,infractions.vehicle (default: the main ones)")
    add(
        "--rename", metavar="OLD=NEW", action="append", default=[], help="rename a group or a part of names; repeatable"
    )
    add("--test", action="store_true", help="first score each finished run that has no test scores, and store them")
    cli.add_trust_flag(parser)
    return parser


class _Warnings:
    """Prints each once, on standard error."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._seen:
            self._seen.add(message)
            print(f"WARNING: {message}", file=sys.stderr)


def _check_outputs(flags: argparse.Namespace) -> None:
    if flags.plot and _figure_format(flags.plot) not in FIGURE_FORMATS:
        raise CarlaRLError(f"--plot takes a file that ends in .pdf, .png or .svg; got {flags.plot}.")
    paths = [path for path in (flags.csv, flags.latex, flags.plot) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise CarlaRLError(f"the table and the figure would both be {flags.plot}. Give each its own file.")
    for path in paths:
        make_output_folder(path.parent)
        check_output(path)


def _figure_format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def _test_untested(folders: Sequence[Path], trust_code: bool, warn: _Warnings) -> None:
    """On as many episodes as the others had, and on the simulator that each run was trained on."""
    from carla_rl.compare.results import read_results
    from carla_rl.experiments.stored_run import TEST_EPISODES, StoredRun

    results = read_results(folders, warn)
    episodes = next((result.test.conditions["episodes"] for result in results if result.test), TEST_EPISODES)
    for result in results:
        if not result.is_run or result.test or result.status != "finished" or result.settings is None:
            continue
        command = [sys.executable, "-m", "carla_rl.evaluate", *StoredRun(result.path).test_arguments(episodes)]
        if result.settings["sim"] != "gymnasium":
            command.append("--sim=carla" if result.settings["sim"] in ("lite", "carla") else "--sim=builtin")
        if trust_code:
            command.append("--trust-code")
        print(f"Scoring {result.path} on {cli.counted(episodes, 'test episode')}.", file=sys.stderr)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            reason = done.stderr.strip().rpartition("error: ")[2] or f"`evaluate` ended with status {done.returncode}."
            warn(f"{result.path} could not be tested: {reason}")


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    from carla_rl.compare import checks, latex, tables  # only now, so that --help is quick
    from carla_rl.compare.groups import estimate, make_groups
    from carla_rl.compare.renaming import rename
    from carla_rl.compare.results import find_folders, read_results
    from carla_rl.compare.scores import choose_scores

    warn = _Warnings()
    folders = find_folders(flags.runs, warn)
    _check_outputs(flags)
    if flags.test:
        _test_untested(folders, flags.trust_code, warn)
    groups = make_groups(read_results(folders, warn), warn)
    if not groups:
        raise CarlaRLError("none of these has any scores yet. Wait for a run's first evaluation.")
    rename(groups, flags.rename)
    scores = choose_scores([each.scores for group in groups for each in group.measurements], flags.scores)
    for message in checks.warnings_for(groups):
        warn(message)
    estimate(groups, scores.data, warn)

    messages = sys.stderr if flags.json else message_stream(flags.csv or flags.latex)
    if flags.json:
        print(tables.as_json(groups))
        print(*tables.describe_episodes(groups), sep="\n", file=messages)
    else:
        others = [score for score in scores.data if score not in scores.text]
        print(tables.as_text(groups, scores.text, others), file=messages)
    outputs = {}
    if flags.csv:
        outputs[flags.csv] = tables.as_csv(groups, scores.data).encode()
    if flags.latex:
        outputs[flags.latex] = latex.as_latex(groups, scores.paper, flags.latex.stem).encode()
        for message in tables.advice(groups):
            warn(message)
    if flags.plot:
        from carla_rl.compare import figure

        outputs[flags.plot] = figure.render(groups, scores.paper, _figure_format(flags.plot), warn)
    for path, data in outputs.items():
        write_output(path, data)
        print(f"Wrote {path}", file=messages)
    return 0


if __name__ == "__main__":
    cli.run(main)
