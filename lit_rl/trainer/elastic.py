"""Restarts by torchrun, whose store outlives the ranks and keeps the keys that they set."""

import os
import time
import uuid
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist

from lit_rl.utils.errors import RunError

_FITS = count()  # numbers a script's fits, which restart from the first


class Attempt:
    """One fit, in one of torchrun's attempts at the job."""

    def __init__(self, timeout: timedelta) -> None:
        self._rank, self._world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.PrefixStore("lit_rl", dist.TCPStore(*address, timeout=timeout))
        self._timeout, self._folder_key = timeout, f"folder/{next(_FITS)}"

    def connect_ranks(self, backend: str, device: torch.device) -> None:
        """Start the process group under a new key prefix, or it would connect to dead ranks."""
        if self._world_size > 1 and not dist.is_initialized():
            dist.init_process_group(
                backend,
                store=dist.PrefixStore(self._agree_on_a_name(), self._store),
                rank=self._rank,
                world_size=self._world_size,
                timeout=self._timeout,
                device_id=None if device.type == "cpu" else device,
            )

    def earlier_folder(self) -> str | None:
        """Return the run folder that this fit used before the restart."""
        is_known = self._store.check([self._folder_key])
        return os.fsdecode(self._store.get(self._folder_key)) if is_known else None

    def remember_folder(self, folder: str) -> None:
        self._store.set(self._folder_key, os.fsencode(folder))  # type: ignore[arg-type]

    def _agree_on_a_name(self) -> str:
        """Agree on a new prefix. `TORCHELASTIC_RESTART_COUNT` won't do, as it differs by node.

        Each rank asks under a new token, and rank 0 answers until all have acknowledged.
        """
        store, token = self._store, uuid.uuid4().hex
        if self._rank > 0:
            store.set(f"asks/{self._rank}", token)
            name = store.get(f"answer/{token}").decode()
            store.add(f"heard/{name}", 1)
            return name
        deadline = time.monotonic() + self._timeout.total_seconds()
        while store.add(f"heard/{token}", 0) < self._world_size - 1:
            if time.monotonic() > deadline:
                raise RunError(f"Not all ranks had started after {self._timeout}.")
            for asked in store.multi_get([f"asks/{x}" for x in range(1, self._world_size)]):
                store.set(f"answer/{asked.decode()}", token)
            time.sleep(0.02)
        return token
