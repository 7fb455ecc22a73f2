"""Score a policy on test episodes, which training never sees, and record videos of it.

examples:
  carla-rl evaluate runs/Straight-20260101-120000 --videos 3
  carla-rl evaluate expert --task Curve --town Roundabout --json
  carla-rl evaluate expert --task Town --set task.traffic.density=dense --csv episodes.csv
  carla-rl evaluate runs/NAME ppo.zip mine.py:drive --task Town --trust-code --out results
  carla-rl evaluate expert --routes routes.xml --leaderboard 2.0 --out results
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carla_rl import cli
from carla_rl.errors import CarlaRLError, trust_as_keyword, unknown
from carla_rl.experiments.driver_flags import path_or_none, setting_changes
from carla_rl.files import expand_path, message_stream

if TYPE_CHECKING:
    from carla_rl.evaluation.runner import Options

EPISODES = 100
WORKER_BYTES = 10**9  # what a worker may take, with a policy and the steps of long routes
LEADERBOARDS = ("1.0", "2.0", "2.1", "off")
PYGAME_VARIABLES = ("PYGAME_HIDE_SUPPORT_PROMPT", "SDL_VIDEODRIVER", "SDL_AUDIODRIVER")


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl evaluate", __doc__)
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group().add_argument
    add(
        "drivers",
        nargs="+",
        metavar="RUN|POLICY|DRIVER",
        help="a run (its best policy), a policy file, a shipped policy such as Straight, FILE.py:NAME, an ONNX file, "
        "an SB3 zip, or a scripted driver: expert, proportional, random, heedless, blind, standing, crawling, surging, "
        "speeding, full-throttle or quitting; several are evaluated in turn",
    )
    one_of("--task", metavar="NAME|FILE", help="such as Town or Town-v0 (default: the policy's own, or Straight)")
    one_of("--env", metavar="GYM_ID", help="another Gymnasium environment, instead of a task")
    add("--town", metavar="NAME|FILE,...", help="towns to share the episodes among, instead of the task's")
    add("--obs", metavar="NAME[,NAME]", help="what a policy observes that does not tell (default: the task's)")
    add("--actions", metavar="continuous|discrete", help="what a policy gives that does not tell (default: the task's)")
    add(
        "--vec-normalize",
        metavar="FILE|none",
        type=path_or_none,
        help="an SB3 policy's VecNormalize statistics (default: beside its zip)",
    )
    cli.add_simulator_flags(parser)
    add("--episodes", metavar="N", type=cli.bounded_int(1, 1_000_000), help=f"default: {EPISODES}")
    add(
        "--routes", metavar="PATH", help="drive every route of a Leaderboard route file or folder (default task: Drive)"
    )
    add("--route-ids", metavar="0,3-5", help="only the routes with these ids")
    add("--repetitions", metavar="N", type=cli.bounded_int(1, 1000), help="drives of each route (default: 1)")
    add("--seed", metavar="S", type=cli.bounded_int(0, 2**53), default=0, help="picks the test episodes (default: 0)")
    add(
        "--videos",
        metavar="N",
        type=cli.bounded_int(0),
        default=0,
        help="record videos of this many episodes, failures first",
    )
    add(
        "--out",
        metavar="DIR",
        type=cli.path,
        help="for scores, episodes and videos (default: the run's folder); with --routes, an evaluation that was "
        "stopped goes on there",
    )
    add("--name", metavar="LABEL", action="append", help="labels --out in review and compare; one for each policy")
    add("--csv", metavar="FILE", type=cli.path, help="write a row for each episode")
    add("--leaderboard", choices=LEADERBOARDS, help="rules of the driving score (default: 2.1 if the task must arrive)")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change a task.*, env.* or timeouts.* setting")
    add("--json", action="store_true", help="print the scores as one JSON object")
    cli.add_trust_flag(parser)
    return parser


def _check_flags(flags: argparse.Namespace) -> None:
    if flags.routes is None:
        for flag, value in (("--route-ids", flags.route_ids), ("--repetitions", flags.repetitions)):
            if value is not None:
                raise CarlaRLError(f"{flag} is for the routes of a file. Give --routes too.")
    elif not flags.routes:
        raise CarlaRLError("--routes is empty. Give a route file, or a folder of them.")
    elif flags.episodes is not None:
        raise CarlaRLError(
            "--routes drives every route once, so leave out --episodes. See --route-ids and --repetitions."
        )
    if flags.route_ids is not None and not flags.route_ids.strip():
        raise CarlaRLError("--route-ids is empty. Give ids such as 0,3-5, or leave it out for all routes.")
    if flags.csv and len(flags.drivers) > 1:
        raise CarlaRLError("--csv takes one policy's episodes. With several, give --out: each gets an episodes.csv.")
    if flags.name and len(flags.name) != len(flags.drivers):
        raise CarlaRLError(f"give --name once for each policy, in their order: {', '.join(flags.drivers)}.")
    if len(flags.drivers) > 1 and (flags.vec_normalize or "none").lower() != "none":
        raise CarlaRLError("--vec-normalize takes one policy's statistics. Evaluate that policy by itself.")


def _out_folders(out: Path | None, sources: Sequence[str]) -> list[Path | None]:
    """Each of several policies has a folder in --out."""
    if out is None or len(sources) == 1:
        return [out] * len(sources)
    stems = [_folder_name(source) for source in sources]
    is_ambiguous = len(set(stems)) < len(stems) or not {"", ".."}.isdisjoint(stems)
    return [out / (f"{place}-{stem}" if is_ambiguous else stem) for place, stem in enumerate(stems, 1)]


def _folder_name(source: str) -> str:
    name = expand_path(source).absolute().name
    return re.sub(r"\.(safetensors|onnx|zip)$", "", name).replace(".py:", "-")


def _options(flags: argparse.Namespace, changes: dict[str, Any], say: Callable[[str], None] | None) -> Options:
    from carla_rl.evaluation.drivers import EnvRequest
    from carla_rl.evaluation.runner import Options
    from carla_rl.fleet.config import SimulatorChoice
    from carla_rl.runs.env_spec import named_env
    from carla_rl.training.runtime import resources

    simulator = {"sim": flags.sim or "auto", "servers": flags.servers or (), "timeouts": changes.pop("timeouts", {})}
    routes = {"routes_file": flags.routes, "route_ids": flags.route_ids} if flags.routes else None
    return Options(
        env=EnvRequest(named_env(vars(flags)), changes, routes, flags.trust_code),
        simulator=SimulatorChoice.parse(simulator),
        episodes=flags.episodes or EPISODES,
        repetitions=flags.repetitions or 1,
        seed=flags.seed,
        leaderboard=flags.leaderboard,
        videos=flags.videos,
        csv=flags.csv,
        vec_normalize=flags.vec_normalize,
        max_workers=max(min(resources.cores(), resources.memory() // WORKER_BYTES), 1),
        say=say,
    )


class _Printer:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._as_json = flags.json
        self._stdout = sys.stdout
        self._messages = sys.stderr if flags.json else message_stream(flags.csv)

    def say(self, message: str) -> None:
        print(message, file=self._messages)

    def show(self, scores: dict[str, Any]) -> None:
        from carla_rl.evaluation.summary import describe_in_full

        for warning in scores.get("warnings", ()):
            print(f"WARNING: {warning}", file=sys.stderr)
        if self._as_json:
            print(json.dumps(scores), file=self._stdout, flush=True)
        else:
            self.say(describe_in_full(scores))


def evaluate_policy(
    policy: Any, *, settings: Mapping[str, Any] | None = None, verbose: bool = False, **flags: Any
) -> dict[str, Any]:
    """Scores a policy on test episodes, and returns the object that `evaluate --json` prints.

    `policy` is anything that the command takes, a loaded `Policy`, an object with Stable-Baselines3's `predict`, or a
    function from one observation to one action. Each flag of the command is a keyword, such as `task`, `obs`,
    `episodes`, `out` or `route_ids`. `settings` is `--set` as a dictionary. With `verbose`, it prints as the command
    does. It raises `CarlaRLError` for all that the command would end with.
    """
    from carla_rl.evaluation.runner import Evaluation

    vec_normalize = flags.pop("vec_normalize", None)  # it may be an object
    parsed = _parse_keywords(flags)
    parsed.vec_normalize = os.fspath(vec_normalize) if isinstance(vec_normalize, os.PathLike) else vec_normalize
    _check_flags(parsed)
    printer = _Printer(parsed)
    try:
        with _environment_kept(), trust_as_keyword():
            options = _options(parsed, setting_changes(parsed, settings), printer.say if verbose else None)
            evaluation = Evaluation(policy, parsed.name[0] if parsed.name else "", parsed.out, options)
            scores = evaluation.run(printer.show if verbose or parsed.json else lambda _: None)
    except OSError as error:
        raise cli.explain_os_error(error) from None
    return json.loads(json.dumps(scores))


def _parse_keywords(keywords: Mapping[str, Any]) -> argparse.Namespace:
    """As the flags of their names, which checks them in the same way."""
    parser = _parser()
    defaults = vars(parser.parse_args(["policy"]))
    known = defaults.keys() - {"drivers"}
    arguments = ["policy"]
    for key, value in keywords.items():
        if key not in known:
            raise CarlaRLError(unknown("keyword", key, [*known, "settings", "verbose"]))
        flag = f"--{key.replace('_', '-')}"
        values = list(value) if isinstance(value, (list, tuple, range)) else [value]
        if value is None:
            continue
        if defaults[key] is False:
            if not isinstance(value, bool):
                raise CarlaRLError(f"{key} must be True or False; got {value!r}.")
            arguments += [flag] if value else []
        elif key == "set":
            if isinstance(value, Mapping):
                raise CarlaRLError("`set` takes KEY=VALUE texts. Give a dictionary as `settings`.")
            arguments += [f"{flag}={each}" for each in values]
        else:
            arguments.append(f"{flag}={','.join(map(str, values))}")
    return parser.parse_args(arguments)


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    """Making another Gymnasium environment tells pygame to draw without a display, which the caller's must not."""
    unset = [name for name in PYGAME_VARIABLES if name not in os.environ]
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    _check_flags(flags)
    folders = _out_folders(flags.out, flags.drivers)
    changes = setting_changes(flags)

    from carla_rl.evaluation.runner import Evaluation
    from carla_rl.evaluation.summary import describe_side_by_side

    printer = _Printer(flags)
    options = _options(flags, changes, printer.say)
    names = flags.name or [""] * len(flags.drivers)
    is_several = len(flags.drivers) > 1
    results = []
    # What a policy's code prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr) if flags.json else contextlib.nullcontext():
        evaluations = [Evaluation(*each, options) for each in zip(flags.drivers, names, folders, strict=True)]
        for evaluation in evaluations:
            if is_several:
                printer.say(f"{evaluation.title}:")
            results.append(evaluation.run(printer.show))
    if is_several and not flags.json:
        printer.say(f"\n{describe_side_by_side([evaluation.title for evaluation in evaluations], results)}")
    return 0


if __name__ == "__main__":
    cli.run(main)
