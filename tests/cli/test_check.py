import gymnasium as gym
import torch

import lit_rl
from lit_rl.experiments.cli.main import main


class PaysForOnes(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, float(action), self.time == 50, False, {}


class AlwaysOne(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.tensor([0.0, 100.0]))

    def actor(self, observation):
        return self.logits.expand(observation["observation"].shape[0], 2)


def test_the_random_policy_is_uniform_whatever_the_new_network_prefers(capsys):
    here = "tests.cli.test_check"
    main(
        ["check", f"--data.env={here}:PaysForOnes", f"--model.network.class_path={here}.AlwaysOne"]
    )
    assert 21 < float(capsys.readouterr().out.split("Random policy: return ")[1].split()[0]) < 29
