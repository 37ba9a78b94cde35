"""An exported header's speed beside onnxruntime, its size, and its check on other processors.

The ports need Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm, and clang,
lld, wasi-libc, libclang-rt-dev-wasm32 and Node.
"""

import argparse
import subprocess
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime

import lit_rl

_CALLS = 200_000
_STRICT = "-std=c99 -Wall -Wextra -Werror"
_TIMED = f"""#include <stdio.h>
#include <time.h>
void act(const float *, float *);
int main(void) {{
    float observation[11] = {{0}}, action[3] = {{0}};
    clock_t start = clock();
    for (int i = 0; i < {_CALLS}; i++) {{
        observation[i % 11] = action[0];
        act(observation, action);
    }}
    printf("%f", (clock() - start) * 1e6 / CLOCKS_PER_SEC / {_CALLS});
}}
"""
_CHECKS = """#include "plain.h"
#include "memory.h"
int check(void) { return plain_check() + memory_check(); }
"""
# It turns the FPU on, and gives the result to the debugger's call for an exit (semihosting).
_CORTEX_START = """int check(void);
static void start(void) {
    *(volatile unsigned *)0xE000ED88 |= 0xF << 20;
    __asm__ volatile("dsb; isb");
    unsigned result[2] = {0x20026, 100 + check()};
    register unsigned call __asm__("r0") = 0x20;
    register unsigned *block __asm__("r1") = result;
    __asm__ volatile("bkpt 0xAB" : : "r"(call), "r"(block) : "memory");
}
__attribute__((used, section(".vectors")))
static void (*const vectors[])(void) = {(void (*)(void))0x20010000, start};
"""
_NODE = """WebAssembly.instantiate(fs.readFileSync('check.wasm'))
    .then(x => console.log(x.instance.exports.check()))"""


def shell(command: str, folder: Path, status: int = 0) -> str:
    done = subprocess.run(
        command, shell=True, cwd=folder, capture_output=True, text=True, timeout=300
    )
    if done.returncode != status:
        raise SystemExit(f"{command}\nended with {done.returncode}: {done.stderr}")
    return done.stdout


def speed(folder: Path) -> None:
    (folder / "act.c").write_text(
        '#include "plain.h"\nvoid act(const float *x, float *y) { plain_act(x, y); }\n'
    )
    (folder / "timed.c").write_text(_TIMED)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "plain.onnx", options)
    network, inputs = lit_rl.load(folder / "plain").network, {"observation": np.zeros((1, 11), "f")}
    weights = sum(
        x.nbytes for x in (*network.actor.parameters(), *network.action_head.mean.parameters())
    )
    for compiler in ("gcc -O2", "clang -O2"):
        shell(f"{compiler} {_STRICT} -c act.c && {compiler} timed.c act.o -o timed -lm", folder)
        ours, theirs = [], []
        for _ in range(5):
            ours.append(float(shell("./timed", folder)))
            start = time.process_time()
            for _ in range(_CALLS):
                session.run(None, inputs)
            theirs.append((time.process_time() - start) * 1e6 / _CALLS)
        size = (folder / "act.o").stat().st_size
        print(
            f"| {compiler} | {median(ours):.2f} µs | {median(theirs):.2f} µs | "
            f"{median(theirs) / median(ours):.1f} | {size:,} bytes | {size / weights:.2f} |"
        )


def cortex(folder: Path) -> None:
    (folder / "start.c").write_text(_CORTEX_START)
    target = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
    layout = "-nostartfiles -Wl,--section-start=.vectors=0,-Tdata=0x20000000,--entry=0"
    shell(
        f"arm-none-eabi-gcc {target} {_STRICT} -O2 {layout} start.c check.c -lm -o check.elf",
        folder,
    )
    machine = "-machine mps2-an386 -nographic -nic none -semihosting"
    shell(f"qemu-system-arm {machine} -kernel check.elf </dev/null", folder, status=100)
    print("Both headers pass their checks on a Cortex-M4 under QEMU.")


def wasm(folder: Path) -> None:
    flags = "--target=wasm32-wasi -nostartfiles -Wl,--no-entry,--export=check,--strip-all"
    shell(f"clang {flags} {_STRICT} -O2 check.c -o check.wasm", folder)
    wrong, size = int(shell(f'node -e "{_NODE}"', folder)), (folder / "check.wasm").stat().st_size
    print(
        f"Under Node, {wrong} outputs are wrong. Both policies take {size:,} bytes of WebAssembly."
    )


def main() -> None:
    parts = {x.__name__: x for x in (speed, cortex, wasm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--folder", type=Path, default=Path("runs/header"))
    options = parser.parse_args()
    folder = options.folder
    for name, memory in {"plain": None, "memory": "gru"}.items():
        model = {"network": {"memory": memory}, "compile": False}
        run = lit_rl.train(
            "ppo_default",
            env="Hopper-v5",
            model=model,
            total_steps=10_000,
            eval_every=0,
            run_dir=folder / name,
        )
        lit_rl.export(run, folder / f"{name}.h")
    lit_rl.export(folder / "plain", folder / "plain.onnx", float32=True)
    (folder / "check.c").write_text(_CHECKS)
    for name in options.parts:
        parts[name](folder)


if __name__ == "__main__":
    main()
