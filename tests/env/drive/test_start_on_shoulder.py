"""Published routes of ParkingExit may start the ego on a shoulder, which counts as outside the lanes."""

import dataclasses
import math

import drive_support as drives
import pytest

from carla_rl.scenarios.registry import register_scenario


@pytest.mark.parametrize(("offset", "ending"), [(0.0, "goal"), (3.2, "off_route")])
def test_it_has_ten_metres_to_come_into_a_lane(tmp_path, scenario_registry, offset, ending):
    @register_scenario("OnTheShoulder")
    def on_the_shoulder(scenario):
        scenario.start_ego(scenario.trigger.pose.moved(right=3.2))
        scenario.end(scenario.started)

    program = drives.program("AccidentTwoWays")
    start = program.start
    trigger = (start.x, start.y, start.z, math.degrees(start.yaw))
    scenario = dataclasses.replace(program.spec.scenarios[0], type="OnTheShoulder", trigger=trigger, parameters={})
    spec = dataclasses.replace(program.spec, scenarios=(scenario,))
    env = drives.started(tmp_path, spec)

    info = drives.run(env, lambda: drives.action(env, 2.0 if env.core.state.frenet["s"][0] < 12 else None, offset))

    assert info["ending"] == ending
    assert env.core.state.criteria["outside"][0] > 1
    assert env.core.state.criteria["furthest"][0] >= 10
