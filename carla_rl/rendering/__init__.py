"""Rendering for people to watch: top-down images of towns, charts, the live window, and JPEG and video encoding."""
