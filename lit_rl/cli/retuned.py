"""Retuned shipped configs. An earlier release's runs and commands keep their own version."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_rl.config_files import earlier_version
from lit_rl.errors import InputError
from lit_rl.notices import log
from lit_rl.runs.checkpoint import read_checkpoint
from lit_rl.runs.folder import find_checkpoint
from lit_rl.runs.migration import description_of


def version_for(config: Path, runs: Iterable[Any]) -> Path:
    """The config, or its earlier version if one of these runs stems from format 1."""
    if (earlier := earlier_version(config)) == config:
        return config
    for run in runs:
        if isinstance(run, str | os.PathLike):
            with suppress(InputError):  # the run may be new, and a damaged one is refused later
                if description_of(read_checkpoint(find_checkpoint(run))["policy"])["legacy"]:
                    log.info(f"{run} is from an earlier release, so its config is {earlier}.")
                    return earlier
    return config
