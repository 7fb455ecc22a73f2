"""The expert on a route: feed-forward steering with feedback on the errors, and a proportional speed controller."""

from __future__ import annotations

import numpy as np

from carla_rl.env.actions import to_actions
from carla_rl.env.state import EnvState
from carla_rl.sim import vehicle


def follow_route(state: EnvState, yields: bool = True) -> np.ndarray:
    route_set = state.route_set
    frenet = state.frenet
    speed = state.velocity[:, 0].copy()

    distances = [
        speed * vehicle.STEERING_PREVIEW - vehicle.REAR_AXLE,
        np.full_like(speed, -vehicle.REAR_AXLE),
        speed * vehicle.SPEED_RESPONSE,
    ]
    steering_point, axle_point, speed_point = route_set.ahead(frenet, np.stack(distances, 1)).T
    curvature = route_set.points["curvature"]
    steer = vehicle.steer_to_follow(
        curvature[steering_point], curvature[axle_point], frenet["lateral"], frenet["heading"], speed
    )

    target_speed = route_set.targets[speed_point]
    if yields:
        target_speed = np.minimum(target_speed, state.safe_speed)
    acceleration = (target_speed - frenet["speed"]) / vehicle.SPEED_RESPONSE
    pedal = vehicle.pedal_to_follow(acceleration, speed, target_speed, state.scene.ego["slope"])
    return to_actions(pedal, steer, speed, state.task.raw_steer)
