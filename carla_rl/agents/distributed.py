"""Data-parallel training: each learner takes the same optimizer steps, on its own share of each batch."""

from __future__ import annotations

import dataclasses
import datetime
import os
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist


def set_device(device: torch.device) -> None:
    """Each thread must say which GPU is its own, or it opens a context on the first."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


@dataclasses.dataclass(frozen=True)
class DistributedContext:
    """This learner's rank among `size` learners, and their collective operations."""

    rank: int = 0
    size: int = 1

    @staticmethod
    def join(rank: int, size: int, rendezvous_file: str, device: torch.device) -> DistributedContext:
        """Waits for the other learners. GPU tensors use NCCL and CPU tensors use Gloo, all over loopback."""
        set_device(device)
        if size > 1:
            loopback = "lo" if sys.platform == "linux" else "lo0"
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", loopback)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                store=dist.FileStore(rendezvous_file, size),
                rank=rank,
                world_size=size,
                timeout=datetime.timedelta(days=1),  # the supervisor detects a learner that hangs
            )
        return DistributedContext(rank, size)

    def average(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replaces each tensor, in place, by its mean over the learners, in one all-reduce."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(flat)
        means = (flat / self.size).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view_as(tensor))

    def broadcast(self, number: float) -> float:
        """Rank 0's `number`. It is sent on the CPU, so no GPU is waited for."""
        if self.size == 1:
            return number
        message = torch.tensor([number], dtype=torch.float64)
        dist.broadcast(message, 0)
        return message.item()
