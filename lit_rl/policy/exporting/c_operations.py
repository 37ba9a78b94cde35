"""From torch.export's graph to C, one operation at a time.

What does not depend on an input is computed now, and a view only changes strides.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor, fx

from lit_rl.policy.exporting.c_code import FLOAT, Array, Code, Value, converted, kind_of, viewed
from lit_rl.utils.trees import tree_leaves, tree_map

_SAME_NAME_IN_C = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor log log10 log1p log2 "
    "sin sinh sqrt tan trunc"
)
_SAME_NAME_OF_TWO = "atan2 copysign fmax fmin fmod hypot"
_OPERATORS = {
    "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "logical_and": "&&", "logical_or": "||", "bitwise_and": "&", "bitwise_or": "|",
    "bitwise_xor": "^",
}  # fmt: skip
# `{n}` is the operation's argument n.
_ELEMENTWISE = {
    **{name: f"{name}f({{0}})" for name in _SAME_NAME_IN_C.split()},
    **{name: f"{name}f({{0}}, {{1}})" for name in _SAME_NAME_OF_TWO.split()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    "abs": "{0} < 0 ? -{0} : {0}",
    "elu": "{2} * ({0} > 0 ? {0} : {1} * expm1f({3} * {0}))",
    "isinf": "fabsf({0}) == INFINITY",
    "isnan": "!({0} <= INFINITY)",
    "leaky_relu": "{0} > 0 ? {0} : {1} * {0}",
    "logical_not": "!{0}",
    "maximum": "{0} < {1} ? {1} : {0}",
    "minimum": "{0} > {1} ? {1} : {0}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "round": "nearbyintf({0})",
    "rsqrt": "1 / sqrtf({0})",
    "sigmoid": "1 / (1 + expf(-{0}))",
    "sign": "({0} > 0) - ({0} < 0)",
    "where": "{0} != 0 ? {1} : {2}",
}
_GELU = {
    "none": "0.5f * {0} * (1 + erff(0.70710678f * {0}))",
    "tanh": "0.5f * {0} * (1 + tanhf(0.79788456f * {0} * (1 + 0.044715f * {0} * {0})))",
}
_IS_BELOW = "({0} % {1} != 0 && ({0} < 0) != ({1} < 0))"  # C rounds toward zero, and torch down
# How each reduction takes the element {1} into its result {0}, and the result's first value.
_REDUCTIONS: dict[str, tuple[str, float]] = {
    "sum": ("{0} += {1};", 0),
    "prod": ("{0} *= {1};", 1),
    "amax": ("{0} = {1} > {0} ? {1} : {0};", -math.inf),
    "amin": ("{0} = {1} < {0} ? {1} : {0};", math.inf),
    "any": ("{0} |= {1} != 0;", 0),
}


class Unsupported(ValueError):
    def __init__(self, what: object) -> None:
        super().__init__(f"it uses {what}")


class Translator(fx.Interpreter):
    """A method `op_NAME` gets the arguments of `aten.NAME`, with their defaults filled in."""

    def __init__(self, graph: fx.GraphModule, code: Code) -> None:
        super().__init__(graph)
        self.code, self.extra_traceback = code, False

    def run_node(self, node: fx.Node) -> Any:
        self._result: Any = node.meta.get("val")  # it has the result's shape and dtype
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is operator.getitem:
            if args[0][args[1]] is None:
                raise Unsupported("the indices of a pooling layer")
            return args[0][args[1]]
        if (
            not hasattr(target, "overloadpacket")
            or torch.Tag.nondeterministic_seeded in target.tags
        ):
            raise Unsupported(target)
        name = target.overloadpacket.__name__
        if name.startswith("_assert"):
            return None
        if not any(isinstance(x, Array) for x in tree_leaves((args, kwargs))):
            return target(*args, **kwargs)
        if target.is_view and name != "as_strided":  # whose strides would not be ours
            return self._view(args[0], lambda x: target(x, *args[1:], **kwargs))
        rest = target._schema.arguments[len(args) :]
        arguments = [*args, *(kwargs.get(x.name, x.default_value) for x in rest)]
        if method := getattr(self, f"op_{name.lstrip('_')}", None):
            return method(*arguments)
        if name in _REDUCTIONS:
            return self._reduce(name, *arguments[:2])
        if name in _ELEMENTWISE:
            return self._map(_ELEMENTWISE[name], *arguments)
        raise Unsupported(target)

    # Element by element.

    def _map(self, expression: str, *operands: Value) -> Array:
        result, kind = self._new(), self._kind(*operands)
        casts = (f"({kind})" * (_own_kind(x) != kind) for x in operands)
        value = expression.format(*(f"{cast}{{{place}}}" for place, cast in enumerate(casts, 1)))
        self.code.loop(f"{{0}} = {converted(value, result)};", result, *operands)
        return result

    def op_add(self, x: Value, y: Value, alpha: float, sign: str = "+") -> Array:
        return self._map(f"{{0}} {sign} {{1}}" + " * {2}" * (alpha != 1), x, y, alpha)

    def op_sub(self, x: Value, y: Value, alpha: float) -> Array:
        return self.op_add(x, y, alpha, "-")

    def op_div(self, x: Value, y: Value, rounding: str | None = None) -> Array:
        if self._kind(x, y) == FLOAT and rounding == "floor":
            return self._map("nearbyintf(({0} - {2}) / {1})", x, y, self.op_remainder(x, y))
        if self._kind(x, y) == FLOAT:
            return self._map(f"{rounding}f({{0}} / {{1}})" if rounding else "{0} / {1}", x, y)
        return self._map("{0} / {1}" + f" - {_IS_BELOW}" * (rounding == "floor"), x, y)

    def op_remainder(self, x: Value, y: Value) -> Array:
        if self._kind(x, y) == FLOAT:
            rest = self._map(_ELEMENTWISE["fmod"], x, y)
            return self._map("{0} != 0 && ({0} < 0) != ({1} < 0) ? {0} + {1} : {0}", rest, y)
        return self._map(f"{{0}} % {{1}} + {{1}} * {_IS_BELOW}", x, y)

    def op_pow(self, x: Value, y: Value) -> Array:
        is_square = isinstance(y, int | float) and y == 2
        if not is_square and self._kind(x, y) != FLOAT:
            raise Unsupported("a power of integers")
        return self._map("{0} * {0}" if is_square else "powf({0}, {1})", x, y)

    def op_clamp(self, x: Value, low: Value, high: Value) -> Array:
        if low is not None:
            x = self._map(_ELEMENTWISE["maximum"], x, low)
        return x if high is None else self._map(_ELEMENTWISE["minimum"], x, high)

    op_hardtanh = op_clamp

    def op_tanh(self, x: Array) -> Array:
        """`$tanh` is the header's own. gcc vectorises its clamp only in loops of their own."""
        return self._map("$tanh({0})", self.op_clamp(x, -9.0, 9.0))

    def op_gelu(self, x: Array, approximate: str) -> Array:
        return self._map(_GELU[approximate], x)

    def op_bitwise_not(self, x: Array) -> Array:
        return self._map("!{0}" if x.dtype == torch.bool else "~{0}", x)

    # Copies. The graph changes nothing in place, so most need none.

    def op_clone(self, x: Value, *_: Any) -> Value:
        if not isinstance(x, Array) or x.dtype != self._result.dtype:
            return self._new(x)
        return viewed(x, lambda view: view.expand(self._result.shape))

    op_to_copy = op_clone

    def op_copy(self, _: Value, source: Value, *__: Any) -> Value:
        return self.op_clone(source)

    def op_cat(self, parts: Sequence[Value], dim: int) -> Array:
        result, start = self._new(), 0
        for part in (x for x in parts if 0 not in x.shape):
            self.code.assign(_narrowed(result, dim, start, part.shape[dim]), part)
            start += part.shape[dim]
        return result

    def op_slice_scatter(self, x: Value, source: Value, *place: Any) -> Array:
        result = self._new(x)
        self.code.assign(viewed(result, lambda x: torch.ops.aten.slice(x, *place)), source)
        return result

    def op_select_scatter(self, x: Value, source: Value, dim: int, index: int) -> Array:
        result = self._new(x)
        self.code.assign(viewed(result, lambda x: x.select(dim, index)), source)
        return result

    def op_constant_pad_nd(self, x: Array, pads: Sequence[int], value: float) -> Array:
        """`pads` has a pair for each axis, from the last."""
        if min(pads) < 0:
            raise Unsupported("negative padding")
        shape = list(x.shape)
        for place, pad in enumerate(pads):
            shape[-1 - place // 2] += pad
        inner = result = self.code.new(shape, x.dtype, value)
        for axis, before in enumerate(pads[::2], 1):
            inner = _narrowed(inner, -axis, before, x.shape[-axis])
        self.code.assign(inner, x)
        return result

    def op_gather(self, x: Value, dim: int, index: Value, *_: Any) -> Array:
        result, (first, element) = self._new(), _at(self.code.stored(x), dim, index)
        self.code.loop(f"{{2}} = {element};", first, index, result)
        return result

    def op_scatter(
        self, x: Value, dim: int, index: Value, source: Value, reduce: Any = None
    ) -> Array:
        if reduce is not None:
            raise Unsupported("scatter with reduce")
        return self._scatter(self._new(x), dim, index, source, "{0} = {1};")

    def op_scatter_add(self, x: Value, dim: int, index: Value, source: Value) -> Array:
        return self.op_scatter_reduce(x, dim, index, source, "sum", True)

    def op_scatter_reduce(
        self, x: Value, dim: int, index: Value, source: Value, name: str, includes_x: bool
    ) -> Array:
        if name not in _REDUCTIONS:
            raise Unsupported(f"scatter_reduce with {name}")
        result = self._new(x)
        if not includes_x:
            self._scatter(result, dim, index, _first_value(name, result.dtype), "{0} = {1};")
        return self._scatter(result, dim, index, source, _REDUCTIONS[name][0])

    def _scatter(self, result: Array, dim: int, index: Value, source: Value, text: str) -> Array:
        if hasattr(source, "shape"):
            source = viewed(source, lambda x: x[tuple(map(slice, index.shape))])
        first, element = _at(result, dim, index)
        self.code.loop(text.format(element, "{2}"), first, index, source)
        return result

    # Reductions.

    def _reduce(self, name: str, x: Array, dims: Any = None) -> Array:
        result = self._new(_first_value(name, self._result.dtype))
        self.code.loop(_REDUCTIONS[name][0], self._kept(result, x, dims), x)
        return result

    def op_mean(self, x: Array, dims: Any = None, *_: Any) -> Array:
        total = self._reduce("sum", x, dims)
        self.code.loop("{0} /= {1};", total, float(x.view.numel() // total.view.numel()))
        return total

    def op_argmax(self, x: Array, dim: int | None, _: bool, name: str = "amax") -> Array:
        x, dim = (self._view(x, lambda x: x.view(-1)), 0) if dim is None else (x, dim)
        result = self._new(0)
        best = self.code.new(result.shape, x.dtype, _first_value(name, x.dtype))
        places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.view.ndim - 1)).movedim(0, dim)
        sign = ">" if name == "amax" else "<"
        statement = f"if ({{2}} {sign} {{1}}) {{0}} = {{3}}, {{1}} = {{2}};"
        self.code.loop(statement, *(self._kept(y, x, dim) for y in (result, best)), x, places)
        return result

    op_argmin = partialmethod(op_argmax, name="amin")

    def op_cumsum(self, x: Array, dim: int, _: Any) -> Array:
        result, length = self._new(x), x.shape[dim] - 1
        self.code.loop("{0} += {1};", *(_narrowed(result, dim, start, length) for start in (1, 0)))
        return result

    # Products. Outputs are the innermost loop, since a compiler may not reorder a sum.

    def op_mm(self, x: Value, y: Value, bias: Value = 0) -> Array:
        result = self._new(bias)
        operands = zip((result, x, y), (-2, -1, -3), strict=True)
        self.code.loop(
            "{0} += {1} * {2};", *(viewed(z, partial(Tensor.unsqueeze, dim=d)) for z, d in operands)
        )
        return result

    op_bmm = op_mm

    def op_addmm(self, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Array:
        if (beta, alpha) != (1, 1):
            raise Unsupported("addmm with alpha or beta")
        return self.op_mm(x, y, bias)

    def op_convolution(self, x: Value, weight: Value, bias: Value, *settings: Any) -> Array:
        stride, padding, dilation, is_transposed, _, groups = settings
        if is_transposed:
            raise Unsupported("a transposed convolution")
        kernel = weight.shape[2:]
        cells = (None,) * len(kernel)
        result = self._new(0 if bias is None else viewed(bias, lambda x: x[:, *cells]))
        windows = self._windows(self.code.stored(x), kernel, stride, padding, dilation, 0)
        # The axes are batch, group, output, input, the kernel's and the map's.
        self.code.loop(
            "{0} += {1} * {2};",
            viewed(result, lambda x: x.unflatten(1, (groups, -1))[:, :, :, None, *cells]),
            viewed(windows, lambda x: x.unflatten(1, (groups, 1, -1))),
            viewed(weight, lambda x: x.unflatten(0, (groups, -1))[..., *cells]),
        )
        return result

    def op_max_pool2d_with_indices(self, x: Array, *settings: Any) -> Any:
        self._result = self._result[0]
        return self._pool("amax", x, *settings), None

    def op_avg_pool2d(
        self, x: Array, kernel: Any, stride: Any, padding: Any, *others: Any
    ) -> Array:
        total = self._pool("sum", x, kernel, stride, padding, 1, others[0])
        ones = torch.ones(1, *x.shape[-2:])
        pooled = partial(torch.nn.functional.avg_pool2d, ones, kernel, stride, padding)
        self.code.loop("{0} *= {1};", total, pooled(*others) / pooled(others[0], True, 1))
        return total

    def _pool(
        self,
        name: str,
        x: Array,
        kernel: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        is_ceil: bool,
    ) -> Array:
        if is_ceil:
            raise Unsupported("pooling with ceil_mode")
        first, kernel = _first_value(name, x.dtype), _each(kernel, 2)
        windows = self._windows(x, kernel, stride or kernel, padding, dilation, first)
        result = self._new(first)
        self.code.loop(
            _REDUCTIONS[name][0], viewed(result, lambda x: x[..., None, None, :, :]), windows
        )
        return result

    def _windows(
        self, x: Array, kernel: Any, stride: Any, padding: Any, dilation: Any, fill: float
    ) -> Array:
        """A view whose last axes are the kernel's, and then the output map's."""
        stride, padding, dilation = (_each(y, len(kernel)) for y in (stride, padding, dilation))
        if any(padding):
            x = self.op_constant_pad_nd(x, [y for y in reversed(padding) for _ in "ab"], fill)
        view, count = x.view, len(kernel)
        for size, step, gap in zip(kernel, stride, dilation, strict=True):
            view = view.unfold(view.ndim - count, (size - 1) * gap + 1, step)[..., ::gap]
        last = range(-count, 0)
        return Array(x.buffer, view.movedim([*last], [axis - count for axis in last]))

    # Helpers.

    def _new(self, value: Value = None) -> Array:
        return self.code.new(self._result.shape, self._result.dtype, value)

    def _kind(self, *operands: Value) -> str:
        """The type that C computes in."""
        dtypes = (getattr(x, "dtype", None) or torch.as_tensor(x).dtype for x in operands)
        return min(map(kind_of, [self._result.dtype, *dtypes]), key=lambda x: x != FLOAT)

    def _view(self, x: Array, change: Any) -> Any:
        try:
            views = change(x.view)
        except (RuntimeError, ValueError):  # our strides don't allow it, though torch's did
            x = self.code.new(x.shape, x.dtype, x)
            views = change(x.view)
        return tree_map(lambda view: Array(x.buffer, view), views)

    def _kept(self, result: Array, x: Array, dims: Any) -> Array:
        """A reduction's result, with length 1 on the axes of `x` that it reduces."""
        count, dims = x.view.ndim, [dims] if isinstance(dims, int) else dims
        reduced = (
            {dim % max(1, count) for dim in dims}
            if isinstance(dims, list) and dims
            else range(count)
        )
        return viewed(
            result, lambda y: y.view([1 if i in reduced else n for i, n in enumerate(x.shape)])
        )


def _own_kind(value: Value) -> str | None:
    """An array's type in C. A literal's is left to a cast."""
    return value.buffer.kind if isinstance(value, Array) else None


def _narrowed(x: Array, dim: int, start: int, length: int) -> Array:
    return viewed(x, lambda view: view.narrow(dim, start, length))


def _at(x: Array, dim: int, index: Value) -> tuple[Array, str]:
    """The first element along `dim`, as operand 0, and C for the one that operand 1 picks.

    The index is clamped, so a bad id can't reach outside the array.
    """
    last, stride = x.shape[dim] - 1, x.view.stride(dim)
    first = viewed(x, lambda view: view.narrow(dim, 0, 1)[tuple(map(slice, index.shape))])
    return first, f"(&{{0}})[{stride} * (long)({{1}} < 0 ? 0 : {{1}} > {last} ? {last} : {{1}})]"


def _first_value(name: str, dtype: torch.dtype) -> float:
    value = _REDUCTIONS[name][1]
    return value if dtype.is_floating_point else int(max(-(2**62), min(value, 2**62)))


def _each(setting: Any, count: int) -> list[int]:
    return torch.tensor(setting).expand(count).tolist()
