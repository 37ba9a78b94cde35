"""The program of a helper process: it holds one object and answers calls to it."""

import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle
import psutil

from lit_rl.utils.errors import CannotRestore, InputError, RunError
from lit_rl.utils.garbage_collection import paused_gc
from lit_rl.utils.processes.inbox import Inbox

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def serve(connection: Connection, spins: bool) -> None:
    """The first message makes the object, and is answered by its `describe`.

    Each reply is a result and an error, one of them None.
    """
    held, inbox = None, Inbox(connection, spins)
    while inbox.wait(None) and (message := _receive(connection)) is not None:
        try:
            if held is None:
                with paused_gc(freeze=True):  # unpickling imports the object's modules
                    make, arguments = pickle.loads(message)
                held = make(*arguments)
                reply = cloudpickle.dumps((held.describe(), None))
            else:
                method, arguments = pickle.loads(message)
                reply = pickle.dumps((getattr(held, method)(*arguments), None))
        except (InputError, RunError, CannotRestore) as error:
            reply = pickle.dumps((None, error))
        except (Exception, SystemExit):
            failure = RunError(f"An env failed in its worker:\n{traceback.format_exc()}")
            reply = pickle.dumps((None, failure))
        with suppress(OSError):  # the trainer has stopped listening
            connection.send_bytes(reply)
    if held is not None:
        held.close()


def _receive(connection: Connection) -> bytes | None:
    try:
        return connection.recv_bytes()
    except (EOFError, OSError):  # the trainer has closed its end
        return None


def _outlast_stop_signals() -> None:
    """Ignore stop signals: a job scheduler signals all processes, but saving needs the envs."""
    for number in _STOPS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, exec resets this
    os.register_at_fork(after_in_child=lambda: [signal.signal(n, signal.SIG_DFL) for n in _STOPS])


def _end_with_trainer(trainer: int) -> None:
    """Kill the group when the trainer dies. This is a process, as C code can block a thread."""
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(trainer)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(2)  # for the envs to close, if they aren't stuck
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    descriptor, trainer, spins = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    if os.fork() == 0:
        os.close(descriptor)
        _end_with_trainer(trainer)
    _outlast_stop_signals()
    try:
        serve(Connection(descriptor), bool(spins))
    finally:
        sys.stdout.flush()
        os.killpg(0, signal.SIGKILL)  # the group holds every process that the envs started
