"""Actors on a Ray cluster.

Each remote actor has a relay on this machine: a worker that stands in its place, sends it new weights, and writes the
rows that come back to its shard. Replay thus keeps its single writers, and the supervisor never depends on Ray.
"""
