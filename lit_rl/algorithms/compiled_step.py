"""A whole minibatch step as one compiled graph."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lit_rl.compilation.graph import Method, compile_graph
from lit_rl.functional.losses import spread_non_finite
from lit_rl.networks.readers import Tensors
from lit_rl.spaces.parts import Arrays

if TYPE_CHECKING:
    from lit_rl.algorithms.base import Algorithm


class CompiledStep:
    """Works in place on the algorithm's own weights and Adam's own state."""

    def __init__(
        self, algorithm: "Algorithm", samples: Any, indices: Tensor, includes_optimizer: bool
    ) -> None:
        self.includes_optimizer, self._algorithm = includes_optimizer, algorithm
        self._loss, self._adam = Method(algorithm, "loss"), algorithm.trainer.optimizers[0]
        self._weights = {n: p for n, p in self._loss.named_parameters() if p.requires_grad}
        self._frozen = {n: p for n, p in self._loss.named_parameters() if not p.requires_grad}
        self._constants = self._present_constants()
        leaves, self._form = _flattened(samples, indices)
        self._shapes: dict[str, torch.Size] = {}  # of the loss's terms, learnt while tracing
        weights, frozen = ([x.detach() for x in y.values()] for y in (self._weights, self._frozen))
        held: list[Any] = [weights, frozen]
        if includes_optimizer:
            held.append([self._adam_state(weight) for weight in self._weights.values()])
        self._held = tree_leaves(held)  # these change only in place
        trace = self._trace_step if includes_optimizer else self._trace_gradient
        rates = [self._rates([0])[0].clone()] if includes_optimizer else []
        self._graph = compile_graph(trace, [*held, leaves, indices.clone(), *rates])

    @property
    def is_outdated(self) -> bool:
        return self._present_constants() != self._constants

    def inputs_for(self, samples: Any, indices: Tensor) -> list[Tensor] | None:
        """What `steps` and `gradient` take, or None if the graph was made for other shapes."""
        leaves, form = _flattened(samples, indices)
        return self._held + leaves if form == self._form else None

    def steps(self, inputs: list[Tensor], minibatches: Tensor, taus: Sequence[float]) -> Arrays:
        rows = zip(minibatches.contiguous().unbind(), self._rates(taus).unbind(), strict=True)
        with torch.no_grad():
            outputs = [self._graph(*inputs, indices, rates)[0] for indices, rates in rows]
        logged = torch.stack(outputs).cpu().numpy()
        return self._terms(logged) | {"grad_norm": logged[:, -1]}

    def gradient(self, inputs: list[Tensor], indices: Tensor) -> tuple[Tensors, list[Tensor]]:
        with torch.no_grad():
            logged, *gradients = self._graph(*inputs, indices.contiguous())
        return self._terms(logged), gradients

    def _terms(self, logged: Any) -> dict[str, Any]:
        """The graph gives them end to end, along the last axis."""
        ends = accumulate(shape.numel() for shape in self._shapes.values())
        return {
            name: logged[..., end - shape.numel() : end].reshape((*logged.shape[:-1], *shape))
            for (name, shape), end in zip(self._shapes.items(), ends, strict=True)
        }

    def _present_constants(self) -> list[Any]:
        """The settings whose values a graph holds."""
        algorithm = self._algorithm
        adam = [(group.get("betas"), group.get("eps")) for group in self._adam.param_groups]
        return [getattr(algorithm, "objective", None), algorithm.optimizer.max_grad_norm, adam]

    def _rates(self, taus: Sequence[float]) -> Tensor:
        """For each step, every group's learning rate and then the target's."""
        rates = [group["lr"] for group in self._adam.param_groups]
        return self._held[0].new_tensor([[*rates, tau] for tau in taus])

    def _adam_state(self, weight: Tensor) -> list[Tensor]:
        state = self._adam.state[weight]
        if not state:
            state["step"] = weight.new_zeros(())
            state["exp_avg"], state["exp_avg_sq"] = (
                torch.zeros_like(weight),
                torch.zeros_like(weight),
            )
        return [state["step"], state["exp_avg"], state["exp_avg_sq"]]

    def _trace_gradient(
        self, weights: list[Tensor], frozen: list[Tensor], leaves: list[Tensor], indices: Tensor
    ) -> list[Tensor]:
        minibatch = tree_unflatten([leaf[indices] for leaf in leaves], self._form[0])

        def loss(weights: list[Tensor]) -> tuple[Tensor, Tensors]:
            named = dict(zip([*self._weights, *self._frozen], [*weights, *frozen], strict=True))
            terms = torch.func.functional_call(self._loss, named, (minibatch,))
            return spread_non_finite(terms["loss"]), terms

        gradients, terms = torch.func.grad(loss, has_aux=True)(weights)
        self._shapes = {name: term.shape for name, term in terms.items()}
        return [torch.cat([term.flatten() for term in terms.values()]), *gradients]

    def _trace_step(
        self,
        weights: list[Tensor],
        frozen: list[Tensor],
        states: list[list[Tensor]],
        leaves: list[Tensor],
        indices: Tensor,
        rates: Tensor,
    ) -> list[Tensor]:
        logged, *gradients = self._trace_gradient(weights, frozen, leaves, indices)
        groups = self._algorithm.weight_groups()
        group_of = {x: index for index, group in enumerate(groups) for x in group.weights}
        gradient_of = dict(zip(self._weights.values(), gradients, strict=True))
        squares = torch.stack(
            [torch.stack([gradient_of[x].square().sum() for x in y.weights]).sum() for y in groups]
        )
        norm, limit = squares.sum().sqrt(), self._algorithm.optimizer.max_grad_norm or math.inf
        finite, scales = norm.isfinite(), (limit / (squares.sqrt() + 1e-6)).clamp(max=1)

        (beta1, beta2), eps = (self._adam.param_groups[0][key] for key in ("betas", "eps"))
        count = states[0][0].double() + 1
        # Stacked so that Inductor computes them once, and not again for each weight.
        first_bias, second_bias = torch.stack([1 - beta1**count, (1 - beta2**count).sqrt()]).float()
        targets = self._algorithm.target_weights()
        traced = dict(zip(self._frozen.values(), frozen, strict=True))
        for real, weight, (step, first, second) in zip(gradient_of, weights, states, strict=True):
            clipped, lr = gradient_of[real] * scales[group_of[real]], rates[group_of[real]]
            new_first = first.lerp(clipped, 1 - beta1)
            new_second = beta2 * second + (1 - beta2) * clipped.square()
            change = lr / first_bias * new_first / (new_second.sqrt() / second_bias + eps)
            for old, new in ((weight, weight - change), (first, new_first), (second, new_second)):
                old.copy_(torch.where(finite, new, old))
            step.add_(finite)
            if real in targets:
                traced[targets[real]].lerp_(weight, rates[-1])
        return [torch.cat([logged, norm[None]])]


def _flattened(samples: Any, indices: Tensor) -> tuple[list[Tensor], list[Any]]:
    """The tensors of the samples, and all that a graph takes for granted about them."""
    leaves, layout = tree_flatten(samples)
    form = [layout, *((x.shape, x.dtype) for x in (indices, *leaves))]
    return [leaf.contiguous() for leaf in leaves], form
