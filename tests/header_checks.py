"""Holding an exported C header equal to `policy.act`, by calling it as its comment says."""

import shutil
import subprocess
from pathlib import Path

import numpy as np

import lit_rl
from lit_rl.envs.spaces.nesting import pick, walk
from lit_rl.policy.exporting.signature import signature

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wshadow", "-Wdouble-promotion"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LANGUAGES = {"c": ["-std=c99"], "c++": ["-x", "c++", "-std=c++11"]}
COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]
DTYPES = {"float": np.float32, "int": np.intc, "unsigned char": np.uint8}


def build(source, compiler="cc", *flags):
    Path("main.c").write_text(source)
    done = subprocess.run(
        [compiler, *STRICT, *flags, "main.c", "-o", "main", *["-lm"] * ("-c" not in flags)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[:3000]


def player(header):
    """A program that reads a flag for an episode's start and the inputs, and writes the action."""
    ports, reads, writes = list(signature(header)), "", ""
    for side, name, *_ in ports:
        reads += f"&& fread({name}, sizeof {name}, 1, stdin)" * (side == "in")
        writes += f"fwrite({name}, sizeof {name}, 1, stdout);\n" * (side == "out")
    forget = "if (flag) memset(memory, 0, sizeof memory);" * any(x.name == "memory" for x in ports)
    return f"""#include <stdio.h>
#include <string.h>
#include "{header.name}"
int main(void) {{
{"".join(f"static {x.dtype} {x.name}[{x.shape[0]}];" for x in ports)}
int flag;
while ((flag = getchar()) != EOF {reads}) {{
{forget}
{header.stem}_act({", ".join(x.name for x in ports)});
{writes}}}
return {header.stem}_check();
}}
"""


def assert_header_acts_alike(checkpoint, episodes, masks=None, sanitized=False):
    """`masks` has the mask that comes beside each observation, if any."""
    header, policy = lit_rl.export(checkpoint, "policy.h"), lit_rl.load(checkpoint)
    policy = policy.current
    ports, codec = list(signature(header)), policy.observations.for_actor
    inputs, expected = bytearray(), []
    for number, episode in enumerate(episodes):
        policy.reset()
        for step, observation in enumerate(episode):
            mask = masks and masks[number][step]
            values = [pick(observation, leaf.path) for leaf in codec.leaves if all(leaf.shape)]
            values += [observation["action_mask"] if codec.has_mask else mask]
            inputs.append(step == 0)
            for port, value in zip((x for x in ports if x.side == "in"), values, strict=False):
                inputs += np.asarray(value, DTYPES[port.dtype]).tobytes()
            expected.append(policy.act(observation, mask))
    outputs = [(x.name, DTYPES[x.dtype], int(x.shape[0])) for x in ports if x.side == "out"]
    builds = [(x, "-std=c99", "-O1", *SANITIZERS) for x in COMPILERS] if sanitized else []
    for flags in builds or [("cc", "-std=c99")]:
        build(player(header), *flags)
        done = subprocess.run(["./main"], input=inputs, capture_output=True)
        assert done.returncode == 0, done.stderr[:3000]
        found = np.frombuffer(done.stdout, outputs)
        for (name, *_), (path, _) in zip(outputs, walk(policy.action_space), strict=True):
            actions = np.array([np.ravel(pick(action, path)) for action in expected])
            np.testing.assert_allclose(found[name], actions, atol=1e-4, rtol=0)
