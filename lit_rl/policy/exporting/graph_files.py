"""A policy as an ONNX or torch.export file, and running such a file."""

import io
from typing import Any

import torch

from lit_rl.envs.spaces.batches import torch_dtype
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.policy.exporting.acting import Acting, ByName
from lit_rl.utils.errors import first_line
from lit_rl.utils.extras import import_extra

_OPSET = 18
_EXAMPLE_BATCH, _EXAMPLE_ROWS = 2, 3  # not 0 or 1, which the exporter would take for constants


def onnx_file(acting: Acting) -> bytes:
    examples, axes = _examples(acting)
    # Trace first: given a module, `torch.onnx.export` may silently make dynamic axes static.
    traced = torch.export.export(acting, (examples,), dynamic_shapes=(axes,), strict=False)
    program: Any = torch.onnx.export(
        traced,
        input_names=list(acting.inputs),
        output_names=acting.outputs,
        dynamic_shapes=(axes,),
        opset_version=_OPSET,
        verbose=False,
    )
    model = program.model_proto
    for name in ("observation_space", "action_space"):
        model.metadata_props.add(key=name, value=str(getattr(acting.policy, name)))
    if any(map(_sums_by_index, model.graph.node)):
        raise ValueError(
            "on several threads, onnxruntime gets index_add and index_put wrong where indices "
            "repeat. Use scatter_add."
        )
    for node in model.graph.node:  # these hold stack traces, with this machine's paths
        node.ClearField("metadata_props")
    return model.SerializeToString()


def run_onnx(content: bytes, inputs: Arrays) -> Arrays:
    runtime = import_extra("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # a fault is raised, and need not be printed too
    try:
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        outputs = session.run(None, inputs)
    except Exception as error:  # onnxruntime's errors have no base of their own
        raise ValueError(first_line(error)) from None
    return {x.name: y for x, y in zip(session.get_outputs(), outputs, strict=True)}


def torch_file(acting: Acting) -> bytes:
    examples, axes = (dict(zip(acting.inputs, x, strict=True)) for x in _examples(acting))
    traced = torch.export.export(ByName(acting), (examples,), dynamic_shapes=(axes,), strict=False)
    for node in traced.graph.nodes:  # stack traces contain this machine's paths
        node.meta.pop("stack_trace", None)
    content = io.BytesIO()
    torch.export.save(traced, content)
    return content.getvalue()


@torch.no_grad()
def run_torch_file(content: bytes, inputs: Arrays) -> Arrays:
    module = torch.export.load(io.BytesIO(content)).module()
    outputs = module({key: torch.from_numpy(x) for key, x in inputs.items()})
    return {key: x.numpy() for key, x in outputs.items()}


def _examples(acting: Acting) -> tuple[list[torch.Tensor], list[dict[int, Any]]]:
    """Example inputs for tracing, and the dynamic axes of each."""
    padded = acting.policy.observations.padded
    batch = torch.export.Dim("batch")
    rows = {x: torch.export.Dim(f"rows_{i}") for i, x in enumerate(dict.fromkeys(padded.values()))}
    examples, axes = [], []
    for key, (dtype, shape, _) in acting.inputs.items():
        leading = (_EXAMPLE_BATCH, _EXAMPLE_ROWS) if key in padded else (_EXAMPLE_BATCH,)
        examples.append(torch.ones(*leading, *shape, dtype=torch_dtype(dtype)))
        axes.append({0: batch, 1: rows[padded[key]]} if key in padded else {0: batch})
    return examples, axes


def _sums_by_index(node: Any) -> bool:
    reduces = any(x.name == "reduction" and x.s != b"none" for x in node.attribute)
    return node.op_type == "ScatterND" and reduces
