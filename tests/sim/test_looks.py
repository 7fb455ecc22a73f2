"""How each model is drawn, from above and by the camera."""

import numpy as np
import pytest
from scripted_scenes import LANE_Y, ego_behind

from carla_rl.rendering.scene import draw_road_users
from carla_rl.rendering.town import Camera
from carla_rl.roads import catalog
from carla_rl.runs.episode import BODY_FIELDS, OTHER
from carla_rl.sim.looks import LOOKS, Paint, models_of
from carla_rl.sim.models import MODEL_NUMBERS, MODELS
from carla_rl.sim.perspective import renderer_for
from carla_rl.sim.scene import BodyKind, Light
from carla_rl.sim.sensors.poses import frame

PIXELS_PER_METRE = 20
WITH_PARTS = [model.blueprint for model, parts in zip(MODELS, LOOKS, strict=True) if parts]


def from_above(bodies):
    """Centred on the second body, with x to the right. The ego is out of view."""
    image = np.zeros((200, 200, 3), np.uint8)
    draw_road_users(image, Camera(bodies["x"][1], LANE_Y, PIXELS_PER_METRE, 200, 200), bodies, ego_is_braking=False)
    return image


def from_behind(bodies):
    town = catalog.load("Grid")
    lights = np.full(len(town.stop_lines), Light.OFF, np.int8)
    return renderer_for(town).draw(frame((30, LANE_Y - 1, 1.5), 0, 0), (200, 200), 60, bodies[1:], lights)


def test_a_stored_body_is_drawn_as_its_own_model():
    bodies = np.array([ego_behind(model.blueprint)[1] for model in MODELS])
    stored = np.zeros(len(bodies), OTHER)
    stored[BODY_FIELDS] = bodies
    for model, parts, drawn_as in zip(MODELS, LOOKS, models_of(stored), strict=True):
        assert (MODELS[drawn_as][1:], LOOKS[drawn_as]) == (model[1:], parts)


def test_another_clients_car_is_drawn_as_high_as_the_lincoln():
    assert models_of(ego_behind("vehicle.nissan.patrol_2021", half_length=2.7)).tolist() == [0, 0]


@pytest.mark.parametrize("blueprint", WITH_PARTS)
def test_from_above_a_body_has_its_own_size_and_heading(blueprint):
    model = MODELS[MODEL_NUMBERS[blueprint]]
    for yaw, half_extents in ((0, model[2:4]), (np.pi / 2, model[3:1:-1])):
        rows, columns = np.nonzero(from_above(ego_behind(blueprint, yaw=yaw)).any(2))
        drawn = np.array([np.ptp(columns), np.ptp(rows)]) / PIXELS_PER_METRE
        assert drawn == pytest.approx(2 * np.array(half_extents), abs=0.15)


@pytest.mark.parametrize("draw", [from_above, from_behind])
def test_bodies_that_differ_look_different(draw):
    images = {model[1:]: draw(ego_behind(model.blueprint)).tobytes() for model in MODELS}
    empty = draw(ego_behind("door", kind=BodyKind.NONE)).tobytes()
    assert len({empty, *images.values()}) == 1 + len(images)


def test_only_emergency_vehicles_have_a_blue_light():
    lit = [model for model in MODELS if (from_above(ego_behind(model.blueprint)) == Paint.BLUE.value).all(2).any()]
    assert lit == [model for model in MODELS if model.kind == BodyKind.EMERGENCY]


def test_debris_lies_under_a_car():
    car = ego_behind("vehicle.audi.tt")
    debris = ego_behind("static.prop.dirtdebris01")[1:]
    assert np.array_equal(from_above(np.concatenate([car, debris])), from_above(car))
