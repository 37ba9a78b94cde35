"""Starting `train.py` from a process that has done its imports, which outlast most jobs."""

import atexit
import multiprocessing
import os
import runpy
import signal
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["lit_rl.cli.fit", "tests.jobs"])


class WarmProcess:
    """A real process in a group of its own, with the parts of `Popen` that the tests use."""

    def __init__(self, command, environment, folder, log):
        arguments = command[1:], environment, os.path.abspath(folder), os.path.abspath(log)
        self._process = CONTEXT.Process(target=_run, args=arguments)
        self._process.start()
        self.pid, self.returncode, self.kill = self._process.pid, None, self._process.kill

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self):
        self._process.join()
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(argv, environment, folder, log):
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = argv
    try:
        runpy.run_path(argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
