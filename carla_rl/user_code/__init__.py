"""Code that a user names, as FILE.py:NAME or module:NAME, or gives as a class. Does not import torch.

A `Reference` takes a copy of the code when it is made, so it means the same in every process and on every machine.
Making one runs nothing. `load` does, so a reference from a stored file is loaded only with the user's consent.
"""

from __future__ import annotations

from typing import Any

from carla_rl.user_code.reference import Reference, is_reference, reference_to
from carla_rl.user_code.tracebacks import UserCodeError, as_user_error, reported

__all__ = ["Reference", "UserCodeError", "as_user_error", "is_reference", "load_object", "reference_to", "reported"]


def load_object(reference: str) -> Any:
    """Imports FILE.py:NAME or module:NAME. A file runs again only if it has changed."""
    return reference_to(reference).load()
