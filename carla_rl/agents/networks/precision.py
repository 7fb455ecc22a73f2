"""Computing in bf16, on the devices that have instructions for it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

FIRST_BF16_CAPABILITY = 8  # NVIDIA's Ampere


def has_bf16(device: torch.device) -> bool:
    """Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= FIRST_BF16_CAPABILITY
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # older releases cannot tell
    return device.type == "cpu" and has_instructions()


def lower_precision(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Within it, products and convolutions are in bf16, if `enabled`."""
    if not enabled:
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)  # a CUDA graph cannot use the cache
