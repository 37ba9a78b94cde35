"""Running `fit` commands side by side."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from lit_rl.experiments.worker import IN_A_MODULE, VISIBLE_GPUS, Command, Worker
from lit_rl.policy.metrics_file import latest_env_steps
from lit_rl.policy.run_folder import Run
from lit_rl.trainer.runs.lock import is_locked
from lit_rl.utils.config_values import as_data, path_of, whole
from lit_rl.utils.errors import InputError
from lit_rl.utils.files import write_atomically, writing
from lit_rl.utils.notices import can_draw_bars
from lit_rl.utils.processes.signals import Stopped, StopSignals

_SECONDS_BETWEEN_LINES = 30


class Job:
    def __init__(self, run: Run, command: Command, request: str, gpus: int = 0) -> None:
        """`request` tells a changed command from the same one, and has no secrets.

        `gpus` is the number of GPUs to assign to the job. With 0, it sees them all.
        """
        self.wanted_gpus, self.worker = gpus, Worker()
        self.run, self._command, self._request = run, command, request.encode()
        self._receipt = run.dir / ".done"  # holds the request of the last finished run
        self.name = f"{run.dir.parent.name}/{run.dir.name}"
        self.log = run.dir.with_name(f"{run.dir.name}.log")
        self.status: int | None = None  # until it has ended
        self._error = ""

    def is_done(self) -> bool:
        """Check the `.done` file, since starting `fit` to find out would take seconds."""
        return self._receipt.is_file() and self._receipt.read_bytes() == self._request

    def is_paused(self) -> bool:
        """Whether `max_time` or a callback stopped the run short of its end."""
        with suppress(InputError, OSError, LookupError):
            return not is_finished(
                self.run, steps_so_far(self.run), self.run.config()["total_steps"]
            )
        return True

    def start(self, gpus: list[str]) -> None:
        with writing(self._receipt):
            self._receipt.unlink(missing_ok=True)
        self.worker.gpus = gpus
        self.worker.submit("train", self._command, self.log)

    def has_ended(self) -> bool:
        if (reply := self.worker.reply()) is None:
            return False
        self.worker.close(None)  # a logger may still have much to upload
        self.status, self._error = reply.status, reply.error
        if self.status == 0 and not self.is_paused():
            write_atomically(self._receipt, self._request)
        return True

    def share_done(self) -> float:
        with suppress(ValueError, OSError, LookupError):  # it has no config yet
            return min(1.0, steps_so_far(self.run) / self.run.config()["total_steps"])
        return 0.0

    def outcome(self) -> str:
        if self.status == 0:
            return (
                f"{self.name} is {'done' if self.is_done() else 'paused. Run it again to go on'}."
            )
        return f"{self.name} failed: {self._error[:300]} (see {self.log})"


def run_all(jobs: Sequence[Job], at_once: int) -> None:
    """A signal makes the jobs save and stop, and then raises as `Trainer.fit` does."""
    waiting, running = [job for job in jobs if not job.is_done()], list[Job]()
    gpus = visible_gpus() if any(job.wanted_gpus for job in waiting) else []
    with StopSignals() as signals, Progress(len(jobs)) as progress:
        signals.defer()
        try:
            while waiting or running:
                if signals.received:
                    progress.write("Saving and stopping. Run it again to go on.", file=sys.stderr)
                    raise Stopped(signals.received)
                # A run of a sweep that was killed may still be saving.
                free = (job for job in waiting if not is_locked(job.run))
                if len(running) < at_once and (job := next(free, None)):
                    chosen = least_used(gpus, running)[: job.wanted_gpus]
                    waiting.remove(job)
                    running.append(job)
                    job.start(chosen)
                    continue
                time.sleep(0.5)
                for job in [job for job in running if job.has_ended()]:
                    running.remove(job)
                    progress.write(job.outcome(), file=sys.stderr)
                _show(progress, waiting, running)
        finally:
            for job in running:
                job.worker.ask_to_stop()
            for job in running:
                job.worker.close(None)


def _show(progress: "Progress", waiting: Sequence[Job], running: Sequence[Job]) -> None:
    if (waiting or running) and not progress.is_due():
        return
    shares, ended = (
        [job.share_done() for job in running],
        progress.total - len(waiting) - len(running),
    )
    text = f"{ended} of {progress.total} runs have ended" + "".join(f" | {x:.0%}" for x in shares)
    if waiting and not running and is_locked(waiting[0].run):
        text += f" | another job is using {waiting[0].name}"
    progress.show(ended + sum(shares), text)


def steps_so_far(run: Run) -> float:
    with suppress(ValueError, OSError, LookupError):  # it has no rows yet
        return latest_env_steps(run.metrics_file)
    return 0.0


def is_finished(run: Run, steps: float, total_steps: int) -> bool:
    """Whether a run with these steps has spent its budget, or EarlyStopping has ended it."""
    if steps >= total_steps:
        return True
    from lit_rl.policy.checkpoint import read_checkpoint  # imports torch, which takes seconds

    with suppress(InputError, KeyError):
        return read_checkpoint(run.last_checkpoint)["training"]["stopped_early"]
    return False


def as_flags(keys: Mapping[str, Any]) -> list[str]:
    named = {key: _env_name(x) if key == "data.env" else x for key, x in keys.items()}
    return [f"--{key}={flag_value(value)}" for key, value in named.items()]


def _env_name(env: Any) -> Any:
    """The `module:Name` by which another process finds an env's class or function."""
    if not callable(env):
        return env
    module, name = env.__module__, getattr(env, "__qualname__", "")
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not env:
        raise InputError(f"data.env is {path_of(env)}. {IN_A_MODULE}")
    return f"{module}:{name}"


def flag_value(value: Any) -> str:
    data = as_data(value)
    if data == f"<{path_of(value)}>" and not isinstance(value, type):
        raise InputError(
            f"Runs in other processes take no {path_of(value)} object. Give its import path."
        )
    data = whole(data) if isinstance(data, float) else data  # 1e5 and 100000 are one setting
    return data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))


def gpus_for_a_run(config: Mapping[str, Any], keys: Mapping[str, Any]) -> int:
    """0 for a run on the CPU, or one that names its GPUs itself."""
    given = (config.get("trainer") or {}) | {k.removeprefix("trainer."): x for k, x in keys.items()}
    devices = whole(given.get("devices", "auto"))
    if given.get("accelerator") == "cpu":
        return 0
    return 1 if devices == "auto" else max(devices, 0) if isinstance(devices, int) else 0


def visible_gpus() -> list[str]:
    """The GPUs' ids, as CUDA_VISIBLE_DEVICES writes them."""
    if VISIBLE_GPUS in os.environ:
        return [name for name in os.environ[VISIBLE_GPUS].split(",") if name.strip()]
    import torch  # a sweep has no other use for it

    return list(map(str, range(torch.cuda.device_count())))


def least_used(gpus: Sequence[str], running: Sequence[Job]) -> list[str]:
    return sorted(gpus, key=lambda gpu: sum(gpu in job.worker.gpus for job in running))


class Progress(tqdm):
    """A bar on a terminal or in a notebook, and plain lines in a log."""

    def __init__(self, runs: int) -> None:
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        super().__init__(
            total=runs, bar_format=layout, disable=not can_draw_bars(), dynamic_ncols=True
        )
        self._shown_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= (_SECONDS_BETWEEN_LINES if self.disable else 2)

    def show(self, done: float, text: str) -> None:
        self._shown_at = time.monotonic()
        if self.disable:
            self.write(text, file=sys.stderr)
        else:
            self.n = done
            self.set_description_str(text)
