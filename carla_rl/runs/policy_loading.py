"""Loading stored policies."""

from __future__ import annotations

import os

from carla_rl.agents.policy.policy import Policy, decode_policy
from carla_rl.runs.policy_files import read_policy


def load_policy(source: str | os.PathLike[str], *, trust_code: bool = False) -> Policy:
    """Loads a policy file, the best policy of a run folder (else its last), or a shipped policy by its task's name.

    Runs no stored code without `trust_code`, which a policy of a user's own algorithm or encoder needs.
    """
    path, data = read_policy(source)
    return decode_policy(data, str(path), trust_code, "pass trust_code=True")
