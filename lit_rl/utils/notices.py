"""The `lit_rl` logger: one-line notices on standard error, from the first rank only."""

import logging
import math
import os
import sys
from functools import cache


def launch_rank() -> int:
    """The rank from the launcher's environment variables, known before DDP starts."""
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID")
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 0)


class _StandardError(logging.Handler):
    """Looks the stream up on each write, because notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if launch_rank() == 0:
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("lit_rl")
log.setLevel(logging.INFO)
log.addHandler(_StandardError())
log.propagate = False


@cache
def warn_once(message: str) -> None:
    """For what every copy of an env may do at every step. Each process warns once."""
    log.warning(message)


def can_draw_bars() -> bool:
    """True in a terminal or a notebook. A log file needs plain lines."""
    ipython = sys.modules.get("IPython")
    return sys.stderr.isatty() or hasattr(ipython and ipython.get_ipython(), "kernel")


def short_number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
