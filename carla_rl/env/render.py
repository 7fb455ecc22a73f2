"""Gymnasium's render modes."""

from __future__ import annotations

import numpy as np

from carla_rl.env.core import EnvCore
from carla_rl.env.state import EnvState
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.rendering.window import MAX_SHOWN_WORLDS, Window
from carla_rl.roads.town import Town

RENDER_MODES = ["human", "rgb_array"]
BRAKE_LIGHT_PEDAL = 0.02


def draw_scene(
    town: Town, state: EnvState, row: int, size: tuple[int, int] = (512, 512), trail: np.ndarray | None = None
) -> np.ndarray:
    """One world from above, as uint8 (height, width, 3). `trail` holds the ego's earlier bodies."""
    from carla_rl.rendering import scene  # OpenCV is loaded only by those who render

    kind = state.task.kind
    image, camera = kind.draw_background(town, state, row, size)
    bodies = state.scene.bodies[row]
    if trail is not None:
        scene.draw_trail(image, camera, trail)
    scene.draw_signals(image, camera, town, state.scene.lights[row], level=bodies["z"][0])
    pedal = state.action[row, 0]
    if kind.has_reverse_gear:
        pedal = pedal * np.sign(state.velocity[row, 0])
    scene.draw_road_users(image, camera, bodies, ego_is_braking=pedal < -BRAKE_LIGHT_PEDAL)
    return image


class Renderer:
    def __init__(self, mode: str | None) -> None:
        if mode is not None and mode not in RENDER_MODES:
            raise CarlaRLError(unknown("render_mode", str(mode), RENDER_MODES))
        self._mode = mode
        self._window = Window() if mode == "human" else None

    def render(self, core: EnvCore) -> tuple[np.ndarray, ...] | None:
        """An image of each world, in the mode "rgb_array"."""
        if self._mode != "rgb_array":
            return None
        return self._draw(core, len(core.state.frenet))

    def show(self, core: EnvCore) -> None:
        """Updates the window, in the mode "human"."""
        if self._window and self._window.is_open:
            frenet = core.state.frenet
            title = f"{core.task.name} in {core.town.name}: {frenet['speed'][0]:.1f} m/s"
            self._window.show(self._draw(core, min(len(frenet), MAX_SHOWN_WORLDS)), title)

    def _draw(self, core: EnvCore, worlds: int) -> tuple[np.ndarray, ...]:
        return tuple(draw_scene(core.town, core.state, world) for world in range(worlds))

    def close(self) -> None:
        if self._window:
            self._window.close()
