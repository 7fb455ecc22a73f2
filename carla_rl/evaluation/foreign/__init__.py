"""Policies that we did not train: Python functions and objects, Stable-Baselines3 models and ONNX files.

`loading` tells which one a source is, and `choice` finds the environment that it fits.
"""
