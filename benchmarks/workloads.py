"""The workloads on which we and the peers are timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    env: str
    num_envs: int
    rollout_steps: int
    minibatch_size: int
    hidden_sizes: list[int]
    warm_steps: int  # left out of the timing
    timed_steps: int
    epochs: int = 10

    def fit_arguments(self) -> list[str]:
        """The peer's network, updates and normalisation, as arguments of our `fit`."""
        settings = {
            "total_steps": self.warm_steps + self.timed_steps,
            "eval_every": 0,
            "trainer.accelerator": "cpu",
            "data.env": self.env,
            "data.num_envs": self.num_envs,
            "model.rollout_steps": self.rollout_steps,
            "model.minibatch_size": self.minibatch_size,
            "model.epochs": self.epochs,
            "model.hidden_sizes": self.hidden_sizes,
            "model.network.log_std_init": 0,
            "model.objective.value_coef": 0.5,
            "model.normalize.rewards": "true",
            "model.normalize.value_targets": "false",
        }
        return [f"--{key}={value}" for key, value in settings.items()]


WORKLOADS = {
    "ppo-small": Workload("HalfCheetah-v5", 16, 128, 64, [64, 64], 4096, 20480),
    "ppo-wide": Workload("Hopper-v5", 8, 2048, 512, [256, 256], 16384, 32768),
}
