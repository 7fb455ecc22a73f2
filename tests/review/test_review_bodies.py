"""How the review page draws each model, in Chromium."""

import io

import numpy as np
import pytest
from PIL import Image

from carla_rl.rendering.scene import draw_road_users
from carla_rl.rendering.town import Camera
from carla_rl.sim.looks import LOOKS, sketch_rows
from carla_rl.sim.models import MODELS
from carla_rl.sim.scene import BODY

pytestmark = pytest.mark.slow
CAMERA = Camera(x=25, y=20, scale=20, width=1200, height=1000)
DRAW = """([rows, camera]) => {
  const canvas = document.createElement("canvas");
  canvas.style.cssText = `width: ${camera.width}px; height: ${camera.height}px`;
  canvas.id = "bodies";
  document.body.append(canvas);
  drawRoadUsers(beginFrame(canvas, camera), rows);
}"""


def one_of_each_model():
    bodies = np.zeros(len(MODELS), BODY)
    for field in ("kind", "half_length", "half_width"):
        bodies[field] = [getattr(model, field) for model in MODELS]
    bodies["y"], bodies["x"] = 10 * np.array(np.divmod(np.arange(len(MODELS)), 6))
    bodies["yaw"] = 0.5
    return bodies


def test_the_page_paints_each_body_as_the_videos_do(page, crossing, review):
    bodies = one_of_each_model()
    page.goto(review(crossing) + "#episodes")
    page.locator(".gallery canvas").first.wait_for()
    page.evaluate(DRAW, [sketch_rows(bodies, with_models=True).tolist(), vars(CAMERA)])
    on_page = np.array(Image.open(io.BytesIO(page.locator("#bodies").screenshot())).convert("RGB"))
    in_video = np.zeros_like(on_page)
    draw_road_users(in_video, CAMERA, bodies, ego_is_braking=False)

    for body, model, parts in zip(bodies, MODELS, LOOKS, strict=True):
        column, row = CAMERA.pixels(np.array([body["x"], body["y"]])).astype(int)
        around = np.s_[row - 99 : row + 99, column - 99 : column + 99]
        is_drawn = (on_page[around] != on_page[0, 0]).any(2)
        assert is_drawn.sum() > 2 * model.half_length * model.half_width * CAMERA.scale**2 / 2, model.blueprint
        if parts:  # cars and walkers have each picture's own colours
            difference = np.abs(on_page[around].astype(int) - in_video[around]).max(2)
            assert np.median(difference[is_drawn]) < 90, model.blueprint
            assert any((on_page[around] == part.paint.value).all(2).any() for part in parts), model.blueprint
