"""The program of a worker process: it holds some envs and answers calls to them."""

import os
import pickle
import random
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
import psutil

from lit_rl.envs.batch import CannotRestore
from lit_rl.envs.in_process import InProcessEnvs
from lit_rl.envs.recipe import EnvRecipe, NotGymnasium
from lit_rl.errors import InputError, RunError
from lit_rl.seeding import Stream, spawn_seed
from lit_rl.spaces.parts import Arrays

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class _Envs(InProcessEnvs):
    """Also looks after this process's global generators, on which some envs draw."""

    def __init__(self, recipe: EnvRecipe, rows: slice, seed: int) -> None:
        _seed_globals(spawn_seed(seed, Stream.CONSTRUCTION, rows.start))
        super().__init__(recipe, rows.stop - rows.start, rows.start)

    def spaces(self) -> tuple[Any, Any, int]:
        return self.observation_space, self.action_space, self.stacked_frames

    def reset(self, seeds: Sequence[int]) -> Arrays:
        _seed_globals(spawn_seed(seeds[0], Stream.RANK))
        return super().reset(seeds)

    def state(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state().numpy()
        return super().state() | state

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.tensor(state["torch"]))


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # only if the env has loaded it
        torch.manual_seed(seed)


def serve(connection: Connection) -> None:
    """The first message makes the envs. Each reply is a result and an error, one of them None."""
    envs = None
    while (message := _receive(connection)) is not None:
        try:
            method, arguments = pickle.loads(message)
            if envs is None:
                envs = _Envs(*arguments)
                connection.send_bytes(cloudpickle.dumps((envs.spaces(), None)))
            else:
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
    for number in _STOPS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, programs don't inherit this
    os.register_at_fork(after_in_child=lambda: [signal.signal(n, signal.SIG_DFL) for n in _STOPS])


def _end_with_trainer(trainer: int) -> None:
    """In a process of its own: an env that is stuck in C code would block a thread."""
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(trainer)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(2)  # for the envs to close, if they aren't stuck
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    descriptor, trainer = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    if os.fork() == 0:
        os.close(descriptor)
        _end_with_trainer(trainer)
    _outlast_stop_signals()
    try:
        serve(Connection(descriptor))
    finally:
        sys.stdout.flush()
        os.killpg(0, signal.SIGKILL)  # this process leads a group of all that its envs started
