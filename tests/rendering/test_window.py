"""The live window."""

import gymnasium as gym
import numpy as np


def test_the_window_shows_the_drive_until_it_is_closed(monkeypatch, caplog):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    gym.make("CarlaRL/Straight-v0", render_mode="human").reset()
    assert "no display" in caplog.text
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    import pygame

    shown = gym.make("CarlaRL/Follow-v0", render_mode="human")
    drawn = gym.make("CarlaRL/Follow-v0", render_mode="rgb_array")
    for env in (shown, drawn):
        env.reset(seed=0)
        env.step(np.ones(2))
    screen = pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1)
    assert np.array_equal(screen, drawn.render())
    pygame.event.post(pygame.event.Event(pygame.QUIT))
    for _ in range(2):
        shown.step(np.ones(2))
    assert not pygame.display.get_init()
