"""The Leaderboard's hazard scenarios and its background traffic, on any simulator.

A type (`types/`) is a function that describes its scenario to a `builder.Scenario`. `program` turns a route with its
scenarios into tables, and `runtime/` plays those tables for a batch of worlds in compiled code.
"""
