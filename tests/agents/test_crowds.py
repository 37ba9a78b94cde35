"""A critic that reads the observations of very many agents."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import lit_rl
from lit_rl.envs import many_agents
from tests.helpers import Batches, fit, says_inexact

KEY = "observation/critic_input"


class Crowd(ParallelEnv):
    """A leader, and followers who see their number and the time. The last five never come."""

    metadata = {}  # noqa: RUF012

    def __init__(self, count=25):
        self.possible_agents = ["leader", *range(count)]

    def observation_space(self, agent):
        return spaces.Box(0, 1000, (1 if agent == "leader" else 2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = self.possible_agents[:-5], 1
        return self.view(), {}

    def view(self):
        return {x: np.float32([7] if x == "leader" else [x, self.time]) for x in self.agents}

    def step(self, actions):
        self.time += 1
        return self.view(), actions, {"__all__": self.time == 4}, {}, {}


def train(steps, count=25, **keys):
    data = {"agents": {"critic": "observations"}, "env_kwargs": {"count": count}, "num_envs": 1}
    model = {"rollout_steps": 4, "minibatch_size": 4096}
    run, _ = fit(
        f"{__name__}:Crowd", steps, data=data, model=model, callbacks=[spy := Batches()], **keys
    )
    return run, spy.seen[0]["leader", KEY][0, 0, 0]


@pytest.mark.parametrize("count", [25, 500])
def test_a_large_group_is_summarised(count):
    numbers = np.arange(count - 5)
    expected = [7, numbers.mean(), 1, numbers.std(), 0, len(numbers) / count]
    assert train(4, count)[1].tolist() == pytest.approx(expected)


def test_a_small_one_is_read_whole():
    assert train(4, 7)[1].tolist() == [7, 0, 1, 1, 1, *[0] * 10]


def test_a_run_that_read_a_large_group_whole_goes_on_so(monkeypatch, notices):
    with monkeypatch.context() as earlier:
        earlier.setattr(many_agents, "LARGEST_UNPOOLED_GROUP", 100)
        run, before = train(8, run_dir="run")
    assert len(train(16, run_dir="run", eval_every=8)[1]) == len(before) == 51
    assert not says_inexact(notices.text)
    assert lit_rl.evaluate(run, 1)["lengths"] == [3]
    assert lit_rl.PPO.load_from_checkpoint(run.last_checkpoint).env_steps == 16
