"""A minibatch's gradient, or its whole update, as one compiled graph."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, compress
from operator import is_
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rl.networks.readers import Tensors
from lit_rl.optim import fused_adam
from lit_rl.optim.averaging import spread_non_finite
from lit_rl.optim.compilation.compiler import Compiler
from lit_rl.optim.compilation.cuda_graphs import CudaGraph
from lit_rl.optim.compilation.graph import Traced, compile_graph
from lit_rl.optim.compilation.guard import input_fields
from lit_rl.optim.compilation.varying_sizes import (
    fixed_shape,
    labels_of,
    lengths_agree,
    never_empty,
)
from lit_rl.optim.layout import Layout, param_groups
from lit_rl.optim.polyak import follow
from lit_rl.optim.terms import Terms, split_terms
from lit_rl.utils.transfers import upload
from lit_rl.utils.trees import tree_flatten, tree_leaves, tree_unflatten


class CompiledStep:
    """A compiled update, in place on the module's own tensors and the optimisers' own state.

    Args:
        module: Owns every tensor that the loss reads.
        optimizers: All the optimisers if the graph includes their step, and otherwise empty.
        targets: For a Polyak update after that step, each target tensor with its source.
        scaler: For fp16, the `GradScaler`.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[[Any], Tensors],
        layout: Layout,
        optimizers: Sequence[Optimizer],
        targets: Sequence[tuple[Tensor, Tensor]],
        samples: Any,
        indices: Tensor,
        compiler: Compiler,
        scaler: Any,
        world_size: int,
    ) -> None:
        self.includes_optimizer = bool(optimizers)
        self._module, self._layout = module, layout
        self._optimizers, self._targets = optimizers, targets
        self._loss = Traced(module, loss, forced=compiler.forced)
        self._scaler, self._device = scaler, indices.device
        self._records = compiler.uses_cuda_graphs and self.includes_optimizer
        kind = self._device.type
        self._half = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._latest_numbers: tuple[Any, Any] = None, None
        self._coefficients = [
            (k, name) for k, x in vars(module).items() for name in input_fields(x)
        ]
        self._shapes: dict[str, torch.Size] = {}  # of the loss's terms, learnt while tracing
        self._has_gradient: list[bool] = []  # per weight of the layout, learnt while tracing
        self._labels = labels_of(samples, compiler.padded)
        leaves, self._form = self._flattened(samples, indices)
        if self._form is None:
            raise RuntimeError("the arrays of a set or graph differ in length")
        varying = {x: label for x, label in zip(leaves, self._labels, strict=True) if label}
        self._hold()
        self._world_size = world_size
        self._finish: Any = None  # with several ranks, the graph that follows the all-reduce
        trace = self._trace_step if world_size == 1 else self._trace_flat_gradient
        trace = trace if optimizers else self._trace_gradient
        inputs = [self._held[: len(self._tensors)], self._states, leaves, indices.clone()]
        numbers = self._numbers([0], None)[0].clone()
        with self._without_autocast():
            self._graph = compile_graph(trace, [*inputs, numbers], varying)
            if optimizers and world_size > 1:
                flat = torch.cat([x.detach().flatten() for x in self._used_weights()])
                logged = torch.zeros(sum(x.numel() for x in self._shapes.values()))
                parts = [*inputs[:2], logged, flat, numbers]
                self._finish = compile_graph(self._trace_averaged_step, parts)
            self._record([indices, numbers, *leaves])
        self._loss.guard.arm()

    def is_current(self) -> bool:
        """Whether the graph still does what the eager path would."""
        if not self._loss.guard.holds():
            return False
        addresses = list(map(Tensor.data_ptr, self._tensors))
        states = list(chain.from_iterable(self._present_states()))
        if addresses == self._addresses and all(map(is_, states, self._held[len(addresses) :])):
            return True
        before = _form_of(self._held)
        self._hold()  # a weight's data or the optimiser's state was replaced
        return _form_of(self._held) == before

    def users_values_hold(self) -> bool:
        return self._loss.guard.users_values_hold()

    def inputs_for(self, samples: Any, indices: Tensor) -> list[Tensor] | None:
        """Return the inputs for `steps` and `gradient`, or None if the graph needs other shapes."""
        leaves, form = self._flattened(samples, indices)
        return self._held + leaves if form == self._form else None

    def steps(
        self,
        inputs: list[Tensor],
        minibatches: Tensor,
        taus: Sequence[float],
        max_norm: float | None,
    ) -> Terms:
        numbers = self._numbers(taus, max_norm)
        rows = zip(minibatches.contiguous().unbind(), numbers, strict=True)
        with torch.no_grad(), self._without_autocast():
            if self._records:
                first = [minibatches[0], numbers[0], *inputs[len(self._held) :]]
                recorded = self._recorded or self._record(first)
                recorded.load(first)
                outputs = [recorded(*row)[0] for row in rows]
            elif self._finish:
                outputs = [self._distributed_step(inputs, *row) for row in rows]
            else:
                outputs = [self._graph(*inputs, *row)[0] for row in rows]
        return Terms(torch.stack(outputs), self._shapes | {"grad_norm": torch.Size()})

    def gradient(self, inputs: list[Tensor], indices: Tensor) -> tuple[Tensors, dict[Any, Tensor]]:
        """The loss's terms, and the gradient of each of the layout's weights that it uses."""
        with torch.no_grad(), self._without_autocast():
            logged, *found = self._graph(*inputs, indices.contiguous(), self._numbers([0], None)[0])
        return split_terms(logged, self._shapes), dict(
            zip(self._used_weights(), found, strict=True)
        )

    def _distributed_step(self, inputs: list[Tensor], indices: Tensor, numbers: Tensor) -> Tensor:
        logged, flat = self._graph(*inputs, indices, numbers)
        dist.all_reduce(flat)
        return self._finish(*self._held, logged, flat, numbers)[0]

    def _used_weights(self) -> list[Tensor]:
        return list(compress(self._layout.weights, self._has_gradient))

    def _flattened(self, samples: Any, indices: Tensor) -> tuple[list[Tensor], Any]:
        """Return the samples' tensors, and the structure, shapes and dtypes the graph assumes."""
        leaves, layout = tree_flatten(samples)
        shapes = map(fixed_shape, leaves, self._labels)
        form = [layout, indices.shape, *shapes, *(x.dtype for x in (indices, *leaves))]
        if any(self._labels) and len(leaves) == len(self._labels):
            pairs = zip(leaves, self._labels, strict=True)
            leaves = [never_empty(x) if label else x for x, label in pairs]
            if not lengths_agree(leaves, self._labels):
                return leaves, None
        return [leaf.contiguous() for leaf in leaves], form

    def _hold(self) -> None:
        self._tensors = list(self._loss.tensors.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._states = self._present_states()
        self._held = [x.detach() for x in self._tensors] + tree_leaves(self._states)
        self._recorded: Any = None  # a CUDA graph would still use the old addresses

    def _record(self, changing: list[Tensor]) -> Any:
        """Capture a CUDA graph. `changing` holds the indices, the scalars, and then the samples."""
        if self._records:
            held = self._held
            self._recorded = CudaGraph(
                lambda *x: self._graph(*held, *x[2:], *x[:2]), changing, held
            )
        return self._recorded

    def _without_autocast(self) -> AbstractContextManager:
        """Disable autocast, because the graph already contains all its casts."""
        return torch.autocast(self._device.type, enabled=False) if self._half else nullcontext()

    def _present_states(self) -> list[list[Tensor]]:
        slots = self._layout.slots if self.includes_optimizer else []
        states = [fused_adam.state_of(slot.optimizer, slot.weight) for slot in slots]
        return (
            [*states, fused_adam.scale_state(self._scaler, self._device)]
            if self._scaler
            else states
        )

    def _numbers(self, taus: Sequence[float], max_norm: float | None) -> Sequence[Tensor]:
        """A row for each step: tau, the clipping norm, the loss's coefficients, Adam's settings."""
        groups = vars(self._module)
        row = [max_norm or math.inf, *(getattr(groups[x], name) for x, name in self._coefficients)]
        row += chain.from_iterable(map(fused_adam.settings_of, param_groups(self._optimizers)))
        rows = [[tau, *row] for tau in taus]
        if rows != self._latest_numbers[0]:  # on a GPU, this usually saves a transfer
            table = upload(torch.from_numpy(np.array(rows, np.float64)), self._device)
            self._latest_numbers = rows, table.unbind()
        return self._latest_numbers[1]

    @contextmanager
    def _coefficients_from(self, values: Tensor) -> Iterator[None]:
        """Replace the loss's coefficients with tensors, so the trace does not bake them in."""
        attributes = vars(self._module)
        before = {owner: attributes[owner] for owner, _ in self._coefficients}
        attributes.update({owner: copy.copy(settings) for owner, settings in before.items()})
        for place, (owner, name) in enumerate(self._coefficients):
            vars(attributes[owner])[name] = values[place].float()
        try:
            yield
        finally:
            attributes.update(before)

    def _trace_gradient(
        self,
        tensors: list[Tensor],
        states: list[list[Tensor]],
        leaves: list[Tensor],
        indices: Tensor,
        numbers: Tensor,
    ) -> list[Tensor]:
        minibatch = tree_unflatten([_gathered(leaf, indices) for leaf in leaves], self._form[0])
        traced = dict(zip(self._tensors, tensors, strict=True))
        weights = {x: traced[x].detach().requires_grad_() for x in self._layout.weights}
        with torch.enable_grad(), self._coefficients_from(numbers[2:]):
            with torch.autocast(
                self._device.type, self._half, bool(self._half), cache_enabled=False
            ):
                terms = self._loss.call(list((traced | weights).values()), minibatch)
            loss = spread_non_finite(terms["loss"])
            loss = loss * states[-1][0] if self._scaler else loss
            gradients: Any = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        if self._scaler:
            gradients = [None if x is None else x / states[-1][0] for x in gradients]
        self._shapes = {name: term.shape for name, term in terms.items()}
        self._has_gradient = [gradient is not None for gradient in gradients]
        logged = torch.cat([term.detach().float().flatten() for term in terms.values()])
        return [logged, *(gradient for gradient in gradients if gradient is not None)]

    def _trace_step(
        self,
        tensors: list[Tensor],
        states: list[list[Tensor]],
        leaves: list[Tensor],
        indices: Tensor,
        numbers: Tensor,
    ) -> list[Tensor]:
        logged, *gradients = self._trace_gradient(tensors, states, leaves, indices, numbers)
        return self._trace_optimizer(tensors, states, logged, gradients, numbers)

    def _trace_flat_gradient(self, *inputs: Any) -> list[Tensor]:
        logged, *gradients = self._trace_gradient(*inputs)
        return [logged, torch.cat([x.flatten() for x in gradients]) / self._world_size]

    def _trace_averaged_step(
        self,
        tensors: list[Tensor],
        states: list[list[Tensor]],
        logged: Tensor,
        flat: Tensor,
        numbers: Tensor,
    ) -> list[Tensor]:
        used = self._used_weights()
        parts = zip(flat.split([x.numel() for x in used]), used, strict=True)
        gradients = [part.view(x.shape).to(x.dtype) for part, x in parts]
        return self._trace_optimizer(tensors, states, logged, gradients, numbers)

    def _trace_optimizer(
        self,
        tensors: list[Tensor],
        states: list[list[Tensor]],
        logged: Tensor,
        gradients: list[Tensor],
        numbers: Tensor,
    ) -> list[Tensor]:
        traced = dict(zip(self._tensors, tensors, strict=True))
        groups = param_groups(self._optimizers)
        settings = numbers[2 + len(self._coefficients) :].view(len(groups), -1)
        slots = zip(
            self._layout.slots, states[: len(self._layout.slots)], self._has_gradient, strict=True
        )
        stepped = [(slot, state) for slot, state, has_gradient in slots if has_gradient]
        weights = [
            fused_adam.AdamWeight(
                traced[slot.weight],
                gradient,
                state,
                slot.clip_group,
                slot.group,
                fused_adam.decay_of(groups[slot.group]),
            )
            for (slot, state), gradient in zip(stepped, gradients, strict=True)
        ]
        norm = fused_adam.clip_and_step(weights, settings, max_norm=numbers[1])
        if self._scaler:
            fused_adam.update_scale(self._scaler, states[-1], norm)
        for target, source in self._targets:
            is_weight = isinstance(source, nn.Parameter)
            follow(traced[target], traced[source], numbers[0].float(), is_weight)
        return [torch.cat([logged, norm[None]])]


def _gathered(leaf: Tensor, indices: Tensor) -> Tensor:
    """Gather rows. `as_strided` makes Inductor store them, instead of regathering per matmul."""
    rows = leaf[indices]
    return rows.as_strided(rows.shape, rows.stride()) if rows.ndim > 1 else rows


def _form_of(tensors: list[Tensor]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]
