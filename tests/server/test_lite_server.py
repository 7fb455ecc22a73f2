"""The lite server, through the real client: it must be no more forgiving than Unreal."""

import contextlib
import functools
import signal
import socket
import subprocess
import sys
import time
import types

import isolation
import msgpack
import psutil
import pytest
import support
import xodr
from hypothesis import given, settings
from hypothesis import strategies as st

from carla_rl.server import wire
from carla_rl.server.engine import Engine, EpisodeSettings
from carla_rl.server.projection import Projection
from carla_rl.server.rpc.dispatcher import RpcDispatcher
from carla_rl.server.rpc.registry import HANDLERS
from carla_rl.sim.models import PARKED_MESHES

carla = pytest.importorskip("carla")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = support.LiteServer(tmp_path_factory.mktemp("lite"), ["--town", "Ring"], None, {})
    yield started
    started.kill()


@pytest.fixture
def world(server):
    client = server.client()
    world = client.get_world()
    world.apply_settings(carla.WorldSettings(synchronous_mode=True, fixed_delta_seconds=0.05))
    yield world
    world.tick()
    for actor in world.get_actors():
        if actor.type_id != "spectator":
            actor.destroy()
    world.apply_settings(carla.WorldSettings())


def in_lane(x, z=0.3):
    return carla.Transform(carla.Location(x, 1.75, z))


def spawn(world, x=50, z=0.3):
    return world.spawn_actor(world.get_blueprint_library().find("vehicle.lincoln.mkz_2020"), in_lane(x, z))


def run_ticks(world, count):
    for _ in range(count):
        world.tick()


def rpcs_of(engine):
    """The RPC handlers as methods, to call without a socket."""
    return types.SimpleNamespace(**{name: functools.partial(function, engine) for name, function in HANDLERS.items()})


def put_in_gear(world, car, gear):
    run_ticks(world, 8)
    car.apply_control(carla.VehicleControl(manual_gear_shift=True, gear=gear))
    world.tick()


def test_changes_show_only_after_a_tick(world):
    car = spawn(world)
    assert car.get_location() == carla.Location(0, 0, 0)
    world.tick()
    assert car.get_location().x == 50
    car.set_transform(in_lane(80))
    world.get_settings()
    assert car.get_location().x == 50
    world.tick()
    assert car.get_location().x == 80


def test_a_new_car_falls_and_ignores_the_throttle_unless_put_in_gear(world):
    lagging = spawn(world)
    geared = spawn(world, 100)
    high = spawn(world, 150, z=3)
    put_in_gear(world, geared, 1)
    assert high.get_location().z == pytest.approx(3 - 9.81 * 0.45**2 / 2, abs=0.15)
    for car in (lagging, geared):
        car.apply_control(carla.VehicleControl(throttle=1))
    run_ticks(world, 28)
    assert high.get_location().z == 0
    assert lagging.get_velocity().x == 0
    assert geared.get_velocity().x > 7
    run_ticks(world, 24)
    assert lagging.get_velocity().x > 4


def test_spawns_in_the_ground_or_in_another_car_are_refused(world):
    spawn(world)
    for x, z in ((52, 0.3), (100, 0.0)):
        with pytest.raises(RuntimeError, match="Spawn failed because of collision at spawn position"):
            spawn(world, x, z)


def test_a_velocity_needs_its_gear_spikes_the_acceleration_and_survives_a_teleport(world):
    cars = {gear: spawn(world, 10 + 20 * gear) for gear in (1, 5)}
    for gear, car in cars.items():
        put_in_gear(world, car, gear)
    for car in cars.values():
        car.apply_control(carla.VehicleControl(throttle=0.5))
        car.set_target_velocity(carla.Vector3D(25, 0, 0))
    world.tick()
    assert cars[5].get_acceleration().x > 400
    run_ticks(world, 40)
    assert 15 < cars[1].get_velocity().x < 20
    assert 23 < cars[5].get_velocity().x < 24.5
    cars[5].set_transform(in_lane(300))
    world.tick()
    assert cars[5].get_velocity().x > 23
    assert cars[5].get_control().throttle == 0.5


