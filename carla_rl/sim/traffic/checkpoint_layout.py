"""The traffic's arrays as checkpoints store them.

A checkpoint's episodes resume only if every array has the dtype that it was saved with, field names included. These
dtypes have the memory layout of CAR and WALKER, under the field names that checkpoints use.
"""

from __future__ import annotations

import numpy as np

from carla_rl.sim.traffic.cars import CAR
from carla_rl.sim.traffic.walking.walkers import WALKER

_STORED_NAMES = {
    "desired_speed": "desired",
    "time_headway": "headway",
    "min_gap": "standoff",
    "deceleration": "braking",
    "step_distance": "moved",
    "lateral_error": "lateral",
    "heading_error": "heading",
    "preview_curvature": "bend_soon",
    "rear_curvature": "bend_behind",
    "curve_speed": "bend_limit",
    "assured_distance": "assured",
    "free_distance": "free",
    "wait_time": "waited",
    "stuck_time": "stuck",
    "link_count": "links",
    "reserved_links": "claimed",
    "itinerary_index": "script",
    "rng_state": "luck",
    "obeyed_sign": "halted_at",
    "yellow_line": "stopping_for",
    "walking_speed": "pace",
    "offset_fraction": "side",
    "stalled_time": "stalled",
    "previous_node": "came",
    "target_node": "node",
}


def _with_stored_names(dtype: np.dtype) -> np.dtype:
    return np.dtype([(_STORED_NAMES.get(name, name), dtype[name]) for name in dtype.names or ()])


STORED_CAR = _with_stored_names(CAR)
STORED_WALKER = _with_stored_names(WALKER)
