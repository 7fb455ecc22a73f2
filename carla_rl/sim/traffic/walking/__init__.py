"""The walkers, and the sidewalks that they follow."""