def test_yaw_rate_is_in_degrees(world):
    car = spawn(world)
    put_in_gear(world, car, 1)
    car.apply_control(carla.VehicleControl(throttle=0.6, steer=0.1))
    run_ticks(world, 30)
    before = car.get_transform().rotation.yaw
    world.tick()
    assert car.get_angular_velocity().z == pytest.approx((car.get_transform().rotation.yaw - before) / 0.05, rel=0.05)


def test_collisions_are_reported_by_frame(world):
    car = spawn(world)
    other = spawn(world, 56)
    events = []
    sensor = world.spawn_actor(world.get_blueprint_library().find("sensor.other.collision"), carla.Transform(), car)
    sensor.listen(events.append)
    put_in_gear(world, car, 1)
    assert not events
    car.apply_control(carla.VehicleControl(throttle=1))
    support.wait_for(lambda: world.tick() and len(events) > 5)
    sensor.stop()
    assert {event.other_actor.id for event in events} == {other.id}
    assert len({event.frame for event in events}) == len(events)
    assert other.get_location().x - car.get_location().x > 4.89


def offline_engine(town="Ring"):
    """An engine without sockets, its RPCs, and a car on the ground with a collision sensor."""
    engine = Engine(town, 2000, wire.PROTOCOLS["0.9.16"])
    api = rpcs_of(engine)
    car = api.spawn_actor([1, "vehicle.lincoln.mkz_2020", []], [[50, 1.75, 0.3], [0, 0, 0]])[0]
    api.spawn_actor_with_parent([3, "sensor.other.collision", []], [[0] * 3] * 2, car)
    assert hit_types(engine, 0.5) == []
    return engine, api, car


def hit_types(engine, seconds):
    """Ticks for this long, and returns the type id of the other actor in each collision event."""
    events = [event for _ in range(round(seconds / 0.05)) for event in engine.world.tick(0.05)[1]]
    return [msgpack.unpackb(event.payload)[1][2][1] for event in events]


def spawn_walker(api, *attributes):
    return api.spawn_actor([2, "walker.pedestrian.0001", list(attributes)], [[56, 1.75, 1.0], [0, 0, 0]])[0]


@pytest.mark.parametrize("attributes", [[], [["is_invincible", wire.BOOL, "true"]]])
def test_an_invincible_walker_is_driven_through_without_a_collision(attributes):
    engine, api, car = offline_engine()
    walker = spawn_walker(api, *attributes)
    api.enable_actor_constant_velocity(car, [5, 0, 0])
    assert hit_types(engine, 12) == []
    assert engine.world.transform_of(engine.world.actors[car])[0][0] > 80
    api.set_walker_state(walker, [[56, 5, 1.0], [0, 0, 0]], 1.0)


def test_a_mortal_walker_dies_when_hit_and_is_destroyed_ten_seconds_later():
    engine, api, car = offline_engine()
    walker = spawn_walker(api, ["is_invincible", wire.BOOL, "False"])
    api.enable_actor_constant_velocity(car, [5, 0, 0])
    assert hit_types(engine, 1) == ["walker.pedestrian.0001"]
    api.apply_control_to_walker(walker, [[0, 1, 0], 2.0, False])
    with pytest.raises(wire.RpcError, match="dead"):
        api.set_walker_state(walker, [[56, 5, 1.0], [0, 0, 0]], 1.0)
    assert hit_types(engine, 9.5) == []
    assert engine.world.transform_of(engine.world.actors[walker])[0][:2] == [56, 1.75]
    hit_types(engine, 0.5)
    assert api.get_actors_by_id([walker]) == []


def spawn_ahead(api, blueprint, x=58, y=1.75, z=0.3):
    return api.spawn_actor([2, blueprint, []], [[x, y, z], [0, 0, 0]])[0]


