"""The cells of the support table in docs/spaces.md, as runs.

`python -m tests.combinations NAME...` checks the named ones, and is what two ranks run.
"""

import math
import re
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from lightning import Callback
from torchrl.envs import GymEnv

import lit_rl
from tests.helpers import ROOT, assert_same_weights, saved_steps, weights
from tests.onnx_checks import assert_same_actions, shaken
from tests.probe_env import ACTIONS, BOX, Probe


def as_torchrl(actions):
    return GymEnv("Pendulum-v1" if actions == "box" else "CartPole-v1")


def as_batch(num_envs, actions):
    return gym.vector.SyncVectorEnv([partial(Probe, actions)] * num_envs)


def episodes(policy=None, *, actions, observations="box"):
    env, found = Probe(actions, observations), []
    env.action_space.seed(0)
    for seed in range(8):
        (observation, _), ends = env.reset(seed=seed), [False]
        found.append([])
        while not any(ends):
            action = policy.act(observation, greedy=False) if policy else env.action_space.sample()
            following, reward, *ends, _ = env.step(action)
            step = {"observation": observation, "action": action, "reward": reward}
            found[-1].append(step | {"done": any(ends)})
            observation = following
    return found


@dataclass
class Kind:
    """What one entry of the table's first column asks of a run."""

    env: str = "tests.probe_env:Probe"
    env_kwargs: dict = field(default_factory=dict)
    data: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    episodes_as: str | None = None
    self_play: bool = False
    exact: bool = True


def probe(**env_kwargs):
    return Kind(env_kwargs=env_kwargs)


def legal(way):
    return Kind("tests.space_envs:Legal", {"way": way})


ROWS = {
    "Observations: Box": {"flat": probe(observations="flat")},
    "Observations: Dict": {"structured": probe(observations="structured")},
    "Actions: Discrete": {"discrete": probe(actions="discrete")},
    "Actions: Box": {x: probe(actions=x) for x in ("box", "boxes")},
    "Actions: Multi": {x: probe(actions=x) for x in ("multi-discrete", "multi-binary")},
    "Actions: Dict": {"mixed": probe(actions="mixed")},
    "Action masks": {"mask": legal("key"), "list": legal("list")},
    "Worker processes": {
        "workers": Kind(data={"backend": "workers", "num_workers": 1}),
        "torchrl-env": Kind("tests.combinations:as_torchrl", exact=False),
        "batched": Kind("tests.combinations:as_batch", exact=False),
    },
    "Many agents": {"agents": Kind("tests.agent_envs:Nim")},
    "TorchRL's own": {"stock": Kind(data={"collector": "torchrl"}, exact=False)},
    "Recorded episodes": {"recorded": Kind(episodes_as="recorded", exact=False)},
    "Self-play": {"self-play": Kind(self_play=True)},
    "A dataset alone": {"dataset": Kind(episodes_as="dataset")},
    "Demonstrations": {
        "demonstrations": Kind(episodes_as="demonstrations"),
        "hindsight": Kind(
            env_kwargs={"observations": "goals"}, model={"replay": {"hindsight": True}}
        ),
    },
}
# The table's last rows hold for every run, so they vary across the others.
EVERY_RUN = "Your own network", "DDP, mixed precision", "Exact resume"
VARIANTS = "own-network", "bf16", "export"
MEMORY = {"memory": "gru", "memory_size": 4, "sequence_length": 4}
COLUMNS = ["PPO", "DQN", "SAC", "TD7", "memory", "DQN+memory", "SAC+memory"]


class OwnTD7(lit_rl.TD7Network):
    pass


