"""Routes as the CARLA Leaderboard poses them.

`route_file` reads their keypoints and scenarios, `planner` joins the keypoints with lanes and lane changes, and
`smooth` turns those into a line that a car can follow, with its `corridor`.
"""
