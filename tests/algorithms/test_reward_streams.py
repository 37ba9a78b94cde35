"""PPO's ways to learn from more than the env's reward."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import lit_rl
from tests.helpers import Batches, Watched, curve, fit

RAW = {"normalize": {"observations": False}, "epochs": 1, "lr": 1e-30}


class Tenth(nn.Module):
    """A critic that says a tenth of the observation."""

    def forward(self, observation):
        return observation["observation"] / 10


class Paid(Watched):
    """A second reward, which is the next observation."""

    needs_next_observation = True
    episodic = True

    def build_modules(self):
        self.extra = lit_rl.RewardStream(
            lambda rollout: rollout.next_observation["observation"],
            Tenth(),
            gamma=0.5,
            weight=-3,
            episodic=self.episodic,
        )


@pytest.mark.parametrize("terminal", [None, 3])
@pytest.mark.parametrize("episodic", [True, False])
def test_a_streams_targets_and_advantages_equal_a_plain_loop(episodic, terminal, monkeypatch):
    monkeypatch.setattr(Paid, "episodic", episodic)
    model = RAW | {"advantages": {"normalize": False, "gae_lambda": 0.8}}
    keys = {"model": model, "data": {"num_envs": 1, "env_kwargs": {"terminal": terminal}}}
    run, ppo = fit("Clock-v0", 32, algorithm=Paid, callbacks=[batches := Batches()], **keys)
    _, plain = fit("Clock-v0", 32, algorithm=Watched, **keys)
    steps, (samples, _) = batches.seen[0][0], ppo.seen[0]
    now, after = (x["observation"][:, 0].tolist() for x in (steps, steps["next"]))
    done, terminated = (steps["next", x][:, 0].numpy() & episodic for x in ("done", "terminated"))
    sums = [after[0]]
    for t in range(1, 32):
        sums.append(after[t] + 0.5 * sums[-1] * (not done[t - 1]))
    advantages, later = np.zeros(32), 0
    for t in reversed(range(32)):
        reached = after[t] if episodic or t == 31 else now[t + 1]
        error = after[t] / np.std(sums) + 0.5 * reached / 10 * (not terminated[t]) - now[t] / 10
        advantages[t] = later = error + 0.5 * 0.8 * later * (not done[t])
    targets = advantages + np.array(now) / 10
    assert samples.stream_targets["extra"].tolist() == pytest.approx(targets, rel=1e-4)
    added = (samples.advantage - plain.seen[0][0].advantage) / ppo.value_unit
    assert added.tolist() == pytest.approx(-3 * advantages, rel=1e-3, abs=1e-3)
    assert samples.next_observation["observation"][:, 0].tolist() == after
    assert run.metrics()[0]["extra_reward_mean"] == pytest.approx(np.mean(after))
    assert run.metrics()[0]["extra_value_loss"] == pytest.approx(np.mean(advantages**2), rel=1e-4)


class Unpaid(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([action]), 0.0, True, False, {}


class Shaped(lit_rl.PPO):
    def shaped_reward(self, rollout):
        return rollout.reward + rollout.next_observation["observation"].view_as(rollout.reward)


class Streamed(lit_rl.PPO):
    def build_modules(self):
        critic = nn.Sequential(self.make_encoder(), nn.Linear(1, 1))
        self.cost = lit_rl.RewardStream(lambda rollout: rollout.action, critic, weight=-1)


@pytest.mark.parametrize(("algorithm", "best"), [(Shaped, 1), (Streamed, 0)])
def test_the_policy_learns_what_only_the_added_reward_teaches(algorithm, best):
    model = {"lr": 1e-2, "normalize": {"observations": False}}
    run, ppo = fit(Unpaid, 1024, algorithm=algorithm, model=model)
    assert np.mean([ppo.policy.act([0], greedy=False) == best for _ in range(100)]) > 0.9
    assert run.metrics()[-1]["return_mean"] == 0


class Tightens(lit_rl.PPO):
    """Its stream repeats the env's reward, with a weight that doubles after each batch."""

    def build_modules(self):
        self.again = lit_rl.RewardStream(lambda rollout: rollout.reward, Tenth(), weight=0.1)

    def shaped_reward(self, rollout):
        return 7 * rollout.reward

    def on_train_batch_end(self, *_):
        self.again.weight *= 2


def test_a_stream_sees_the_envs_own_reward_and_a_resume_keeps_its_weight():
    keys = {"algorithm": Tightens, "model": {"normalize": {"rewards": True}}}
    unbroken, _ = fit("Clock-v0", 384, **keys)
    fit("Clock-v0", 256, run_dir="run", **keys)
    resumed, ppo = fit("Clock-v0", 384, run_dir="run", **keys)
    assert ppo.again.weight == 0.8
    assert curve(resumed) == curve(unbroken)
    assert [row["again_reward_mean"] for row in resumed.metrics()] == [1, 1, 1]


class Misshapen(lit_rl.PPO):
    def shaped_reward(self, rollout):
        return rollout.reward.T


class Forgets(Streamed):
    def loss(self, minibatch):
        return {"loss": self.policy.network(minibatch.observation)[1].square().mean()}


class TwoValues(lit_rl.PPO):
    def build_modules(self):
        critic = nn.Sequential(self.make_encoder(), nn.Linear(1, 2))
        self.cost = lit_rl.RewardStream(lambda rollout: torch.ones(len(rollout)), critic)


class InAList(lit_rl.PPO):
    def build_modules(self):
        self.costs = [lit_rl.RewardStream(lambda rollout: rollout.reward, Tenth())]


class NotFinite(lit_rl.PPO):
    def build_modules(self):
        self.cost = lit_rl.RewardStream(lambda rollout: rollout.reward / 0, Tenth())


@pytest.mark.parametrize(
    ("algorithm", "named"),
    [
        (Misshapen, "shaped_reward"),
        (Forgets, "cost"),
        (TwoValues, "critic"),
        (InAList, "costs"),
        (NotFinite, "cost is NaN"),
    ],
)
def test_what_would_learn_the_wrong_thing_is_refused(algorithm, named):
    with pytest.raises(lit_rl.InputError, match=named):
        fit(Unpaid, algorithm=algorithm)
