"""Finding or creating a run's folder, and holding its lock. Only rank 0 does this."""

from pathlib import Path

from filelock import BaseFileLock

from lit_rl.policy.run_folder import Run, new_run
from lit_rl.trainer.runs.lock import lock_run
from lit_rl.utils.errors import InputError


class Claim:
    def __init__(self) -> None:
        self._lock: BaseFileLock | None = None

    def hold(self, run: Run) -> None:
        if self._lock is None:
            self._lock = lock_run(run)

    def create(self, run: Run | None, name: str) -> Run:
        """The folder of a new run: this one, or by default one named after `name` and the time."""
        run = run or new_run(name)
        self.hold(run)
        checkpoints: Path = run.last_checkpoint.parent
        for path in (run.config_file, run.metrics_file, *checkpoints.glob("*.ckpt")):
            if path.exists():
                raise InputError(
                    f"{run.dir} had no checkpoints/last.ckpt to resume from, and a new run would "
                    f"overwrite its {path.name}. Give another run_dir."
                )
        checkpoints.mkdir(exist_ok=True)
        return run

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None
