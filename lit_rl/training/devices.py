"""Matching the devices that a config asks for to those that the job has."""

import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from lit_rl.notices import log
from lit_rl.processes.launcher import UNDER_TORCHRUN

# The estimated size of a minibatch's forward pass at which a GPU outweighs its launches and copies.
_MIN_MULTIPLY_ADDS_FOR_GPU = 20_000_000


def choose_devices(given: Mapping[str, Any], under_srun: bool = False) -> dict[str, Any]:
    """Replacements for Lightning's `accelerator`, `devices` and `num_nodes`."""
    accelerator, devices = given.get("accelerator", "auto"), given.get("devices", "auto")
    chosen: dict[str, Any] = {}
    if UNDER_TORCHRUN:  # it has already started the processes, so its counts win
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        chosen = {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}
    if accelerator not in ("auto", "gpu", "cuda", "mps"):
        return chosen
    ranks_fixed = UNDER_TORCHRUN or under_srun
    gpus = _gpu_count(accelerator)
    # Checking the driver initialises CUDA, after which a notebook could not fork ranks.
    may_fork = is_interactive() and gpus > 1 and devices not in (1, "1")
    if accelerator != "mps" and torch.cuda.device_count() and not (may_fork or _driver_works()):
        return chosen | {"accelerator": "cpu", "devices": devices if ranks_fixed else 1}
    if gpus > 1 and devices == "auto":
        log.warning(
            f"Using all {gpus} GPUs. Each has its own envs, so a batch is {gpus} times as large "
            "and there are fewer updates. Set trainer.devices to choose."
        )
    return chosen | within_gpus(accelerator, devices, gpus, ranks_fixed)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def is_faster_on_cpu(multiply_adds: int) -> bool:
    """Whether the CPU is faster for minibatches of this size, given envs on the CPU."""
    return multiply_adds < _MIN_MULTIPLY_ADDS_FOR_GPU


def _driver_works() -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    cause = "".join(f" {str(x.message).split('. ')[0]}." for x in caught[:1])
    log.warning(f"This build of torch can't use the GPU's driver.{cause} Using the CPU.")
    return False


def within_gpus(accelerator: str, devices: Any, gpus: int, ranks_fixed: bool) -> dict[str, Any]:
    if isinstance(devices, str) and devices.replace(",", "").replace(" ", "").isdigit():
        listed = [int(index) for index in devices.split(",") if index.strip()]
        devices = listed if "," in devices else listed[0]
    wanted = max(devices, default=0) + 1 if isinstance(devices, list) else devices
    wanted = max(wanted, 1) if isinstance(wanted, int) else 1
    if wanted <= gpus or (accelerator == "auto" and gpus == 0):
        return {}
    shortage = f"Asked for {wanted} GPU{'s' * (wanted > 1)}, but this machine has {gpus}"
    if gpus == 0 or ranks_fixed:  # ranks can't share a GPU
        log.warning(f"{shortage}. Using the CPU.")
        return {"accelerator": "cpu", "devices": devices if ranks_fixed else 1}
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
