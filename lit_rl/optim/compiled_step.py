"""A whole update as one compiled graph: gather, loss, gradient, clipping, Adam and Polyak."""

import copy
import dataclasses
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_rl.networks.readers import Tensors
from lit_rl.optim import fused_adam, native_adam
from lit_rl.optim.averaging import spread_non_finite
from lit_rl.optim.compilation.compiler import CHANGED, Compiler
from lit_rl.optim.compilation.cuda_graphs import CudaGraph
from lit_rl.optim.compilation.graph import compile_graph
from lit_rl.optim.compilation.program import Program, Series
from lit_rl.optim.compilation.recording import Recording, form_of
from lit_rl.optim.compilation.varying_sizes import (
    fixed_shape,
    labels_of,
    lengths_agree,
    never_empty,
)
from lit_rl.optim.eager_step import EagerStep, Loss, Request, follow
from lit_rl.optim.layout import param_groups
from lit_rl.optim.settings import GRAPH_INPUT
from lit_rl.optim.terms import Terms, split_terms
from lit_rl.utils import internals
from lit_rl.utils.transfers import upload
from lit_rl.utils.trees import tree_flatten, tree_leaves, tree_unflatten


class _State(NamedTuple):
    """The tensors that a graph works on in place."""

    inputs: list[Tensor]  # of the recording
    adam: list[list[Tensor]]  # for each slot of the layout
    scaler: list[Tensor]  # for fp16

    def flat(self) -> list[Tensor]:
        return [*self.inputs, *chain.from_iterable(self.adam), *self.scaler]


