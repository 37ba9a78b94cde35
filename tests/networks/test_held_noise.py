import numpy as np
import pytest
import torch

import lit_rl
from lit_rl.networks.held_noise import held_noise
from tests.helpers import Batches, fit


def test_how_long_a_draw_is_held_and_that_it_stays_uniform():
    states = [held_noise(torch.zeros(40_000, 3), 4)]
    for _ in range(4):
        states.append(held_noise(states[-1], 4))
    noise = torch.stack(states)[..., 1:]
    lengths = (noise == noise[0]).all(2).sum(0)
    expected = np.array([1 / 2, 1 / 6, 1 / 12, 1 / 20]) * 5 / 4
    assert np.bincount(lengths)[1:] / 40_000 == pytest.approx(expected, abs=0.01)
    assert [noise[-1].mean(), noise[-1].std()] == pytest.approx([0.5, 12**-0.5], abs=0.01)


def test_the_warm_up_holds_uniform_actions_across_batches_but_not_across_episodes():
    model, batches = {"exploration": {"max_hold": 32}, "learning_starts": 9000}, Batches()
    data = {"num_envs": 16, "env_kwargs": {"max_episode_steps": 10}}
    fit("Pendulum-v1", 8000, algorithm=lit_rl.SAC, model=model, data=data, callbacks=[batches])
    batch = torch.cat(batches.seen, 1)
    action, done = batch["action"][..., 0], batch["next", "done"][:, :-1, 0]
    is_held = action[:, 1:] == action[:, :-1]
    assert not is_held[done].any()
    assert is_held[:, 3::4][~done[:, 3::4]].float().mean() > 0.5  # a batch has four steps
    assert np.histogram(action, 4, (-1, 1))[0] == pytest.approx([2000] * 4, abs=300)
