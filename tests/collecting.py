"""Data sets for tests, collected in this process."""

import functools
import json
from unittest import mock

from in_process import output_of

from carla_rl import Dataset
from carla_rl.collect import __main__ as collect_command
from carla_rl.collect import collection

STRAIGHT = ("--task", "Straight", "--obs", "vector")
_provenance = functools.cache(collection.provenance)  # it runs git


def collect(out, driver, *arguments, steps=300):
    """Returns the data set. It uses one worker, unless the arguments say otherwise."""
    flags = ["--jobs", 1, "--steps", steps, "--out", out, "--json"]
    with mock.patch.object(collection, "provenance", _provenance):
        summary = json.loads(output_of(collect_command, driver, *flags, *arguments))
    assert summary["steps"] >= steps
    return Dataset(out)
