"""The display name of each simulator. Only Unreal's results may be called CARLA's."""

SIMULATOR_LABELS = {"builtin": "built-in simulator", "lite": "lite server", "carla": "CARLA server"}
