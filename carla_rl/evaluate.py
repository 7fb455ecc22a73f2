"""Score a policy on test episodes, which training never sees, and record videos of it.

examples:
  carla-rl evaluate runs/Straight-20260101-120000 --videos 3
  carla-rl evaluate expert --task Curve --town Roundabout --json
  carla-rl evaluate expert --task Town --set task.traffic.density=dense --csv episodes.csv
"""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from carla_rl import cli
from carla_rl.errors import CarlaRLError
from carla_rl.files import expand_path, message_stream

if TYPE_CHECKING:
    from carla_rl.env.config.task import TaskConfig

LATEST_LEADERBOARD = "2.1"
LEADERBOARDS = ("1.0", "2.0", LATEST_LEADERBOARD, "off")


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl evaluate", __doc__)
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group().add_argument
    add(
        "driver",
        metavar="RUN|POLICY|expert|heedless|random",
        help="a run (its best policy), a policy file, a shipped policy such as Straight, or a scripted driver",
    )
    one_of("--task", metavar="NAME|FILE", help="default: the policy's own, or Straight")
    one_of("--env", metavar="GYM_ID", help="another Gymnasium environment, instead of a task")
    add("--town", metavar="NAME|FILE,...", help="towns to share the episodes among, instead of the task's")
    cli.add_simulator_flags(parser)
    add("--episodes", metavar="N", type=cli.bounded_int(1, 1_000_000), default=100, help="default: 100")
    add("--seed", metavar="S", type=cli.bounded_int(0, 2**53), default=0, help="picks the test episodes (default: 0)")
    add(
        "--videos",
        metavar="N",
        type=cli.bounded_int(0),
        default=0,
        help="record videos of this many episodes, failures first",
    )
    add("--out", metavar="DIR", type=cli.path, help="for scores, episodes and videos (default: the run's folder)")
    add("--csv", metavar="FILE", type=cli.path, help="write a row for each episode")
    add("--leaderboard", choices=LEADERBOARDS, help="rules of the driving score (default: 2.1 if the task must arrive)")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a task.*, env.* or timeouts.* setting")
    add("--json", action="store_true", help="print the scores as one JSON object")
    cli.add_trust_flag(parser)
    return parser


def _setting_changes(flags: argparse.Namespace) -> dict[str, Any]:
    """Those of --town and --set, by group."""
    from carla_rl.env.config.files import resolve_task_changes
    from carla_rl.former_names import with_current_names
    from carla_rl.settings import merge, parse_assignment

    layers = [with_current_names(parse_assignment(text)) for text in flags.set]
    if flags.town is not None:
        layers.insert(0, {"task": {"towns": flags.town}})
    changes = merge(*layers)
    for group, values in changes.items():
        if group not in ("task", "env", "timeouts") or not isinstance(values, dict):
            raise CarlaRLError(f"--set takes only task.*, env.* and timeouts.* settings here; got '{group}'.")
    if "task" in changes:
        changes["task"] = resolve_task_changes(changes["task"])
    return changes


def _leaderboard_version(asked: str | None, task: TaskConfig | None) -> str | None:
    if asked:
        return None if asked == "off" else asked
    if task and task.endings.must_arrive and task.kind.has_driving_score:
        return LATEST_LEADERBOARD
    return None


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    from carla_rl.evaluation.drivers import choose_driver
    from carla_rl.evaluation.outputs import Outputs
    from carla_rl.evaluation.suites import make_suite
    from carla_rl.evaluation.summary import describe_in_full
    from carla_rl.fleet.config import SimulatorChoice
    from carla_rl.fleet.selection import check_servers, choose_servers, claim_first_free
    from carla_rl.runs.env_spec import TaskEnvSpec, named_env
    from carla_rl.runs.folder import RunPaths
    from carla_rl.runs.seeds import SeedSet

    def say(message: str) -> None:
        print(message, file=sys.stderr if flags.json else message_stream(flags.csv))

    changes = _setting_changes(flags)
    timeouts = changes.pop("timeouts", {})
    driver = choose_driver(flags.driver, named_env(vars(flags)), changes, flags.seed, flags.trust_code)
    env_spec = driver.env_spec
    task = env_spec.task if isinstance(env_spec, TaskEnvSpec) else None
    choice = SimulatorChoice.parse({"sim": flags.sim or "auto", "servers": flags.servers or (), "timeouts": timeouts})
    if task is None and (choice.servers or choice.sim == "carla"):
        raise CarlaRLError("--env goes with no task, town, --obs or server. Leave those out.")

    run = RunPaths(expand_path(flags.driver))
    outputs = Outputs(flags.out, run.path if run.record.is_file() else None, flags.csv, flags.videos)
    outputs.check_writable()

    first_seed = env_spec.seed(SeedSet.TEST, flags.seed)
    with contextlib.ExitStack() as stack:
        servers = choose_servers(choice.sim, choice.servers, choice.timeouts) if task else []
        server = None
        if servers:
            server = claim_first_free(servers, stack)
            check_servers([server], say)
        suite = make_suite(env_spec, server, flags.episodes, heartbeat=lambda **_: None)
        stack.callback(suite.close)
        result = suite.evaluate(driver.make_driver, first_seed, _leaderboard_version(flags.leaderboard, task))

    if flags.json:
        print(json.dumps(result.scores))
    else:
        say(describe_in_full(result.scores))
    about = {"caption": driver.caption, "first_seed": str(first_seed), **env_spec.notes()}
    outputs.write(result, driver.label, flags.seed, about, say)
    return 0


if __name__ == "__main__":
    cli.run(main)
