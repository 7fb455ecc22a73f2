"""Builds the OpenDRIVE of the shipped towns.

Coordinates here are OpenDRIVE's: right-handed, with headings in radians and traffic on the right.
"""
