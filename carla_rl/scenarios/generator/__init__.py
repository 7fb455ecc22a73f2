"""Makes routes with scenarios in any town.

`roads` joins the town's lanes into tracks. Each kind of site finds the spots on them that suit a type, and lays out a
scenario with the ranges in `recipes`. `routes` adds the driving before, between and after, and compiles the whole.
"""

from carla_rl.scenarios.generator.recipes import BENCH2DRIVE_ONLY
from carla_rl.scenarios.generator.routes import generate, types_in

__all__ = ["BENCH2DRIVE_ONLY", "generate", "types_in"]
