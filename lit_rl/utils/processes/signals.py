"""Signals that ask a run to stop."""

import os
import signal
import socket
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any, Self

from lit_rl.utils.notices import log

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# A second signal within this time is taken for a launcher forwarding the first.
_REPEAT_SECONDS = 1.0
_STUCK_SECONDS = 3.0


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
        self._is_in_envs: Callable[[], bool] = bool
        self._undo: ExitStack | None = None
        self._former: dict[int, Any] = {}  # handlers

    def __enter__(self) -> Self:
        self.received, self._deferring = None, True  # `Stopped` from here would skip `__exit__`
        if threading.current_thread() is threading.main_thread():
            self._undo, self._former = ExitStack(), {}
            self._undo.callback(self._restore_handlers)
            self._take(signal.SIGINT)
        self._deferring = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo, self._is_in_envs = None, bool
        if isinstance(error, Stopped):
            raise (
                KeyboardInterrupt() if error.number == signal.SIGINT else SystemExit(143)
            ) from None

    def defer(self, is_in_envs: Callable[[], bool] | None = None) -> None:
        """From now on, only record the first signal.

        A second one stops the run at once if it is SIGINT, or if `is_in_envs()` is true.
        """
        self._deferring = True
        if self._undo is None:
            return
        for number in _SIGNALS:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN
            if not (is_ignored and signal.Signals(number).name == "SIGHUP"):  # as under nohup
                self._take(number)
        if is_in_envs is not None:
            self._is_in_envs = is_in_envs
            # Python runs no handler while the main thread is in C, but it writes to the wakeup fd.
            reader, writer = socket.socketpair()
            self._undo.enter_context(writer).setblocking(False)
            self._undo.callback(_stop_watcher, writer)
            self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            _WATCHING.append(self)
            self._undo.callback(_WATCHING.remove, self)
            threading.Thread(target=self._watch_envs, args=[reader], daemon=True).start()

    def seconds_pending(self) -> float:
        return 0.0 if self.received is None else time.monotonic() - self._received_at

    def _take(self, number: int) -> None:
        self._former.setdefault(number, signal.signal(number, self._handle))

    def _restore_handlers(self) -> None:
        for number, handler in self._former.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._deferring:
            raise Stopped(number)
        self._pass_on(number)
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif self.seconds_pending() > _REPEAT_SECONDS and (
            number == signal.SIGINT or self._is_in_envs()
        ):
            log.warning("Stopping at once.")
            raise Stopped(number)

    def _watch_envs(self, reader: socket.socket) -> None:
        """After a stop signal, report where the envs are stuck. Exit if a second one fails too."""
        first = latest = 0.0
        has_spoken, has_answered, status = False, False, 143
        with reader:
            while True:
                with suppress(TimeoutError):
                    if not (numbers := reader.recv(64)):
                        return
                    if set(numbers) & set(_SIGNALS):
                        first, latest = first or time.monotonic(), time.monotonic()
                        status = 130 if signal.SIGINT in numbers else 143
                        reader.settimeout(0.5)
                if not (first and time.monotonic() > latest + _STUCK_SECONDS):
                    continue
                if not self._is_in_envs():  # in a compile or a long update, say
                    if status == 130 and not has_answered:
                        has_answered = True
                        log.info("Stopping after this batch. A second Ctrl-C stops at once.")
                    continue
                if not has_spoken:
                    has_spoken = True
                    _say(f"Waiting for the envs, {_place()}. A second signal stops at once.")
                if latest > first + _REPEAT_SECONDS:
                    _say("The envs do not stop. The last checkpoint stands.")
                    os._exit(status)


_WATCHING: list[StopSignals] = []


def _reset_in_child() -> None:
    """Restore signal handling in an env's forked child, so its signals don't stop the trainer."""
    for signals in _WATCHING:
        signal.set_wakeup_fd(-1)
        signals._restore_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)


def _stop_watcher(writer: socket.socket) -> None:
    """End the watcher thread. `close` would not, if an env's child process holds a copy."""
    writer.shutdown(socket.SHUT_WR)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)  # the logger prints only on rank 0


def _place() -> str:
    """The main thread's innermost line outside the standard library."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    library = sysconfig.get_path("stdlib")
    *_, line = (
        x
        for x in traceback.extract_stack(frame)
        if not x.filename.startswith(library) or "-packages" in x.filename
    )
    return f"in {line.name} at {line.filename}:{line.lineno}"
