"""How observations show each kind of body."""

import numpy as np
import pytest

from carla_rl.env.config.files import load_task
from carla_rl.env.obs.neighbours import NEIGHBOURS
from carla_rl.env.simulation.simulated_core import SimulatedEnvCore
from carla_rl.env.step_context import step_context_of
from carla_rl.roads import catalog
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.scene import BodyKind

BODY_CHANNELS = ["vehicles", "vehicles_past", "walkers", "walkers_past", "props", "debris", "emergency"]
ROUTE = {"town": "Grid", "start": (30, 2, 0), "goal": (300, 2, 0)}


def core_behind(kind, channels=BODY_CHANNELS):
    simulator = BuiltinSimulator(catalog.load("Grid"), 1, extra_slots=1)
    task = load_task("Straight", {"listed_routes": [ROUTE], "view": {"channels": channels}})
    core = SimulatedEnvCore(task.kind, simulator, "test")
    core.reset(np.arange(1), [np.random.default_rng(0)])
    ego, body = simulator.scene.bodies[0]
    for name, value in {"kind": kind, "x": ego["x"] + 15, "y": 2, "half_length": 0.17, "half_width": 0.17}.items():
        body[name] = value
    core.begin_episodes(np.arange(1))
    return core


@pytest.mark.parametrize(
    ("kind", "channels", "flags"),
    [
        (BodyKind.NONE, [], None),
        (BodyKind.VEHICLE, ["vehicles", "vehicles_past"], [1, 0]),
        (BodyKind.BICYCLE, ["vehicles", "vehicles_past"], [1, 0]),
        (BodyKind.DOOR, ["vehicles", "vehicles_past"], [1, 0]),
        (BodyKind.EMERGENCY, ["vehicles", "vehicles_past", "emergency"], [1, 0]),
        (BodyKind.WALKER, ["walkers", "walkers_past"], [0, 1]),
        (BodyKind.STATIC, ["props"], [0, 0]),
        (BodyKind.DEBRIS, ["debris"], None),
    ],
)
def test_each_kind_has_its_channels_and_flags(kind, channels, flags):
    core = core_behind(kind)
    planes = core.observe()["bev"][0]
    assert [name for name, plane in zip(BODY_CHANNELS, planes, strict=True) if plane.any()] == channels

    neighbours = NEIGHBOURS.compute(core.state)[0]
    context = step_context_of(core.state)
    is_listed = flags is not None
    assert neighbours.any() == is_listed
    assert np.isfinite(context.others).all() == is_listed
    assert neighbours[:2].tolist() == (flags or [0, 0])
    assert [context.is_vehicle[0, 0], context.is_walker[0, 0]] == (flags or [0, 0])


def test_the_emergency_channel_needs_no_other():
    assert core_behind(BodyKind.EMERGENCY, ["emergency"]).observe()["bev"].any()
