"""Names some lanes of City by their OpenDRIVE road and lane id, and makes keypoints on them."""

import numpy as np

from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.planner import plan
from carla_rl.roads.leaderboard.smooth import route_along

CITY = catalog.load("City")


def lane_of(road, number):
    (index,) = np.flatnonzero((CITY.lanes["road"] == road) & (CITY.lanes["id"] == number))
    return int(index)


# From the left. The highway is straight and runs along x, with lanes 3.5 m wide and a limit of 90 km/h.
HIGHWAY = [lane_of(2019, number) for number in (-2, -3, -4)]
OFF_RAMP = lane_of(2004, -1)
AVENUE = [lane_of(2034, number) for number in (-1, -2)]  # 3.25 m wide, with parking lanes of 2.5 m
NEXT_AVENUE = [lane_of(2037, number) for number in (-1, -2, -3)]  # straight on, across a junction with lights
LEFT_STREET = lane_of(2073, -1)  # from that junction
RIGHT_STREET = lane_of(2070, 1)
BIKE_STREET = lane_of(2046, -1)  # 3.25 m wide, with bike lanes


def keypoint(lane, s, right=0.0, up=0.0, town=CITY):
    line = town.centre_line(lane)
    x, y, z, yaw = (np.interp(s, line["s"], line[field]) for field in ("x", "y", "z", "yaw"))
    return [x - right * np.sin(yaw), y + right * np.cos(yaw), z + up]


def keypoints(*places):
    """Each place is a lane and an s."""
    return np.array([keypoint(*place) for place in places])


def route_through(*places):
    return route_along(CITY, plan(CITY, keypoints(*places)))


def random_places(seed, count=3):
    """Outside junctions, and at least 20 m from them."""
    rng = np.random.default_rng(seed)
    lanes = [lane for lane in CITY.driving_lanes.tolist() if CITY.lanes["junction"][lane] < 0]
    return [(lane, rng.uniform(20, CITY.lanes["length"][lane] - 20)) for lane in rng.choice(lanes, count, False)]
