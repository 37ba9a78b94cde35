"""Batched envs as people bring them from other libraries."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import (
    EnvBase,
    ObservationNorm,
    ParallelEnv,
    PendulumEnv,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    VecNorm,
    VecNormV2,
)

import lit_rl
from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.experiments.cli.main import main
from lit_rl.policy.checkpoint import read_checkpoint
from tests.batched_envs import Walks
from tests.helpers import Batches, slow
from tests.quick_runs import quick_fit


class Counter(EnvBase):
    """Sees its time plus 100, and earns its time."""

    def __init__(self, num_envs):
        super().__init__(batch_size=[num_envs])
        self.time, column = torch.zeros(num_envs, 1), (num_envs, 1)
        self.observation_spec = Composite(observation=Unbounded(column), shape=[num_envs])
        self.action_spec, self.reward_spec = Bounded(-1, 1, column), Unbounded(column)

    def _reset(self, _):
        self.time = self.time * 0
        return TensorDict(observation=self.time + 100, batch_size=self.batch_size)

    def _step(self, _):
        self.time = self.time + 1
        outcome = {"observation": self.time + 100, "reward": self.time * 1, "done": self.time == 7}
        return TensorDict(outcome, self.batch_size)

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("collector", ["fast", "torchrl"])
@pytest.mark.parametrize("env", [Counter, partial(Counter)])
def test_a_torchrl_class_is_given_its_size(env, collector):
    run, _ = quick_fit(env, data={"collector": collector})
    assert run.metrics()[-1]["return_mean"] == 28


@pytest.mark.filterwarnings("ignore:.*VecNorm")
@pytest.mark.parametrize("kind", [VecNorm, VecNormV2])
def test_a_smaller_batch_is_normalised_as_the_training_envs_are(kind):
    def make(num_envs):
        return TransformedEnv(Counter(num_envs), kind(in_keys=["observation", "reward"]))

    def third_step(envs):
        envs.reset([0] * envs.num_envs)
        step = [envs.step(torch.zeros(envs.num_envs, 1).numpy()) for _ in range(3)][-1]
        return [next(iter(step.observation.values()))[0].item(), step.reward[0]]

    training, smaller = (Backend().open(EnvRecipe(make), size, 1) for size in (4, 2))
    for _ in range(5):
        third_step(training)
    for envs in (smaller, training):
        envs.load_statistics(training.statistics(), frozen=True)
    assert third_step(smaller) == pytest.approx(third_step(training), rel=1e-2)


def measured(num_envs):
    env = TransformedEnv(Counter(num_envs), ObservationNorm(in_keys=["observation"]))
    env.transform.init_stats(20, reduce_dim=(0, 1), cat_dim=1)
    return env


def scaled_by(kind, **arguments):
    return lambda num_envs: TransformedEnv(Counter(num_envs), kind(**arguments))


class Centring(Transform):
    def __init__(self):
        super().__init__(in_keys=["observation"], out_keys=["observation"])
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("count", torch.zeros(()))

    def _apply_transform(self, observation):
        self.count += 1
        self.mean += (observation.mean() - self.mean) / self.count
        return observation - self.mean


def normalized_pendulum():
    return TransformedEnv(PendulumEnv(), VecNormV2(in_keys=["thdot"]))


def vector_under(kind):
    return lambda num_envs: kind(gym.make_vec("CartPole-v1", num_envs))


@pytest.mark.filterwarnings("ignore:.*VecNorm")
@pytest.mark.parametrize(
    ("env", "key"),
    [
        (scaled_by(VecNorm, in_keys=["observation"]), "observations"),
        (scaled_by(VecNormV2, in_keys=["reward"]), "rewards.*PPO"),
        (measured, "observations"),
        (scaled_by(Centring), "observations"),
        (lambda: SerialEnv(4, normalized_pendulum), "observations"),
        slow(lambda: ParallelEnv(4, normalized_pendulum), "observations"),
        (vector_under(gym.wrappers.vector.NormalizeObservation), "observations"),
        (vector_under(gym.wrappers.vector.NormalizeReward), "rewards.*PPO"),
    ],
)
def test_statistics_that_would_not_go_with_the_policy_are_refused(env, key):
    with pytest.raises(lit_rl.InputError, match=rf"model.normalize.{key}\b"):
        quick_fit(env)
    assert not list(Path().iterdir())


def test_a_transform_with_constants_is_part_of_the_env():
    env = scaled_by(ObservationNorm, loc=-100.0, scale=1.0, in_keys=["observation"])
    quick_fit(env, callbacks=[spy := Batches()])
    assert spy.seen[0]["observation"].max() == 6


def test_evaluation_plays_a_torchrl_env_to_its_time_limit():
    envs = Backend().open(EnvRecipe(scaled_by(StepCounter, max_steps=40_000)), 2, 1)
    assert envs.time_limit == 40_000


class Counting(Walks):
    """Its curriculum follows its own count of steps, as in Isaac Lab."""

    common_step_counter = 0

    def step(self, action):
        self.common_step_counter += 1
        *outcome, _ = super().step(action)
        return *outcome, {"level": self.common_step_counter // 8}


@pytest.mark.parametrize("borrows", [False, True])
def test_a_simulators_own_curriculum_goes_on_after_a_resume_and_in_evaluation(borrows):
    keys = {"run_dir": "run", "eval_every": 32, "data": {"eval_on_training_envs": borrows}}
    for steps in (64, 128):
        run, _ = quick_fit(Counting, steps, **keys)
    assert read_checkpoint(run.last_checkpoint)["envs"]["statistics"] == {"common_step_counter": 32}
    assert lit_rl.evaluate(run.last_checkpoint, 4, env=Counting)["info"]["level"] == 4


class AsInRslRl(Walks):
    def step(self, action):
        observation, reward, ended, cut, extras = super().step(action)
        extras["terminal_observation"] = extras.pop("final_obs")
        return observation, reward, ended | cut, cut & False, extras | {"time_outs": cut}


def test_time_outs_and_terminal_observation_are_read():
    quick_fit(Walks, callbacks=[plain := Batches()])
    quick_fit(AsInRslRl, callbacks=[ported := Batches()])
    assert plain.seen[0]["next", "truncated"].any()
    for key in ("terminated", "truncated", "observation/critic"):
        assert torch.equal(ported.seen[0]["next", key], plain.seen[0]["next", key])


class IgnoresTheMask(Walks):
    @property
    def metadata(self):
        return {"autoreset_mode": "Disabled"}


class Unseeded(Walks):
    def reset(self):
        return super().reset()


class Flat(Walks):
    def view(self):
        return super().view()["policy"]


class Undeclared(Walks):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.single_observation_space = self.single_observation_space["policy"]


class HalfFinal(Walks):
    def step(self, action):
        *outcome, extras = super().step(action)
        return *outcome, {"final_obs": extras["final_obs"]["policy"]}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (IgnoresTheMask, "reset_mask"),
        (Unseeded, "reset.*seed"),
        (Flat, "observation/policy"),
        (Undeclared, "policy, critic.*Dict"),
        (HalfFinal, "final observation.*observation/policy"),
        (lambda: gym.make("IsaacLike-v0", num_envs=4, max_episode_steps=99), "TimeLimit"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(env, message):
    with pytest.raises(lit_rl.InputError, match=message):
        quick_fit(env)


def test_check_lists_the_part_that_only_the_critic_sees(capsys):
    main(["check", "--config=ppo_batched", "--data.num_envs=4"])
    assert "critic: flatten, giving 9 features" in capsys.readouterr().out


def test_an_async_env_that_would_reset_twice_is_refused():
    def make(num_envs):
        makers = [partial(gym.make, "CartPole-v1")] * num_envs
        return gym.vector.AsyncVectorEnv(makers, shared_memory=False)

    with pytest.raises(lit_rl.InputError, match="SAME_STEP"):
        quick_fit(make, data={"num_envs": 1})
