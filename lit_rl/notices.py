"""The `lit_rl` logger: one-line notices on standard error, from the first rank only."""

import logging
import math
import sys

from lit_rl.launcher import launch_rank


class _StandardError(logging.Handler):
    """Looks the stream up on each write, because notebooks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        if launch_rank() == 0:
            print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("lit_rl")
log.setLevel(logging.INFO)
log.addHandler(_StandardError())
log.propagate = False


def can_draw_bars() -> bool:
    """A terminal or a notebook can. A log file needs plain lines."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def short_number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
