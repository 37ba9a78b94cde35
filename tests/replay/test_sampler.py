import numpy as np
import pytest

from lit_rl.data.replay.sampler import AgeSampler, PrioritizedSampler, importance_weights
from lit_rl.data.replay.sum_tree import SumTree


@pytest.mark.parametrize("size", [1, 31, 32, 33, 1024, 1025, 40_000])
def test_the_tree_finds_what_a_running_total_does(size):
    rng, tree, weights = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for _ in range(5):
        slots = rng.choice(size, max(1, size // 3), replace=False)
        weights[slots] = rng.integers(0, 3, len(slots)) + (slots == slots[0])
        tree.set(slots, weights[slots])
        shares = np.append(rng.random(500), 0)
        expected = np.searchsorted(weights.cumsum(), shares * weights.sum(), side="right")
        assert (tree.find(shares) == expected).all()


def test_rounding_never_finds_an_empty_slot():
    tree = SumTree(5000)
    tree.set(np.arange(0, 4000, 3), np.random.default_rng(0).random(1334) ** 20)
    assert (tree.weights[tree.find(np.array([0, 1 - 1e-16, 1.0]))] > 0).all()


def test_frequencies_and_weights_by_hand_in_a_part_filled_buffer():
    sampler = PrioritizedSampler(100, alpha=0.6, seed=0)
    sampler.admit(np.arange(4), np.array([True, True, True, False]))
    sampler.update_priority([0, 1, 2], [1.0, 32.0, 243.0])  # to the power 0.6: 1, 8 and 27
    sampler.admit(np.array([50]), np.array([True]))  # new, so as high as the highest
    slots = sampler.sample(None, 200_000)
    counts = np.bincount(slots, minlength=100)
    assert counts.nonzero()[0].tolist() == [0, 1, 2, 50]
    assert counts[[0, 1, 2, 50]] / 200_000 == pytest.approx(
        np.array([1, 8, 27, 27]) / 63, abs=0.003
    )
    weights = importance_weights(sampler.weights[slots][None], beta=1 / 3)[0]
    assert [weights[slots == slot][0] for slot in (0, 1, 2)] == pytest.approx([1, 1 / 2, 1 / 3])


@pytest.mark.parametrize("recency", [0, 1])
def test_frequencies_by_age_in_a_ring_that_has_wrapped(recency):
    class Ring:
        max_size, written = 4, 6  # so the slots from the newest are 1, 0, 3 and 2

        def __len__(self):
            return 4

    sampler = AgeSampler(4, 0, recency)
    sampler.admit(np.arange(4), np.ones(4, bool))
    shares = np.bincount(sampler.sample(Ring(), 100_000))[[1, 0, 3, 2]] / 100_000
    expected = np.diff(np.sqrt([0, 0.25, 0.5, 0.75, 1])) if recency else [0.25] * 4
    assert shares == pytest.approx(expected, abs=0.006)


def test_a_priority_of_zero_stays_in_reach_and_nan_is_ignored():
    sampler = PrioritizedSampler(2, alpha=1, seed=0)
    sampler.admit(np.arange(2), np.ones(2, bool))
    sampler.update_priority([0, 1], [0.0, np.nan])
    assert sampler.weights[:2].tolist() == [1e-6, 1]
