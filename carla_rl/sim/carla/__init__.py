"""The client side of a CARLA or lite server, through the real `carla` package.

`reading` only reads a world into a `Scene`. `simulator` owns a world: its settings and ticks (`connection`), its
town, actors, sensors, lights and weather. `address`, `probe` and `versions` check a server without loading the client.
"""
