"""Our scenarios, criteria and scores beside those of the unmodified official evaluator, which runs on lite servers.

    python benchmarks/official.py ROUTES --out DIR [--types Accident ControlLoss] [--drivers expert] [--jobs 2]

ROUTES is a folder of published training routes with one scenario each. It needs CARLA's towns (`carla-rl maps get`),
`unshare` and `ip`, and these in the environment:

    LEADERBOARD_ROOT        a checkout of carla-simulator/leaderboard, 2.0 or 2.1
    SCENARIO_RUNNER_ROOT    a checkout of carla-simulator/scenario_runner, of the same branch
    CARLA_AGENTS            CARLA's PythonAPI/carla, which holds `agents`
    LEADERBOARD_PYTHON      a Python 3.8 with `carla` and the packages of both
    OTHER_LEADERBOARD_ROOT  optional: the Leaderboard's other version, whose code then scores the same infractions

Run it again, and the evaluator drives only what DIR lacks. Our own drives are always made anew, and the recordings in
DIR are always judged by today's criteria. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import signal
from collections.abc import Sequence
from pathlib import Path

from judging import builtin, routes, tables
from judging.drives import DRIVERS, Drive, list_drives, with_stand_ins
from judging.evaluator import Evaluator
from judging.installation import Installation
from judging.recording import Recording
from judging.replay import replay
from judging.verdicts import Verdict, our_verdict, their_verdict

from carla_rl import cli
from carla_rl.errors import CarlaRLError

STAGES = ("official", "builtin", "tables")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("routes", type=Path)
    add("--out", type=Path, required=True, metavar="DIR")
    add("--types", nargs="+", default=routes.TYPES, choices=routes.TYPES, metavar="TYPE", help="default: all 38")
    add("--drivers", nargs="+", default=DRIVERS, choices=DRIVERS)
    add("--numbers", nargs="+", type=cli.bounded_int(0), default=[0, 1], help="which of each type's routes (0 1)")
    add("--seeds", type=cli.bounded_int(1), default=3, help="drives of each route on the built-in simulator (3)")
    add("--jobs", type=cli.bounded_int(1), default=1, help="evaluators at once (1)")
    add("--only", nargs="+", default=STAGES, choices=STAGES)
    add("--again", action="store_true", help="have the evaluator drive these again, as after a change to the driver")
    return parser


def _check_version(drives: Sequence[Drive], version: str) -> None:
    for drive in drives:
        record = drive.official()
        if record and record["version"] != version:
            raise CarlaRLError(
                f"{drive.out} has drives of Leaderboard {record['version']}, and LEADERBOARD_ROOT is {version}. "
                "Give another --out."
            )


def _verdicts(drives: Sequence[Drive], other: Installation | None) -> dict[Drive, tuple[Verdict, Verdict]]:
    judged = [drive for drive in drives if drive.is_judged]
    records = [drive.official() for drive in judged]
    other_scores = [{other.version: score} for score in other.scores(records)] if other else [{} for _ in records]
    verdicts = {}
    for drive, record, scores in zip(judged, records, other_scores, strict=True):
        replayed = replay(drive.route_file, Recording.load(drive.official_file(".npz")), record["version"])
        verdicts[drive] = our_verdict(replayed), their_verdict(record, scores)
    return verdicts


def main(words: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(words)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the evaluators and servers end too
    installation = Installation.from_environment()
    other = installation.other_version()
    drives = list_drives(arguments.out.resolve(), arguments.drivers, arguments.types, arguments.numbers)
    if not drives:
        raise CarlaRLError("none of these drivers drives one of these types. Leave out --types or --drivers.")
    _check_version(drives, installation.version)
    evaluator = Evaluator(installation) if "official" in arguments.only else None
    added = drives
    while added:
        for drive in added:
            if not drive.route_file.exists():
                routes.write_route(arguments.routes, drive.type, drive.number, drive.route_file)
        if evaluator:
            evaluator.drive([drive for drive in added if arguments.again or not drive.is_judged], arguments.jobs)
        added = with_stand_ins(drives)[len(drives) :]
        drives = drives + added
    if "builtin" in arguments.only:
        builtin.drive(drives, installation.version, arguments.seeds)
    if "tables" not in arguments.only:
        return 0
    passed = [tables.types_run(drives), tables.same_drives(_verdicts(drives, other)), tables.scores_by_type(drives)]
    tables.times(drives)
    return int(not all(passed))


if __name__ == "__main__":
    cli.run(main)
