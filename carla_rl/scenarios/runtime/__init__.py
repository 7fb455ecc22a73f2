"""Plays the scenarios and the background traffic of a batch of worlds. `engine` calls the other files' kernels."""
