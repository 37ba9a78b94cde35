"""What the learner is given, against what each env has logged for itself."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import lit_rl
from tests import agent_envs
from tests.helpers import Batches, fit

GAMMA, LAMBDA, BATCHES = 0.9, 0.7, 5


class ValueAsShown(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(spec.outputs))

    def actor(self, observation):
        return self.logits.expand(observation["observation"].shape[0], -1)

    def critic(self, observation):
        return observation["observation"][:, :1]


class Noting(lit_rl.PPO):
    def on_train_start(self):
        self.advantages_by_number = defaultdict(list)

    def optimize(self, samples, minibatches, **keywords):
        for row in minibatches.unique():
            number = samples.observation["observation"][row, 1].item()
            self.advantages_by_number[number].append(samples.advantage[row].item())
        return super().optimize(samples, minibatches, **keywords)


def transitions(events):
    """One agent's, each as its observation, reward, the value after it, its end and that step."""
    found, latest, reward = [], None, 0
    for event, step, content in events:
        if event == "reward":
            reward += content
            continue
        if latest is not None:
            found.append((latest, reward, content[0] * (event != "terminated"), event, step))
        latest, reward = content if event == "acts" else None, 0
    return found


def brute_force(steps):
    advantages = {}
    for log in agent_envs.LOGS.values():
        for own in map(transitions, log.values()):
            for start, (first, *_, settled) in enumerate(own):
                total = 0
                for ahead, (seen, reward, value, event, step) in enumerate(own[start:]):
                    if (step - 1) // steps != (settled - 1) // steps:  # it is in a later batch
                        break
                    total += (GAMMA * LAMBDA) ** ahead * (reward + GAMMA * value - seen[0])
                    if event != "acts":
                        break
                advantages[first[1].item()] = total
    return advantages


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("env", [agent_envs.ParallelChaos, agent_envs.TurnChaos])
def test_advantages_equal_brute_force_for_agents_that_die_join_and_wait(env, seed):
    agent_envs.LOGS.clear()
    steps = [16, 3, 7][seed % 3]
    model = {"gamma": GAMMA, "rollout_steps": steps, "epochs": 1, "network": ValueAsShown}
    model |= {"advantages": {"gae_lambda": LAMBDA, "normalize": False}}
    model |= {"normalize": {"observations": False, "value_targets": False}}
    _, ppo = fit(env, 4 * steps * BATCHES, algorithm=Noting, model=model, seed_everything=seed)
    expected, found = brute_force(steps), ppo.advantages_by_number
    assert len(expected) > 3 * steps * BATCHES
    assert found.keys() == expected.keys()
    for number, advantage in expected.items():
        assert found[number] == pytest.approx([advantage], abs=1e-4)


def test_a_batch_has_torchrls_layout_and_a_return_is_the_mean_over_the_agents():
    agent_envs.LOGS.clear()
    data, spy = {"num_envs": 1}, Batches()
    fit(agent_envs.ParallelChaos, 64, data=data, model={"rollout_steps": 64}, callbacks=[spy])
    (batch,), log = spy.seen, agent_envs.LOGS[0]
    assert batch["red", "observation"].shape == (1, 64, 3, 2)
    assert batch["blue", "action"].shape == (1, 64, 1, 2)
    assert batch["next", "red", "reward"].shape == (1, 64, 3, 1)
    assert batch["red", "mask"].sum() == sum(len(transitions(log[f"red_{i}"])) for i in range(3))
    length = int(batch["next", "done"].nonzero()[0, 1]) + 1
    paid = [[x for kind, t, x in own if kind == "reward" and t <= length] for own in log.values()]
    expected = np.mean([sum(rewards) for rewards in paid if rewards])
    assert batch["next", "reward"][0, :length].sum().item() == pytest.approx(expected)
