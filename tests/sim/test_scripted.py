"""Scripted bodies on the built-in simulator."""

import dataclasses

import numpy as np
import pytest
from scripted_scenes import ego_starts, put, throttle

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog
from carla_rl.sim import contact
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.multi_ego import MultiEgoSimulator
from carla_rl.sim.scene import ActorCounts, BodyKind, ScriptedBodies


def simulate(worlds=1, town=None):
    simulator = BuiltinSimulator(town or catalog.load("Grid"), worlds, actor_counts=ActorCounts(scripted=4))
    scripted = ScriptedBodies.empty(worlds, 4)
    simulator.set_scripted(scripted)
    return simulator, scripted


def test_kernels_number_the_kinds_as_the_scene_does():
    assert (contact.NO_BODY, contact.DEBRIS) == (BodyKind.NONE, BodyKind.DEBRIS)


@pytest.mark.parametrize(
    ("blueprint", "reported"),
    [
        ("vehicle.audi.tt", BodyKind.VEHICLE),
        ("vehicle.ford.ambulance", BodyKind.VEHICLE),
        ("vehicle.bh.crossbike", BodyKind.VEHICLE),
        ("door", BodyKind.VEHICLE),
        ("walker.pedestrian.0001", BodyKind.WALKER),
        ("static.prop.constructioncone", BodyKind.STATIC),
        ("static.prop.dirtdebris01", BodyKind.NONE),
    ],
)
def test_a_hit_stops_the_ego_and_leaves_the_scripted_body_alone(blueprint, reported):
    simulator, scripted = simulate(worlds=2)
    put(scripted, 2, blueprint, x=40.0, world=1, vx=-1.0)
    before = scripted.bodies.copy()
    assert simulator.place(np.arange(2), ego_starts(2, speed=5.0)).all()
    hits = set()
    for _ in range(40):
        simulator.step(throttle(0.5, worlds=2))
        hits.add(tuple(simulator.scene.collided))
        assert (simulator.scene.bodies[:, 1:] == before).all()
    assert hits == {(BodyKind.NONE, BodyKind.NONE), (BodyKind.NONE, reported)}
    assert (scripted.bodies == before).all()
    assert (simulator.scene.ego["x"] > 40).tolist() == [True, reported == BodyKind.NONE]


def test_place_refuses_a_spot_for_a_prop_but_not_for_debris_or_an_emptied_slot():
    simulator, scripted = simulate(worlds=4)
    put(scripted, 0, "static.prop.container", x=30.0, world=0)
    put(scripted, 0, "static.prop.dirtdebris01", x=30.0, world=1)
    put(scripted, 0, "static.prop.container", x=30.0, world=2, kind=BodyKind.NONE)
    put(scripted, 0, "static.prop.container", x=30.0, world=3)
    assert simulator.place(np.arange(3), ego_starts(3)).tolist() == [False, True, True]
    assert simulator.scene.bodies["kind"][:, 1].tolist() == [BodyKind.STATIC, BodyKind.DEBRIS, 0, 0]
    scripted.bodies["kind"][0, 0] = BodyKind.NONE
    assert simulator.place(np.array([0]), ego_starts()).all()


def test_on_a_slope_the_ego_drives_as_it_does_alone_and_scripted_bodies_keep_their_height():
    grid = catalog.load("Grid")
    points = grid.points.copy()
    points["z"] = 0.02 * points["x"]
    simulator, scripted = simulate(worlds=2, town=dataclasses.replace(grid, points=points))
    starts = ego_starts(2, speed=5.0)
    put(scripted, 0, "static.prop.dirtdebris01", x=35.0, z=0.2)
    alone = BuiltinSimulator(simulator.town, 2)
    for each in (simulator, alone):
        each.place(np.arange(2), starts)
        for _ in range(10):
            each.step(throttle(0.5, worlds=2))
    assert (simulator.scene.ego == alone.scene.ego).all()
    assert simulator.scene.ego["z"][0] > 0.6
    assert simulator.scene.bodies[0, 1] == scripted.bodies[0, 0]


def test_every_agent_of_a_world_sees_and_can_hit_its_scripted_bodies():
    wrapped = BuiltinSimulator(catalog.load("Grid"), 2, actor_counts=ActorCounts(2, learners=2, scripted=1))
    simulator = MultiEgoSimulator(wrapped, 2)
    scripted = ScriptedBodies.empty(4, 1)
    simulator.set_scripted(scripted)
    assert simulator.place(np.arange(4), ego_starts(4, x=np.array([[30.0], [60.0]] * 2))).all()
    put(scripted, 0, "vehicle.bh.crossbike", x=60.0, world=2)
    simulator.step(throttle(0.0, worlds=4))
    assert simulator.scene.bodies["kind"][:, 2].tolist() == [0, 0, BodyKind.BICYCLE, BodyKind.BICYCLE]
    assert simulator.scene.collided.tolist() == [0, 0, 0, BodyKind.VEHICLE]


def test_arrays_of_another_shape_are_refused():
    simulator, _ = simulate()
    with pytest.raises(CarlaRLError, match="4 scripted slots"):
        simulator.set_scripted(ScriptedBodies.empty(1, 5))
