"""The built-in vehicle dynamics, and the overlap test of boxes."""

import math

import cv2
import numpy as np
import pytest
from cars import TICK, Car
from hypothesis import assume, given
from hypothesis import strategies as st

from carla_rl.roads.shapes import boxes
from carla_rl.sim import contact, vehicle
from carla_rl.sim.scene import BODY, BodyKind


@pytest.mark.parametrize("pedal", vehicle.MEASURED_ACCELERATIONS)
def test_repeating_the_measurement_gives_the_measured_table(pedal):
    seconds = vehicle.measuring_time(pedal)
    for speed, measured in zip(vehicle.MEASURED_SPEEDS, vehicle.MEASURED_ACCELERATIONS[pedal], strict=True):
        if measured is not None and (pedal >= 0 or speed >= 10):  # the slow brake cells are noise
            mean = (Car(speed).drive(seconds, pedal).motion["speed"] - speed) / seconds
            assert mean == pytest.approx(measured, abs=0.1, rel=0.2), speed


@given(st.floats(0, 45), st.floats(-1, 1), st.floats(0, 1))
def test_more_pedal_never_gives_less_speed_and_brakes_never_reverse(speed, pedal, more):
    low = Car(speed).drive(TICK, pedal).motion["speed"]
    high = Car(speed).drive(TICK, min(pedal + more, 1)).motion["speed"]
    assert 0 <= low <= high + 1e-12


@pytest.mark.parametrize(("speed", "angle"), [(3, 1.11), (6, 1.07), (10, 1.05), (15, 0.99), (20, 0.95)])
def test_steering_weakens_with_speed_and_lags(speed, angle):
    steady = speed * math.tan(0.05 * angle) / 2.8605
    assert Car(speed).drive(2, steer=0.05, hold=True).body["yaw_rate"] == pytest.approx(steady, rel=0.005)
    assert Car(speed).drive(0.15, steer=0.05, hold=True).body["yaw_rate"] == pytest.approx(0.632 * steady, rel=0.005)


def test_the_car_turns_right_about_its_rear_axle():
    car = Car(4).drive(2, steer=0.4, hold=True)
    radius = 1 / car.motion["curvature"]
    centres = []
    for _ in range(20):
        x, y, _, yaw, *_ = car.drive(0.2, steer=0.4, hold=True).body.item()
        axle_x = x - 1.389 * math.cos(yaw)
        axle_y = y - 1.389 * math.sin(yaw)
        centres.append((axle_x - radius * math.sin(yaw), axle_y + radius * math.cos(yaw)))
    assert np.ptp(centres, axis=0).max() < 0.005
    assert centres[0][1] > 0
    assert Car(0).drive(1, steer=1).body["yaw"] == 0


def test_grip_limits_cornering():
    car = Car(20).drive(2, steer=1, hold=True)
    assert car.body["yaw_rate"] * car.motion["speed"] == pytest.approx(vehicle.GRIP, rel=0.01)


def test_a_slope_costs_speed_and_the_brake_holds_on_it():
    lost = Car(15).drive(TICK, 0.5).motion["speed"] - Car(15, slope=0.1).drive(TICK, 0.5).motion["speed"]
    assert lost / TICK == pytest.approx(9.81 * math.sin(math.atan(0.1)))
    assert Car(0, slope=0.2).drive(2, -1).body["x"] == pytest.approx(0, abs=1e-9)


box = st.tuples(st.floats(-4, 4), st.floats(-4, 4), st.floats(-4, 4), st.floats(0.2, 3), st.floats(0.2, 1.5))


@given(box, box)
def test_overlap_agrees_with_polygon_clipping(a, b):
    def overlaps(margin):
        x, y, yaw, length, width = np.array([a, b]).T
        outlines = boxes(x, y, yaw, length + margin, width + margin).astype(np.float32)
        inside = any(
            cv2.pointPolygonTest(p, tuple(map(float, q.mean(0))), False) > 0 for p, q in (outlines, outlines[::-1])
        )
        return inside or cv2.intersectConvexConvex(*outlines)[0] > 0

    assume(overlaps(0.01) == overlaps(-0.01))
    bodies = np.zeros((1, 2), BODY)
    for field, values in zip(("x", "y", "yaw", "half_length", "half_width"), np.array([a, b]).T, strict=True):
        bodies[field] = values
    bodies["kind"] = BodyKind.VEHICLE
    assert (contact.first_overlap(bodies, 0)[0] == 1) == overlaps(0.01)
    bodies["z"][0, 1] = 5
    assert contact.first_overlap(bodies, 0)[0] == -1
