"""Drives a vehicle in a world that somebody else owns.

`pilot` turns what was read of a world into controls, and never touches a client. `policy_agent` feeds it in a user's
script, and `pipe` in a child process of the Leaderboard's evaluator.
"""