@pytest.mark.parametrize(
    ("blueprint", "has_physics", "is_hit", "is_stopped"),
    [
        ("static.prop.constructioncone", False, True, True),
        ("static.prop.constructioncone", True, True, False),
        ("static.prop.container", True, True, True),
        ("vehicle.bh.crossbike", False, True, True),
        ("vehicle.bh.crossbike", True, True, False),
        ("static.prop.dirtdebris01", False, False, False),
    ],
)
def test_a_car_knocks_over_what_is_light_and_has_physics_and_ignores_debris(blueprint, has_physics, is_hit, is_stopped):
    engine, api, car = offline_engine()
    api.set_actor_simulate_physics(spawn_ahead(api, blueprint), has_physics)
    api.enable_actor_constant_velocity(car, [5, 0, 0])
    assert set(hit_types(engine, 2)) == ({blueprint} if is_hit else set())
    assert (engine.world.transform_of(engine.world.actors[car])[0][0] < 58) == is_stopped


@pytest.mark.parametrize("blueprint", ["vehicle.ford.crown", "static.prop.trafficwarning"])
def test_a_car_is_still_moving_when_its_crash_is_reported(blueprint):
    """The Leaderboard excuses the collision of a car that is slower than 0.1 m/s."""
    engine, api, car = offline_engine()
    other = spawn_ahead(api, blueprint)
    api.enable_actor_constant_velocity(car, [8, 0, 0])
    while not hit_types(engine, 0.05):
        pass
    own, others = (engine.world.bodies.boxes["vx"][engine.world.actors[each].slot] for each in (car, other))
    if blueprint.startswith("vehicle"):
        assert 1 < own < others
        assert own + others == pytest.approx(8, abs=0.3)
    else:
        assert own < -1
        assert others == 0


def test_a_cyclist_whom_another_car_knocked_over_can_still_be_moved_and_hit():
    engine, api, _ = offline_engine()
    bicycle = spawn_ahead(api, "vehicle.bh.crossbike", x=66)
    api.enable_actor_constant_velocity(spawn_ahead(api, "vehicle.audi.tt", x=58), [10, 0, 0])
    assert hit_types(engine, 2) == []
    api.enable_actor_constant_velocity(bicycle, [-8, 0, 0])
    assert hit_types(engine, 2) == ["vehicle.bh.crossbike"]


def test_a_car_scrapes_past_one_that_it_grazes():
    engine, api, car = offline_engine()
    api.set_actor_simulate_physics(spawn_ahead(api, "vehicle.ford.crown", x=52, y=3.8, z=0.1), False)
    api.set_actor_transform(car, [[50, 1.75, 0], [0, 5, 0]])
    api.enable_actor_constant_velocity(car, [5, 0, 0])
    assert set(hit_types(engine, 2)) == {"vehicle.ford.crown"}
    assert engine.world.transform_of(engine.world.actors[car])[0][0] > 58


def test_a_walker_may_spawn_low_and_is_blocked_but_not_killed_by_a_car_that_stands():
    engine, api, _ = offline_engine()
    mortal = [2, "walker.pedestrian.0001", [["is_invincible", wire.BOOL, "false"]]]
    walker = api.spawn_actor(mortal, [[50, 4, 0.2], [0, 0, 0]])[0]
    api.apply_control_to_walker(walker, [[0, -1, 0], 2.0, False])
    assert set(hit_types(engine, 2)) == {"walker.pedestrian.0001"}
    assert engine.world.transform_of(engine.world.actors[walker])[0] == pytest.approx([50, 2.86, 0.93], abs=0.01)
    api.set_walker_state(walker, [[56, 5, 1.0], [0, 0, 0]], 1.0)  # it would fail for a dead one


