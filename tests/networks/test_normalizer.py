import numpy as np
import pytest
import torch

from lit_rl.networks.normalizer import Normalizer


@pytest.mark.parametrize("seed", range(10))
def test_any_split_gives_the_true_mean_and_spread(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal([0, 1e9, 5e8 + 0.1, -3], [1, 0.01, 0, 1e-4], size=(500, 4))
    normalizer = Normalizer((4,))
    for piece in np.split(data, np.sort(rng.integers(0, 500, 6))):
        normalizer.update(torch.tensor(piece))
    assert normalizer.moments.samples == 500
    normalized = normalizer(torch.tensor(data))
    assert normalized.mean(0).tolist() == pytest.approx([0] * 4, abs=1e-3)
    assert normalized.std(0, correction=0).tolist() == pytest.approx([1, 1, 0, 1], abs=1e-3)


def test_outliers_are_clipped():
    normalizer = Normalizer((2,), clip=3)
    normalizer.update(torch.tensor([[0.1, 2], [-0.1, -2]]))
    assert normalizer(torch.ones(1, 2)).tolist() == [[3, 0.5]]


def test_statistics_keep_their_precision_when_the_network_is_cast():
    normalizer = Normalizer((1,))
    normalizer.update(torch.tensor([[1e9], [1e9 + 2]], dtype=torch.float64))
    assert normalizer.half()(torch.tensor([[1e9 + 3]], dtype=torch.float64)).item() == 2
