"""What the policy observes. Each component is a file: `ego_state`, `route_ahead`, `neighbours`, `traffic_light`.

To add a value of the setting `obs`, subclass `base.ObservationBuilder` in a new file, and add a line to `OBSERVATIONS`.
"""

OBSERVATIONS = {
    "bev": "carla_rl.env.obs.bev:BevObservation",
    "vector": "carla_rl.env.obs.vector:VectorObservation",
    "camera": "carla_rl.env.obs.camera:CameraObservation",
    "goal": "carla_rl.env.tasks.parking.observation:GoalObservation",
}
