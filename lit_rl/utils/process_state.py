"""Keeping the learner apart from what envs and scripts do to process-wide state.

An env may call `torch.manual_seed` in each reset, or switch gradients off for a model of its own.
"""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch.backends import cudnn

from lit_rl.utils.errors import RunError
from lit_rl.utils.random_state import globals_kept, restore_globals
from lit_rl.utils.transfers import CPU

T = TypeVar("T")
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


class TorchDefaults(NamedTuple):
    dtype: torch.dtype = torch.float32
    device: torch.device = CPU
    gradients: bool = True

    @classmethod
    def present(cls) -> Self:
        return cls(torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled())

    def swap_in(self) -> Self:
        """Make these the defaults, and return the former ones."""
        if (former := self.present()) != self:
            torch.set_default_dtype(self.dtype)
            torch.set_default_device(None if self.device == CPU else self.device)
            torch.set_grad_enabled(self.gradients)
        return former


@contextmanager
def standard_defaults() -> Iterator[None]:
    """New tensors are float32 and on the CPU, and gradients are on."""
    former = TorchDefaults().swap_in()
    try:
        yield
    finally:
        former.swap_in()


@contextmanager
def torch_flags_kept() -> Iterator[None]:
    """Undo what Lightning's `deterministic` and `benchmark` do to the whole process."""

    def determinism() -> tuple[bool, bool]:
        is_on = torch.are_deterministic_algorithms_enabled()
        return is_on, torch.is_deterministic_algorithms_warn_only_enabled()

    before, benchmark = determinism(), torch.backends.cudnn.benchmark
    workspace = os.environ.get(_WORKSPACE)
    try:
        yield
    finally:
        if determinism() != before:  # the call imports Inductor, which takes a second
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])
        torch.backends.cudnn.benchmark = benchmark
        os.environ.pop(_WORKSPACE, None)
        if workspace is not None:
            os.environ[_WORKSPACE] = workspace


class TorchStream:
    """A second state for torch's global generators, of the CPU and of one device."""

    def __init__(self, seed: int, device: torch.device = CPU) -> None:
        self._device = device
        self.states = {"cpu": torch.Generator().manual_seed(seed).get_state()}
        if device.type != "cpu":
            with globals_kept(device):
                torch.manual_seed(seed)
                self.states[device.type] = torch.get_device_module(device).get_rng_state(device)

    def swap(self) -> None:
        """Exchange the state that is held with the one in use."""
        held, self.states = self.states, self.in_use()
        self.use(held)

    def in_use(self) -> dict[str, torch.Tensor]:
        states, device = {"cpu": torch.default_generator.get_state()}, self._device
        if len(self.states) > 1:
            states[device.type] = torch.get_device_module(device).get_rng_state(device)
        return states

    def use(self, states: dict[str, torch.Tensor]) -> None:
        torch.default_generator.set_state(states["cpu"])
        if len(states) > 1:
            device = self._device
            torch.get_device_module(device).set_rng_state(states[device.type], device)

    def swapped_for(self, function: Callable[..., T]) -> Callable[..., T]:
        def swapped(*arguments: Any, **keywords: Any) -> T:
            self.swap()
            try:
                return function(*arguments, **keywords)
            finally:
                self.swap()

        return swapped


class EnvGlobals:
    """Within this context, the global RNGs and torch's defaults are the envs' own.

    The defaults start as the user's script left them. To use the learner's RNG inside the
    context, call a function through `torch_stream.swapped_for`.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        self.is_active = False
        self.torch_stream, self._device = TorchStream(0, device), device
        self._python = random.Random(0).getstate()
        self._numpy: Any = np.random.MT19937(0)
        self._defaults = TorchDefaults.present()

    def __enter__(self) -> None:
        self._swap()
        self.is_active = True
        self._cudnn = cudnn.benchmark, cudnn.deterministic

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.is_active = False
        if (cudnn.benchmark, cudnn.deterministic) != self._cudnn:  # Isaac Lab's seeding sets them
            cudnn.benchmark, cudnn.deterministic = self._cudnn
        self._swap()
        if isinstance(error, SystemExit):  # its status may be 0, as if the run were done
            raise RunError(f"An env called sys.exit({error.code!r})") from error

    def forget_device(self) -> None:
        """From now on, only the CPU's generators are swapped."""
        states, self._device = self.torch_stream.states, CPU
        self.torch_stream = TorchStream(0)
        self.torch_stream.states["cpu"] = states["cpu"]

    def state_dict(self) -> dict[str, Any]:
        """In the form of `global_state`. Call it from outside the context."""
        numpy = self._numpy.state | {"has_gauss": 0, "gauss": 0.0}
        return {"python": self._python, "numpy": numpy, **self.torch_stream.states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self:
            restore_globals(state, self._device)

    def _swap(self) -> None:
        python, self._python = self._python, random.getstate()
        random.setstate(python)
        # Copying NumPy's state would take a hundred times as long.
        numpy, self._numpy = self._numpy, np.random.get_bit_generator()  # type: ignore[attr-defined]
        np.random.set_bit_generator(numpy)  # type: ignore[attr-defined]
        self.torch_stream.swap()
        self._defaults = self._defaults.swap_in()
