"""Actors on a Ray cluster.

Each remote actor has a proxy on this machine: a worker that sends it new weights, and writes the rows that come back
to its shard. The replay buffer thus keeps its single writers, and the supervisor never depends on Ray.
"""