def test_on_a_high_hill_the_terrain_follows_the_road_and_has_a_void_under_it(tmp_path):
    engine = Engine(str(xodr.write(tmp_path, xodr.road(z=370, slope=-0.1))), 2000, wire.PROTOCOLS["0.9.16"])
    api = rpcs_of(engine)
    car = spawn_ahead(api, "vehicle.audi.tt", x=20, z=368.5)
    beside = spawn_ahead(api, "vehicle.audi.tt", x=20, y=15, z=369)
    under = spawn_ahead(api, "vehicle.audi.tt", x=20, z=318)
    hit_types(engine, 1)
    api.enable_actor_constant_velocity(car, [20, 0, 0])
    hit_types(engine, 1)
    places = {each: engine.world.transform_of(engine.world.actors[each])[0] for each in (car, beside, under)}
    assert places[car][2] == pytest.approx(370 - 0.1 * places[car][0], abs=0.01)  # it has not taken off
    assert places[beside][2] == pytest.approx(368, abs=0.3)
    assert places[under][2] < 300


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"mesh_path": "/Game/Tree"}, "no mesh '/Game/Tree'"),
        ({"mesh_path": PARKED_MESHES + "Lincoln/A", "scale": "0"}, "scale"),
    ],
)
def test_a_mesh_that_the_server_cannot_make_is_refused(attributes, message):
    _, api, _ = offline_engine()
    description = [2, "static.prop.mesh", [[name, wire.STRING, value] for name, value in attributes.items()]]
    with pytest.raises(wire.RpcError, match=message):
        api.spawn_actor(description, [[60, 5, 0], [0, 0, 0]])


def test_an_open_door_leaves_the_box_as_it_was():
    _, api, car = offline_engine()
    box = api.get_actor_bounding_box(car)
    api.open_vehicle_door(car, int(carla.VehicleDoor.All))
    assert api.get_actor_bounding_box(car) == box


def test_gnss_for_the_old_client_has_north_towards_negative_y():
    """The figures are that client's own."""
    header = "<header><geoReference>+proj=tmerc +lat_0=0 +lon_0=0</geoReference></header>"
    geolocation = Projection(header, wire.PROTOCOLS["0.9.15"]).geolocation(1000, 2000, 3)
    assert geolocation == pytest.approx((-0.01796630538795796, 0.008983152841195214, 3), abs=1e-11)


def test_a_prop_falls_only_with_physics_and_cannot_be_attached():
    engine, api, car = offline_engine()
    prop = engine.world.actors[spawn_ahead(api, "static.prop.container", z=2)]
    for has_physics, height in ((False, 2), (True, 0)):
        if has_physics:
            api.set_actor_simulate_physics(prop.id, True)
        hit_types(engine, 1)
        assert engine.world.transform_of(prop)[0] == [58, 1.75, height]
    with pytest.raises(wire.RpcError, match="cannot attach a prop"):
        api.spawn_actor_with_parent([2, "static.prop.container", []], [[0, 0, 2], [0, 0, 0]], car)


def test_a_car_without_physics_has_no_velocity_and_raises_no_collision_by_a_teleport():
    engine, api, _ = offline_engine()
    other = spawn_ahead(api, "vehicle.audi.tt")
    api.set_actor_target_velocity(other, [5, 0, 0])
    api.set_actor_simulate_physics(other, False)
    api.set_actor_target_velocity(other, [5, 0, 0])
    api.set_actor_location(other, [53, 1.75, 0])
    assert hit_types(engine, 0.5) == []
    assert engine.world.bodies.boxes[["x", "vx"]][engine.world.actors[other].slot].item() == (53, 0)


@pytest.mark.parametrize(
    ("blueprint", "door", "then", "is_hit"),
    [
        ("vehicle.ford.crown", "FL", None, True),
        ("vehicle.ford.crown", "All", None, True),
        ("vehicle.ford.crown", "FR", None, False),
        ("vehicle.ford.crown", "FL", "close_vehicle_door", False),
        ("vehicle.ford.crown", "FL", "set_actor_simulate_physics", False),
        ("vehicle.audi.tt", "FL", None, False),
    ],
)
def test_an_open_door_is_hit_as_its_car(blueprint, door, then, is_hit):
    engine, api, car = offline_engine()
    parked = spawn_ahead(api, blueprint, y=4.0)
    api.open_vehicle_door(parked, int(getattr(carla.VehicleDoor, door)))
    if then:
        getattr(api, then)(parked, 0)  # the front left door, or no physics
    api.enable_actor_constant_velocity(car, [5, 0, 0])
    assert set(hit_types(engine, 2.5)) == ({blueprint} if is_hit else set())


