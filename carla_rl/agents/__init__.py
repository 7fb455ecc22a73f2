"""The RL side: algorithms, networks, replay buffers and policies. Nothing here knows about driving."""
