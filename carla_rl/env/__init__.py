"""The driving environment: tasks, observations, rewards and endings, computed from any simulator's scene.

`core` has the two halves of a step, `simulation` puts a simulator between them, and `gym_env` is the Gymnasium
interface.
"""
