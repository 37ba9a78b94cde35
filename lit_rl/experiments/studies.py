"""A study's folder, as a report reads it. That needs neither Optuna nor its storage."""

import json
from pathlib import Path
from typing import Any

from lit_rl.utils.errors import InputError, first_line

SUMMARY, BEST = "study.json", "best.yaml"
TEST_RUNS = "test"


def is_study(folder: Path) -> bool:
    return (folder / SUMMARY).is_file() and (folder / BEST).is_file()


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / SUMMARY).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't read {folder / SUMMARY}: {first_line(error)}. Run tune again to rewrite it."
        ) from None
