"""A whole minibatch step as one compiled graph."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lit_rl.algorithms.compiler import Method, compile_graph
from lit_rl.networks.readers import Tensors

if TYPE_CHECKING:
    from lit_rl.algorithms.base import Algorithm


def spread_non_finite(loss: Tensor) -> Tensor:
    """The same loss, but with a NaN gradient if it is not finite.

    DDP's average then carries the fault to every rank, and all of them skip the step.
    """
    return loss * torch.where(loss.detach().isfinite(), 1.0, torch.nan)


class CompiledStep:
    """Works in place on the algorithm's own weights and Adam's own state."""

    def __init__(
        self, algorithm: "Algorithm", samples: Any, indices: Tensor, includes_optimizer: bool
    ) -> None:
        self.includes_optimizer = includes_optimizer
        self._loss = Method(algorithm, "loss")
        self._weights = {n: p for n, p in self._loss.named_parameters() if p.requires_grad}
        self._frozen = {n: p for n, p in self._loss.named_parameters() if not p.requires_grad}
        groups = algorithm.weight_groups()
        place = {weight: index for index, group in enumerate(groups) for weight in group.weights}
        self._group_of = [place[weight] for weight in self._weights.values()]
        self._max_grad_norm = algorithm.optimizer.max_grad_norm
        self._adam = algorithm.trainer.optimizers[0]
        self._layout = tree_flatten(samples)[1]
        self._shapes: dict[str, torch.Size] = {}  # of the loss's terms, learnt while tracing
        weights, frozen = ([x.detach() for x in y.values()] for y in (self._weights, self._frozen))
        held: list[Any] = [weights, frozen]
        if includes_optimizer:
            held.append([self._adam_state(weight) for weight in self._weights.values()])
        self._held = tree_leaves(held)  # these change only in place
        trace = self._trace_step if includes_optimizer else self._trace_gradient
        rates = [self._rates()] if includes_optimizer else []
        self._graph = compile_graph(trace, [*held, *rates, _leaves(samples), indices.clone()])

    def fits(self, samples: Any) -> bool:
        return tree_flatten(samples)[1] == self._layout

    def steps(self, samples: Any, minibatches: Tensor) -> Tensors:
        inputs = [*self._held, self._rates(), *_leaves(samples)]
        with torch.no_grad():
            logged = torch.stack([self._graph(*inputs, indices)[0] for indices in minibatches])
        return self._terms(logged[:, :-1]) | {"grad_norm": logged[:, -1]}

    def gradient(self, samples: Any, indices: Tensor) -> tuple[Tensors, list[Tensor]]:
        with torch.no_grad():
            logged, *gradients = self._graph(*self._held, *_leaves(samples), indices)
        return self._terms(logged), gradients

    def _terms(self, logged: Tensor) -> Tensors:
        """The graph gives them end to end, along the last axis."""
        columns = logged.split([shape.numel() for shape in self._shapes.values()], -1)
        return {
            name: column.view(logged.shape[:-1] + shape)
            for (name, shape), column in zip(self._shapes.items(), columns, strict=True)
        }

    def _rates(self) -> Tensor:
        return self._held[0].new_tensor([group["lr"] for group in self._adam.param_groups])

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
        minibatch = tree_unflatten([leaf[indices] for leaf in leaves], self._layout)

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
        rates: Tensor,
        leaves: list[Tensor],
        indices: Tensor,
    ) -> list[Tensor]:
        logged, *gradients = self._trace_gradient(weights, frozen, leaves, indices)
        squares: list[list[Tensor]] = [[] for _ in rates]
        for group, gradient in zip(self._group_of, gradients, strict=True):
            squares[group].append(gradient.square().sum())
        sums = torch.stack([torch.stack(group).sum() for group in squares])
        norm, limit = sums.sum().sqrt(), self._max_grad_norm
        finite, scales = norm.isfinite(), ((limit or math.inf) / (sums.sqrt() + 1e-6)).clamp(max=1)
        (beta1, beta2), eps = (self._adam.param_groups[0][key] for key in ("betas", "eps"))
        count = states[0][0].double() + 1
        # Stacked so that Inductor computes them once, and not again for each weight.
        first_bias, second_bias = torch.stack([1 - beta1**count, (1 - beta2**count).sqrt()]).float()
        for weight, gradient, group, (step, first, second) in zip(
            weights, gradients, self._group_of, states, strict=True
        ):
            clipped, lr = gradient * scales[group], rates[group]
            new_first = first.lerp(clipped, 1 - beta1)
            new_second = beta2 * second + (1 - beta2) * clipped.square()
            change = lr / first_bias * new_first / (new_second.sqrt() / second_bias + eps)
            for old, new in ((weight, weight - change), (first, new_first), (second, new_second)):
                old.copy_(torch.where(finite, new, old))
            step.add_(finite)
        return [torch.cat([logged, norm[None]])]


def _leaves(samples: Any) -> list[Tensor]:
    return [leaf.contiguous() for leaf in tree_leaves(samples)]
