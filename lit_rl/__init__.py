"""Reinforcement learning for any Gymnasium environment, on Lightning and TorchRL.

The names here are public, and so are the envs of `lit_rl.tasks`. docs/public.md lists all that is.
Every module inside the package is internal, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lit_rl.utils.garbage_collection import paused_gc

if TYPE_CHECKING:
    from lit_rl.algorithms.base import Algorithm
    from lit_rl.algorithms.bc import BC
    from lit_rl.algorithms.distill import Distill
    from lit_rl.algorithms.dqn import DQN
    from lit_rl.algorithms.off_policy import OffPolicy
    from lit_rl.algorithms.ppo import PPO
    from lit_rl.algorithms.rewards import RewardStream
    from lit_rl.algorithms.rollout import Rollout
    from lit_rl.algorithms.sac import SAC
    from lit_rl.algorithms.td7 import TD7
    from lit_rl.algorithms.torchrl_loss import TorchRLOffPolicy, TorchRLOnPolicy
    from lit_rl.data.datamodule import EnvDataModule
    from lit_rl.data.datasets.episodes import Episodes
    from lit_rl.data.recorded import RecordedEpisodes
    from lit_rl.experiments.cli.fit import train
    from lit_rl.experiments.compare import compare
    from lit_rl.experiments.report import report
    from lit_rl.experiments.search.tune import tune
    from lit_rl.experiments.sweep import sweep
    from lit_rl.networks.network import Network, NetworkSpec
    from lit_rl.networks.td7 import TD7Network
    from lit_rl.policy.evaluation import evaluate
    from lit_rl.policy.exporting.export import export
    from lit_rl.policy.loading import load
    from lit_rl.policy.policies import Policies
    from lit_rl.policy.policy import Policy
    from lit_rl.policy.recording import record
    from lit_rl.policy.run_folder import Run
    from lit_rl.trainer.callbacks.curriculum import Curriculum
    from lit_rl.trainer.callbacks.evaluation import Evaluation
    from lit_rl.trainer.callbacks.live_curve import LiveCurve
    from lit_rl.trainer.callbacks.self_play import SelfPlay
    from lit_rl.trainer.trainer import Trainer
    from lit_rl.utils.errors import InputError, RunError

__all__ = [
    "BC",
    "DQN",
    "PPO",
    "SAC",
    "TD7",
    "Algorithm",
    "Curriculum",
    "Distill",
    "EnvDataModule",
    "Episodes",
    "Evaluation",
    "InputError",
    "LiveCurve",
    "Network",
    "NetworkSpec",
    "OffPolicy",
    "Policies",
    "Policy",
    "RecordedEpisodes",
    "RewardStream",
    "Rollout",
    "Run",
    "RunError",
    "SelfPlay",
    "TD7Network",
    "TorchRLOffPolicy",
    "TorchRLOnPolicy",
    "Trainer",
    "compare",
    "evaluate",
    "export",
    "load",
    "record",
    "report",
    "sweep",
    "train",
    "tune",
]

# Imported on first use: torch takes seconds to load, and `--help` must not wait for it.
_HOMES = {
    "BC": "algorithms.bc",
    "DQN": "algorithms.dqn",
    "PPO": "algorithms.ppo",
    "SAC": "algorithms.sac",
    "TD7": "algorithms.td7",
    "Algorithm": "algorithms.base",
    "Curriculum": "trainer.callbacks.curriculum",
    "Distill": "algorithms.distill",
    "EnvDataModule": "data.datamodule",
    "Episodes": "data.datasets.episodes",
    "Evaluation": "trainer.callbacks.evaluation",
    "InputError": "utils.errors",
    "LiveCurve": "trainer.callbacks.live_curve",
    "Network": "networks.network",
    "NetworkSpec": "networks.network",
    "OffPolicy": "algorithms.off_policy",
    "Policies": "policy.policies",
    "Policy": "policy.policy",
    "RecordedEpisodes": "data.recorded",
    "RewardStream": "algorithms.rewards",
    "Rollout": "algorithms.rollout",
    "Run": "policy.run_folder",
    "RunError": "utils.errors",
    "SelfPlay": "trainer.callbacks.self_play",
    "TD7Network": "networks.td7",
    "TorchRLOffPolicy": "algorithms.torchrl_loss",
    "TorchRLOnPolicy": "algorithms.torchrl_loss",
    "Trainer": "trainer.trainer",
    "compare": "experiments.compare",
    "evaluate": "policy.evaluation",
    "export": "policy.exporting.export",
    "load": "policy.loading",
    "record": "policy.recording",
    "report": "experiments.report",
    "sweep": "experiments.sweep",
    "train": "experiments.cli.fit",
    "tune": "experiments.search.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lit_rl' has no attribute {name!r}")
    with paused_gc():
        globals()[name] = getattr(import_module(f"lit_rl.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
