"""The actors that show scripted bodies on a lite server. `test_contract.py` has the collisions with them."""

import contextlib
import math
import re
from pathlib import Path

import numpy as np
import pytest
import support
from scripted_scenes import CAR, ego_starts, put, throttle

from carla_rl import SimulatorError
from carla_rl.sim.builtin import BuiltinSimulator
from carla_rl.sim.carla.address import ServerAddress, Timeouts
from carla_rl.sim.carla.simulator import CarlaSimulator
from carla_rl.sim.config import CameraConfig
from carla_rl.sim.models import MODEL_NUMBERS, MODELS, open_door_of
from carla_rl.sim.perspective import renderer_for
from carla_rl.sim.scene import ActorCounts, BodyKind, ScriptedBodies

carla = pytest.importorskip("carla")

FIRST_WORLD = np.zeros(1, int)
COUNTS = ActorCounts(scripted=len(MODELS))
CAMERA = CameraConfig(width=320, height=160)
BRAKE = np.array([[[0.0, 0.0, 1.0]]])
CONE = "static.prop.constructioncone"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = [Path(__file__).with_name("logging_server.py")]
    started = support.LiteServer(tmp_path_factory.mktemp("lite"), [], None, {}, program)
    yield started
    started.kill()


@pytest.fixture
def scripted():
    return ScriptedBodies.empty(1, COUNTS.scripted)


def connect(server, scripted, cameras=None):
    address = ServerAddress("127.0.0.1", server.port, Timeouts(tick=30))
    simulator = CarlaSimulator(address, "Grid", "", CAR, COUNTS, sensors=cameras)
    simulator.set_scripted(scripted)
    return contextlib.closing(simulator)


@pytest.fixture
def simulator(server, scripted):
    with connect(server, scripted, {"front": CAMERA}) as opened:
        yield opened


def world_of(simulator):
    """That of its own client, which has its last tick for certain."""
    return simulator._connection.world


def shown(simulator):
    """The actors with a body, apart from the ego, from west to east."""
    actors = [each for each in world_of(simulator).get_actors() if re.match("vehicle|walker|static", each.type_id)]
    return sorted(actors, key=lambda actor: actor.get_location().x)[1:]


def put_every_model(scripted):
    """Ahead of the ego, in the order of MODELS. The door is the first car's."""
    for slot, model in enumerate(MODELS[:-1]):
        put(scripted, slot, model.blueprint, x=42.0 + 1.5 * slot, y=-7.0 + 4 * (slot % 5), yaw=0.2 * slot, vx=2.0)
    put_door(scripted, len(MODELS) - 1, scripted.bodies[0, 0], side=1)


def put_door(scripted, slot, car, side):
    put(scripted, slot, "door", x=0.0)
    scripted.bodies[0, slot] = open_door_of(car, side)


def wrong_pixels(simulator):
    """How many of the server's image differ from a picture of the scene."""
    scene = simulator.scene
    drawn = renderer_for(simulator.town).draw_from_ego(CAMERA, scene.bodies[0], scene.lights[0])
    return (np.abs(scene.images["front"][0].astype(int) - drawn).max(2) > 20).sum()


def test_the_scene_the_actors_and_the_image_are_those_of_the_built_in_simulator(simulator, scripted):
    builtin = BuiltinSimulator(simulator.town, 1, actor_counts=COUNTS)
    builtin.set_scripted(scripted)
    put_every_model(scripted)
    for each in (simulator, builtin):
        assert each.place(FIRST_WORLD, ego_starts()).all()
    for _ in range(3):
        assert (simulator.scene.bodies[0, 1 : 1 + COUNTS.scripted] == builtin.scene.bodies[0, 1:]).all()
        assert not simulator.scene.bodies["kind"][0, 1 + COUNTS.scripted :].any()  # none is taken for another client's
        for actor, body, model in zip(shown(simulator), scripted.bodies[0, :-1], MODELS[:-1], strict=True):
            transform = actor.get_transform()
            box = actor.bounding_box
            centre = transform.transform(box.location)
            assert actor.type_id == model.blueprint
            assert (centre.x, centre.y, centre.z - box.extent.z) == pytest.approx(body.item()[:3], abs=1e-4)
            assert math.radians(transform.rotation.yaw) == pytest.approx(math.remainder(body["yaw"], math.tau))
            assert (box.extent.x, box.extent.y, box.extent.z) == pytest.approx(model[2:])
            if actor.type_id.startswith("vehicle"):
                assert bool(actor.get_light_state()) == (model.kind == BodyKind.EMERGENCY)
        assert wrong_pixels(simulator) < 5
        scripted.bodies["x"] += 0.2
        for each in (simulator, builtin):
            each.step(BRAKE)


