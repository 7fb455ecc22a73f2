"""The state that the traffic model keeps for each car, the ego included."""

from __future__ import annotations

import numpy as np

MAX_PATH_LINKS = 16  # the most links that a car plans ahead

CAR = np.dtype(
    [
        # The driver's profile, drawn once an episode.
        ("desired_speed", "f8"),
        ("time_headway", "f8"),  # seconds that it leaves to the car ahead
        ("min_gap", "f8"),  # metres that it leaves on top of those
        ("acceleration", "f8"),  # the most that it accelerates
        ("deceleration", "f8"),  # how hard it brakes by choice
        # Where it is on its path; set by `paths`.
        ("s", "f8"),  # its centre's distance from the start of the path
        ("step_distance", "f8"),  # how much `s` grew in the last step
        ("speed", "f8"),
        ("lateral_error", "f8"),  # positive to the right
        ("heading_error", "f8"),  # positive to the right
        ("preview_curvature", "f8"),  # of the path where the rear axle will be once the steering has responded
        ("rear_curvature", "f8"),  # of the path at the rear axle
        ("curve_speed", "f8"),  # the speed that the curves ahead allow
        # The hazards ahead; set by `car_following` and `rules`.
        ("limit", "f8"),  # the speed that road users, signals and junctions allow
        ("clearance", "f8"),  # the distance to the nearest of those
        ("assured_distance", "f8"),  # how far it is sure to get, given road users and signals
        ("free_distance", "f8"),  # the same, given junctions too
        ("wait_time", "f8"),  # for how long it has stood before a junction, with no signal against it
        ("stuck_time", "f8"),  # for how long it has stood when it could drive, or has been off its path
        # Counters and flags.
        ("active", "i8"),  # whether this model tracks it; false for the Traffic Manager's cars
        ("link_count", "i8"),  # the length of its path
        ("reserved_links", "i8"),  # how many links of its path it may enter
        ("itinerary_index", "i8"),  # where its next link is in the itineraries, or -1 to choose at random
        ("rng_state", "i8"),
        ("obeyed_sign", "i8"),  # the stop sign at which it has stopped, or -1
        ("yellow_line", "i8"),  # the stop line whose yellow light it brakes for, or -1
        ("ran", "i8"),  # the signal that it ran in the last step: 0 for none, rules.RED_LIGHT or rules.STOP_SIGN
        ("finished", "i8"),  # whether it is due to respawn: it has reached a dead end, or is stuck for good
    ]
)
"""In metres, seconds and radians. Checkpoints store this layout: see `stored`."""

LOOKAHEAD_POINT = np.dtype([("waypoint", "i4"), ("distance", "f4")])
"""A waypoint on a car's path, and how far ahead of the car it is. `waypoint` is -1 where the path has ended."""
