"""Train with two torchrun agents in network namespaces of their own. Needs root and iproute2."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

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
    "--run_dir=run",
    "--threads=1",
    "--trainer.callbacks=benchmarks.two_nodes.SaveWeights",
]


class SaveWeights(Callback):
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


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "cable"
    with tempfile.TemporaryDirectory() as root, joined_namespaces() as names:
        folders, agents = [Path(root, name) for name in names], []
        for node, name in enumerate(names):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            torchrun += [f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
            command = ["ip", "netns", "exec", name, *torchrun, *FIT[1:], *SETTINGS]
            agents.append(start(command, folders[node]))
        for agent, folder in zip(agents, folders, strict=True):
            finish(agent, folder)
        torch.testing.assert_close(*(torch.load(f / "weights.pt") for f in folders), rtol=0, atol=0)
        score = lit_rl.evaluate(folders[0] / "run/checkpoints/last.ckpt")["return_mean"]
        training = lit_rl.Run(folders[0] / "run").metrics()[-1]["return_mean"]
    print(f"The nodes' weights are identical. Score {score:.0f}, training return {training:.0f}.")


if __name__ == "__main__":
    main()
