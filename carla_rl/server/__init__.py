"""The lite server: the built-in simulator behind CARLA's wire protocol, for the real `carla` client.

`socket_server` owns the connections and `wire` their formats. `rpc` answers requests. `engine` decides when to tick and
publishes the streams. `world` is one episode, made of `bodies`, `traffic_lights` and `sensors`.
"""
