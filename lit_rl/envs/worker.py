"""The program of a worker process: it holds some envs and answers calls to them."""

import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from lit_rl.envs.batch import CannotRestore
from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.recipe import NotGymnasium
from lit_rl.errors import InputError, RunError
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.spaces.parts import Arrays


class _Envs(InProcessEnvs):
    """Also looks after this process's global generators, on which some envs draw."""

    def spaces(self) -> tuple[Any, Any]:
        return self.observation_space, self.action_space

    def reset(self, seeds: Sequence[int]) -> Arrays:
        seed = spawn_seed(seeds[0], Stream.RANK)
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        return super().reset(seeds)

    def state(self) -> dict[str, Any]:
        return super().state() | {"globals": [random.getstate(), np.random.get_state(legacy=False)]}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        random.setstate(state["globals"][0])
        np.random.set_state(state["globals"][1])


def serve(connection: Connection) -> None:
    """The first message makes the envs. Each reply is a result and an error, one of them None."""
    envs = None
    while (message := _receive(connection)) is not None:
        try:
            method, arguments = pickle.loads(message)
            if envs is None:
                envs, method, arguments = _Envs(*arguments), "spaces", ()
            connection.send((getattr(envs, method)(*arguments), None))
        except NotGymnasium:
            connection.send((None, InputError("data.backend workers takes only Gymnasium envs")))
        except (InputError, CannotRestore) as error:
            connection.send((None, error))
        except Exception:
            connection.send(
                (None, RunError(f"An env failed in its worker:\n{traceback.format_exc()}"))
            )
    if envs is not None:
        envs.close()


def _receive(connection: Connection) -> bytes | None:
    try:
        return connection.recv_bytes()
    except (EOFError, OSError):  # the trainer has closed its end
        return None


def _outlast_stop_signals() -> None:
    """A scheduler signals every process, but the trainer needs its envs until it has saved."""
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    for number in stops:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, programs don't inherit this
    os.register_at_fork(after_in_child=lambda: [signal.signal(n, signal.SIG_DFL) for n in stops])


def _end_with_trainer(trainer: int) -> None:
    while os.getppid() == trainer:
        time.sleep(0.5)
    time.sleep(2)  # for the envs to close, if they aren't stuck
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    descriptor, trainer = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    _outlast_stop_signals()
    threading.Thread(target=_end_with_trainer, args=[trainer], daemon=True).start()
    try:
        serve(Connection(descriptor))
    finally:
        sys.stdout.flush()
        os.killpg(0, signal.SIGKILL)  # this process leads a group of all that its envs started