class CompiledStep:
    """Takes the updates of requests like the example. Call `prepare` before each `take`.

    On x86 Linux the graph ends at the gradient, and `native_adam` follows it. Elsewhere that is a
    second graph if there are several ranks, since an all-reduce comes between the two.

    Args:
        fused: Whether the graph steps the optimisers. If not, it ends at the gradient, and `eager`
            does the rest, so that hooks, DDP and any optimiser see an ordinary backward pass.
    """

    def __init__(self, eager: EagerStep, example: Request, fused: bool, compiler: Compiler) -> None:
        self._eager, self._layout, self._fused = eager, example.layout, fused
        module, indices = eager.module, example.minibatches[0]
        self._trainer, self._scaler, self._device = module.trainer, eager.scaler, indices.device
        self._optimizers = self._trainer.optimizers if fused else []
        kind = self._device.type
        self._half = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._coefficients = _Coefficients(module, self._device)
        self._latest_numbers: tuple[Any, Any] = None, None
        self._batch: int | None = None  # at the latest request
        self._shapes: dict[str, torch.Size] = {}  # of the loss's terms, learnt while tracing
        self._has_gradient: list[bool] = []  # per weight of the layout, learnt while tracing
        self._labels = labels_of(example.samples, compiler.padded)
        self._samples, self._sample_form = self._flattened(example)
        if self._sample_form is None:
            raise RuntimeError("the arrays of a set or graph differ in length")
        self._weights = list(dict.fromkeys(chain(module.parameters(), *eager.targets)))
        self._target_weights = [x for x in eager.targets if isinstance(x[1], nn.Parameter)]

        numbers = self._numbers(example)[0].clone()
        with self._coefficients.as_tensors():
            self._recording = Recording(example.loss, [example.minibatch(indices)], self._weights)
            state = self._present_state()
            stepped = chain(self._layout.weights, *state.adam, *self._target_weights)
            self._is_native = fused and not self._scaler and native_adam.suits([*stepped])
            self._is_native &= not compiler.uses_cuda_graphs
            pairs = zip(self._samples, self._labels, strict=True)
            varying = {x: label for x, label in pairs if label}
            with self._without_autocast():
                inputs = [state, self._samples, indices.clone(), numbers]
                self._graph = compile_graph(partial(self._trace, example.loss), inputs, varying)
            self.digest = self._recording.confirm(example.loss, self._sample_form)
        self._state_form = list(map(form_of, state.flat()))
        self._finish, self._recorded = None, None
        with self._without_autocast():
            if fused and self._trainer.world_size > 1 and not self._is_native:
                flat = torch.cat([x.detach().flatten() for x in self._used_weights()])
                terms = torch.zeros(sum(x.numel() for x in self._shapes.values()))
                self._finish = compile_graph(self._trace_finish, [state, terms, flat, numbers])
            elif fused and compiler.uses_cuda_graphs:
                self._recorded = CudaGraph(self._graph, tree_leaves(inputs))

    def prepare(self, request: Request, batch: int | None) -> str | None:
        """Find the graph's inputs. Return why it would not do what the eager step does, or None.

        The loss is replayed once for each value of `batch`, and with None always.
        """
        self._samples, form = self._flattened(request)
        if form != self._sample_form:
            return "its batches vary in shape"
        is_new_batch, self._batch = batch is None or batch != self._batch, batch
        with self._coefficients.as_tensors():
            if not self._recording.matches(request.loss, always_replay=is_new_batch):
                return CHANGED
        self._state = self._present_state()
        return None if list(map(form_of, self._state.flat())) == self._state_form else CHANGED

    def take(self, request: Request) -> Terms:
        state, samples, self._samples = self._state.flat(), self._samples, []
        numbers = self._numbers(request)
        if not self._fused:
            graph = partial(self._graph, *state, *samples)
            return self._eager.take(request, partial(self._evaluate, graph, numbers[0]))
        series = self._series([*state, *samples], [request.minibatches.contiguous(), numbers])
        shapes, rows = self._shapes | {"grad_norm": torch.Size()}, []
        if self._is_native:
            table = torch.empty(len(numbers), sum(x.numel() for x in shapes.values()))
            weights = self._adam_weights(self._state)
            step = native_adam.series(weights, self._target_weights, numbers, table)
        is_shared = self._trainer.world_size > 1
        with torch.no_grad(), self._without_autocast():
            for index in range(len(numbers)):
                outputs = series(index)
                if is_shared:
                    dist.all_reduce(outputs[1])
                if self._is_native:
                    step(index, *outputs)
                elif self._finish:
                    rows += self._finish(*state, *outputs, numbers[index])
                else:
                    rows.append(outputs[0].clone() if outputs[0].is_cpu else outputs[0])
        internals.count_steps(self._trainer, len(numbers))
        return Terms(table if self._is_native else torch.stack(rows), shapes)

    def _series(self, first: list[Tensor], tables: list[Tensor]) -> Series:
        if isinstance(self._graph, Program) and not self._recorded:
            return self._graph.series(first, tables, len(tables[0]))
        graph = self._recorded.bind(*first) if self._recorded else partial(self._graph, *first)
        rows = list(zip(*tables, strict=True))
        return lambda index: graph(*rows[index])

    def _evaluate(self, graph: Any, numbers: Tensor, indices: Tensor) -> tuple[Tensors, Tensor]:
        with torch.no_grad(), self._without_autocast():
            joined, *gradients = graph(indices.contiguous(), numbers)
        terms = split_terms(joined, self._shapes)
        return terms, _WithGradient.apply(terms["loss"], gradients, *self._used_weights())

    def _used_weights(self) -> list[Tensor]:
        return list(compress(self._layout.weights, self._has_gradient))

    def _flattened(self, request: Request) -> tuple[list[Tensor], Any]:
        """Return the samples' tensors, and the structure, shapes and dtypes the graph assumes."""
        (leaves, structure), indices = tree_flatten(request.samples), request.minibatches
        shapes = map(fixed_shape, leaves, self._labels)
        form = [structure, indices.shape[1:], *shapes, *(x.dtype for x in (indices, *leaves))]
        if any(self._labels) and len(leaves) == len(self._labels):
            pairs = zip(leaves, self._labels, strict=True)
            leaves = [never_empty(x) if label else x for x, label in pairs]
            if not lengths_agree(leaves, self._labels):
                return leaves, None
        return [leaf.contiguous() for leaf in leaves], form

    def _present_state(self) -> _State:
        slots = self._layout.slots if self._fused else []
        adam = [fused_adam.state_of(slot.optimizer, slot.weight) for slot in slots]
        scaler = fused_adam.scale_state(self._scaler, self._device) if self._scaler else []
        return _State(self._recording.inputs, adam, scaler)

    def _numbers(self, request: Request) -> Tensor:
        """A row for each update: tau, the clipping norm, and Adam's settings for each group."""
        settings = map(fused_adam.settings_of, param_groups(self._optimizers))
        taus, shared = [*request.taus], [request.max_norm or math.inf, *chain(*settings)]
        if (taus, shared) != self._latest_numbers[0]:  # on a GPU, this usually saves a transfer
            table = torch.tensor([[tau, *shared] for tau in taus], dtype=torch.float64)
            self._latest_numbers = (taus, shared), upload(table, self._device)
        return self._latest_numbers[1]

    def _without_autocast(self) -> AbstractContextManager:
        """Disable autocast, because the graph already contains all its casts."""
        return torch.autocast(self._device.type, enabled=False) if self._half else nullcontext()

    def _trace(
        self, loss: Loss, state: _State, samples: list[Tensor], indices: Tensor, numbers: Tensor
    ) -> list[Tensor]:
        terms, *gradients = self._trace_gradient(loss, state, samples, indices)
        if not self._fused:
            return [terms, *gradients]
        traced = dict(zip(self._weights, state.inputs, strict=False))
        for target, source in self._eager.targets:
            if not isinstance(source, nn.Parameter):
                follow(traced[target], traced[source], numbers[0].float(), is_weight=False)
        if (ranks := self._trainer.world_size) > 1 or self._is_native:
            return [terms, torch.cat([x.flatten() for x in gradients]) / ranks]
        return self._trace_optimizer(state, terms, gradients, numbers)

    def _trace_gradient(
        self, loss: Loss, state: _State, samples: list[Tensor], indices: Tensor
    ) -> list[Tensor]:
        minibatch = tree_unflatten([_gathered(x, indices) for x in samples], self._sample_form[0])
        traced = dict(zip(self._weights, state.inputs, strict=False))
        trained = {x: traced[x].detach().requires_grad_() for x in self._layout.weights}
        inputs = [*(traced | trained).values(), *state.inputs[len(traced) :]]
        kind, half = self._device.type, self._half
        with torch.enable_grad():
            with torch.autocast(kind, half, enabled=bool(half), cache_enabled=False):
                terms = self._recording.trace(loss, [minibatch], inputs)
            total = spread_non_finite(terms["loss"])
            total = total * state.scaler[0] if self._scaler else total
            found: Any = torch.autograd.grad(total, list(trained.values()), allow_unused=True)
        self._shapes = {name: term.shape for name, term in terms.items()}
        self._has_gradient = [gradient is not None for gradient in found]
        gradients = [x / state.scaler[0] if self._scaler else x for x in found if x is not None]
        return [torch.cat([x.detach().float().flatten() for x in terms.values()]), *gradients]

    def _trace_finish(
        self, state: _State, terms: Tensor, flat: Tensor, numbers: Tensor
    ) -> list[Tensor]:
        used = self._used_weights()
        parts = zip(flat.split([x.numel() for x in used]), used, strict=True)
        gradients = [part.view(x.shape).to(x.dtype) for part, x in parts]
        return self._trace_optimizer(state, terms, gradients, numbers)

    def _trace_optimizer(
        self, state: _State, terms: Tensor, gradients: list[Tensor], numbers: Tensor
    ) -> list[Tensor]:
        settings = numbers[2:].view(len(param_groups(self._optimizers)), -1)
        weights = self._adam_weights(state)
        norm = fused_adam.clip_and_step(weights, gradients, settings, max_norm=numbers[1])
        if self._scaler:
            fused_adam.update_scale(self._scaler, state.scaler, norm)
        traced = dict(zip(self._weights, state.inputs, strict=False))
        for target, source in self._target_weights:
            follow(traced[target], traced[source], numbers[0].float(), is_weight=True)
        return [torch.cat([terms, norm[None]])]

    def _adam_weights(self, state: _State) -> list[fused_adam.AdamWeight]:
        """Those that have a gradient, as the tensors in `state`."""
        given = dict(zip(self._weights, state.inputs, strict=False))
        decays = list(map(fused_adam.decay_of, param_groups(self._optimizers)))
        stepped = compress(zip(self._layout.slots, state.adam, strict=True), self._has_gradient)
        return [
            fused_adam.AdamWeight(given[x.weight], moments, x.clip_group, x.group, decays[x.group])
            for x, moments in stepped
        ]


