import numpy as np
import pytest
import torch
from torchrl.objectives.value.functional import generalized_advantage_estimate

from lit_rl.algorithms.returns import episode_sums, generalized_advantages


def test_advantages_equal_a_hand_calculation():
    # Step 1 times out into a state worth 10. Step 3 terminates, so its 99 must not count.
    advantage = generalized_advantages(
        reward=torch.tensor([[1.0, 2, 3, 4, 5]]),
        value=torch.tensor([[1.0, 2, 4, 6, 2]]),
        next_value=torch.tensor([[2.0, 10, 6, 99, 8]]),
        terminated=torch.tensor([[0, 0, 0, 1, 0]]).bool(),
        done=torch.tensor([[0, 1, 0, 1, 0]]).bool(),
        gamma=0.5,
        gae_lambda=0.5,
    )
    # The one-step errors are 1, 5, 2, -2 and 7.
    assert advantage.tolist() == [[2.25, 5, 1.5, -2, 7]]


@pytest.mark.parametrize("seed", range(20))
def test_advantages_equal_torchrls(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 5), rng.integers(1, 300))
    reward, value, next_value = torch.tensor(rng.normal(size=(3, *shape)))
    terminated, truncated = torch.tensor(rng.random((2, *shape)) < rng.choice([0, 0.02, 0.3]))
    done, (gamma, lam) = terminated | truncated, rng.choice([0, 0.9, 0.99, 1], 2).tolist()
    columns = (item[..., None] for item in (value, next_value, reward, done, terminated))
    expected, _ = generalized_advantage_estimate(*torch.tensor(np.r_[gamma, lam]), *columns)
    ours = generalized_advantages(reward, value, next_value, terminated, done, gamma, lam)
    torch.testing.assert_close(ours, expected[..., 0])


@pytest.mark.parametrize("seed", range(10))
def test_episode_sums_carry_over_batch_edges(seed):
    rng = np.random.default_rng(seed)
    values, done = torch.tensor(rng.normal(size=(3, 60))), torch.tensor(rng.random((3, 60)) < 0.2)
    expected, total = torch.zeros_like(values), torch.zeros(3).double()
    for step in range(60):
        expected[:, step] = total = values[:, step] + 0.9 * total
        total = total * ~done[:, step]
    carried, pieces, size = torch.zeros(3).double(), [], int(rng.integers(1, 25))
    for piece in zip(values.split(size, 1), done.split(size, 1), strict=True):
        sums, carried = episode_sums(*piece, carried, 0.9)
        pieces.append(sums)
    torch.testing.assert_close(torch.cat(pieces, 1), expected)


def test_episode_sums_a_step_at_a_time_equal_those_of_the_whole():
    values, done, carried = torch.randn(3, 20), torch.rand(3, 20) < 0.3, torch.randn(3)
    expected, steps = episode_sums(values, done, carried, 0.9), []
    for value, end in zip(values.split(1, 1), done.split(1, 1), strict=True):
        sums, carried = episode_sums(value, end, carried, 0.9)
        steps.append(sums)
    torch.testing.assert_close((torch.cat(steps, 1), carried), expected)
