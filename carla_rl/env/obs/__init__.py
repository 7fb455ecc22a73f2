"""What the policy observes. Each component is a file: `ego_state`, `route_ahead`, `neighbours`, `traffic_light`.

To add a value of the setting `obs`, subclass `base.ObservationBuilder` in a new file, and add a line to `OBSERVATIONS`.
"""

OBSERVATIONS = {
    "bev": "carla_rl.env.obs.bev:BevObservation",
    "vector": "carla_rl.env.obs.vector:VectorObservation",
    "objects": "carla_rl.env.obs.objects.builder:ObjectsObservation",
    "camera": "carla_rl.env.obs.camera:CameraObservation",
    "lidar": "carla_rl.env.obs.sensors.lidar:LidarObservation",
    "semantic": "carla_rl.env.obs.sensors.semantic:SemanticObservation",
    "depth": "carla_rl.env.obs.sensors.depth:DepthObservation",
    "goal": "carla_rl.env.tasks.parking.observation:GoalObservation",
}

UNION = "carla_rl.env.obs.union:UnionObservation"  # for a list of them

LATER_TABLES: tuple[str, ...] = (
    "lidar",
    "semantic",
    "depth",
    "objects",
)
"""The `settings_table` of each observation that 0.1.0 did not have. Stored tasks leave it out if it plays no part."""
