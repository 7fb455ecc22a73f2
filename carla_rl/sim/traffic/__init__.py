"""Background traffic: how the other cars, the walkers and the traffic lights behave.

`model.TrafficModel` reads a scene and returns controls, so the same seeded traffic runs on every simulator. Each step,
it tracks every car along its path (`paths`), limits its speed for what lies ahead (`car_following`) and for signals and
right of way (`rules`), and moves the `walkers`. `network` and `sidewalks` prepare a town for that, once.
"""