def test_a_slot_keeps_its_actor_until_its_serial_or_model_changes(simulator, scripted):
    def ids_after_a_step():
        simulator.step(BRAKE)
        assert not simulator.scene.bodies["kind"][0, 1 + COUNTS.scripted :].any()
        return [actor.id for actor in shown(simulator)]

    body = put(scripted, 3, "vehicle.audi.tt", x=50.0)
    simulator.place(FIRST_WORLD, ego_starts())
    first = ids_after_a_step()
    body["x"] = 90.0
    assert ids_after_a_step() == first
    put(scripted, 3, "vehicle.audi.tt", x=90.0)
    second = ids_after_a_step()
    scripted.models[0, 3] = MODEL_NUMBERS["vehicle.ford.crown"]
    third = ids_after_a_step()
    assert len({*first, *second, *third}) == len(first + second + third) == 3
    assert shown(simulator)[0].type_id == "vehicle.ford.crown"
    body["kind"] = BodyKind.NONE
    assert ids_after_a_step() == []


def test_bodies_that_overlap_one_another_are_all_shown(simulator, scripted):
    for slot, blueprint in enumerate([CAR, "vehicle.carlamotors.firetruck", "walker.pedestrian.0001", CONE]):
        put(scripted, slot, blueprint, x=50.0)
    simulator.place(FIRST_WORLD, ego_starts())
    simulator.step(BRAKE)
    assert [actor.get_location().x for actor in shown(simulator)] == [50.0] * 4


@pytest.mark.parametrize("side", [-1, 1])
def test_a_door_opens_and_shuts_on_its_own_car_and_side(side, simulator, scripted):
    put(scripted, 0, CAR, x=38.0, y=2.0 - 6 * side)
    car = put(scripted, 1, CAR, x=38.0, y=2.0 - 3 * side)
    simulator.place(FIRST_WORLD, ego_starts())
    shut = simulator.scene.images["front"].copy()
    put_door(scripted, 2, car, side)
    simulator.step(BRAKE)
    assert (simulator.scene.images["front"] != shut).any(-1).sum() > 100
    assert wrong_pixels(simulator) < 5
    scripted.bodies["kind"][0, 2] = BodyKind.NONE
    simulator.step(BRAKE)
    assert wrong_pixels(simulator) < 5


@pytest.mark.parametrize(
    ("blueprint", "distance", "warning"),
    [("vehicle.audi.tt", 0, "cannot open the doors of vehicle.audi.tt"), (CAR, 9, "no scripted car stands beside")],
)
def test_a_door_that_the_server_cannot_show_is_named_once(blueprint, distance, warning, simulator, scripted):
    put_door(scripted, 1, put(scripted, 0, blueprint, x=50.0), side=1)
    scripted.bodies["x"][0, 1] += distance
    with pytest.warns(UserWarning, match=warning) as warnings:  # noqa: PT031
        simulator.place(FIRST_WORLD, ego_starts())
        simulator.step(BRAKE)
    assert len(warnings) == 1


@pytest.mark.parametrize(("y", "slot"), [(2.0, 1), (4.25, 2)])
def test_the_scene_names_the_car_or_the_door_that_stopped_the_ego(y, slot, simulator, scripted):
    put_door(scripted, 1, put(scripted, 0, CAR, x=40.0, y=y), side=-1)
    simulator.place(FIRST_WORLD, ego_starts(speed=10.0))
    sensed_slots = set()
    for _ in range(12):
        simulator.step(throttle(0.5))
        sensed_slots.add(simulator.scene.sensed_slot)
    assert sensed_slots == {-1, slot}


