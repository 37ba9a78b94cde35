"""A policy as one C header, and running that with the machine's compiler."""

import json
import math
import os
import re
import shlex
import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from gymnasium import spaces
from numpy.polynomial import Polynomial

from lit_rl.envs.spaces.batches import torch_dtype
from lit_rl.envs.spaces.observations import MASK, MEMORY
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.networks.memory import NEXT_MEMORY
from lit_rl.policy.exporting.acting import Acting
from lit_rl.policy.exporting.c_code import Array, Buffer, Code, constant_array, literals, meta
from lit_rl.policy.exporting.c_operations import Translator
from lit_rl.policy.exporting.c_rewrites import REWRITES
from lit_rl.policy.exporting.checking import Cases
from lit_rl.utils.errors import InputError

BANNER = "Written by lit_rl's export. To change it, export again."
_DTYPES = {"float": np.float32, "int": np.intc, "unsigned char": np.uint8}
_CARRIED = 3  # cases in the header
_TANH_TERMS = 13


class Port(NamedTuple):
    """An argument of the header's function."""

    key: str  # of an input or an output of `Acting`
    name: str
    macro: str
    side: str
    kind: str
    size: int
    meaning: str

    @property
    def declaration(self) -> str:
        return f"{'const ' * (self.side == 'in')}{self.kind} *{self.name}"

    @property
    def result(self) -> str:
        return NEXT_MEMORY if self.key == MEMORY else self.key


class Header:
    def __init__(self, acting: Acting, stem: str) -> None:
        if not acting.policy.observations.for_actor.fixed_size:
            raise InputError(
                "A header has no room for sets, graphs or lists of legal actions, whose sizes "
                "vary. Export to .onnx."
            )
        self.name = re.sub(r"^(?![A-Za-z])", "policy_", _identifier(stem))
        self._acting, self.ports = acting, _ports(acting, self.name)

    def text(self, cases: Cases) -> str:
        code, examples = self._translated(), []
        rows = np.unique(np.linspace(0, len(cases) - 1, _CARRIED).round().astype(int))
        for port in self.ports:
            tables = {} if port.side == "out" else {"given": cases.inputs[port.key]}
            if port.side != "in":
                tables |= {"wanted": cases.outputs[port.result], "slack": cases.slack[port.result]}
            for role, values in tables.items():
                kind = "float" if role == "slack" else port.kind
                values = values[rows].astype(_DTYPES[kind])
                examples.append(constant_array(kind, f"{role}_{port.name}", values))
        source = files(__package__).joinpath("header.h.jinja").read_text()
        body = code.text()
        return jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True).render(
            banner=BANNER,
            name=self.name,
            ports=self.ports,
            act=f"void {self.name}_act({', '.join(x.declaration for x in self.ports)})",
            body=body.replace("$", f"{self.name}_"),
            tanh="$tanh" in body and _tanh_polynomials(),
            stack=f"{code.stack_bytes:,}",
            cases=len(rows),
            examples=examples,
        )

    def run(self, text: str, inputs: Arrays) -> Arrays:
        """Build a program that calls the header for each row, and return what that writes."""
        taken, given = ([x for x in self.ports if x.side != side] for side in ("out", "in"))
        read, written = (
            np.dtype([(x.name, _DTYPES[x.kind], x.size) for x in some]) for some in (taken, given)
        )
        rows = np.zeros(len(inputs[taken[0].key]), read)
        for port in taken:
            rows[port.name] = inputs[port.key].reshape(len(rows), -1)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "policy.h").write_text(text)
            (folder / "main.c").write_text(self._program(taken, given))
            rows.tofile(folder / "in")
            compiler = shlex.split(os.environ.get("CC", "cc"))
            try:
                _call([*compiler, "main.c", "-o", "main", "-lm"], folder)
                _call([folder / "main"], folder)
            except OSError as error:
                raise InputError(
                    f"A header is run before it is written, but {error.filename} can't be: "
                    f"{error.strerror}. Name a C compiler for this machine in the variable CC."
                ) from None
            results = np.fromfile(folder / "out", written)
        return {port.result: results[port.name] for port in given}

    def _program(self, taken: list[Port], given: list[Port]) -> str:
        arrays = "".join(f"static {x.kind} {x.name}[{x.size}];\n" for x in self.ports)
        read = " && ".join(f"fread({x.name}, sizeof {x.name}, 1, in)" for x in taken)
        write = "".join(f"fwrite({x.name}, sizeof {x.name}, 1, out);\n" for x in given)
        return f"""#include <stdio.h>
#include "policy.h"
{arrays}int main(void) {{
FILE *in = fopen("in", "rb"), *out = fopen("out", "wb");
while ({read}) {{
{self.name}_act({", ".join(x.name for x in self.ports)});
{write}}}
return fclose(in) || fclose(out);
}}
"""

    def _translated(self) -> Code:
        acting, code = self._acting, Code()
        examples = [
            torch.ones(1, *x.shape, dtype=torch_dtype(x.dtype)) for x in acting.inputs.values()
        ]
        traced = torch.export.export(acting, (examples,), strict=False)
        table = torch.export.default_decompositions()
        table.update(REWRITES)
        graph = traced.run_decompositions(table).module(check_guards=False)
        buffers = dict.fromkeys([*acting.inputs, *acting.outputs], Buffer("", ""))  # if empty
        buffers |= {x.key: Buffer(x.name, x.kind) for x in self.ports}
        pairs = zip(acting.inputs, examples, strict=True)
        inputs = [Array(buffers[key], meta(x.shape, x.dtype)) for key, x in pairs]
        with torch.no_grad():
            outputs = Translator(graph, code).run(inputs)
        for key, value in zip(acting.outputs, outputs, strict=True):
            if key == NEXT_MEMORY and getattr(value, "buffer", None) is buffers[MEMORY]:
                value = code.new(value.shape, value.dtype, value)  # or it would overwrite itself
            buffer = buffers[MEMORY if key == NEXT_MEMORY else key]
            code.assign(Array(buffer, meta(value.shape, value.dtype)), value)
        return code


