"""A minibatch's gradient, or its whole update, as one compiled graph."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, compress
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lit_rl.compilation.graph import Traced, compile_graph
from lit_rl.compilation.guard import input_fields
from lit_rl.functional.losses import spread_non_finite
from lit_rl.networks.readers import Tensors
from lit_rl.spaces.parts import Arrays
from lit_rl.update import fused_adam
from lit_rl.update.layout import Layout, param_groups


class CompiledStep:
    """Works in place on the module's own tensors and the optimisers' own state.

    Args:
        module: Owns every tensor that the loss reads.
        optimizers: All of them if the graph includes their step, or else none.
        targets: For a Polyak update after that step, each target tensor with its source.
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
        allows_users_code: bool,
    ) -> None:
        self.includes_optimizer = bool(optimizers)
        self._module, self._layout = module, layout
        self._optimizers, self._targets = optimizers, targets
        self._loss = Traced(module, loss)
        self._loss.guard.allows_users_code = allows_users_code
        self._coefficients = [
            (k, name) for k, x in vars(module).items() for name in input_fields(x)
        ]
        self._shapes: dict[str, torch.Size] = {}  # of the loss's terms, learnt while tracing
        self._has_gradient: list[bool] = []  # for each of the layout's weights; likewise
        leaves, self._form = _flattened(samples, indices)
        self._hold()
        trace = self._trace_step if optimizers else self._trace_gradient
        inputs = [self._held[: len(self._tensors)], self._states, leaves, indices.clone()]
        self._graph = compile_graph(trace, [*inputs, self._numbers([0], None)[0].clone()])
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

    def inputs_for(self, samples: Any, indices: Tensor) -> list[Tensor] | None:
        """What `steps` and `gradient` take, or None if the graph was made for other shapes."""
        leaves, form = _flattened(samples, indices)
        return self._held + leaves if form == self._form else None

    def steps(
        self,
        inputs: list[Tensor],
        minibatches: Tensor,
        taus: Sequence[float],
        max_norm: float | None,
    ) -> Arrays:
        numbers = self._numbers(taus, max_norm).unbind()
        rows = zip(minibatches.contiguous().unbind(), numbers, strict=True)
        with torch.no_grad():
            outputs = [self._graph(*inputs, *row)[0] for row in rows]
        logged = torch.stack(outputs).cpu().numpy()
        return self._terms(logged) | {"grad_norm": logged[:, -1]}

    def gradient(self, inputs: list[Tensor], indices: Tensor) -> tuple[Tensors, dict[Any, Tensor]]:
        """The loss's terms, and the gradient of each of the layout's weights that it uses."""
        with torch.no_grad():
            logged, *found = self._graph(*inputs, indices.contiguous(), self._numbers([0], None)[0])
        used = compress(self._layout.weights, self._has_gradient)
        return self._terms(logged), dict(zip(used, found, strict=True))

    def _hold(self) -> None:
        self._tensors = list(self._loss.tensors.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._states = self._present_states()
        self._held = [x.detach() for x in self._tensors] + tree_leaves(self._states)

    def _present_states(self) -> list[list[Tensor]]:
        slots = self._layout.slots if self.includes_optimizer else []
        return [fused_adam.state_of(slot.optimizer, slot.weight) for slot in slots]

    def _numbers(self, taus: Sequence[float], max_norm: float | None) -> Tensor:
        """A row for each step: tau, the clipping norm, the loss's coefficients, Adam's settings."""
        groups = vars(self._module)
        row = [max_norm or math.inf, *(getattr(groups[x], name) for x, name in self._coefficients)]
        row += chain.from_iterable(map(fused_adam.settings_of, param_groups(self._optimizers)))
        return self._held[0].new_tensor([[tau, *row] for tau in taus], dtype=torch.float64)

    def _terms(self, logged: Any) -> dict[str, Any]:
        """The graph gives them end to end, along the last axis."""
        ends = accumulate(shape.numel() for shape in self._shapes.values())
        return {
            name: logged[..., end - shape.numel() : end].reshape((*logged.shape[:-1], *shape))
            for (name, shape), end in zip(self._shapes.items(), ends, strict=True)
        }

    @contextmanager
    def _coefficients_from(self, values: Tensor) -> Iterator[None]:
        """Give the module's settings tensors in place of floats, so that they are not constants."""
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
            terms = self._loss.call(list((traced | weights).values()), minibatch)
            loss = spread_non_finite(terms["loss"])
            gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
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
        traced, groups = (
            dict(zip(self._tensors, tensors, strict=True)),
            param_groups(self._optimizers),
        )
        settings = numbers[2 + len(self._coefficients) :].view(len(groups), -1)
        slots = zip(self._layout.slots, states, self._has_gradient, strict=True)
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
        for target, source in self._targets:
            traced[target].lerp_(traced[source], numbers[0].float())
        return [torch.cat([logged, norm[None]])]


def _gathered(leaf: Tensor, indices: Tensor) -> Tensor:
    """`as_strided` makes Inductor store the rows, which it would gather again for each product."""
    rows = leaf[indices]
    return rows.as_strided(rows.shape, rows.stride()) if rows.ndim > 1 else rows


def _form_of(tensors: list[Tensor]) -> list[Any]:
    return [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]


def _flattened(samples: Any, indices: Tensor) -> tuple[list[Tensor], list[Any]]:
    """The tensors of the samples, and all that a graph takes for granted about them."""
    leaves, layout = tree_flatten(samples)
    form = [layout, *((x.shape, x.dtype) for x in (indices, *leaves))]
    return [leaf.contiguous() for leaf in leaves], form
