"""The device that these tests use: a GPU if there is one, or else the strict stand-in."""

import functools
import os
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module

import torch

from tests.warm import CONTEXT

IS_REAL = torch.cuda.device_count() > 0


def on_the_device(test):
    """Runs a test in a process of its own, since the stand-in changes torch for good."""

    @functools.wraps(test)
    def isolated(**arguments):
        with ProcessPoolExecutor(1, CONTEXT) as pool:
            pool.submit(_run, isolated, os.getcwd(), arguments).result()

    return isolated


def _run(isolated, folder, arguments):
    os.chdir(folder)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device()
    isolated.__wrapped__(**arguments)


def device():
    return torch.device("cuda", 0) if IS_REAL else _stand_in().DEVICE


def trainer_keys():
    if IS_REAL:
        return {"accelerator": "cuda", "devices": 1}
    return {"accelerator": "auto", "strategy": _stand_in().strategy()}


@contextmanager
def traffic():
    """Gives a function that returns the `wait`s and `upload`s so far.

    On CUDA, an upload counts only if it waits, as one from memory that is not pinned does.
    """
    if not IS_REAL:
        yield _stand_in().traffic.copy
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        yield lambda: Counter("wait" for x in caught if "synchronizing CUDA" in str(x.message))
        torch.cuda.set_sync_debug_mode("default")


def _stand_in():
    return import_module("tests.device.strict")
