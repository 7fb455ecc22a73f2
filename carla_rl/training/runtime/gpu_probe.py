"""Tries GPUs by running kernels on them, which is the only proof: torch also lists GPUs that it has no kernels for.

Each trial runs this file as a script in a child process. The caller thus holds no CUDA context, and survives a crash
or a hang in the driver.
"""

from __future__ import annotations

import concurrent.futures
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

TIMEOUT_SECONDS = 180  # loading CUDA's libraries from a cluster's file system is slow
MAX_CHILDREN = 4  # each takes about 1 GB of memory
ANSWER_PREFIX = "gpu probe: "  # libraries print too


class Probe(NamedTuple):
    release: str = ""  # torch's, such as 2.13.0+cu130
    num_gpus: int = 0  # the GPUs that torch lists
    name: str = ""  # of the GPU that was tried
    error: str = ""  # empty if all went well

    @property
    def busy(self) -> bool:
        """Whether other programs are the cause, by filling the GPU or holding it in exclusive mode."""
        return "out of memory" in self.error or "busy or unavailable" in self.error


def list_gpus() -> Probe:
    """Starts CUDA and counts the GPUs, without touching any."""
    return _run_child()


def try_gpus(ordinals: Sequence[int]) -> dict[int, Probe]:
    with concurrent.futures.ThreadPoolExecutor(MAX_CHILDREN) as pool:
        return dict(zip(ordinals, pool.map(_run_child, map(str, ordinals)), strict=True))


def _run_child(*arguments: str) -> Probe:
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number them as nvidia-smi does, in the learners too
    command = [sys.executable, __file__, *arguments]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Probe(error=f"CUDA did not answer within {TIMEOUT_SECONDS} s")
    _, answered, answer = child.stdout.rpartition(ANSWER_PREFIX)
    if answered:
        return Probe(**json.loads(answer.splitlines()[0]))
    ending = f"signal {-child.returncode}" if child.returncode < 0 else f"status {child.returncode}"
    last_line = child.stderr.strip().rpartition("\n")[2]
    return Probe(error=f"torch ended with {ending}: {last_line}".rstrip(":. "))


def run_kernels(device: str) -> None:
    """A forward and backward pass that needs torch's own kernels, cuDNN and cuBLAS, as an update does."""
    import torch

    images = torch.ones(2, 3, 8, 8, device=device)
    weights = torch.ones(4, 3, 3, 3, device=device, requires_grad=True)
    features = torch.nn.functional.conv2d(images, weights).relu().flatten(1)
    loss = (features @ features.T).mean()
    loss.backward()
    loss.item()  # waits for the kernels, whose errors surface only now


def _probe(ordinal: int | None) -> Probe:
    import torch

    version = torch.__version__.partition("+")[0]
    cuda = torch.version.cuda
    probe = Probe(release=f"{version}+cu{cuda.replace('.', '')}" if cuda else str(torch.__version__))
    try:
        torch.cuda.init()  # unlike is_available(), it says why not
        probe = probe._replace(num_gpus=torch.cuda.device_count())
        if ordinal is not None:
            torch.cuda.set_device(ordinal)
            probe = probe._replace(name=torch.cuda.get_device_name(ordinal))
            run_kernels(f"cuda:{ordinal}")
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        first_sentence = first_line.partition(". ")[0].rstrip(".")
        return probe._replace(error=first_sentence or type(error).__name__)
    return probe


if __name__ == "__main__":
    outcome = _probe(int(sys.argv[1]) if len(sys.argv) > 1 else None)
    print(ANSWER_PREFIX + json.dumps(outcome._asdict()), flush=True)
