"""One job at a time in a run folder."""

from filelock import BaseFileLock, FileLock, Timeout

from lit_rl.policy.run_folder import Run
from lit_rl.utils.errors import InputError


def lock_run(run: Run) -> BaseFileLock:
    """Create the folder if need be, and lock it. The system unlocks it if the process dies."""
    try:
        run.dir.mkdir(parents=True, exist_ok=True)
        lock = FileLock(run.dir / ".lock", thread_local=False)
        lock.acquire(timeout=2)  # the ranks of a killed job take a moment to exit
    except Timeout:
        raise InputError(f"Another job is using {run.dir}") from None
    except OSError as error:
        raise InputError(f"Can't use {run.dir} as run_dir: {error.strerror}") from None
    return lock


def is_locked(run: Run) -> bool:
    if not run.dir.is_dir():
        return False
    try:
        with FileLock(run.dir / ".lock", timeout=0):
            return False
    except OSError as error:  # any other fault is for `lock_run` to report
        return isinstance(error, Timeout)
