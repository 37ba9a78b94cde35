"""Reading a policy from a checkpoint, whether it has one agent or many."""

import os
from collections.abc import Mapping
from typing import Any

from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.policy.policies import Policies
from lit_rl.policy.policy import Policy
from lit_rl.policy.run_folder import find_checkpoint
from lit_rl.utils.untrusted import check_classes_in


def load(run_or_checkpoint: str | os.PathLike[str]) -> Any:
    """The `Policy` in a checkpoint, on the CPU; for a run with many agents, its `Policies`.

    A run folder means its best checkpoint, or else its last.
    """
    return policy_from(read_checkpoint(find_checkpoint(run_or_checkpoint))["policy"])


def check_networks(saved: Mapping[str, Any]) -> None:
    """Refuse a policy that names anything but networks, without importing what it names."""
    for member in saved.get("members", {"": saved}).values():
        check_classes_in(member["description"].get("network"))


def policy_from(saved: Mapping[str, Any]) -> Any:
    check_networks(saved)
    return (Policies if "members" in saved else Policy).from_checkpoint(saved)
