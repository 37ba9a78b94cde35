"""Signals that ask a run to stop."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

from lit_rl.notices import log

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_REPEAT_SECONDS = 1.0  # sooner than this, a second SIGINT is a launcher passing on the first


class Stopped(BaseException):
    """Carries a signal out through Lightning, which would turn KeyboardInterrupt into exit(1)."""

    def __init__(self, number: int) -> None:
        self.number = number


class StopSignals:
    """Within this context, `Stopped` becomes KeyboardInterrupt or SystemExit(143) on the way out.

    After `defer`, a handler only notes the signal. Anything more, such as talking to other ranks
    from wherever the signal happened to land, can hang the job.
    """

    def __init__(self, pass_on: Callable[[int], None] = lambda number: None) -> None:
        self._pass_on = pass_on
        self.received: int | None = None
        self._received_at = 0.0
        self._deferring = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.received, self._deferring = None, False
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.getsignal(number) for number in _SIGNALS}
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if isinstance(error, Stopped):
            raise (
                KeyboardInterrupt() if error.number == signal.SIGINT else SystemExit(143)
            ) from None

    def defer(self) -> None:
        self._deferring = True
        for number, handler in self._before.items():
            under_nohup = handler == signal.SIG_IGN and signal.Signals(number).name == "SIGHUP"
            if not under_nohup:
                signal.signal(number, self._handle)

    def seconds_pending(self) -> float:
        return 0.0 if self.received is None else time.monotonic() - self._received_at

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._deferring:
            raise Stopped(number)
        self._pass_on(number)
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and self.seconds_pending() > _REPEAT_SECONDS:
            log.warning("Stopping at once. The last checkpoint stands.")
            raise Stopped(number)
