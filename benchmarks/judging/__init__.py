"""The parts of `official.py`.

`routes` chooses the routes and `drives` lists who drives which. `evaluator` has the official evaluator drive them, each
batch in a `session`, and `builtin` has carla_rl do so. `replay` puts a `recording` through our criteria, `verdicts`
compares, and `tables` reports. The files in `inside/` run in the evaluator's own Python, which may be 3.8.
"""
