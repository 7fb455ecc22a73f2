"""The rule by which a task picks its routes."""

from __future__ import annotations

from typing import Literal

import pydantic

from carla_rl.settings import Settings, setting


class RouteRule(Settings):
    """Which roads of a town suit a task."""

    shape: Literal["straight", "bend", "left", "roundabout", "any"] = setting(
        "any", "A straight; one bend, left turn at a junction or roundabout, with its approach; or any path"
    )
    min_length: float = setting(100.0, "Least length of a route, or the length of an approach, m", ge=10, le=20_000)
    max_length: float = setting(600.0, "Greatest length of a route, m", ge=10, le=20_000)
    min_turn: float = setting(0.0, "Least sum of a route's turning, degrees", ge=0, le=3600)
    junctions: Literal["ahead", "any"] = setting("ahead", "At junctions, go as straight as possible or take any way")

    @pydantic.model_validator(mode="after")
    def _check_lengths(self) -> RouteRule:
        if self.min_length > self.max_length:
            raise ValueError(f"min_length ({self.min_length:g}) is above max_length ({self.max_length:g}); raise that")
        return self

    def __str__(self) -> str:
        shape = {
            "straight": "a straight",
            "bend": "a bend with an approach",
            "left": "a left turn at a junction, with an approach",
            "roundabout": "a roundabout with an approach",
            "any": "a path",
        }[self.shape]
        turn = f" that turns by {self.min_turn:g} degrees or more" if self.min_turn else ""
        return f"{shape} of at least {self.min_length:g} m{turn}"
