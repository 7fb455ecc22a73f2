"""Simulators: they move cars and walkers and report a `Scene`, and know nothing of tasks.

`scene` defines the interface. `builtin` is our own batched simulator, made of `vehicle` (dynamics), `contact`
(collisions and ground height), `perspective` (RGB images) and `sensors` (the lidar and the other cameras). `carla` is
the client of a CARLA or lite server, and `traffic` drives the other road users on either.
"""
