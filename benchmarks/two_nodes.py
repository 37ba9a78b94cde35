"""Train with two torchrun agents in network namespaces of their own.

One run goes unbroken. In another, ranks are killed, and torchrun must bring them back to the same
weights. It needs root and iproute2.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning import Callback

import lit_rl
from benchmarks.processes import FIT, finish, start

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # on a cable that joins only the two namespaces
SETTINGS = [
    "--config=ppo_mujoco_ddp",
    "--data.env=InvertedPendulum-v5",
    "--model.rollout_steps=128",
    "--total_steps=200000",
    "--checkpoint_seconds=1",
    "--threads=1",
    "--trainer.callbacks=benchmarks.two_nodes.SaveWeights",
]


class SaveWeights(Callback):
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        Path("training").touch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        torch.save(pl_module.policy.state_dict(), "weights.pt")


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def joined_namespaces() -> Iterator[list[str]]:
    names = [f"lit-rl-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def train(root: Path, rendezvous: str, losses: int) -> dict[str, Any]:
    """The final weights of a job that loses this many ranks, on each node in turn."""
    with joined_namespaces() as names, ExitStack() as stack:
        folders, agents = [root / f"node-{node}" for node in range(2)], []
        for node, name in enumerate(names):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            torchrun += [f"--max-restarts={losses}", f"--local-addr={ADDRESSES[node]}"]
            if rendezvous == "static":
                torchrun += [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
            else:
                torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}"]
                torchrun += [f"--rdzv-conf=is_host={node == 0}"]
            command = ["ip", "netns", "exec", name, *torchrun, *FIT[1:], *SETTINGS]
            agents.append(start(command, folders[node]))
            stack.callback(agents[-1].terminate)
        for loss in range(losses):
            while not (folders[0] / "training").exists():
                if agents[0].poll() is not None:
                    sys.exit(f"The job ended before loss {loss + 1}: see {root}")
                time.sleep(0.1)
            (folders[0] / "training").unlink()
            time.sleep(6)
            (rank,) = psutil.Process(agents[(loss + 1) % 2].pid).children()
            rank.kill()
        for agent, folder in zip(agents, folders, strict=True):
            finish(agent, folder)
    weights = [torch.load(folder / "weights.pt") for folder in folders]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    (run,) = root.glob("*/runs/*")
    resumes = (folders[0] / "stderr").read_text().count("Resuming")
    score = lit_rl.evaluate(lit_rl.Run(run).last_checkpoint)["return_mean"]
    print(f"{resumes} resumes. The nodes' weights are identical, and score {score:.0f}.")
    return weights[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--losses", type=int, default=3)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "cable"
    root = Path(tempfile.mkdtemp(prefix="two-nodes-"))
    unbroken = train(root / "unbroken", "static", 0)
    for rendezvous in ("static", "c10d"):
        broken = train(root / rendezvous, rendezvous, options.losses)
        torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
        print(f"With the {rendezvous} rendezvous, they are those of the unbroken run.", flush=True)


if __name__ == "__main__":
    main()
