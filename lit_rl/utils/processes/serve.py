"""The program of a helper process: it holds one object and answers calls to it."""

import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pkgutil import resolve_name

import cloudpickle
import psutil

from lit_rl.utils.errors import CannotRestore, InputError, RunError
from lit_rl.utils.garbage_collection import paused_gc

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

INTERRUPT = b""  # a message that asks the call in progress to stop
_SPIN_SECONDS = 1e-3  # enough for a small policy to act between two steps


def has_message(connection: Connection, seconds: float | None, spins: bool = False) -> bool:
    """Whether a message, or the end of the connection, has come within this long.

    Waking a process takes as long as several steps of a fast env. With `spins`, this first
    busy-waits briefly, yielding the core to any other process that wants it.
    """
    if sys.platform == "win32":
        return connection.poll(seconds)
    poller = select.poll()  # `connection.poll` takes over twice as long
    poller.register(connection, select.POLLIN)
    deadline = time.perf_counter() + _SPIN_SECONDS
    while spins and not poller.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()
    return bool(poller.poll(None if seconds is None else 1000 * seconds))


def serve(connection: Connection, spins: bool = False, trains: bool = False) -> None:
    """The first message makes the object, and is answered by its `describe`.

    Each reply is a result and an error, one of them None.
    """
    held = None
    for message in _messages(connection, spins):
        try:
            if held is None:
                with paused_gc(freeze=True):  # this imports the object's modules
                    make, arguments = pickle.loads(message)
                    make = resolve_name(make) if isinstance(make, str) else make
                held = make(*arguments)
                reply = cloudpickle.dumps((held.describe(), None))
            else:
                method, arguments = pickle.loads(message)
                with _interruptible(connection) if trains else nullcontext():
                    reply = pickle.dumps((getattr(held, method)(*arguments), None))
        except (InputError, RunError, CannotRestore) as error:
            reply = pickle.dumps((None, error))
        except (Exception, SystemExit):
            what = "The worker failed" if trains else "An env failed in its worker"
            reply = pickle.dumps((None, RunError(f"{what}:\n{traceback.format_exc()}")))
        with suppress(OSError):  # the owner has stopped listening
            connection.send_bytes(reply)
    if held is not None:
        held.close()


def _messages(connection: Connection, spins: bool) -> Iterator[bytes]:
    with suppress(EOFError, OSError):  # the owner has closed its end
        while has_message(connection, None, spins):
            if (message := connection.recv_bytes()) != INTERRUPT:  # its call has ended
                yield message


@contextmanager
def _interruptible(connection: Connection) -> Iterator[None]:
    """Raise SIGTERM if the owner interrupts, closes or dies. On Windows it can't send a signal."""

    def watch() -> None:
        with suppress(OSError):  # on Windows, polling a closed pipe raises
            while not has_message(connection, 0):
                if has_ended.wait(0.1):
                    return
        signal.raise_signal(signal.SIGTERM)

    has_ended, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _serve_a_trainer(connection: Connection, spins: bool, trainer: int) -> None:
    """Live as long as the trainer, and leave behind no process that the envs have started."""
    # A job scheduler signals all processes, but saving needs the envs.
    stops = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP
    for number in stops:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, exec resets this
    try:
        if os.fork() == 0:  # not a thread, which an env's C code could block
            connection.close()
            _wait_for_death(trainer)
            time.sleep(2)  # for the envs to close, if they aren't stuck
            return
        os.register_at_fork(
            after_in_child=lambda: [signal.signal(x, signal.SIG_DFL) for x in stops]
        )
        serve(connection, spins)
    finally:
        sys.stdout.flush()
        os.killpg(0, signal.SIGKILL)


def _wait_for_death(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)


if __name__ == "__main__":
    descriptor, owner, spins, trains = map(int, sys.argv[1:])
    getattr(os, "set_handle_inheritable", os.set_inheritable)(descriptor, False)
    if trains:
        serve(Connection(descriptor), trains=True)
    else:
        _serve_a_trainer(Connection(descriptor), bool(spins), owner)
