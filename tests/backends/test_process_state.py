"""What an env or a script does to process-wide state does not reach the learner."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch

import lit_rl
from lit_rl.utils.process_state import TorchDefaults, standard_defaults
from tests.envs import Clock, Dice
from tests.helpers import assert_same_weights, curve
from tests.quick_runs import quick_fit


@pytest.fixture(autouse=True)
def _defaults_put_back():
    with standard_defaults():
        yield


def meddle():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)


class Meddling(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        meddle()

    def step(self, action):
        assert torch.zeros(1).dtype == torch.float64
        meddle()
        torch.rand(3)
        return self.env.step(action)


class Noisy(lit_rl.PPO):
    """Draws from every global generator."""

    def loss(self, minibatch):
        terms = super().loss(minibatch)
        return terms | {"loss": terms["loss"] * (random.random() + np.random.rand())}


@pytest.mark.parametrize(
    ("algorithm", "data"), [(Noisy, {}), (lit_rl.SAC, {}), (Noisy, {"collector": "torchrl"})]
)
def test_an_env_that_seeds_generators_and_sets_defaults_changes_nothing(algorithm, data):
    keys = {"algorithm": algorithm, "eval_every": 32}
    plain, first = quick_fit("Dice-v0", data=data, **keys)
    meddled, second = quick_fit("Dice-v0", data=data | {"wrappers": [Meddling]}, **keys)
    assert curve(meddled) == curve(plain)
    assert_same_weights(second.policy.state_dict(), first.policy.state_dict())
    assert lit_rl.evaluate(meddled, 2) == lit_rl.evaluate(plain, 2)
    assert TorchDefaults.present() == TorchDefaults()


def test_a_game_loop_that_seeds_generators_changes_nothing():
    def trained(before_each_move):
        def play(policy):
            for _ in range(20):
                before_each_move()
                action = policy.act([0.0], greedy=False)
                yield [{"observation": [0.0], "action": action, "reward": action, "done": True}]

        source = lit_rl.RecordedEpisodes(play, Clock.observation_space, Clock.action_space)
        return curve(
            lit_rl.Trainer(40, threads=1, logger=False).fit(
                lit_rl.PPO(epochs=1, hidden_sizes=[8]), source
            )
        )

    assert trained(meddle) == trained(lambda: None)


@pytest.mark.parametrize(
    "defaults", [TorchDefaults(torch.float64), TorchDefaults(device=torch.device("meta"))], ids=str
)
def test_the_defaults_of_a_script_reach_its_envs_alone(defaults):
    seen = set()

    class Looking(gym.Wrapper):
        def step(self, action):
            seen.add(TorchDefaults.present())
            return self.env.step(action)

    keys = {"data": {"wrappers": [Looking]}, "eval_every": 64}
    plain, _ = quick_fit("Taxi-v4", eval_max_steps=5, **keys)
    action = lit_rl.load(plain).act(7, np.ones(6))
    seen.clear()
    defaults.swap_in()
    run, _ = quick_fit("Taxi-v4", eval_max_steps=5, **keys)
    assert curve(run) == curve(plain)
    assert lit_rl.load(run).act(7, np.ones(6)) == action
    assert seen == {defaults} == {TorchDefaults.present()}


def test_an_envs_own_draws_follow_the_seed_and_never_repeat():
    def draws(seed):
        found = []

        class Drawing(Dice):
            def step(self, action):
                found.extend([random.random(), np.random.rand(), torch.rand(1).item()])
                return super().step(action)

        quick_fit(Drawing, 16, model={"rollout_steps": 2}, seed_everything=seed)
        return found

    first = draws(1)
    assert first == draws(1)
    assert len({*first, *draws(2)}) == 2 * 3 * 16


def test_an_envs_seeding_does_not_change_how_cudnn_picks_its_algorithms():
    class AsInIsaacLab(Clock):
        def reset(self, **keywords):
            torch.backends.cudnn.benchmark = True
            return super().reset(**keywords)

    class Noting(lit_rl.PPO):
        def loss(self, minibatch):
            seen.add(torch.backends.cudnn.benchmark)
            return super().loss(minibatch)

    seen = set()
    quick_fit(AsInIsaacLab, algorithm=Noting, eval_every=32, eval_max_steps=2)
    assert seen == {False}
