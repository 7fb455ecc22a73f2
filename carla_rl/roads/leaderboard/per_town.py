"""Keeps what was prepared for a town as long as the town itself is kept."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

from carla_rl.roads.town import Town

Prepared = TypeVar("Prepared")


def per_town(prepare: Callable[[Town], Prepared]) -> Callable[[Town], Prepared]:
    """For tables that are too quick to build to be worth a file. The result must not refer to the Town object."""
    results: weakref.WeakKeyDictionary[Town, Prepared] = weakref.WeakKeyDictionary()

    @functools.wraps(prepare)
    def cached(town: Town) -> Prepared:
        if town not in results:
            results[town] = prepare(town)
        return results[town]

    return cached
