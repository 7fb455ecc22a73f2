"""The Leaderboard's 38 scenario types and Bench2Drive's 8, one file for each family.

Parameters have the names, units and defaults of route files, where `speed` and `bicycle_speed` are in km/h.
"""

KMH = 1 / 3.6  # in m/s
