"""Exporting a policy to one file, which is tried before it is written."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from lit_rl.envs.spaces.parts import Arrays
from lit_rl.policy.exporting.acting import Acting
from lit_rl.policy.exporting.c_header import BANNER, Header
from lit_rl.policy.exporting.checking import Cases, cases_for
from lit_rl.policy.exporting.graph_files import onnx_file, run_onnx, run_torch_file, torch_file
from lit_rl.policy.loading import load
from lit_rl.policy.policies import AnyPolicy
from lit_rl.policy.policy import Policy
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.extras import import_extra
from lit_rl.utils.files import output_path, write_atomically
from lit_rl.utils.notices import log
from lit_rl.utils.process_state import standard_defaults

_FORMATS = {".onnx": "ONNX", ".pt2": "torch.export", ".h": "A C header"}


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
        output: A path that ends in `.onnx`, in `.pt2` for `torch.export.load`, or in `.h` for C.
        float32: Use no float64, which TensorRT and many small runtimes lack. C never does.
        group: For a run with many agents, whose policy to write, if more than one group learnt.
    """
    path = output_path(output, *_FORMATS)
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        import_extra("onnxscript", "export")
    if suffix == ".h" and path.exists() and BANNER.encode() not in path.read_bytes()[:200]:
        raise InputError(f"{output} exists, and is not an export. Give another name.")
    policy = _of_group(load(run_or_checkpoint), group)
    acting = Acting(policy, float32 or suffix == ".h")
    cases = cases_for(policy, acting)
    # torch's distributions branch on the values of their arguments, which a graph can't do.
    unchecked = patch.object(torch.distributions.Distribution, "_validate_args", False)
    try:
        with _quiet_exporter(), unchecked:
            content, outputs = _written_and_run(acting, path, cases)
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        cause = _cause(error)
        raise InputError(f"{_FORMATS[suffix]} can't express {_suspect(policy)}: {cause}") from None
    if mismatch := cases.mismatch(outputs):
        is_rounded = any(x.dtype == np.float64 for x in policy.observations.for_actor.leaves)
        remedy = (acting.float32 and is_rounded) * (
            " It computes in float32, so centre any feature whose mean dwarfs its variation."
        )
        raise InputError(f"The export was not written, because its {mismatch}.{remedy}")
    write_atomically(path, content)
    origin = "observations from training" if policy.examples else "made-up observations"
    log.info(f"The export acts as the policy does on {len(cases)} {origin}.")
    return path


def _written_and_run(acting: Acting, path: Path, cases: Cases) -> tuple[bytes, Arrays]:
    """The file's content, and its outputs for the cases."""
    if path.suffix.lower() == ".h":
        text = (header := Header(acting, path.stem)).text(cases)
        return text.encode(), header.run(text, cases.inputs)
    if path.suffix.lower() == ".onnx":
        return (content := onnx_file(acting)), run_onnx(content, cases.inputs)
    return (content := torch_file(acting)), run_torch_file(content, cases.inputs)


def _of_group(loaded: AnyPolicy, group: str | None) -> Policy:
    if isinstance(loaded, Policy):
        if group is not None:
            raise InputError("This run has one agent, so leave the group out")
        return loaded
    if group is None and len(loaded.learners) > 1:
        raise InputError(f"A file holds one policy. Choose with --group: {', '.join(loaded)}")
    return loaded.current if group is None else loaded[group]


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
