"""TorchRL's own envs and collectors."""

import pytest
import torch
from torchrl import data as specs
from torchrl.envs import EnvBase, GymEnv, RewardScaling, SerialEnv, StepCounter, TransformedEnv

import lit_rl
from tests.helpers import Batches, fit, slow

LEARN = {"lr": 3e-3, "epochs": 4, "gamma": 0.5, "hidden_sizes": [16], "rollout_steps": 16}


class Echo(EnvBase):
    """Pays for repeating the sign of `sensors/cue`, whose offset needs the normaliser."""

    def __init__(self):
        super().__init__()
        sensors = specs.Composite(cue=specs.Unbounded((1,)), mode=specs.Categorical(3))
        self.observation_spec = specs.Composite(sensors=sensors)
        self.action_spec, self.reward_spec = specs.OneHot(2), specs.Unbounded((1,))
        self.generator = torch.Generator()

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _reset(self, tensordict):
        result = self.observation_spec.zero()
        result["sensors", "cue"] = 1000.0 + torch.randint(2, (1,), generator=self.generator)
        return result

    def _step(self, tensordict):
        right = tensordict["action"].int().argmax() == tensordict["sensors", "cue"] - 1000
        return self._reset(None).update({"reward": right.float(), **self.full_done_spec.zero()})


def transformed():
    return TransformedEnv(Echo(), StepCounter(4)).append_transform(RewardScaling(0, 0.25))


def batch_of_four():
    return SerialEnv(4, transformed)


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (transformed, {"collector": "torchrl"}),
        slow(transformed, {"collector": "torchrl", "backend": "workers"}),
        (transformed, {}),
        (batch_of_four, {"collector": "torchrl"}),
    ],
    ids=["Collector", "MultiSyncCollector", "ours", "already batched"],
)
def test_an_env_base_with_transforms_is_learnt(make, data):
    spy = Batches()
    run, _ = fit(make, 1024, model=LEARN, data=data, eval_every=1024, callbacks=[spy])
    row = run.metrics()[-1]
    assert (row["length_mean"], row["eval_return_mean"]) == (4, 1)
    assert spy.seen[-1]["next", "reward"].mean() > 0.8 * 0.25  # the collector has the new policy
    assert spy.seen[-1]["next", "truncated"].sum() == 16
    assert not spy.seen[-1]["next", "terminated"].any()
    assert lit_rl.load(run).act({"sensors": {"cue": [1001], "mode": 0}}) == 1


def test_a_batched_env_of_another_size_is_refused():
    with pytest.raises(lit_rl.InputError, match="batch of 4"):
        fit(batch_of_four, data={"num_envs": 2})


def test_a_gym_env_of_torchrls_with_bounded_actions():
    run, ppo = fit(lambda: GymEnv("Pendulum-v1"), 128, data={"collector": "torchrl"})
    assert ppo.policy.action_space.high.tolist() == [2]
    assert run.metrics()[0]["reward_max"] <= 0


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("Legal", {"way": "info"}),
        ("Quiz", {"clue": "nested", "answer": "dict"}),
        slow("Quiz", {"clue": "grey"}),
    ],
)
def test_the_stock_collector_takes_masks_and_nested_spaces(env, kwargs):
    data = {"collector": "torchrl", "env_kwargs": kwargs}
    run, _ = fit(f"tests.space_envs:{env}", 2048, model=LEARN, data=data)
    first, *_, last = run.metrics()
    assert first["return_mean"] < 0.8 < last["return_mean"]
    if env == "Legal":  # it raises at an illegal action, and the policy has recorded the masks
        assert lit_rl.load(run).masked


def test_dqn_learns_under_the_stock_collector_which_follows_epsilon():
    model = {"lr": 3e-3, "gamma": 0.5, "epsilon_end": 0.0}
    run, _ = fit(
        transformed, 1000, algorithm=lit_rl.DQN, model=model, data={"collector": "torchrl"}
    )
    assert run.metrics()[-1]["return_mean"] > 0.95