@pytest.mark.parametrize(
    ("y", "speed", "reported"), [(2.5, 5, False), (2.7, 5, True), (2.7, 0, False), (5.0, 5, False), (6.0, 5, True)]
)
def test_a_car_that_moves_along_a_kerb_collides_with_the_sidewalk(y, speed, reported, tmp_path):
    """The sidewalk reaches from y = 3.5 to 6.5."""
    lanes = xodr.section(xodr.lane(1), xodr.lane(-1), xodr.lane(-2, width=3, kind="sidewalk"))
    engine, api, car = offline_engine(str(xodr.write(tmp_path, xodr.road(lanes=lanes))))
    api.set_actor_location(car, [50, y, 0])
    api.enable_actor_constant_velocity(car, [speed, 0, 0])
    assert hit_types(engine, 0.5) == (["static.sidewalk"] * 10 if reported else [])


def test_a_destroyed_car_has_an_empty_box_and_other_calls_about_it_fail():
    _, api, car = offline_engine()
    assert api.get_actor_bounding_box(car)[1] == pytest.approx([2.4462, 0.9184, 0.7451])
    api.destroy_actor(car)
    assert api.get_actor_bounding_box(car)[1] == [0, 0, 0]
    assert api.get_actors_by_id([car]) == api.get_vehicle_light_states() == []
    for call in (api.destroy_actor, api.get_physics_control, api.get_vehicle_light_state):
        with pytest.raises(wire.RpcError, match="could not be found"):
            call(car)


@pytest.mark.slow
def test_a_traffic_manager_survives_cars_that_are_destroyed(request, lite):
    if not isolation.is_inside():
        return isolation.run_inside(request, timeout=support.PATIENCE)
    server = lite()
    command = [sys.executable, support.ROOT / "tests" / "server" / "box_of_destroyed_car.py", str(server.port)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=support.PATIENCE)
    assert result.returncode == 0, result.stderr + server.log
    assert "survived 9" in result.stdout
    return None


@pytest.mark.slow
def test_hybrid_physics_moves_a_far_car_and_hands_it_back_to_stop_at_a_light(request, lite):
    if not isolation.is_inside():
        return isolation.run_inside(request, timeout=support.PATIENCE)
    for _ in range(4):
        server = lite()
        command = [sys.executable, support.ROOT / "tests" / "server" / "hybrid_traffic.py", str(server.port)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=support.PATIENCE)
        if result.returncode != -signal.SIGALRM:  # CARLA's Traffic Manager sometimes loses a wake-up, and hangs
            break
    assert result.returncode == 0, result.stderr + server.log
    return None


def test_a_quarter_of_sensor_data_comes_late(monkeypatch):
    engine = Engine("Ring", 2000, wire.PROTOCOLS["0.9.16"])
    sent = []
    engine.publish = lambda stream_id, message: sent.append(stream_id)
    engine.settings = EpisodeSettings(synchronous_mode=True)
    api = rpcs_of(engine)
    car = api.spawn_actor([1, "vehicle.lincoln.mkz_2020", []], [[50, 1.75, 0.3], [0, 0, 0]])[0]
    sensor = api.spawn_actor_with_parent([3, "sensor.other.collision", []], [[0] * 3] * 2, car)[0]
    clock = [time.monotonic()]
    late = 0
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for count in range(1, 201):
        api.set_actor_transform(car, [[50, 1.75, -0.5], [0, 0, 0]])  # into the road
        api.tick_cue()
        engine.poll()
        engine.poll()
        if sent.count(sensor) < count:
            late += 1
        clock[0] += 1
        engine.poll()
        assert sent.count(sensor) == count
    assert 30 < late < 70


