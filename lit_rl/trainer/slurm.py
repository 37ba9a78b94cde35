"""Slurm jobs without torchrun. Lightning would assume that srun started every such job."""

import os
from typing import Any

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)

from lit_rl.utils.errors import InputError
from lit_rl.utils.processes.launcher import UNDER_TORCHRUN


def slurm_arguments(plugins: list[Any]) -> dict[str, Any]:
    """Replacements for Lightning's arguments, given the user's plugins."""
    is_chosen = UNDER_TORCHRUN or any(isinstance(x, ClusterEnvironment) for x in plugins)
    if is_chosen or "SLURM_NTASKS" not in os.environ:
        return {}
    tasks = _tasks_started()
    if tasks == 1:  # so Lightning starts any other ranks
        return {"plugins": [*plugins, LightningEnvironment()]}
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES", "1"))
    if tasks % nodes:
        raise InputError(
            f"{tasks} tasks don't divide evenly among {nodes} nodes. Use --ntasks-per-node."
        )
    # Lightning reads the job's counts, and srun may have started fewer.
    counts = {"NTASKS": tasks, "NNODES": nodes, "NTASKS_PER_NODE": tasks // nodes}
    os.environ.update({f"SLURM_{name}": str(count) for name, count in counts.items()})
    environment = SLURMEnvironment(auto_requeue=False)
    return {"plugins": [*plugins, environment], "devices": tasks // nodes, "num_nodes": nodes}


def _tasks_started() -> int:
    """A batch script or an interactive shell runs once, however many tasks it asked for."""
    in_a_step = "SLURM_STEP_ID" in os.environ or "SLURM_STEP_NUM_TASKS" in os.environ
    if not in_a_step or "SLURM_PTY_PORT" in os.environ:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ["SLURM_NTASKS"])
