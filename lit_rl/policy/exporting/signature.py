"""The inputs and outputs of an exported policy, as read from its file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch


class Port(NamedTuple):
    side: str  # "in", "out", or in C also "in and out"
    name: str
    dtype: str
    shape: list[str]


def signature(path: Path) -> Iterator[Port]:
    return {".onnx": _onnx_ports, ".pt2": _torch_ports, ".h": _c_ports}[path.suffix.lower()](path)


def _c_ports(path: Path) -> Iterator[Port]:
    comment = path.read_text().partition("*/")[0]
    for name, size, side in re.findall(r"^ \* +(\w+)\[(\d+)\], ([a-z ]+):", comment, re.MULTILINE):
        (kind,) = re.findall(rf"(float|int|unsigned char) \*{name}\b", comment)[:1]
        yield Port(side, name, kind, [size])


def _onnx_ports(path: Path) -> Iterator[Port]:
    import onnx

    graph = onnx.load(path).graph
    for side, values in (("in", graph.input), ("out", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = [axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            yield Port(side, value.name, str(dtype), shape)


def _torch_ports(path: Path) -> Iterator[Port]:
    program = torch.export.load(path)
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    names, specs = program.graph_signature, program.call_spec
    (inputs,), _ = specs.in_spec.unflatten([traced[x] for x in names.user_inputs])
    outputs = specs.out_spec.unflatten([traced[x] for x in names.user_outputs])
    for side, tensors in (("in", inputs), ("out", outputs)):
        for name, tensor in tensors.items():
            rest = [str(size) if isinstance(size, int) else "rows" for size in tensor.shape[1:]]
            yield Port(side, name, str(tensor.dtype).removeprefix("torch."), ["batch", *rest])
