"""Collectives between ranks. Every rank must make the same calls. With one rank they are free."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lit_rl.utils.errors import InputError, RunError

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Return every rank's value, in rank order, so that all ranks compute identical results."""
    if _alone():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_tensor(tensor: Tensor) -> list[Tensor]:
    """Like `gather`, without pickling. Shapes must match. Results are on the input's device."""
    if _alone():
        return [tensor]
    sent = tensor.cuda() if dist.get_backend() == "nccl" else tensor.cpu()
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(received, sent.contiguous())
    return list(torch.stack(received).to(tensor.device))


def gather_numbers(*numbers: float) -> list[list[float]]:
    """For each number, every rank's value of it."""
    if _alone():
        return [[number] for number in numbers]
    mine = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return torch.stack(gather_tensor(mine), dim=1).tolist()


class Polls:
    """Questions that all ranks must answer after each batch, such as whether to stop.

    Between logged rows, the answers are gathered with the batch's status, which saves a collective.
    """

    def __init__(self) -> None:
        self.questions: dict[Any, Callable[[], float]] = {}
        self._answers: dict[Any, list[float]] = {}

    def gather_with(self, *numbers: float) -> list[list[float]]:
        """Like `gather_numbers`, but also gather the answer to each question."""
        if _alone():
            return gather_numbers(*numbers)
        found = gather_numbers(*numbers, *(ask() for ask in self.questions.values()))
        self._answers = dict(zip(self.questions, found[len(numbers) :], strict=True))
        return found[: len(numbers)]

    def answers(self, name: Any, now: bool) -> list[float]:
        """Return every rank's answer, either fresh or from the latest `gather_with`."""
        if now or _alone():
            return gather_numbers(self.questions[name]())[0]
        return self._answers[name]


def first_of(value: T | None) -> T | None:
    """The value of the lowest rank that has one."""
    return next(filter(None, gather(value)), None)


def on_first(function: Callable[[], T]) -> T:
    """Call the function on the first rank alone. Every rank gets its result, or its error."""
    if _alone():
        return function()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = function()
        except (InputError, RunError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def is_lost_peer(error: BaseException) -> bool:
    """Whether a collective failed because another rank has died. Only the message tells."""
    if isinstance(error, dist.DistError) and "NCCL" in str(error).upper():
        return any(x in str(error) for x in ("ncclRemoteError", "remote process exited", "aborted"))
    signs = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
    in_gloo = isinstance(error, RuntimeError) and "gloo" in str(error)
    return in_gloo and any(sign in str(error) for sign in signs)


def disband() -> None:
    """Destroy the process group at exit, since a gloo thread that outlives Python aborts it."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
        gc.collect()  # DDP's wrapper holds the group, and is itself in a reference cycle


def _alone() -> bool:
    return world_size() == 1


def average(values: dict[str, float]) -> dict[str, float]:
    """Each value's mean over the ranks that have it."""
    by_name: dict[str, list[float]] = {}
    for rank in gather(values):
        for name, value in rank.items():
            by_name.setdefault(name, []).append(value)
    return {name: sum(each) / len(each) for name, each in by_name.items()}


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
