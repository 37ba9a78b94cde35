import torch
from torch import distributions
from torch.testing import assert_close

from lit_rl.networks.distributions import Categorical, Gaussian


def test_gaussian_equals_torchs():
    mean, log_std = torch.randn(20_000, 3), torch.randn(3)
    ours, theirs = Gaussian(mean, log_std), distributions.Normal(mean, log_std.exp())
    action = ours.sample()
    assert_close(ours.log_prob(action), theirs.log_prob(action).sum(-1))
    assert_close(ours.entropy(), theirs.entropy().sum(-1))
    assert_close((action - mean).std(0), log_std.exp(), rtol=0.02, atol=0)


def test_categorical_equals_torchs():
    logits = torch.randn(4).expand(20_000, 4)
    ours, theirs = Categorical(logits[:, None]), distributions.Categorical(logits=logits)
    action = ours.sample()
    assert_close(ours.log_prob(action), theirs.log_prob(action[:, 0]))
    assert_close(ours.entropy(), theirs.entropy())
    assert_close(action[:, 0].long().bincount() / 20_000, theirs.probs[0], rtol=0, atol=0.01)
