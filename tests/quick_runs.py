"""The smallest runs that show how an env is handled, for tests in which nothing is learnt."""

import logging

import lit_rl
from tests.helpers import fit

ON_POLICY = {"rollout_steps": 8, "hidden_sizes": [8]}
OFF_POLICY = {"hidden_sizes": [8], "batch_size": 8, "learning_starts": 32, "updates_per_step": 0.1}


def quick_fit(env="CartPole-v1", steps=64, *, model=None, algorithm=lit_rl.PPO, **keys):
    """As `fit`. With its four envs, a batch of PPO has 32 steps."""
    small = OFF_POLICY if issubclass(algorithm, lit_rl.OffPolicy) else ON_POLICY
    keys = {"logger": False, "eval_episodes": 2} | keys
    return fit(env, steps, model=small | (model or {}), algorithm=algorithm, **keys)


def warnings_in(notices):
    return [x.message for x in notices.records if x.levelno >= logging.WARNING]
