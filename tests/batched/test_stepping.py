"""A batched env must give what its copies give when they are stepped one by one."""

from functools import cache, partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.utils import assert_close

import lit_rl
from tests.batched_envs import LIMIT, Walk, Walks, cart_poles, vector_of, walks
from tests.helpers import Batches, assert_same_weights, curve, weights
from tests.quick_runs import quick_fit
from tests.space_envs import AnySpaces, Legal

IS_REAL = "collector", "mask"
MODES = ["NextStep", "SameStep", "Disabled"]
BATCHES = {
    **{mode: (walks, {"mode": mode}) for mode in MODES},
    **{f"async {mode}": (walks, {"mode": mode, "kind": "Async"}) for mode in MODES[:2]},
    "tensors": (Walks, {}),
    "gym.make": ("tests.batched_envs:IsaacLike-v0", {}),
}
ONE_WORKER = {"backend": "workers", "num_workers": 1}
DQN = {"algorithm": lit_rl.DQN, "model": {"replay": {"n_step": 3}}}


class Training(NamedTuple):
    rows: list
    batch: TensorDict
    weights: dict


def collected(env, kwargs=None, steps=96, **keys):
    spy = Batches()
    run, model = quick_fit(env, steps, data={"env_kwargs": kwargs or {}}, callbacks=[spy], **keys)
    batch = torch.cat([x.exclude(("next", "info")) for x in spy.seen], dim=1)
    return Training(curve(run), batch, model.policy.state_dict())


@cache
def one_by_one(env, steps=96, **kwargs):
    return collected(env, kwargs, steps)


def assert_same_training(first, second):
    assert first.batch["next", "done"].any()
    assert_close(first.batch.float(), second.batch.float(), atol=1e-5, rtol=0)
    assert_same_weights(first.weights, second.weights, tolerance=1e-4)
    for row, expected in zip(first.rows, second.rows, strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("kind", BATCHES)
def test_ppo_gets_the_same_batches_weights_and_metrics(kind):
    assert_same_training(collected(*BATCHES[kind]), one_by_one(Walk))


@pytest.mark.parametrize(
    "keys",
    [DQN, {"model": {"network": {"memory": "lstm", "sequence_length": 4}}}],
    ids=["DQN", "memory"],
)
def test_so_do_the_other_learners(keys):
    assert_same_training(collected(Walks, **keys), collected(Walk, **keys))


@pytest.mark.parametrize("mode", MODES)
def test_make_vec_seeds_each_copy_as_we_do(mode):
    assert_same_training(collected(cart_poles, {"mode": mode}, 160), one_by_one("CartPole-v1", 160))


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("way", ["key", "info", "method"])
def test_masks_arrive_in_every_way(way, mode):
    found = collected(lambda: vector_of(lambda _: Legal(way), 4, mode), steps=64)
    expected = one_by_one(Legal, 64, way=way)
    assert torch.equal(found.batch["action_mask"], expected.batch["action_mask"])
    assert_same_weights(found.weights, expected.weights, tolerance=1e-4)


def test_nested_spaces_of_every_fixed_kind():
    def make(_=None):
        ids = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)
        seen = spaces.Dict(ids=spaces.Tuple(ids), image=spaces.Box(0, 255, (8, 8, 3), np.uint8))
        done = spaces.Dict(ids=spaces.Tuple(ids), move=spaces.Box(2, 5, (2, 1), np.float64))
        return AnySpaces(seen, done)

    assert_same_training(collected(lambda: vector_of(make, 4, "SameStep")), collected(make))


@pytest.mark.parametrize("keys", [{}, DQN], ids=["PPO", "DQN"])
def test_a_step_that_only_resets_is_not_counted(keys):
    rows, batch, _ = collected(walks, {"wrapped": True}, **keys)
    real, done = batch[IS_REAL], batch["next", "done"][..., 0]
    assert torch.equal(~real[:, 1:], done[:, :-1])
    assert rows[-1]["env_steps"] == real.sum() < real.numel()
    lengths = []
    for index, steps in enumerate(batch):
        env = Walk(index)
        seen, _ = env.reset(seed=0)
        for step in steps[steps[IS_REAL]]:
            assert step["observation/policy"] == seen["policy"][0]
            seen, reward, *ends, _ = env.step(step["action"])
            assert (step["next", "reward"], step["next", "done"]) == (reward, any(ends))
            if any(ends):
                lengths.append(env.time)
                seen, _ = env.reset()
    assert rows[-1]["episodes"] == len(lengths)
    assert rows[-1]["length_mean"] == pytest.approx(np.mean(lengths))