def test_a_blueprint_that_the_server_lacks_gets_a_stand_in_of_its_kind(simulator, scripted, monkeypatch):
    from carla_rl.sim.carla import scripted_actors

    number = MODEL_NUMBERS["vehicle.ford.ambulance"]
    models = list(MODELS)
    models[number] = MODELS[number]._replace(blueprint="vehicle.ford.transit")
    monkeypatch.setattr(scripted_actors, "MODELS", models)
    put(scripted, 0, "vehicle.ford.ambulance", x=50.0)
    with pytest.warns(UserWarning, match="has no vehicle.ford.transit, so vehicle.dodge.charger_police_2020 stands in"):
        simulator.place(FIRST_WORLD, ego_starts())
    assert [actor.type_id for actor in shown(simulator)] == ["vehicle.dodge.charger_police_2020"]


@pytest.mark.parametrize("speed", [0.0, 1.0])
def test_an_actor_that_another_client_destroys_comes_back(speed, server, simulator, scripted):
    body = put(scripted, 0, CONE, x=50.0)
    simulator.place(FIRST_WORLD, ego_starts())
    server.client().apply_batch_sync([carla.command.DestroyActor(shown(simulator)[0].id)])
    with pytest.warns(UserWarning, match=f"lost a scenario's {CONE}"):  # noqa: PT031
        for _ in range(2):
            body["x"] += speed
            simulator.step(BRAKE)
    assert [actor.get_location().x for actor in shown(simulator)] == [body["x"]]


def test_the_last_episodes_actors_make_way_for_the_ego_and_this_ones_do_not(simulator, scripted):
    body = put(scripted, 0, "vehicle.carlamotors.firetruck", x=60.0)
    assert simulator.place(FIRST_WORLD, ego_starts()).all()
    assert not simulator.place(FIRST_WORLD, ego_starts(x=60.0)).any()
    body["x"] = 30.0
    assert simulator.place(FIRST_WORLD, ego_starts(x=60.0, speed=5.0)).all()
    simulator.step(throttle(0.4))
    assert not simulator.scene.collided.any()
    assert simulator.scene.ego["vx"][0] == pytest.approx(5, abs=0.5)


def test_a_step_takes_few_calls_however_many_bodies_move(server, simulator, scripted):
    def calls_of_a_step():
        before = len(server.log)
        simulator.step(BRAKE)
        return re.findall(r"call (\w+)", server.log[before:])

    put_every_model(scripted)
    simulator.place(FIRST_WORLD, ego_starts())
    scripted.bodies["x"] += 0.2
    assert len(calls_of_a_step()) == 4  # for each of two ticks, a batch of moves and the tick with any controls
    scripted.serials[0, 1:-1] += 1
    assert len(calls_of_a_step()) == 6
    scripted.bodies["vx"] = 0.0
    assert len(calls_of_a_step()) == 2


def test_closing_leaves_nothing_on_the_server(server, scripted):
    put_every_model(scripted)
    with connect(server, scripted) as simulator:
        simulator.place(FIRST_WORLD, ego_starts())
        scripted.serials[0, ::2] += 1
        simulator.step(BRAKE)
        assert len(shown(simulator)) == len(MODELS) - 1
    support.assert_left_clean(server.port)


@pytest.mark.slow
def test_after_a_restart_of_the_server_the_actors_and_the_weather_are_there_again(lite, scripted):
    first = lite()
    put(scripted, 0, CONE, x=50.0)
    with connect(first, scripted) as simulator:
        simulator.place(FIRST_WORLD, ego_starts())
        first.kill()
        simulator._connection.client.set_timeout(0.2)
        with pytest.raises(SimulatorError):
            simulator.step(BRAKE)
        simulator.set_weather_parameters({"fog_density": 40.0})
        lite(port=first.port)
        assert simulator.place(FIRST_WORLD, ego_starts()).all()
        assert [actor.type_id for actor in shown(simulator)] == [CONE]
        assert world_of(simulator).get_weather().fog_density == 40
