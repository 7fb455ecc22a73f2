"""Starts workers as forks of one process that has imported their code, so that torch loads once and not in each."""
