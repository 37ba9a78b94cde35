"""Which of two scores is the better."""

import re
from typing import Literal

Mode = Literal["max", "min"]
_LOWER_IS_BETTER = re.compile(r"(?<![a-z])(loss(es)?|errors?|costs?|mse|mae|rmse)(?![a-z])")


def best_mode(column: str | None, given: Mode | None) -> Mode:
    """`given`, or else the end of the column that its name says is the better."""
    return given or ("min" if _LOWER_IS_BETTER.search(str(column).lower()) else "max")
