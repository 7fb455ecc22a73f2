"""`obs="bev"`: the bird's-eye view, and the ego's state."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from carla_rl.env.obs.base import ObservationBuilder, Observer
from carla_rl.env.obs.bev_renderer import ROUTE_BITS, BevRenderer
from carla_rl.env.state import EnvState
from carla_rl.roads.town import Town


class BevObservation(ObservationBuilder):
    settings_table = "view"

    def space(self) -> spaces.Dict:
        view = self.task.view
        image = spaces.Box(0, 255, (len(view.channels), view.size, view.size), np.uint8)
        return spaces.Dict({"bev": image, "state": self.numbers_space()})

    def image_bits(self) -> dict[str, tuple[int, ...]]:
        return {"bev": tuple(ROUTE_BITS if name == "route" else 1 for name in self.task.view.channels)}

    def observer(self, town: Town) -> Observer:
        renderer = BevRenderer(town, self.task.view)

        def observe(state: EnvState) -> dict[str, np.ndarray]:
            return {"bev": renderer.draw(state), "state": self.numbers(state)}

        return observe
