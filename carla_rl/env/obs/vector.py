"""`obs="vector"`: numbers alone."""

from __future__ import annotations

from gymnasium import spaces

from carla_rl.env.obs.base import ObservationBuilder, Observer
from carla_rl.env.obs.features import Feature
from carla_rl.env.obs.neighbours import NEIGHBOURS
from carla_rl.env.obs.route_ahead import ROUTE_AHEAD, ROUTE_ERRORS
from carla_rl.env.obs.traffic_light import TRAFFIC_LIGHT
from carla_rl.roads.town import Town


class VectorObservation(ObservationBuilder):
    def features(self) -> list[Feature]:
        return [ROUTE_ERRORS, ROUTE_AHEAD, NEIGHBOURS, TRAFFIC_LIGHT, *self.task.kind.vector_features]

    def space(self) -> spaces.Box:
        return self.numbers_space()

    def observer(self, town: Town) -> Observer:
        return self.numbers
