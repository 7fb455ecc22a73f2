"""The live window of `render_mode="human"`."""

from __future__ import annotations

import logging
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from carla_rl.errors import CarlaRLError
from carla_rl.sim.scene import STEP

MAX_SHOWN_WORLDS = 4  # of a vector environment that the window shows


def _has_display() -> bool:
    if sys.platform != "linux":
        return True
    return any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))


class Window:
    """Shows images in real time. Once the user closes it, the environment goes on without it."""

    def __init__(self) -> None:
        self._screen: Any = None
        self.is_open = False
        if not _has_display():
            # No error: Gymnasium's checker tries every mode, also on a server.
            logging.getLogger("carla_rl").warning('There is no display, so no window opens. Use "rgb_array" or videos.')
            return
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        try:
            import pygame
        except ImportError:
            raise CarlaRLError('render_mode="human" needs pygame. Run: pip install pygame-ce') from None
        self._pygame = pygame
        self._clock = pygame.time.Clock()
        self.is_open = True

    def show(self, images: Sequence[np.ndarray], title: str) -> None:
        """Tiles RGB images of one size in a grid, and waits out the rest of the time step."""
        pygame = self._pygame
        height, width, _ = images[0].shape
        columns = math.ceil(math.sqrt(len(images)))
        rows = math.ceil(len(images) / columns)
        if self._screen is None or not pygame.display.get_init():
            try:
                pygame.display.init()
                self._screen = pygame.display.set_mode((width * columns, height * rows))
            except pygame.error as error:
                raise CarlaRLError(f"cannot open a window: {error}. Check DISPLAY.") from None
        for index, image in enumerate(images):
            row, column = divmod(index, columns)
            surface = pygame.surfarray.make_surface(image.swapaxes(0, 1))
            self._screen.blit(surface, (column * width, row * height))
        pygame.display.set_caption(title)
        pygame.display.flip()
        self._clock.tick(1 / STEP)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            self.close()

    def close(self) -> None:
        if self._screen is not None:
            self._pygame.display.quit()
        self._screen = None
        self.is_open = False
