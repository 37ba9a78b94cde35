"""The workloads on which we and the peers are timed."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    num_envs: int
    warm_steps: int  # left out of the timing
    timed_steps: int
    theirs: dict[str, Any]  # arguments of the peer's algorithm
    ours: dict[str, Any]  # the same network, updates and normalisation, as keys of our `fit`
    peers: tuple[str, ...] = ("stable_baselines3", "sbx", "rltools")  # by their modules
    # The counts worth trying for a peer on torch, for which one is best with small networks.
    torch_threads: range = range(1, 1024)
    has_thin_loop: bool = False

    def with_keys(self, keys: dict[str, Any]) -> "Workload":
        return replace(self, ours=self.ours | keys)

    def fit_arguments(self) -> list[str]:
        settings = {
            "total_steps": self.warm_steps + self.timed_steps,
            "eval_every": 0,
            "trainer.accelerator": "cpu",
            "data.env": self.env,
            "data.num_envs": self.num_envs,
        }
        return [f"--{key}={value}" for key, value in (self.ours | settings).items()]


# These short runs stand for long ones, which `auto` would compile.
_COMPILED = {"model.compile": "true"}
_ONE, _SEVERAL = range(1, 2), range(2, 1024)


def _task(config: str, env: str, num_envs: int, warm_steps: int, timed_steps: int) -> Workload:
    """A shipped config, for which no peer has the network."""
    ours = {"config": config, **_COMPILED}
    return Workload("PPO", f"lit_rl.tasks:{env}", num_envs, warm_steps, timed_steps, {}, ours, ())


def _ppo(steps: int, minibatch: int, hidden: list[int], epochs: int = 10) -> tuple[dict, dict]:
    theirs = {"n_steps": steps, "batch_size": minibatch, "n_epochs": epochs}
    return theirs | {"policy_kwargs": {"net_arch": hidden}}, {
        "model": "lit_rl.PPO",  # or `auto` would choose another network than the peers'
        "model.rollout_steps": steps,
        "model.minibatch_size": minibatch,
        "model.epochs": epochs,
        **_COMPILED,
        "model.hidden_sizes": hidden,
        "model.network.log_std_init": 0,
        "model.objective.value_coef": 0.5,
        "model.normalize.rewards": "true",
        "model.normalize.value_targets": "false",
    }


_FULL_DQN = Workload(
    "DQN",
    "ALE/SpaceInvaders-v5",
    num_envs=8,
    warm_steps=2000,
    timed_steps=3000,
    theirs={
        "batch_size": 64,
        "learning_starts": 1000,
        "train_freq": 1,
        "buffer_size": 20_000,
        "exploration_initial_eps": 0.01,
        "exploration_final_eps": 0.01,
    },
    ours={
        "config": "dqn_atari",
        "model.learning_starts": 1000,
        "model.buffer_size": 20_000,
        "model.epsilon_start": 0.01,
        **_COMPILED,
    },
    peers=("stable_baselines3",),  # SBX takes ten minutes a run, and RLtools has no DQN
    torch_threads=_SEVERAL,
)
_SAC = Workload(
    "SAC",
    "HalfCheetah-v5",
    num_envs=1,
    warm_steps=2000,
    timed_steps=1000,
    theirs={
        "batch_size": 256,
        "learning_starts": 1000,
        "train_freq": 256,  # as our batches are; RLtools can only alternate steps and updates
        "gradient_steps": 256,
        "policy_kwargs": {"net_arch": [256, 256]},
    },
    ours={"model": "lit_rl.SAC", "model.normalize.observations": "false", **_COMPILED},
    torch_threads=_SEVERAL,
)
_SMALL_SAC = replace(
    _SAC,
    env="Pendulum-v1",
    timed_steps=5120,
    theirs=_SAC.theirs | {"batch_size": 100, "policy_kwargs": {"net_arch": [64, 64]}},
    ours=_SAC.ours | {"model.batch_size": 100, "model.hidden_sizes": [64, 64]},
    torch_threads=_ONE,
    has_thin_loop=True,
)
# An env in plain Python, as a user's own is. No library has a native copy of it.
_PYTHON = Workload("PPO", "Pendulum-v1", 16, 30720, 61440, *_ppo(64, 256, [64, 64]))
_PYTHON = replace(_PYTHON, torch_threads=_ONE, has_thin_loop=True)
_SMALL = Workload("PPO", "HalfCheetah-v5", 16, 4096, 20480, *_ppo(128, 64, [64, 64]))
_WIDE = Workload("PPO", "Hopper-v5", 8, 16384, 32768, *_ppo(2048, 512, [256, 256]))
_MEMORY = replace(
    _PYTHON,
    algorithm="RecurrentPPO",
    warm_steps=2048,
    timed_steps=8192,
    theirs=_PYTHON.theirs | {"policy_kwargs": {"net_arch": [64, 64], "lstm_hidden_size": 64}},
    ours=_PYTHON.ours | {"model.network.memory": "lstm", "model.network.memory_size": 64},
    peers=("sb3_contrib",),
    has_thin_loop=False,
)
_GRAPH = _task("ppo_coverworld", "CoverWorld-v0", 64, 4096, 6144)
_SWITCHES = ("model.network.dueling", "model.objective.double", "model.replay.prioritized")

WORKLOADS = {
    "ppo-small": replace(_SMALL, torch_threads=_ONE),
    "ppo-wide": replace(_WIDE, torch_threads=_SEVERAL),
    "ppo-python": _PYTHON,
    "ppo-humanoid": Workload("PPO", "Humanoid-v5", 16, 2048, 12288, *_ppo(128, 256, [256, 256], 5)),
    "ppo-memory": _MEMORY,
    "sac-small": _SMALL_SAC,
    "sac": _SAC,
    "dqn-atari": _FULL_DQN.with_keys(dict.fromkeys(_SWITCHES, "false")),
    "graph": _GRAPH.with_keys({"model.minibatch_size": 64}),
    "cards": _task("ppo_cards", "OpenSpiel-v0", 128, 16384, 32768),
    "platformer": _task("ppo_platformer", "LeafHop-v0", 64, 4096, 16384),
}
# Timed in the same turns as a workload, against the same peers.
VARIANTS = {
    "dqn-atari": {"dueling, double and prioritised": _FULL_DQN},
    "ppo-python": {"one thread": _PYTHON.with_keys({"threads": 1})},
    "sac-small": {"one step a batch": _SMALL_SAC.with_keys({"model.rollout_steps": 1})},
}