class StopHalfWay(Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        trainer.should_stop = pl_module.env_steps >= 64 * trainer.world_size


@dataclass
class Cell:
    kind: Kind
    column: str
    entry: str
    variant: str  # the one that the quick suite runs it with

    @property
    def is_supported(self):
        return self.entry != "no"

    @property
    def has_memory(self):
        return self.column.endswith("memory")

    def fit(self, run_dir, variants=(), devices=1, stop=False):
        kind, name = self.kind, self.column.removesuffix("+memory").replace("memory", "PPO")
        algorithm = getattr(lit_rl, "BC" if self.entry == "as BC" else name)
        model = {"hidden_sizes": [8], "rollout_steps": 8, "compile": False}
        if algorithm.is_off_policy:
            model |= {"buffer_size": 200, "batch_size": 8, "learning_starts": 32}
            model |= {"updates_per_step": 0.125}
        network = dict(MEMORY) if self.has_memory else {}
        env_kwargs = dict(kind.env_kwargs)
        if kind.env.startswith(("tests.combinations", "tests.probe_env")):
            env_kwargs.setdefault("actions", "box" if name in ("SAC", "TD7") else "discrete")
        if "own-network" in variants:
            network["class_path"] = (
                "tests.combinations.OwnTD7"
                if name == "TD7"
                else "tests.networks_of_users.OnlyActor"
            )
        if kind.episodes_as == "recorded":
            play = partial(episodes, **env_kwargs)
            data = lit_rl.RecordedEpisodes(play, BOX, ACTIONS[env_kwargs["actions"]])
        else:
            given = {kind.episodes_as: episodes(**env_kwargs)} if kind.episodes_as else {}
            data = lit_rl.EnvDataModule(kind.env, 2, env_kwargs=env_kwargs, **kind.data, **given)
        trainer = lit_rl.Trainer(
            128 * devices,
            run_dir=run_dir,
            eval_every=0,
            threads=1,
            accelerator="cpu",
            devices=devices,
            precision="bf16-mixed" if "bf16" in variants else "32-true",
            callbacks=[lit_rl.SelfPlay(every=48)] * kind.self_play + [StopHalfWay()] * stop,
        )
        return trainer.fit(algorithm(**model, **kind.model, network=network), data)

    def check(self, variants, devices=1, folder=Path()):
        """It is refused before it trains; or else it trains, resumes exactly and exports."""
        fit = partial(self.fit, variants=variants, devices=devices)
        if not self.is_supported or (self.has_memory and "own-network" in variants):
            # PPO has no argument `replay`.
            with pytest.raises(
                TypeError
                if self.kind.model and self.column in ("PPO", "memory")
                else lit_rl.InputError
            ):
                fit(folder / "refused")
            assert not lit_rl.Run(folder / "refused").last_checkpoint.exists()
            return
        assert saved_steps(fit(folder / "resumed", stop=True)) < 128 * devices
        resumed = fit(folder / "resumed")
        last = resumed.metrics()[-1]
        assert last["updates"] > 0
        assert math.isfinite(last["loss"])
        if self.kind.exact:
            assert_same_weights(weights(resumed), weights(fit(folder / "unbroken")))
        if "export" in variants:
            assert_exported_alike(resumed)


def assert_exported_alike(run):
    checkpoint = shaken(run)
    policy = lit_rl.load(checkpoint)
    if hasattr(policy, "groups"):
        assert lit_rl.export(checkpoint, "policy.onnx").exists()
        return
    space = policy.observation_space
    space.seed(0)
    samples = [space.sample() for _ in range(20)]
    if isinstance(space, spaces.Dict):
        samples = [x for x in samples if np.any(x.get("action_mask", x.get("legal_actions", 1)))]
    assert_same_actions(checkpoint, [samples])


def cells():
    page = (ROOT / "docs/spaces.md").read_text().split("\n## ")[1]
    _, *lines = re.findall(r"^\| (.*) \|$", re.sub(r"\[(.*?)\]\(.*?\)", r"\1", page), re.M)
    found = {}
    for title, *entries in (line.split(" | ") for line in lines):
        if title.startswith(EVERY_RUN):
            assert "no" not in entries
            continue
        (kinds,) = (kinds for start, kinds in ROWS.items() if title.startswith(start))
        for name, kind in kinds.items():
            for column, entry in zip(COLUMNS, entries, strict=True):
                variant = VARIANTS[len(found) % len(VARIANTS)]
                found[f"{column}-{name}"] = Cell(kind, column, entry, variant)
    return found


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print("Checking", name, flush=True)
        cells()[name].check({cells()[name].variant} - {"export"}, devices=2, folder=Path(name))
