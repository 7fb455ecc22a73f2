"""What the supervisor sends a new worker process when it asks for its job."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from carla_rl.runs.folder import PinnedPaths
    from carla_rl.training.config.workers import ActorConfig, EvaluatorConfig, HeartbeatConfig, LearnerConfig, RayConfig
    from carla_rl.training.rate_limiter import RateLimiter
    from carla_rl.training.shared_state import SharedState

STARTUP_SECONDS = 120.0  # for imports and compiling, on top of the usual heartbeat timeout

Role = Literal["actor", "learner", "evaluator"]


@dataclasses.dataclass(frozen=True)
class WorkerArgs:
    """Only the configs that the worker uses are set. An actor that lends its server also has the evaluator's."""

    role: Role
    shared: SharedState
    rate_limiter: RateLimiter
    paths: PinnedPaths
    heartbeat: HeartbeatConfig
    index: int = 0  # an actor's index, or a learner's rank
    actor: ActorConfig | None = None
    ray: RayConfig | None = None
    learner: LearnerConfig | None = None
    evaluator: EvaluatorConfig | None = None
    registrations: bytes = b""  # from registrations.pack
    rendezvous_file: str = ""  # where several learners find one another
