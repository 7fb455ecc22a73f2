"""The dictionary of `obs="objects"`. docs/objects.md lists every number."""

from __future__ import annotations

import numpy as np
from gymnasium import spaces

from carla_rl.env.obs.base import ObservationBuilder, Observer
from carla_rl.env.obs.features import BOUND, number_space
from carla_rl.env.obs.objects import lanes, road_users, route, signals
from carla_rl.env.state import EnvState
from carla_rl.roads.town import Town


class ObjectsObservation(ObservationBuilder):
    settings_table = "objects"

    def body_range(self) -> float:
        return self.task.objects.range

    def space(self) -> spaces.Dict:
        count = self.task.objects.count
        return spaces.Dict(
            {
                "lanes": number_space(lanes.SIZE),
                "mask": spaces.Box(0, 1, (count,), np.float32),
                "objects": spaces.Box(-BOUND, BOUND, (count, len(road_users.COLUMNS)), np.float32),
                "route": number_space(route.SIZE),
                "signal": number_space(len(signals.NAMES)),
                "state": self.numbers_space(),
            }
        )

    def set_roles(self) -> dict[str, str]:
        return {"objects": "set", "mask": "mask"}

    def observer(self, town: Town) -> Observer:
        corridors = lanes.Corridors(town)
        signal_reader = signals.SignalReader(town)
        kind = self.task.kind

        def observe(state: EnvState) -> dict[str, np.ndarray]:
            corridor = corridors.of(state.route_set)
            seen = road_users.select(state, self.task.objects)
            return {
                "lanes": lanes.describe(state, corridor, town),
                "mask": seen.mask,
                "objects": seen.rows,
                "route": route.describe(state),
                "signal": signal_reader.read(state, corridor, kind.seconds_held_up(state)),
                "state": self.numbers(state),
            }

        return observe
