"""Acting in rollouts, whose noise is drawn ahead and whose arrays are made for a whole batch."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import lit_rl
from tests.helpers import Batches, fit


class MaskedNowAndThen(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.steps = 0

    def step(self, action):
        *outcome, _ = self.env.step(action)
        self.steps += 1
        return *outcome, {"action_mask": np.array([1, 1])} if self.steps % 16 in (
            3,
            4,
            8,
            13,
        ) else {}


def test_a_mask_that_comes_and_goes_leaves_the_draws_as_they_are_eagerly():
    def actions(compiles):
        model = {"compile": compiles, "rollout_steps": 8, "hidden_sizes": [16], "lr": 1e-9}
        _, ppo = fit(MaskedNowAndThen, 160, model=model, callbacks=[batches := Batches()])
        assert (ppo.compiler.fallback_reason is None) == compiles
        return [x["action"] for x in batches.seen]

    torch.testing.assert_close(actions(True), actions(False))


class Hoarder(lit_rl.Network):
    """Keeps what it acts on, and has a parameter that is not a float."""

    seen = []  # noqa: RUF012

    def __init__(self, spec):
        super().__init__()
        self.order = nn.Parameter(torch.arange(4), requires_grad=False)
        self.layer = nn.Linear(4, 3)

    def actor(self, observation):
        if torch.is_inference_mode_enabled():
            self.seen.append(observation["observation"])
        return self.layer(observation["observation"][:, self.order])[:, :2]

    def critic(self, observation):
        return self.layer(observation["observation"])[:, 2]


def test_a_later_step_does_not_overwrite_an_observation_that_a_network_keeps():
    model = {"network": {"class_path": Hoarder}, "normalize": {"observations": False}}
    fit(steps=128, model=model, callbacks=[batches := Batches()])
    assert torch.equal(torch.stack(Hoarder.seen, dim=1), batches.seen[0]["observation"])


class Faulty(gym.Wrapper):
    """Its fourth reward is NaN. It then goes on, gives a NaN observation, or raises."""

    def __init__(self, later):
        super().__init__(gym.make("Pendulum-v1"))
        self.later, self.steps = later, 0

    def step(self, action):
        assert np.isfinite(action).all()
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == 6 and self.later == "raises":
            raise ZeroDivisionError
        if self.steps == 6 and self.later == "observation":
            observation = observation * np.float32("nan")
        return observation, np.nan if self.steps == 4 else reward, *rest


@pytest.mark.parametrize("later", ["nothing", "observation", "raises"])
def test_the_first_fault_of_a_batch_is_named_and_never_learnt_from(later):
    batches = Batches()
    with pytest.raises(lit_rl.InputError, match=r"Env 0, step 4 .*reward"):
        fit(lambda: Faulty(later), callbacks=[batches])
    assert not batches.seen
