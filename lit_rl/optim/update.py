"""Gradient steps on a loss: compiled where that works, eager otherwise."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from tensordict import TensorDictBase
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.envs.spaces.parts import Arrays
from lit_rl.networks.readers import Tensors
from lit_rl.optim import fused_adam
from lit_rl.optim.averaging import GradientAverage, spread_non_finite
from lit_rl.optim.compilation.compiler import CHANGED, Compiler
from lit_rl.optim.compiled_step import CompiledStep
from lit_rl.optim.layout import MAIN, Layout, param_groups
from lit_rl.optim.polyak import follow
from lit_rl.optim.terms import Terms
from lit_rl.utils import internals
from lit_rl.utils.clock import Clock
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.trees import tree_map

Loss = Callable[[Any], Tensors]
Pairs = Sequence[tuple[Tensor, Tensor]]

_STEP_HOOKS = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_MAX_GRAPHS = 8


class Update:
    """Takes gradient steps in one of three ways. Tests check that they agree.

    - Eager: the loss, then Lightning's backward and optimiser step.
    - Compiled gradient: a graph gives the gradient, and Lightning still averages it and steps.
    - Compiled step: gather, loss, gradient, clipping, Adam and the Polyak update are one graph.
      With several ranks they are two, with one all-reduce between them.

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
        self._targets, self._compiler, self._clock = targets, compiler, clock
        self.group_names = frozenset([MAIN, *groups])
        self.after_each: list[Callable[[], None]] = []  # called after every update
        self._weights = list(module.parameters())
        self._average = GradientAverage(module) if self._trainer.world_size > 1 else None
        self._must_settle_buckets = self._average is not None
        self._layouts: dict[tuple, Layout] = {}
        self._graphs: dict[tuple, CompiledStep | None] = {}
        self._is_plain = _lightning_adds_nothing(module)
        self._may_fuse = True  # until the ranks find that one of them can never fuse
        self._grad_norm = torch.zeros(())
        self._scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        self._was_one_graph = False

    @property
    def is_all_in_graphs(self) -> bool:
        """Whether the latest update was one graph, with no Python loss, hook or collective."""
        is_alone = self._average is None and not self.after_each
        return self._was_one_graph and is_alone and self._compiler.obstacle is None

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
        if not self.after_each:
            return self._steps(loss, samples, minibatches, max_norm, taus, groups)
        rounds = []
        for indices, tau in zip(minibatches.split(1), taus, strict=True):
            rounds.append(self._steps(loss, samples, indices, max_norm, [tau], groups))
            for listener in self.after_each:
                listener()
        return Terms.joined(rounds)

    def _steps(
        self,
        loss: Loss,
        samples: Any,
        minibatches: Tensor,
        max_norm: float | None,
        taus: Sequence[float],
        groups: frozenset[str],
    ) -> Terms:
        layout, graph, inputs = self._prepared(loss, groups, samples, minibatches[0])
        if self._average is not None and self._must_settle_buckets:
            # DDP rebuilds its buckets after its first backward pass, which changes the order of its
            # sums. Trigger that now, so that a resumed run rounds as an uninterrupted one does.
            self._must_settle_buckets = False
            internals.backward_without_hooks(self._trainer, self._average.link())
        if graph is not None and graph.includes_optimizer:
            terms = graph.steps(inputs, minibatches, taus, max_norm)
            internals.count_steps(self._trainer, len(taus))
        else:
            steps = []
            for indices, tau in zip(minibatches, taus, strict=True):
                self._zero_gradients(layout)
                if graph is None:
                    logged, total = _evaluate(loss, samples, indices)
                else:
                    logged, gradients = graph.gradient(inputs, indices)
                    total = _WithGradient.apply(logged["loss"], [*gradients.values()], *gradients)
                self._step(total, layout, max_norm, tau)
                logged = {name: term.detach().float() for name, term in logged.items()}
                steps.append(logged | {"grad_norm": self._grad_norm})
            terms = Terms.stacked(steps)
        self._clock.updates += len(taus)
        return terms

    def count_skipped(self, terms: Arrays) -> None:
        if skipped := len(terms["grad_norm"]) - int(np.isfinite(terms["grad_norm"]).sum()):
            self._clock.updates -= skipped
            self._clock.skipped_updates += skipped
            faulty = [name for name, values in terms.items() if not np.isfinite(values).all()]
            self._clock.non_finite_terms = [name for name in faulty if name != "grad_norm"]

    def _prepared(
        self, loss: Loss, groups: frozenset[str], samples: Any, indices: Tensor
    ) -> tuple[Layout, CompiledStep | None, list[Tensor]]:
        compiler = self._compiler
        if (known := compiler.checked.get((loss, groups))) and not compiler.obstacle:
            layout, graph = known
            if graph.users_values_hold() and (inputs := graph.inputs_for(samples, indices)):
                return layout, graph, inputs
        layout = self._layout(groups)
        graph, inputs = self._graph(loss, layout, samples, indices)
        self._was_one_graph = graph is not None and graph.includes_optimizer
        if self._was_one_graph and compiler.are_modules_unchanged:
            compiler.checked[loss, groups] = layout, graph
        return layout, graph, inputs

    def _layout(self, groups: frozenset[str]) -> Layout:
        """Look up the layout each round, since a callback may have frozen or added a layer."""
        optimizers = self._trainer.optimizers
        held = [group["params"] for group in param_groups(optimizers)]
        trainable = [id(x) for x in chain.from_iterable(held) if x.requires_grad]
        key = groups, *map(id, optimizers), *map(len, held), *trainable
        if key not in self._layouts:
            for name in groups - self.group_names:
                hint = suggestion(name, self.group_names)
                raise InputError(f"There is no parameter group {name}.{hint}")
            self._layouts[key] = Layout(optimizers, self._groups, groups)
            self._weights = list(self._module.parameters())
            self._warn_of_idle_weights(set(trainable))
        if not self._layouts[key].weights:
            raise InputError(f"No optimiser has a trainable weight of {', '.join(sorted(groups))}")
        return self._layouts[key]

    def _warn_of_idle_weights(self, optimized: set[int]) -> None:
        named = self._module.named_parameters()
        if idle := [name for name, x in named if x.requires_grad and id(x) not in optimized]:
            log.warning(
                f"{len(idle)} weights are in no optimiser and won't learn, such as {idle[0]}."
            )

    def _graph(
        self, loss: Loss, layout: Layout, samples: Any, indices: Tensor
    ) -> tuple[CompiledStep | None, list[Tensor]]:
        """The graph for this loss and layout, with its inputs. None stands for the eager path."""
        compiler = self._compiler
        fused = self._may_fuse and compiler.obstacle is None and self._can_fuse(layout)
        graph = self._graphs.get(self._key(loss, layout, fused))
        inputs = self._inputs_for(graph, samples, indices)
        if self._average is not None and self._may_fuse:
            # A fused step's all-reduce does not match DDP's, so all ranks must fuse or none.
            is_able = self._is_plain and not compiler.obstacle
            self._may_fuse, fused = map(all, ranks.gather_numbers(is_able, is_able and fused))
        if (key := self._key(loss, layout, fused)) not in self._graphs:
            if len(self._graphs) >= _MAX_GRAPHS:
                compiler.give_up("the set of trainable weights keeps changing")
                return None, []
            if key[0] is None:
                compiler.give_up("the loss is not a method")
            optimizers = self._trainer.optimizers if fused else []
            parts = self._module, loss, layout, optimizers, self._targets, samples, indices
            self._graphs[key] = compiler.attempt(
                lambda: CompiledStep(*parts, compiler, self._scaler, self._trainer.world_size)
            )
        if self._graphs[key] is not graph:
            graph = self._graphs[key]
            inputs = self._inputs_for(graph, samples, indices)
        return (graph, inputs) if inputs else (None, [])

    def _key(self, loss: Loss, layout: Layout, fused: bool) -> tuple:
        groups = param_groups(self._trainer.optimizers) if fused else []
        return getattr(loss, "__func__", None), layout, *map(fused_adam.decay_of, groups)

    def _inputs_for(
        self, graph: CompiledStep | None, samples: Any, indices: Tensor
    ) -> list[Tensor] | None:
        if graph is None or self._compiler.obstacle:
            return None
        if not graph.is_current():
            self._compiler.give_up(CHANGED)
        elif inputs := graph.inputs_for(samples, indices):
            return inputs
        self._compiler.give_up("its batches vary in shape")
        return None

    def _can_fuse(self, layout: Layout) -> bool:
        """Whether nothing needs to come between the gradient and the optimiser's step."""
        return (
            self._is_plain
            and not internals.ddp_is_customized(self._trainer)
            and len(layout.slots) == len(layout.weights)
            and all(map(fused_adam.can_fuse, self._trainer.optimizers))
            and not any(x._backward_hooks or x._post_accumulate_grad_hooks for x in layout.weights)
        )

    def _zero_gradients(self, layout: Layout) -> None:
        if not self._is_plain:
            for optimizer in layout.optimizers:
                internals.call_hooks(self._trainer, "on_before_zero_grad", optimizer)
        for weight in self._weights:
            weight.grad = None

    def _step(self, total: Tensor, layout: Layout, max_norm: float | None, tau: float) -> None:
        with torch.autocast(self._module.device.type, enabled=False):
            self._module.manual_backward(total + self._average.link() if self._average else total)
        if self._average:
            self._average.average_the_rest(layout.weights)
            self._average.drop_unused(layout.weights, total)
        if len(layout.weights) < len(self._weights):
            stepped = set(layout.weights)
            for weight in self._weights:
                if weight not in stepped:
                    weight.grad = None
        self._grad_norm = torch.full((), torch.nan, device=total.device)
        internals.step_optimizers(
            self._trainer, layout.optimizers, lambda x: self._clip(x, layout, max_norm)
        )
        for optimizer in layout.optimizers:  # a stale flag would skip a step that user code takes
            vars(optimizer).pop("found_inf", None)
        if tau:
            with torch.no_grad():
                for target, source in self._targets:
                    follow(target, source, tau, isinstance(source, torch.nn.Parameter))

    def _clip(self, optimizer: Optimizer, layout: Layout, max_norm: float | None) -> None:
        scaler = self._scaler
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)  # Lightning leaves that to a fused optimiser's own step
        gradients = [[x.grad for x in y if x.grad is not None] for y in layout.clip_groups]
        norms = [torch.nn.utils.get_total_norm(group) for group in gradients]
        self._grad_norm = reduce(torch.hypot, norms)
        if scaler is None and fused_adam.can_skip_on_device(layout.optimizers, self._grad_norm):
            fused_adam.skip_unless_finite(layout.optimizers, self._grad_norm)
            for group, norm in zip(layout.clip_groups, norms, strict=True) if max_norm else ():
                torch.nn.utils.clip_grads_with_norm_(group, max_norm or math.inf, norm)
        elif not self._grad_norm.isfinite():
            # Optimisers ignore a parameter without a gradient, so this skips the step.
            for weight in layout.weights:
                weight.grad = None
        elif max_norm is not None:
            for group, norm in zip(layout.clip_groups, norms, strict=True):
                if norm + 1e-6 > max_norm:  # avoids a pass that would multiply by 1
                    torch.nn.utils.clip_grads_with_norm_(group, max_norm, norm)


