"""Exporting a policy to one ONNX or torch.export file."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from lit_rl.envs.spaces.batches import torch_dtype
from lit_rl.policy.acting import Acting, ByName
from lit_rl.policy.loading import load
from lit_rl.policy.policies import AnyPolicy
from lit_rl.policy.policy import Policy
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.extras import import_extra
from lit_rl.utils.files import output_path, write_atomically
from lit_rl.utils.process_state import standard_defaults

_OPSET = 18
_EXAMPLE_BATCH, _EXAMPLE_ROWS = 2, 3  # not 0 or 1, which the exporter would take for constants


@standard_defaults()
def export(
    run_or_checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str] = "policy.onnx",
    *,
    float32: bool = False,
    group: str | None = None,
) -> Path:
    """Write the greedy policy, from raw observations to env actions, and return the file's path.

    Args:
        run_or_checkpoint: A checkpoint, or a run folder for its best (or else last) checkpoint.
        output: A path that ends in `.onnx`, or in `.pt2` for `torch.export.load`.
        float32: Use no float64, which TensorRT and many small runtimes lack.
        group: For a run with many agents, whose policy to write, if more than one group learnt.
    """
    path = output_path(output, ".onnx", ".pt2")
    policy, is_onnx = _of_group(load(run_or_checkpoint), group), path.suffix.lower() == ".onnx"
    if is_onnx:
        import_extra("onnxscript", "export")
    acting = Acting(policy, float32).eval()
    # torch's distributions branch on the values of their arguments, which a graph can't do.
    unchecked = patch.object(torch.distributions.Distribution, "_validate_args", False)
    try:
        with _quiet_exporter(), unchecked:
            exported = _to_onnx(acting) if is_onnx else _to_torch_file(acting)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        name = "ONNX" if is_onnx else "torch.export"
        raise InputError(f"{name} can't express {_suspect(policy)}: {_cause(error)}") from None
    write_atomically(path, _onnx_file(exported, policy) if is_onnx else exported)
    return path


def _of_group(loaded: AnyPolicy, group: str | None) -> Policy:
    if isinstance(loaded, Policy):
        if group is not None:
            raise InputError("This run has one agent, so leave the group out")
        return loaded
    if group is None and len(loaded.learners) > 1:
        raise InputError(f"A file holds one policy. Choose with --group: {', '.join(loaded)}")
    return loaded.current if group is None else loaded[group]


def _onnx_file(model: Any, policy: Policy) -> bytes:
    for name in ("observation_space", "action_space"):
        model.metadata_props.add(key=name, value=str(getattr(policy, name)))
    if any(map(_sums_by_index, model.graph.node)):
        raise InputError(
            f"ONNX can't safely express {_suspect(policy)}: on several threads, onnxruntime gets "
            "index_add and index_put wrong where indices repeat. Use scatter_add."
        )
    for node in model.graph.node:  # these hold stack traces, with this machine's paths
        node.ClearField("metadata_props")
    onnx = import_extra("onnx", "export")
    try:  # the exporter lets some invalid graphs through, such as a stack of mixed dtypes
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        raise InputError(f"ONNX can't express {_suspect(policy)}: {first_line(error)}") from None
    return model.SerializeToString()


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


def _to_torch_file(acting: Acting) -> bytes:
    examples, axes = (dict(zip(acting.inputs, x, strict=True)) for x in _examples(acting))
    traced = torch.export.export(ByName(acting), (examples,), dynamic_shapes=(axes,), strict=False)
    for node in traced.graph.nodes:  # stack traces contain this machine's paths
        node.meta.pop("stack_trace", None)
    content = io.BytesIO()
    torch.export.save(traced, content)
    return content.getvalue()


def _to_onnx(acting: Acting) -> Any:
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
    return program.model_proto


def _sums_by_index(node: Any) -> bool:
    reduces = any(x.name == "reduction" and x.s != b"none" for x in node.attribute)
    return node.op_type == "ScatterND" and reduces


def _suspect(policy: Policy) -> str:
    known = ("lit_rl.", "torch.", "torch_geometric.")
    own = [type(x).__name__ for x in policy.modules() if not x.__module__.startswith(known)]
    if path := policy.description["network"].get("class_path"):
        return f"the network {path}"
    return f"the encoder {own[0]}" if own else f"a policy for {policy.observation_space}"


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    if "specialized" in str(error):
        return "it fixes the batch size. Write x.shape[0] in place of len(x)."
    return first_line(error)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
