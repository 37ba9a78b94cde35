"""Matching the devices that a config asks for to those that the job has."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import torch

from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.notices import log
from lit_rl.utils.processes.launcher import UNDER_TORCHRUN, child_environment

# The estimated size of a minibatch's forward pass at which a GPU outweighs its launches and copies.
_MIN_MULTIPLY_ADDS_FOR_GPU = 20_000_000


def choose_devices(given: Mapping[str, Any], under_srun: bool = False) -> dict[str, Any]:
    """Replacements for Lightning's `accelerator`, `devices` and `num_nodes`."""
    accelerator, devices = given.get("accelerator", "auto"), given.get("devices", "auto")
    chosen: dict[str, Any] = {}
    if UNDER_TORCHRUN:  # it has already started the processes, so its counts win
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        chosen = {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}
    ranks_fixed = UNDER_TORCHRUN or under_srun
    has_peers = (chosen.get("num_nodes") or given.get("num_nodes") or 1) > 1
    fault = _driver_fault(may_fork=is_interactive() and devices not in (1, "1"))
    if accelerator not in ("auto", "gpu", "cuda", "mps"):
        return chosen
    gpus = _gpu_count(accelerator)
    if fault:
        remedy = "Update the driver, or install a torch that is built for an older CUDA."
        return chosen | _on_cpu(fault, remedy, devices if ranks_fixed else 1, has_peers)
    if gpus > 1 and devices == "auto" and given.get("strategy", "auto") == "auto":
        # Each rank has its own envs, so more of them would change what a config learns.
        log.info(f"Using one of {gpus} GPUs. Set trainer.devices for more.")
        return chosen | {"devices": 1}
    return chosen | within_gpus(accelerator, devices, gpus, ranks_fixed, has_peers)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def is_faster_on_cpu(multiply_adds: int) -> bool:
    """Whether the CPU is faster for minibatches of this size, given envs on the CPU."""
    return multiply_adds < _MIN_MULTIPLY_ADDS_FOR_GPU


def _driver_fault(may_fork: bool) -> str | None:
    """Why torch can't use this machine's NVIDIA GPUs. Only starting CUDA tells."""
    if not torch.cuda.device_count() or torch.cuda.is_initialized():
        return None
    if may_fork:  # which a process that has started CUDA can't do
        command = [sys.executable, "-c", "import torch; torch.cuda.init()"]
        probe = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
        if probe.returncode == 0:
            return None
        cause = probe.stderr.strip().rpartition("Error: ")[2]
    else:
        try:
            torch.cuda.init()
            return None
        except (RuntimeError, AssertionError) as error:
            cause = first_line(error)
    # Lightning sets this, which makes `is_available` true. Then even Adam on the CPU would fail.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
    return f"This build of torch can't use the GPU's driver: {cause.split('. ')[0]}"


def _on_cpu(cause: str, remedy: str, devices: Any, has_peers: bool) -> dict[str, Any]:
    if has_peers:  # they may have GPUs, and would wait for this node until DDP's timeout
        raise InputError(
            f"{socket.gethostname()}: {cause}. {remedy} Or set trainer.accelerator to cpu on "
            "every node."
        )
    log.warning(f"{cause}. Using the CPU. {remedy}")
    return {"accelerator": "cpu", "devices": devices}


def within_gpus(
    accelerator: str, devices: Any, gpus: int, ranks_fixed: bool, has_peers: bool = False
) -> dict[str, Any]:
    if isinstance(devices, str) and devices.replace(",", "").replace(" ", "").isdigit():
        listed = [int(index) for index in devices.split(",") if index.strip()]
        devices = listed if "," in devices else listed[0]
    wanted = max(devices, default=0) + 1 if isinstance(devices, list) else devices
    wanted = max(wanted, 1) if isinstance(wanted, int) else 1
    if wanted <= gpus or (accelerator == "auto" and gpus == 0):
        return {}
    shortage = f"Asked for {wanted} GPU{'s' * (wanted > 1)}, but this machine has {gpus}"
    if gpus == 0 or ranks_fixed or has_peers:  # ranks can't share a GPU
        remedy = "Each rank needs a GPU of its own."
        return _on_cpu(shortage, remedy, devices if ranks_fixed else 1, has_peers)
    present = [index for index in devices if index < gpus] if isinstance(devices, list) else gpus
    log.warning(f"{shortage}. Using what there is.")
    return {"devices": present or 1}


def choose_precision(accelerator: str) -> str:
    """For `precision: auto`: bf16 where the hardware has instructions for it."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.device_count():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif accelerator != "cpu" and _gpu_count(accelerator):
        native = False
    else:
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return "bf16-mixed" if native else "32-true"


def _gpu_count(accelerator: str) -> int:
    cuda = 0 if accelerator == "mps" else torch.cuda.device_count()
    return cuda or int(accelerator != "cuda" and torch.backends.mps.is_available())