class Poison(Batches):
    """Puts nonsense in the steps that only reset."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        unreal = ~batch[IS_REAL]
        batch["action"][unreal] = 0
        batch["observation/policy"][unreal] = 7


@pytest.mark.parametrize("keys", [{}, DQN], ids=["PPO", "DQN"])
def test_nor_is_it_trained_on(keys):
    data = {"env_kwargs": {"wrapped": True}}
    runs = [
        quick_fit(walks, 96, data=data, callbacks=[x], **keys)[0] for x in (Batches(), Poison())
    ]
    assert_same_weights(*map(weights, runs))


def test_without_a_final_observation_a_time_out_bootstraps_from_the_one_before():
    _, batch, _ = collected(Walks, {"gives_final": False})
    done = batch["next", "done"][..., 0]
    assert batch["next", "truncated"].any()
    before, after = batch["observation/critic"], batch["next", "observation/critic"]
    assert torch.equal(after[done], before[done])
    assert (after[~done][:, 0] == before[~done][:, 0] + 1).all()


def test_a_finite_horizon_is_a_true_end():
    _, batch, _ = collected(Walks, {"finite_horizon": True})
    assert (batch["next", "observation/critic"][..., 0] == LIMIT).any()
    assert torch.equal(batch["next", "terminated"], batch["next", "done"])


def test_numbers_of_the_whole_batch_and_of_each_env_are_logged():
    row = collected(Walks).rows[-1]
    assert (row["info/log/pay"], row["info/cost/steps"]) == (1, 1)
    assert row["info_sum/cost/steps"] == pytest.approx(row["length_mean"])


def test_vector_wrappers_apply():
    wrapper = {"class_path": "gymnasium.wrappers.vector.ClipReward", "init_args": {"max_reward": 0}}
    run, _ = quick_fit(cart_poles, 160, data={"wrappers": [wrapper]})
    assert run.metrics()[-1]["return_mean"] == 0


def changed(change):
    class Changed(Walks):
        def step(self, action):
            return change(*super().step(action))

    return Changed


class NeverResets(Walks):
    def step(self, action):
        self.time += 1
        return self.view(), self.reward, self.time < 0, self.time >= LIMIT, {}


class Silent(gym.vector.VectorEnv):
    num_envs, single_observation_space, single_action_space = 4, *[spaces.Discrete(2)] * 2


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (changed(lambda o, r, a, b, i: (o, r, a | b, i)), {}, "step .*terminated, truncated"),
        (changed(lambda o, r, *x: (o, r.sum(), *x)), {}, r"reward.*\(\).*\(4,\)"),
        (changed(lambda o, r, *x: (o, r / 0, *x)), {}, "Env 0.*reward.*NaN"),
        (changed(lambda o, *x: (o["policy"], *x)), {}, "observation/policy"),
        (NeverResets, {}, "timed out.*autoreset_mode"),
        (Silent, {}, "autoreset_mode"),
        (lambda: Walks(3), {}, " 3.*data.num_envs"),
        (lambda: vector_of(lambda _: Legal("list"), 4), {}, "legal actions"),
        (partial(gym.make_vec, "CartPole-v1", 4), {"data": ONE_WORKER}, "data.backend"),
        (Walks, {"data": {"backend": "split"}}, "data.backend"),
        (Walks, {"data": {"collector": "torchrl"}}, "data.collector"),
        (cart_poles, {"model": {"network": {"memory": "gru", "sequence_length": 4}}}, "SAME_STEP"),
    ],
)
def test_what_cannot_work_is_refused(env, keys, message):
    with pytest.raises(lit_rl.InputError, match=message):
        quick_fit(env, **keys)
