"""Train a driving policy, with evaluations and videos along the way.

examples:
  carla-rl train --task Straight
  carla-rl train --task Curve --town Ring,Grid --minutes 10 --set agent.batch_size=256
  carla-rl train --resume runs/Straight-20260101-120000
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from carla_rl import cli
from carla_rl.agents.algorithms import ALGORITHMS, DEFAULT_ALGORITHM
from carla_rl.env.registration import shipped_tasks

SIGNAL_STATUS_BASE = 128  # a shell reports a process that signal N ended as 128 + N


def _parser() -> cli.Parser:
    parser = cli.Parser("carla-rl train", __doc__)
    add = parser.add_argument
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("--task", metavar="NAME|FILE", help=f"{', '.join(shipped_tasks())}, or a task file")
    one_of("--env", metavar="GYM_ID", help="any Gymnasium environment with continuous actions, such as Pendulum-v1")
    add("--town", metavar="NAME|FILE,...", help="towns to drive in instead of the task's, spread over the actors")
    add("--obs", metavar="bev|vector|camera", help="what the policy observes (default: the task's, mostly bev)")
    add("--algo", metavar="NAME", help=f"{', '.join(ALGORITHMS)} (default: {DEFAULT_ALGORITHM})")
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
    from carla_rl.training.trainer import Trainer  # only now, so that --help is quick

    with contextlib.closing(Trainer(vars(flags), flags.set)) as trainer:
        if flags.print_config:
            print(trainer.config.as_toml(), end="")
            return 0
        result = trainer.train()
    return 0 if result.finished else SIGNAL_STATUS_BASE + result.signal


if __name__ == "__main__":
    cli.run(main)
