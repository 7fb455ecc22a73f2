"""Scoring a policy: rollouts on fixed seeds, metrics, the driving score, value bias and videos."""
