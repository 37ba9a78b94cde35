"""Errors of an env on one rank, for which every rank must save and stop."""

from lit_rl.utils.errors import InputError, RunError
from lit_rl.utils.notices import launch_rank
from lit_rl.utils.processes.signals import Stopped

ENV_ERRORS = (Exception, Stopped)


def for_others(failure: BaseException | None) -> BaseException | None:
    """Return the error for the other ranks to raise: picklable, and with the same exit status."""
    if failure is None or isinstance(failure, Stopped):
        return failure and Stopped(failure.number)
    kind = InputError if isinstance(failure, InputError) else RunError
    return kind(f"An env failed on rank {launch_rank()}, whose own output says how.")