def _evaluate(loss: Loss, samples: Any, indices: Tensor) -> tuple[Tensors, Tensor]:
    if isinstance(samples, TensorDictBase):
        terms = loss(samples[indices])
    else:
        terms = loss(tree_map(lambda x: x.index_select(0, indices), samples))
    if not isinstance(terms, dict) or "loss" not in terms:
        raise InputError('`loss` must return a dict of tensors, with one named "loss"')
    return terms, spread_non_finite(terms["loss"])


def _lightning_adds_nothing(module: LightningModule) -> bool:
    """Whether no hook, plugin or strategy acts between a loss and the optimiser's step."""
    trainer: Any = module.trainer
    hooked = any(is_overridden(x, y, Callback) for y in trainer.callbacks for x in _STEP_HOOKS)
    overridden = any(is_overridden(x, module, LightningModule) for x in (*_STEP_HOOKS, "backward"))
    stock = type(trainer.strategy) is SingleDeviceStrategy
    stock |= type(trainer.strategy) is DDPStrategy and module.device.type == "cpu"
    stock &= type(trainer.precision_plugin) in (Precision, MixedPrecision)
    return stock and not hooked and not overridden


class _WithGradient(torch.autograd.Function):
    """A loss whose gradient is given, so that hooks and DDP see an ordinary backward pass."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (scale,) = upstream  # 1, unless a `backward` of the user's scales the loss
        gradients = (
            ctx.gradients if scale.is_cpu and scale == 1 else [x * scale for x in ctx.gradients]
        )
        return None, None, *gradients
