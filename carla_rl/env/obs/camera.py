"""`obs="camera"`: the front camera's image, and the ego's state."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from carla_rl.env.obs.base import ObservationBuilder, Observer
from carla_rl.env.state import EnvState
from carla_rl.roads.town import Town
from carla_rl.sim.config import CameraConfig
from carla_rl.sim.scene import Scene
from carla_rl.sim.sensors.quads import FAR


class CameraObservation(ObservationBuilder):
    settings_table = "camera"
    uses_camera = True

    def space(self) -> spaces.Dict:
        camera = self.task.camera
        image = spaces.Box(0, 255, (3, camera.height, camera.width), np.uint8)
        return spaces.Dict({"camera": image, "state": self.numbers_space()})

    def image_bits(self) -> dict[str, tuple[int, ...]]:
        return {"camera": (8, 8, 8)}

    def body_range(self) -> float:
        return FAR

    def observer(self, town: Town) -> Observer:
        def observe(state: EnvState) -> dict[str, np.ndarray]:
            name = "front" if state.task.camera == self.task.camera else ""  # a teacher's may not be the server's
            images = camera_images(town, state.scene, name, self.task.camera)
            return {"camera": images.transpose(0, 3, 1, 2).copy(), "state": self.numbers(state)}

        return observe


def camera_images(town: Town, scene: Scene, name: str, camera: CameraConfig) -> np.ndarray:
    """uint8 (worlds, height, width, 3): what a server's camera of that name sent, or else our own plain rendering."""
    if name in scene.images:
        return scene.images[name]
    from carla_rl.sim.perspective import renderer_for

    return renderer_for(town).draw_from_egos(camera, scene.bodies, scene.lights)