def test_it_listens_on_three_loopback_ports_and_says_when_one_is_taken(server):
    connections = psutil.Process(server.process.pid).net_connections()
    listening = {connection.laddr for connection in connections if connection.status == "LISTEN"}
    assert listening == {("127.0.0.1", server.port + i) for i in range(3)}
    assert "choose another --port" in support.command("server", "--port", server.port + 1, status=2).stderr


def test_an_unsupported_rpc_is_named(world, server):
    with pytest.raises(RuntimeError, match="start_recorder"):
        server.client().start_recorder("file")
    spawn(world).use_carsim_road(True)  # the client does not wait for this one
    world.get_settings()
    with pytest.raises(RuntimeError, match="does not support use_carsim_road"):
        world.tick()


@pytest.mark.parametrize(
    ("offset", "garbage"),
    [
        (0, b"GET / HTTP/1.1\r\n\r\n"),
        (0, b"\xdb\x7f\xff\xff\xff"),
        (0, b"\x94\x00\x00\xc1"),
        (0, b"\x94\x00\x00\xdd\xff\xff\xff\xff"),
        (0, b"\x94" * 5000),
        (0, msgpack.packb([1, 2, 3, 4])),
        (0, "oversized"),
        (1, b"\xff\xff\xff\xff"),
        (1, b"\x01\x00\x00\x00 and more"),
        (2, b"anything"),
    ],
    ids=range(10),
)
def test_garbage_closes_that_connection_and_nothing_else(offset, garbage, server, world):
    car = spawn(world)
    if garbage == "oversized":
        garbage = b"\x94\x00\x00\xdb\x7f\xff\xff\xff" + b"x" * (wire.MAX_REQUEST_BYTES + 1)
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(b"\x94\x00")
        assert support.closed_by_peer(server.port + offset, garbage)
        world.tick()
    assert car.get_location().x == 50


any_value = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-5, 8)
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=7),
    max_leaves=15,
)


def decode(chunks):
    decoder = wire.RequestDecoder()
    return [request[:3] for chunk in chunks for request in decoder.feed(chunk)]


@given(
    st.lists(st.tuples(st.integers(0, 2**32), st.text(), st.lists(st.integers(0, 999))), max_size=5), st.integers(1, 40)
)
def test_requests_decode_however_they_are_split(requests, size):
    data = b"".join(
        msgpack.packb([0, request_id, name, [[False], *arguments]]) for request_id, name, arguments in requests
    )
    assert decode(data[i : i + size] for i in range(0, len(data), size)) == requests


@settings(max_examples=300)
@given(st.binary(max_size=30), st.integers(0, 14))
def test_the_decoder_yields_requests_or_a_protocol_error(junk, kept):
    with contextlib.suppress(wire.ProtocolError):
        for request_id, name, arguments in decode([msgpack.packb([0, 1, "version", [[False]]])[:kept], junk]):
            assert (type(request_id), type(name), type(arguments)) in ((int, str, list), (bool, str, list))


@settings(max_examples=300)
@given(st.sampled_from(sorted(HANDLERS)), st.lists(any_value, max_size=3), st.booleans())
def test_any_arguments_get_a_reply_and_leave_the_world_working(name, arguments, about_the_car):
    engine = Engine("Ring", 2000, wire.PROTOCOLS["0.9.16"])
    api = rpcs_of(engine)
    car = api.spawn_actor([1, "vehicle.lincoln.mkz_2020", []], [[50, 1.75, 0.3], [0, 0, 0]])[0]
    if about_the_car:
        arguments = [car, *arguments]
    reply = RpcDispatcher(engine).dispatch(wire.Request(7, name, arguments))
    assert msgpack.unpackb(reply)[:3] == [1, 7, None]
    frame = api.tick_cue()
    while engine.pending_ticks:
        engine.poll()
    assert engine.frame == frame
