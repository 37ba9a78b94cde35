"""Gradient steps on a loss: compiled where that works, eager otherwise."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from lightning import LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor

from lit_rl.envs.spaces.parts import Arrays
from lit_rl.optim import fused_adam
from lit_rl.optim.compilation.compiler import Compiler
from lit_rl.optim.compiled_step import CompiledStep
from lit_rl.optim.eager_step import EagerStep, Loss, Pairs, Request
from lit_rl.optim.layout import MAIN, Layout, param_groups
from lit_rl.optim.terms import Terms
from lit_rl.utils import internals
from lit_rl.utils.clock import Clock
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks


class Update:
    """Gives each series of updates to a `CompiledStep` if one fits it, and else to the `EagerStep`.

    Args:
        groups: Named groups of weights. Each is clipped separately, and can be stepped alone.
        targets: Each tensor of a target network, paired with its online tensor.
    """

    def __init__(
        self,
        module: LightningModule,
        groups: Mapping[str, Collection[Tensor]],
        targets: Pairs,
        compiler: Compiler,
        clock: Clock,
    ) -> None:
        self._module, self._trainer, self._groups = module, module.trainer, groups
        self._compiler, self._clock = compiler, clock
        self.group_names = frozenset([MAIN, *groups])
        self.after_each: list[Callable[[], None]] = []  # called after every update
        self._eager = EagerStep(module, targets)
        # Whether a user's code may run between two series of one batch, and change the loss.
        self.is_interleaved = self._eager.has_hooks
        self._compiled: dict[tuple, CompiledStep | None] = {}
        self._has_fallen_back = False  # on every rank
        self._layouts: dict[tuple, Layout] = {}
        self._is_plain = _only_steps(module) and not self._eager.has_hooks

    def steps(
        self,
        loss: Loss,
        samples: Any,
        minibatches: Tensor,
        max_norm: float | None,
        taus: Sequence[float],
        groups: frozenset[str],
    ) -> Terms:
        """Take a step on these groups for each row of indices into `samples`, a tree of tensors.

        After each comes a Polyak update of the targets, with that step's entry in `taus`.

        Returns each step's value [steps] of `grad_norm` and of all that the loss reports. A step
        whose loss or gradient is not finite, on any rank, is skipped on all of them. The clock
        counts it as taken until `count_skipped` has seen these values.
        """
        if not (self.after_each or self._eager.has_hooks):
            request = Request(loss, samples, minibatches, self._layout(groups), max_norm, taus)
            return self._take(request)
        # Other code runs between the updates, so the graph is checked for each.
        series = []
        for indices, tau in zip(minibatches.split(1), taus, strict=True):
            request = Request(loss, samples, indices, self._layout(groups), max_norm, [tau])
            series.append(self._take(request))
            for listener in self.after_each:
                listener()
        return Terms.joined(series)

    def count_skipped(self, terms: Arrays) -> None:
        if skipped := len(terms["grad_norm"]) - int(np.isfinite(terms["grad_norm"]).sum()):
            self._clock.updates -= skipped
            self._clock.skipped_updates += skipped
            faulty = [name for name, values in terms.items() if not np.isfinite(values).all()]
            self._clock.non_finite_terms = [name for name in faulty if name != "grad_norm"]

    def _take(self, request: Request) -> Terms:
        step = None if self._has_fallen_back else self._compiled_step(request)
        self._has_fallen_back = step is None
        terms = (step or self._eager).take(request)
        self._clock.updates += len(request.taus)
        return terms

    def _compiled_step(self, request: Request) -> CompiledStep | None:
        """The step that fits the request, or None if there is none on some rank."""
        compiler, layout = self._compiler, request.layout
        # A fused step's all-reduce does not match DDP's, so all ranks must fuse or none.
        fused = all(ranks.gather_numbers(self._can_fuse(layout))[0])
        name = getattr(request.loss, "__qualname__", "")
        groups = param_groups(self._trainer.optimizers) if fused else []
        if (key := (name, layout, *map(fused_adam.decay_of, groups))) not in self._compiled:
            self._compiled[key] = compiler.attempt(
                [name, layout.description],
                lambda: CompiledStep(self._eager, request, fused, compiler),
            )
        step = self._compiled[key]
        batch = None if self.is_interleaved else self._clock.env_steps
        if step and (reason := step.prepare(request, batch)):
            compiler.give_up(reason)
        return None if compiler.ranks_fall_back() else step

    def _can_fuse(self, layout: Layout) -> bool:
        """Whether nothing needs to come between the gradient and the optimiser's step."""
        return (
            self._is_plain
            and not internals.ddp_is_customized(self._trainer)
            and len(layout.slots) == len(layout.weights)
            and all(map(fused_adam.can_fuse, self._trainer.optimizers))
            and not any(x._backward_hooks or x._post_accumulate_grad_hooks for x in layout.weights)
        )

    def _layout(self, groups: frozenset[str]) -> Layout:
        """Look up the layout each time, since a callback may have frozen or added a layer."""
        optimizers = self._trainer.optimizers
        held = [group["params"] for group in param_groups(optimizers)]
        trainable = [id(x) for x in chain.from_iterable(held) if x.requires_grad]
        key = groups, *map(id, optimizers), *map(len, held), *trainable
        if (layout := self._layouts.get(key)) is None:
            for name in groups - self.group_names:
                hint = suggestion(name, self.group_names)
                raise InputError(f"There is no parameter group {name}.{hint}")
            layout = self._layouts[key] = Layout(self._module, optimizers, self._groups, groups)
            self._warn_of_idle_weights(set(trainable))
        if not layout.weights:
            raise InputError(f"No optimiser has a trainable weight of {', '.join(sorted(groups))}")
        return layout

    def _warn_of_idle_weights(self, optimized: set[int]) -> None:
        named = self._module.named_parameters()
        if idle := [name for name, x in named if x.requires_grad and id(x) not in optimized]:
            log.warning(
                f"{len(idle)} weights are in no optimiser and won't learn, such as {idle[0]}."
            )


def _only_steps(module: LightningModule) -> bool:
    """Whether the strategy and the precision plugin do no more than a fused step does."""
    strategy, plugin = type(module.trainer.strategy), type(module.trainer.precision_plugin)
    is_ddp_on_cpus = strategy is DDPStrategy and module.device.type == "cpu"
    is_known = strategy is SingleDeviceStrategy or is_ddp_on_cpus
    return is_known and plugin in (Precision, MixedPrecision)
