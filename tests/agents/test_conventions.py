"""Envs that bend PettingZoo's conventions are learnt rightly, or refused."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import lit_rl
from tests.helpers import Batches, assert_same_run, fit
from tests.jobs import interrupted, write_config

LENGTH = 5


class Team(ParallelEnv):
    """Two agents see the time, and are paid 1 at each of five steps."""

    metadata = {}  # noqa: RUF012
    possible_agents = ["a", "b"]  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.each(self.view()), {}

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def view(self):
        return np.float32([self.time])

    def ends(self):
        return self.each(self.time == LENGTH), {}

    def pay(self, actions):
        return self.each(1.0)

    def step(self, actions):
        self.time += 1
        result = self.each(self.view()), self.pay(actions), *self.ends(), {}
        self.agents = [x for x in self.agents if not (result[2].get(x) or result[3].get(x))]
        return result


class Sacrifice(Team):
    """`a` ends at once. It can pay 0.1 then, for a bonus of 1 to both when the episode ends."""

    def __init__(self, bonus=1.0, is_truncated=False):
        self.bonus, self.is_truncated = bonus, is_truncated

    def ends(self):
        early, last = {"a": self.time == 1}, {"b": self.time == LENGTH}
        return (last, early) if self.is_truncated else (early | last, {})

    def pay(self, actions):
        if self.time == 1:
            self.has_paid = actions["a"] == 1
            return {"a": -0.1 * self.has_paid}
        return dict.fromkeys("ab", self.bonus * self.has_paid * (self.time == LENGTH))


APART = {"agents": {"groups": {"first": "a"}}}


def transitions_of_the_first(rollout_steps, **kwargs):
    """The step that holds each transition of one env, and the transitions."""
    data, model = APART | {"env_kwargs": kwargs, "num_envs": 1}, {"rollout_steps": rollout_steps}
    fit(Sacrifice, 60, data=data, model=model, callbacks=[spy := Batches()])
    batch = torch.cat([x.exclude(("next", "info")) for x in spy.seen], dim=1)[0]
    mask = batch["first", "mask"]
    return mask.nonzero()[:, 0], batch["first"][mask], batch["next", "first"][mask]


@pytest.mark.parametrize("is_truncated", [False, True])
@pytest.mark.parametrize("rollout_steps", [3, 30])
def test_a_reward_after_an_agents_end_goes_to_its_last_action(rollout_steps, is_truncated):
    steps, now, after = transitions_of_the_first(rollout_steps, is_truncated=is_truncated)
    assert len(steps) == 60 // LENGTH
    # Until the first bonus comes, a transition is stored at once.
    first_bonus = LENGTH * int(now["action"][:, 0].argmax()) + LENGTH - 1
    waited = steps >= first_bonus // rollout_steps * rollout_steps
    assert (steps[waited] % LENGTH == LENGTH - 1).all()
    assert (~waited & (now["action"][:, 0] == 1)).sum() <= (rollout_steps < LENGTH)
    assert torch.allclose(after["reward"][waited].float(), 0.9 * now["action"][waited])
    assert after["truncated" if is_truncated else "terminated"].all()
    assert (after["observation"] == is_truncated).all()


def test_without_such_rewards_an_agents_end_is_learnt_from_at_once():
    steps, now, after = transitions_of_the_first(3, bonus=0.0)
    assert steps.tolist() == list(range(0, 60, LENGTH))
    assert torch.allclose(after["reward"].float(), -0.1 * now["action"])


def test_an_agent_learns_to_earn_a_bonus_that_comes_after_its_end():
    run, _ = fit(Sacrifice, 2000, data=APART, model={"lr": 1e-2, "rollout_steps": 12})
    assert lit_rl.evaluate(run.last_checkpoint, 2, env=Sacrifice)["return_mean"] == 0.95


def test_such_a_run_resumes_exactly():
    keys = {"env": f"{__name__}:Sacrifice", "total_steps": 320}
    reference, config = lit_rl.train(write_config("unbroken", **keys)), write_config(**keys)
    interrupted(config, 192)
    assert_same_run(lit_rl.train(config), reference)


class Rounds(AECEnv):
    """Two agents take turns, and each is paid 1 after each of five rounds."""

    metadata, possible_agents = Team.metadata, Team.possible_agents
    observation_space, action_space = Team.observation_space, Team.action_space
    episodes = 0

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = list(self.possible_agents), 0, "a"
        self.rewards, self._cumulative_rewards = self.each(0.0), self.each(0.0)
        self.terminations, self.truncations = self.each(False), self.each(False)
        self.infos, self.episodes = self.each({}), self.episodes + 1

    each = Team.each

    def observe(self, agent):
        return np.float32([self.moves // 2])

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += 1
        self.pay(float(self.moves % 2 == 0))
        self.agent_selection = self.possible_agents[self.moves % 2]
        return self.end() if self.moves == 2 * LENGTH else None

    def pay(self, reward):
        self._cumulative_rewards[self.agent_selection], self.rewards = 0.0, self.each(reward)
        self._accumulate_rewards()

    def end(self):
        self.terminations = self.each(True)


class NeverAccumulates(Rounds):
    def pay(self, reward):
        self.rewards = self.each(reward)


class NeverClearsTheSums(Rounds):
    def pay(self, reward):
        self.rewards = self.each(reward)
        self._accumulate_rewards()


class PaysThroughLast(Rounds):
    def pay(self, reward):
        super().pay(reward)
        self.rewards = self.each(0.0)


class StaleRewards(Rounds):
    def pay(self, reward):
        self._cumulative_rewards[self.agent_selection] = 0.0
        if reward:
            super().pay(reward)


class ShapedInLast(Rounds):
    def last(self, observe=True):
        observation, reward, *rest = super().last(observe)
        return observation, reward / 2, *rest


class RareBonusThroughLast(Rounds):
    def end(self):
        super().end()
        self._cumulative_rewards["b"] += self.episodes == 20


@pytest.mark.parametrize("env", [Rounds, NeverAccumulates, NeverClearsTheSums])
def test_rewards_that_leave_no_doubt_are_taken(env):
    assert fit(env)[0].metrics()[-1]["return_mean"] == LENGTH


@pytest.mark.parametrize("env", [PaysThroughLast, StaleRewards, ShapedInLast, RareBonusThroughLast])
def test_rewards_that_disagree_with_last_are_refused(env):
    with pytest.raises(lit_rl.InputError, match=r"last\(\).*_accumulate_rewards"):
        fit(env, 1024)


@pytest.mark.parametrize("end", ["terminated", "truncated"])
@pytest.mark.parametrize("base", [Team, Rounds])
def test_rllibs_key_ends_all_agents(base, end):
    class AsInRllib(base):
        def ends(self):
            flags = {"__all__": self.time == LENGTH}, {"__all__": False}
            return flags if end == "terminated" else flags[::-1]

        def end(self):
            (self.terminations if flag == "terminated" else self.truncations)["__all__"] = True

    flag = end
    run, _ = fit(AsInRllib, callbacks=[spy := Batches()])
    after = spy.seen[0]["next"]
    assert run.metrics()[-1]["return_mean"] == LENGTH
    assert after["agents", end].sum() == after["agents", "done"].sum() == 2 * after[end].sum() > 0
    assert (after["agents", "observation"][after["agents", "truncated"]] == LENGTH).all()


@pytest.mark.parametrize("agents", [{}, {"ids": True, "critic": "observations"}])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_mask_that_the_space_does_not_declare_is_obeyed(is_nested, agents):
    class Masked(Team):
        def observation_space(self, agent):
            space = super().observation_space(agent)
            return spaces.Dict(observation=space) if is_nested else space

        def view(self):
            return {"observation": super().view(), "action_mask": np.eye(2)[self.time % 2]}

        def step(self, actions):
            assert set(actions.values()) == {self.time % 2}
            return super().step(actions)

    policies, env = lit_rl.load(fit(Masked, data={"agents": agents})[0]), Masked()
    observations, _ = env.reset()
    while env.agents:
        observations, *_ = env.step(policies.act(observations))
