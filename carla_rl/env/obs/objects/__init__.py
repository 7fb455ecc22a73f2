"""`obs="objects"`. `builder` joins its parts: the set of `road_users`, the `route`, its `lanes`, and its `signals`."""
