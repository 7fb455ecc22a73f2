"""The columns of `obs="objects"` that say when a body would meet the ego, against times that are worked out by hand.

The ego and each body are 4 m long and 2 m wide. The ego drives east at 10 m/s, from x = 60 on y = 2.
"""

import math

import pytest
from test_objects import look, put, rows_of, scene, signal_of

from carla_rl.sim.scene import Light


def row_of(ego_y=2.0, **body):
    core = scene()
    put(core, 1, **body)
    (row,) = rows_of(look(core, y=ego_y, vx=10))
    return row


def seconds(value):
    return 3 * (value**-0.5 - 1) if value else math.inf


def metres(value, scale):
    return scale * value / (1 - abs(value))


def times(row):
    return [seconds(row[name]) for name in ("draws_level", "enters_path", "leaves_path", "meets")]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"x": 84, "y": 2}, [2, 0, math.inf, 2]),  # stands in the lane
        ({"x": 84, "y": 2, "vx": 12}, [math.inf, 0, math.inf, math.inf]),  # draws away
        ({"x": 36, "y": 2, "vx": 15}, [4, 0, math.inf, 4]),  # catches up
        ({"x": 104, "y": -2, "yaw": math.pi, "vx": -10}, [2, math.inf, math.inf, math.inf]),  # oncoming
        ({"x": 83, "y": -22, "yaw": math.pi / 2, "vy": 10}, [2, 2.1, 2.7, 2.1]),  # crosses as the ego is there
        ({"x": 83, "y": -6, "yaw": math.pi / 2, "vy": 10}, [2, 0.5, 1.1, math.inf]),  # has crossed by then
        ({"x": 83, "y": -42, "yaw": math.pi / 2, "vy": 10}, [2, 4.1, 4.7, math.inf]),  # crosses behind the ego
        ({"x": 83, "y": 12, "yaw": math.pi / 2, "vy": 10}, [2, math.inf, math.inf, math.inf]),  # has crossed
    ],
)
def test_the_times_of_a_meeting(body, expected):
    assert times(row_of(**body)) == pytest.approx(expected, abs=0.01)


def test_the_egos_path_moves_aside_with_it():
    oncoming = {"x": 104, "y": -2, "yaw": math.pi, "vx": -10}
    assert seconds(row_of(ego_y=-1, **oncoming)["meets"]) == pytest.approx(2, abs=0.01)
    assert not row_of(ego_y=-1, x=84, y=2)["meets"]


def test_gaps_are_between_the_boxes_and_the_closest_approach_between_the_centres():
    row = row_of(x=84, y=-3, vx=5, vy=1)
    assert metres(row["gap_ahead"], 10) == pytest.approx(20, abs=0.01)
    assert (metres(row["gap_aside"], 2), metres(row["side"], 2)) == pytest.approx((3, -5), abs=0.01)
    assert metres(row["entry_ahead"], 10) == pytest.approx(24 + 5 * 3, abs=0.05)
    assert seconds(row["nearest_time"]) == pytest.approx(125 / 26, abs=0.01)
    assert metres(row["nearest_distance"], 5) == pytest.approx(1 / math.sqrt(26), abs=0.01)


def test_the_signals_give_the_speed_to_spare_and_the_braking_that_a_red_light_needs():
    core = scene()  # at 15 m/s, with a stop line at x = 108
    core.state.scene.lights[:] = Light.GREEN
    signal = signal_of(look(core, x=86, vx=10))
    assert metres(signal["speed_margin"], 2) == pytest.approx(5, abs=0.01)
    assert not signal["braking_for_light"]
    core.state.scene.lights[:] = Light.RED
    assert metres(signal_of(look(core, x=86, vx=10))["braking_for_light"], 4) == pytest.approx(100 / 40, abs=0.01)
