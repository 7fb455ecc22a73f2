"""Parking: stop in a given bay of a lot, forwards or backwards, for a sparse reward."""