class _Coefficients:
    """The module's settings that are marked `GRAPH_INPUT`. As tensors, they are free to change."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._attributes, self._device = vars(module), device
        self._groups = {name: None for name, x in self._attributes.items() if _input_fields(x)}
        self._copies: dict[str, Any] = {}

    @contextmanager
    def as_tensors(self) -> Iterator[None]:
        present = {name: self._attributes[name] for name in self._groups}
        for name, group in present.items():
            if group is not self._groups[name]:  # a group is frozen, so a change replaces it
                self._groups[name], self._copies[name] = group, copy.copy(group)
                for key in _input_fields(group):
                    value = torch.tensor(getattr(group, key), dtype=torch.float32)
                    vars(self._copies[name])[key] = upload(value, self._device)
        self._attributes.update(self._copies)
        try:
            yield
        finally:
            self._attributes.update(present)


def _input_fields(value: Any) -> list[str]:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return []
    return [field.name for field in dataclasses.fields(value) if field.metadata == GRAPH_INPUT]


def _gathered(leaf: Tensor, indices: Tensor) -> Tensor:
    """Gather rows. `as_strided` makes Inductor store them, instead of regathering per matmul."""
    rows = leaf[indices]
    return rows.as_strided(rows.shape, rows.stride())


class _WithGradient(torch.autograd.Function):
    """A loss whose gradient is given."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (scale,) = upstream  # 1, unless a `backward` of the user's scales the loss
        if scale.is_cpu and scale == 1:
            return None, None, *ctx.gradients
        return None, None, *(x * scale for x in ctx.gradients)
