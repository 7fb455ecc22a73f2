"""Train a driving policy, with evaluations and videos along the way.

examples:
  carla-rl train --task Straight
  carla-rl train --task Curve --town Ring,Grid --minutes 10 --set agent.batch_size=256
  carla-rl train --resume runs/Straight-20260101-120000
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from carla_rl import cli
from carla_rl.agents.names import Method
from carla_rl.env.registration import shipped_tasks
from carla_rl.errors import CarlaRLError


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl train", __doc__)
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("--task", metavar="NAME|FILE", help=f"{', '.join(shipped_tasks())}, or a task file")
    one_of("--env", metavar="GYM_ID", help="any Gymnasium environment with continuous actions, such as Pendulum-v1")
    add("--town", metavar="NAME|FILE,...", help="towns to drive in instead of the task's, spread over the actors")
    add("--obs", metavar="bev|vector|camera", help="what the policy observes (default: the task's, mostly bev)")
    add(
        "--algo",
        metavar="NAME",
        help=f"{', '.join(get_args(Method))} (default: dsac)",
    )
    cli.add_simulator_flags(parser)
    add("--actors", metavar="N", help="actor processes (default: to suit the cores, or the servers)")
    add("--learners", metavar="N", help="learner processes, one for each GPU, sharing each batch (default: 1)")
    add("--ray", metavar="ADDRESS", help="run the actors on this Ray cluster")
    add("--device", metavar="auto|cpu|cuda[:N]", help="the learner's device (default: the least loaded GPU, else cpu)")
    add("--gpus", metavar="0,1", help="the GPUs that learners may choose from")
    add("--steps", metavar="N", help="stop after this many environment steps in all")
    add("--minutes", metavar="M", help="stop after this long in all")
    add("--seed", metavar="S", help="default: 0")
    add("--out", metavar="DIR", help="a new folder for the run (default: one under runs/)")
    add("--config", metavar="FILE", help="a TOML file of settings, such as a run's config.toml")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change any setting; may be repeated")
    add("--print-config", action="store_true", help="print every setting as TOML, with its help, and exit")
    add("--serial", action="store_true", default=None, help="run in one process, repeatable bit for bit")
    add("--resume", metavar="DIR", help="continue a run; a larger --steps or --minutes extends it")
    add(
        "--init-from", metavar="POLICY", help="start from a run's policy, a policy file, or a shipped one such as Curve"
    )
    cli.add_trust_flag(parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    from carla_rl.runs.folder import RunFolder
    from carla_rl.training.config import layers

    with contextlib.ExitStack() as stack:
        out = flags.out and Path(flags.out).expanduser()
        resumed = None
        if flags.resume is None:
            config = layers.fresh_config(vars(flags), flags.set)
        else:
            path = Path(flags.resume).expanduser()
            if flags.config or flags.init_from or (out and out.resolve() != path.resolve()):
                raise CarlaRLError(
                    "--resume uses the run's own folder and settings. Leave out --out, --config and --init-from."
                )
            out = None
            resumed = stack.enter_context(contextlib.closing(RunFolder.reopen(path)))
            config = layers.resumed_config(resumed, vars(flags), flags.set)

        from carla_rl.training.config.resolve import make_plan
        from carla_rl.training.display import Display
        from carla_rl.training.trainer import train

        plan = make_plan(config, warn=lambda message: print(message, file=sys.stderr))
        if flags.print_config:
            print(plan.config.as_toml(), end="")
            return 0
        return train(plan, out or None, resumed, Display())


if __name__ == "__main__":
    cli.run(main)
