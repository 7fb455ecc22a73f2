"""The names of the methods, and their kinds."""

from __future__ import annotations

from typing import Literal

Method = Literal["dsac", "dsac-v1", "sac", "double-q-sac", "single-q-sac", "td3", "td4", "ddpg", "maddpg", "ppo"]
SOFT = ("dsac", "dsac-v1", "sac", "double-q-sac", "single-q-sac")
DETERMINISTIC = ("td3", "td4", "ddpg", "maddpg")
OFF_POLICY = (*SOFT, *DETERMINISTIC)
ON_POLICY = ("ppo",)