def _ports(acting: Acting, prefix: str) -> list[Port]:
    """In the order of the arguments: what is read, the memory, and what is written."""
    policy, ports = acting.policy, list[Port]()

    def add(key: str, side: str, kind: str, shape: Any, meaning: str) -> None:
        name = _identifier(key)
        while name.upper() in [x.name.upper() for x in ports]:
            name += "_"
        if size := math.prod(shape):
            macro = f"{prefix}_{name}_size".upper()
            ports.append(Port(key, name, macro, side, kind, size, meaning))

    def add_part(key: str, side: str, space: Any) -> None:
        kind = "float" if isinstance(space, spaces.Box) else "int"
        named = f"{_as_comment(key)}, " * ("/" in key)
        add(key, side, kind, space.shape, f"{named}{_as_comment(str(space))[1:-1]:.300}")

    for leaf in policy.observations.for_actor.leaves:
        add_part(leaf.key, "in", leaf.space)
    if MASK in acting.inputs:
        add(
            MASK,
            "in",
            "unsigned char",
            acting.inputs[MASK].shape,
            "1 for each legal option, else 0",
        )
    if MEMORY in acting.inputs:
        meaning = "zeros at an episode's start; keep it between calls"
        add(MEMORY, "in and out", "float", acting.inputs[MEMORY].shape, meaning)
    for key, part in zip(acting.outputs, policy.actions.parts.values(), strict=False):
        add_part(key, "out", part.space)
    return ports


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text)


def _as_comment(text: str) -> str:
    """As a JSON string, without what could end a comment or form a trigraph."""
    return re.sub(r"[*?]", lambda x: f"\\u{ord(x[0]):04x}", json.dumps(re.sub(r"\s\s+", " ", text)))


def _tanh_polynomials() -> list[str]:
    """In Horner's form, p and q of tanh x = x / (1 + y / (3 + y / (5 + ...))) = x p(y) / q(y)."""
    p, q = Polynomial([0.0]), Polynomial([1.0])
    for odd in range(2 * _TANH_TERMS - 1, 0, -2):
        p, q = q, odd * q + Polynomial([0, 1]) * p
    terms = (literals(x.coef / q.coef[0]) for x in (p, q))
    return [" + y * (".join(x) + ")" * (len(x) - 1) for x in terms]


def _call(command: list[Any], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise InputError(
            f"The header could not be tried: {Path(command[0]).name} ended with "
            f"{done.returncode}. {done.stderr.strip()[:500]}"
        )
