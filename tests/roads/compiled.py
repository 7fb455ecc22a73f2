"""Compiles trusted maps in the test's own process, which saves a second for each."""

import dataclasses
from pathlib import Path

import pytest
import xodr

from carla_rl.roads.compiler import compile_town


def compiled(text):
    pytest.importorskip("carla")
    return dataclasses.replace(compile_town(text), name="map")


def town_of(*parts):
    return compiled(xodr.town(*parts))


def case(name):
    """The text of a small map in cases/. Each has one fault seen in real files, and `control_*` have none."""
    return (Path(__file__).parent / "cases" / f"{name}.xodr").read_text()


def lane_index(town, road, lane):
    (index,) = ((town.lanes["road"] == road) & (town.lanes["id"] == lane)).nonzero()[0]
    return int(index)


def named_lanes(town, indices):
    """The road and lane id of each."""
    return town.lanes[indices][["road", "id"]].tolist()


def linked_roads(town):
    return {tuple(pair) for pair in town.lanes["road"][town.links].tolist()}


def warned(town, *words):
    return any(all(word in warning for word in words) for warning in town.warnings)
