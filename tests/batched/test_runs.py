"""Learning, evaluating and resuming with batched envs."""

import re
from typing import ClassVar

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path
from torchrl.envs import PendulumEnv, StepCounter, TransformedEnv, VecNormV2

import lit_rl
from lit_rl.envs.batch import EnvBatch
from lit_rl.policy.checkpoint import read_checkpoint
from tests.batched_envs import OnlyOne, Walks, walks
from tests.helpers import Batches, assert_same_run, assert_same_weights, fit
from tests.jobs import (
    DumpRank,
    SendSignal,
    dumps,
    interrupted,
    run_job,
    with_callback,
    write_config,
)
from tests.quick_runs import quick_fit

HOVER = "lit_rl.tasks:Hover-v0"
QUICK = {"rollout_steps": 8, "lr": 1e-2, "hidden_sizes": [16]}


def pendulum():
    return TransformedEnv(PendulumEnv(), StepCounter(20))


def normalized_pendulum():
    return pendulum().append_transform(VecNormV2(in_keys=["thdot"], reduce_batch_dims=True))


@pytest.fixture
def as_released():
    """The release began runs under transforms with running statistics. Those still go on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EnvBatch, "check_statistics", lambda self: None)
        yield patch


@pytest.mark.parametrize("algorithm", [lit_rl.PPO, lit_rl.DQN])
@pytest.mark.parametrize(("env", "kwargs"), [(Walks, {}), (walks, {"wrapped": True})])
def test_it_learns_to_walk_uphill(env, kwargs, algorithm):
    keys = {"model": QUICK, "data": {"env_kwargs": kwargs, "num_envs": 16}, "eval_every": 1024}
    run, _ = fit(env, 1024, algorithm=algorithm, logger=False, **keys)
    assert run.metrics()[-1]["eval_return_min"] >= 5  # straight to the top


def test_a_stateless_torchrl_env_is_one_batch_and_follows_its_own_physics(notices):
    quick_fit(pendulum, 96, model={"rollout_steps": 24}, callbacks=[spy := Batches()])
    assert "one batch" in notices.text
    single = PendulumEnv()
    for step in spy.seen[0][1]:
        state = single.reset()
        state["th"], state["thdot"] = step["observation/th"], step["observation/thdot"]
        state["action"] = 2 * step["action"].clamp(-1, 1)
        expected = single.step(state)["next"]
        torch.testing.assert_close(step["next", "observation/thdot"], expected["thdot"])
        torch.testing.assert_close(step["next", "reward"].float(), expected["reward"])
    assert spy.seen[0]["next", "truncated"].sum() == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"env": HOVER, "model": {"network": {"critic_only": ["critic"], "memory": "gru"}}},
        {"env": HOVER, "algorithm": "SAC", "data": {"eval_on_training_envs": True}},
        {"env": f"{__name__}:normalized_pendulum"},
    ],
    ids=["PPO", "SAC", "TorchRL"],
)
def test_a_resume_is_exact(settings, notices, as_released):
    settings = settings | {"total_steps": 320, "eval_every": 150, "eval_max_steps": 10}
    reference = lit_rl.train(write_config("unbroken", **settings))
    interrupted(config := write_config(**settings), 192)
    as_released.undo()
    assert_same_run(lit_rl.train(config), reference)
    assert "not exact" not in notices.text


@pytest.mark.parametrize("env", ["tests.batched_envs:Walks", f"{__name__}:OfModule"])
def test_an_env_without_a_state_starts_new_episodes_and_says_so(env, notices):
    for steps in (32, 64):
        run, _ = quick_fit(env, steps, run_dir="run")
    assert run.metrics()[-1]["env_steps"] == 64
    assert re.search(f"{env.partition(':')[2]}.*load_state_dict", notices.text)


def test_evaluation_uses_the_statistics_of_the_transforms(as_released):
    run, _ = quick_fit(normalized_pendulum, 256, model={"rollout_steps": 32})
    as_released.undo()
    statistics = read_checkpoint(run.last_checkpoint)["envs"]["statistics"]
    assert any("transform" in key for key in statistics)
    made = []
    lit_rl.evaluate(run, 2, env=lambda: made.append(normalized_pendulum()) or made[-1])
    assert made[-1].transform[-1].frozen
    assert made[-1].transform[-1]._count["thdot"] > 60


def test_evaluation_on_the_training_envs_leaves_the_statistics_alone(as_released):
    def count(**keys):
        model = {"rollout_steps": 24}  # a batch holds a whole episode
        run, _ = quick_fit(
            normalized_pendulum, 192, model=model, data={"eval_on_training_envs": True}, **keys
        )
        statistics = read_checkpoint(run.last_checkpoint)["envs"]["statistics"]
        return next(x for path, x in tree_flatten_with_path(statistics)[0] if "count" in str(path))

    # Each of the two evaluations ends with one reset of the four envs.
    assert 0 < count(eval_every=64, run_dir="evaluated") - count(run_dir="plain") <= 2 * 4


def test_evaluation_uses_a_smaller_copy():
    def make(num_envs):
        sizes.append(num_envs)
        return Walks(num_envs)

    sizes = []
    run, _ = quick_fit(make, data={"num_envs": 64}, eval_every=128, eval_episodes=40)
    lit_rl.evaluate(run, 50, env=make)
    assert sizes == [64, 40, 50]


class Forgetful(Walks):
    """Its state leaves out the generator that `reset` seeds."""

    seeds: ClassVar = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_a_resume_seeds_the_simulator_as_its_run_did():
    quick_fit(Forgetful, 32, run_dir="run")
    of_the_run = Forgetful.seeds[-1]
    quick_fit(Forgetful, 64, run_dir="run")
    assert Forgetful.seeds[-1] == of_the_run != 0


class OfModule(Walks, torch.nn.Module):
    def __init__(self, num_envs):
        torch.nn.Module.__init__(self)
        super().__init__(num_envs)


def test_a_scheduler_is_not_stepped_past_its_plan_by_reset_steps():
    class OneCycle(lit_rl.PPO):
        def configure_optimizers(self):
            adam, total = (
                torch.optim.Adam(self.parameters()),
                self.trainer.estimated_stepping_batches,
            )
            self.cycle = torch.optim.lr_scheduler.OneCycleLR(adam, 1e-2, total_steps=total)
            return [adam], [{"scheduler": self.cycle, "interval": "step"}]

    _, ppo = quick_fit(walks, 128, algorithm=OneCycle, data={"env_kwargs": {"wrapped": True}})
    assert ppo.updates > ppo.cycle.total_steps == ppo.cycle.last_epoch + 1


def test_a_ppo_that_chooses_its_own_samples_must_say_that_it_skips_reset_steps():
    class Own(lit_rl.PPO):
        def improve(self, rollout):
            return super().improve(rollout)

    with pytest.raises(lit_rl.InputError, match="skips_reset_steps"):
        quick_fit(walks, algorithm=Own, data={"env_kwargs": {"wrapped": True}})


def test_a_simulator_that_can_be_made_once_is_evaluated_on_itself():
    with pytest.raises(RuntimeError, match=r"data\.eval_on_training_envs"):
        quick_fit(OnlyOne, eval_every=32)
    spy = Batches()
    run, _ = quick_fit(
        OnlyOne, eval_every=32, data={"eval_on_training_envs": True}, callbacks=[spy]
    )
    assert all("eval_return_mean" in row for row in run.metrics())
    assert (spy.seen[1]["observation/critic"][:, 0, 0] == 0).all()


def test_two_ranks_agree_though_their_real_steps_differ():
    config = write_config(env="tests.batched_envs:cart_poles", trainer={"devices": 2})
    run_job(config, with_callback(DumpRank), "--total_steps=500")
    first, second = dumps()
    assert_same_weights(first["weights"], second["weights"])
    counts = [[int(x["collector"]["mask"].sum()) for x in y["batches"]] for y in (first, second)]
    assert counts[0] != counts[1]
    assert lit_rl.Run("job").metrics()[-1]["env_steps"] == sum(map(sum, counts))


def test_a_simulator_that_fails_loses_no_whole_batch():
    config = write_config(env=HOVER, total_steps=256, eval_every=150, eval_max_steps=10)
    reference = lit_rl.train(config, run_dir="unbroken")

    class Break(SendSignal):
        def on_train_batch_end(self, trainer, pl_module, *_):
            if pl_module.env_steps == self.at:
                env = trainer.datamodule.envs._inner
                step = env.step
                env.step = lambda action: step(action * torch.nan)

    with pytest.raises(lit_rl.InputError, match="NaN"):
        lit_rl.train(config, trainer={"callbacks": [Break("", 128)]})
    assert read_checkpoint(lit_rl.Run("job").last_checkpoint)["env_steps"] == 128
    assert_same_run(lit_rl.train(config), reference)


class Broker(Walks):
    """It saves its own state, but each step also places orders."""

    orders = 0

    def step(self, action):
        Broker.orders += 1
        if Broker.orders == 28:
            raise ConnectionError
        return super().step(action)

    def state_dict(self):
        return {name: getattr(self, name) for name in ("place", "time", "episode")}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_resume_after_a_failure_takes_no_action_again(notices):
    Broker.orders = 0
    with pytest.raises(ConnectionError):
        quick_fit(Broker, 128, run_dir="run", logger=True)
    run, _ = quick_fit(Broker, 128, run_dir="run", logger=True)
    assert Broker.orders == 28 + 8
    assert "not exact" not in notices.text
    assert_same_run(run, quick_fit(Broker, 128)[0])
