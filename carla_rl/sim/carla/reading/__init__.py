"""Reads a CARLA world without changing it: into plain tuples, then into bodies, and then into a `Scene`."""
