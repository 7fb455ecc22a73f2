"""Observations from the lidar and from the semantic and depth cameras.

Each turns a sensor's readings into an image, with the same code whether a server sent them or we computed them.
"""
