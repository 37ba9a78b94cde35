"""Starting our programs from a process that has done its imports, which outlast most jobs."""

import atexit
import gc
import importlib
import inspect
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import traceback
import weakref
from multiprocessing.connection import Connection
from types import SimpleNamespace

import numpy as np
import torch
from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

from lit_rl.utils.processes import helper, launcher

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "lit_rl.experiments.runner",
        "lit_rl.experiments.search.setup",
        "torch.distributed.run",
        "tests.jobs",
    ]
)


class WarmProcess:
    """A real process in a group of its own, with the parts of `Popen` that the tests use."""

    def __init__(self, command, environment, folder, log=None, connection=None, ranks=1):
        place = os.path.abspath(folder), log and os.path.abspath(log)
        arguments = command, dict(environment), *place, connection, ranks
        self._process = CONTEXT.Process(target=_start, args=arguments)
        self._process.start()
        self.pid, self.returncode, self.kill = self._process.pid, None, self._process.kill

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def warm_worker(command, env, pass_fds, **_):
    with Connection(os.dup(*pass_fds)) as connection:
        return WarmProcess(command, env, ".", connection=connection)


def for_runs(popen=warm_worker):
    """A stand-in for the helpers' `subprocess`, which starts those that train in this way."""

    def start(command, **options):
        return (popen if command[-1] == "1" else subprocess.Popen)(command, **options)

    return _with_popen(start)


class _SpareRank(subprocess.Popen):
    """A child that is forked before the job starts, and runs the command that Lightning gives."""

    def __init__(self):
        reader, self._commands = CONTEXT.Pipe(duplex=False)
        if (pid := os.fork()) == 0:
            self._commands.close()
            _run_and_exit(reader.recv)
        self._forked = pid

    def launch(self, command, env, cwd):
        self._commands.send((command, env))
        super().__init__(command)
        return self

    def _execute_child(self, *_):
        self.pid, self._child_created = self._forked, True


class _Forked(subprocess.Popen):
    """A real child of torchrun, a search or a sweep, forked so that it skips its imports."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        sys.stdout.flush()
        if pid := os.fork():
            self.pid, self._child_created = pid, True
            self._close_pipe_fds(*(given[name] for name in pipes))
            return
        if given["start_new_session"]:
            os.setsid()
        for stream, name in enumerate(("p2cread", "c2pwrite", "errwrite")):
            if given[name] != -1:
                os.dup2(given[name], stream)
        for descriptor in set(range(3, 4096)) - set(given["pass_fds"]):
            os.closerange(descriptor, descriptor + 1)
        atexit._clear()
        for name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _run_and_exit(lambda: ([x for x in given["args"] if x != "-u"], dict(given["env"])))


def _run_and_exit(receive):
    status = 0
    np.random.seed()  # as a new process would
    torch.seed()
    try:
        _run(*receive())
    except SystemExit as stop:
        status = stop.code or 0
    except EOFError:  # the job was refused before it started its ranks
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)


def _start(command, environment, folder, log, connection, ranks):
    gc.freeze()
    for inherited in list(weakref.finalize._registry):  # torch's would unregister each operator
        inherited.atexit = False
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    os.chdir(folder)
    for stream in (1, 2) if log else ():
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if connection:
        command[3] = str(os.dup(connection.fileno()))
        connection.close()
    if spares := [_SpareRank() for _ in range(ranks - 1)]:
        launching = sys.modules["lightning.pytorch.strategies.launchers.subprocess_script"]
        launching.subprocess = _with_popen(lambda *x, **y: spares.pop().launch(*x, **y))
    subprocess_handler.Popen = _Forked
    helper.subprocess = for_runs(_Forked)
    _run(command, environment)


def _run(command, environment):
    os.environ.clear()
    os.environ.update(environment)
    importlib.reload(launcher)  # it reads them on import
    for name in ("lit_rl.trainer.devices", "lit_rl.trainer.slurm"):
        sys.modules[name].UNDER_TORCHRUN = launcher.UNDER_TORCHRUN
    try:
        if command[1] == "-m":
            sys.argv = command[2:]
            sys.modules.pop(command[2], None)  # or runpy warns that it is imported already
            runpy.run_module(command[2], run_name="__main__", alter_sys=True)
        else:
            sys.argv = command[1:]
            runpy.run_path(command[1], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def _with_popen(popen):
    """A stand-in for the module `subprocess`, for one importer."""
    return SimpleNamespace(**vars(subprocess) | {"Popen": popen})
