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

MOST_WORLDS = 4


class Window:
    """Shows pictures at real speed. Once the user closes it, the environment goes on without it."""

    def __init__(self) -> None:
        self._screen: Any = None
        self.is_open = False
        if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"))):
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

    def show(self, pictures: Sequence[np.ndarray], title: str) -> None:
        pygame = self._pygame
        (height, width, _) = pictures[0].shape
        across = math.ceil(math.sqrt(len(pictures)))
        if self._screen is None or not pygame.display.get_init():
            try:
                pygame.display.init()
                self._screen = pygame.display.set_mode((width * across, height * math.ceil(len(pictures) / across)))
            except pygame.error as error:
                raise CarlaRLError(f"cannot open a window: {error}. Check DISPLAY.") from None
        for index, picture in enumerate(pictures):
            row, column = divmod(index, across)
            self._screen.blit(pygame.surfarray.make_surface(picture.swapaxes(0, 1)), (column * width, row * height))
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
