"""DQN on an action with several choices."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import lit_rl
from lit_rl.networks.branches import Branches
from lit_rl.networks.distributions import ILLEGAL
from lit_rl.networks.q_network import quantile_values
from tests.helpers import assert_compiled_equals_eager, fit, slow
from tests.space_envs import Quiz


def q_values(sizes, outputs, mask=None, epsilon=0.0):
    given = quantile_values(outputs, {}, torch.tensor(epsilon))
    return Branches(sizes)(given, {} if mask is None else {"action_mask": mask})


def test_a_value_by_hand():
    # Three options, two options, and then their six combinations with the first varying fastest.
    outputs = torch.tensor([1.0, 2, 3, 10, 20, 100, 200, 300, 400, 500, 600])
    q = q_values([3, 2], torch.stack([outputs - 1, outputs + 1], 1)[None])
    action, value = torch.tensor([[1.0, 1.0]]), (2 + 20 + 500) / 3
    assert q.of(action).item() == pytest.approx(value)
    assert q.quantiles_of(action)[0].tolist() == pytest.approx([value - 1, value + 1])
    assert q.mode().tolist() == [[2, 1]]


@pytest.mark.parametrize("sizes", [[3, 2], [2] * 9, [130, 2], [5, 1, 7, 6]], ids=str)
def test_the_greedy_action_is_the_best_legal_one_and_random_ones_are_legal(sizes):
    torch.manual_seed(0)
    actions = torch.tensor(list(itertools.product(*map(range, sizes))))
    starts = torch.tensor([0, *np.cumsum(sizes)[:-1]])
    mask = torch.rand(sum(sizes)) < 0.7
    mask[starts] = True
    outputs = torch.randn(1, Branches(sizes).outputs, 3).expand(len(actions), -1, -1)
    q = q_values(sizes, outputs, mask.expand(len(actions), -1), epsilon=1.0)
    values, is_legal = q.of(actions), mask[actions + starts].all(1)
    assert values.gt(ILLEGAL).equal(is_legal)
    assert q.mode()[0].tolist() == actions[values.argmax()].tolist()
    torch.testing.assert_close(q.quantiles_of(actions).mean(1)[is_legal], values[is_legal])
    assert mask[q.sample().long() + starts].all()


class Lock(Quiz):
    """Pays for two choices that differ, or that agree. No sum of a value for each can tell."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.MultiDiscrete([2, 2])
        self.score = lambda action, answer: (action[0] != action[1]) == answer


def test_it_learns_the_value_of_every_combination():
    model = {"lr": 1e-2, "epsilon_end": 1.0}
    _, dqn = fit(Lock, 800, algorithm=lit_rl.DQN, model=model)
    q = dqn.policy.network({"observation": torch.full((4,), 3)})  # the answer is 1
    values = q.of(torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]))
    assert values.tolist() == pytest.approx([0, 1, 1, 0], abs=0.1)


class Wide(Quiz):
    """4,096 actions, which make two branches."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.MultiBinary(12)
        self.score = lambda action, answer: np.mean(action == (np.arange(12) + answer) % 2)


@pytest.mark.parametrize(
    "network", [{}, slow({"quantiles": 4}), slow("tests.networks_of_users.OnlyActor")], ids=str
)
def test_it_learns_among_more_actions_than_it_has_tried(network):
    model = {"lr": 1e-2, "epsilon_end": 0.5, "network": network}
    run, _ = fit(Wide, 1200, algorithm=lit_rl.DQN, model=model)
    assert lit_rl.evaluate(run.last_checkpoint, 20, env=Wide)["return_mean"] > 0.85  # chance: 0.5


@pytest.mark.usefixtures("inductor_only_with_all")
def test_the_compiled_update_equals_the_eager_one(notices):
    env = partial(Quiz, answer="multi-discrete", length=3)
    assert_compiled_equals_eager(notices, env, 96, algorithm=lit_rl.DQN, model={})
