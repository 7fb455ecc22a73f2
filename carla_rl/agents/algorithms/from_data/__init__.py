"""The algorithms that learn from recorded data or from a teacher. `cloning` has what they share."""
