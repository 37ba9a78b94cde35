"""Running the shipped command, and reading what it leaves."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from lit_rl.policy.run_folder import Run

ROOT = Path(__file__).parents[1]
FIT = [sys.executable, str(ROOT / "train.py"), "fit"]


def start(command: Sequence[str], folder: Path, root: Path = ROOT) -> subprocess.Popen[bytes]:
    """Start a command in `folder`, with its output in files there."""
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONPATH": str(root)}
    with (folder / "stdout").open("wb") as out, (folder / "stderr").open("ab") as err:
        return subprocess.Popen(
            command, cwd=folder, env=environment, stdout=out, stderr=err, process_group=0
        )


def finish(process: subprocess.Popen[bytes], folder: Path) -> float:
    """Wait for success, and return the peak resident memory in GB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{process.args!r} failed:\n{(folder / 'stderr').read_text()[-2000:]}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def steady_speed(run: Run, warm_steps: int) -> float:
    """Env steps a second after the first `warm_steps`."""
    first, *_, last = (row for row in run.metrics() if row["env_steps"] >= warm_steps)
    return (last["env_steps"] - first["env_steps"]) / (last["elapsed_s"] - first["elapsed_s"])
