import math

import pytest
import torch

from lit_rl.algorithms.losses import clipped_policy_loss, ratio_diagnostics, value_loss


def test_policy_loss_by_hand():
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss = clipped_policy_loss(log_ratio, torch.tensor([2.0, -2, 2, -2]), clip=0.2)
    assert loss.item() == pytest.approx(-(2.4 - 3 + 1 - 1.6) / 4)
    loss.backward()  # a ratio that has already moved the right way gets no push
    assert log_ratio.grad.tolist() == pytest.approx([0, 0.75, -0.25, 0])


def test_value_loss_by_hand():
    value, target, old = torch.tensor([[2.0, 2], [3, 0], [1, 1]])
    assert value_loss(value, target, old, None).item() == (1 + 4) / 2
    assert value_loss(value, target, old, 0.5).item() == (1.5**2 + 4) / 2


def test_diagnostics_by_hand():
    found = ratio_diagnostics(torch.tensor([2.0, 1.0]).log(), clip=0.2)
    expected = {"ratio": 1.5, "approx_kl": (1 - math.log(2)) / 2, "clip_fraction": 0.5}
    assert {name: value.item() for name, value in found.items()} == pytest.approx(expected)


def test_the_huber_critic_loss_by_hand():
    value, target = torch.tensor([0.5, 3.0]), torch.zeros(2)
    assert value_loss(value, target, value, None, huber_delta=1).item() == (0.25 + 5) / 2
