"""`model.constraints`, and the numbers of `info` that it is built on."""

import math
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import lit_rl
from lit_rl.algorithms.constraints import Controller
from lit_rl.policy.playing import Episode
from lit_rl.trainer.callbacks.best import Best
from tests.envs import throttles
from tests.helpers import (
    Batches,
    assert_compiled_equals_eager,
    assert_same_weights,
    cli,
    curve,
    fit,
    warnings_in,
    weights,
)

ENV, LIMIT = "tests.envs:Throttle-v0", {"constraints": {"cost": 2.5}}
BOTH = pytest.mark.parametrize("kind", [lit_rl.PPO, lit_rl.SAC])


class WantsTime(lit_rl.PPO):
    info_keys = ("time", "absent")

    def shaped_reward(self, rollout):
        self.seen = rollout.info
        return rollout.reward


@pytest.mark.parametrize(
    ("env", "data"),
    [
        (ENV, {}),
        (ENV, {"backend": "split", "num_workers": 1}),
        (partial(throttles, mode="SameStep"), {}),
    ],
    ids=["plain", "split", "batched"],
)
def test_each_steps_own_number_reaches_the_rollout(env, data):
    _, model = fit(env, 128, algorithm=WantsTime, data=data)
    assert model.seen["time"].tolist() == [[x % 10 + 1 for x in range(32)]] * 4
    assert not model.seen["absent"].any()


def test_the_native_back_end_gives_the_same_numbers():
    class Runner(lit_rl.PPO):
        info_keys = ("x_velocity",)

    found = []
    for backend in ("auto", "in_process"):
        fit(
            "Hopper-v5",
            128,
            algorithm=Runner,
            data={"backend": backend},
            callbacks=[seen := Batches()],
        )
        found.append(seen.seen[0]["next", "step_numbers", "x_velocity"])
    assert found[0].any()
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_replay_sums_a_number_as_it_does_the_reward():
    class Timed(lit_rl.SAC):
        info_keys = ("time",)

    model = {"replay": {"n_step": 2}, "gamma": 0.5, "learning_starts": 150}
    drawn, _ = fit(ENV, 160, algorithm=Timed, model=model)[1].replay_buffer.sample(200)
    time = drawn["observation"]["observation"][:, 0] + 1
    assert drawn["info"]["time"].tolist() == np.where(time < 10, time + (time + 1) / 2, 10).tolist()


def test_the_controller_by_hand():
    controller = Controller()
    controller.see_episodes(2, 20, 4 + 8, 16 + 64)  # costs of 4 and 8, so a spread of 2
    assert controller.see_steps(20, 12, envs=2, length=controller.length) == pytest.approx(6)
    controller.steer(6, limit=5)  # it aims at 5 - 2 / 2
    error = math.tanh((6 - 4) / 2)
    assert controller.multiplier == pytest.approx(0.3 * math.exp(1.05 * error))
    kept = math.exp(-20 / (10 * 8))
    assert controller.see_steps(20, 0, 2, 10) == pytest.approx(10 * 12 * kept / (20 * kept + 20))


def test_the_multiplier_falls_while_a_limit_of_zero_is_kept():
    controller = Controller()
    for _ in range(200):
        controller.see_episodes(4, 40, 0, 0)
        controller.steer(controller.see_steps(40, 0, 4, 10), limit=0)
    assert controller.multiplier < 0.01


def test_an_episode_that_a_crash_cut_short_does_not_count_as_a_cheap_one():
    class Crashes(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.wrappers.TimeLimit(gym.make("Pendulum-v1"), 10))

        def step(self, action):
            if not Path("crashed").exists():
                Path("crashed").touch()
                raise OSError("lost")
            return *super().step(action)[:4], {"cost": 1.0}

    data = {"restart_failed_envs": True, "num_envs": 1}
    run, ppo = fit(Crashes, 32, model=LIMIT, data=data)
    (controller,) = (x.controller for x in ppo.modules() if hasattr(x, "controller"))
    assert run.metrics()[-1]["env_failures"] == 1
    assert controller.length == controller.episode_cost == 10


def test_sacs_cost_loss_by_hand():
    model = LIMIT | {"learning_starts": 100, "gamma": 0.5}
    sac = fit(ENV, 128, algorithm=lit_rl.SAC, model=model)[1]
    (own,) = sac.cost_critics
    for critics, twins in ((own.critics, [1.0, 2.0]), (own.target, [3.0, 5.0])):
        critics.weights[-1].detach().zero_()
        critics.biases[-1].detach().copy_(torch.tensor(twins).view(2, 1, 1))
    own.unit.fill_(2)
    seen = {"observation": torch.zeros(2, 1)}
    minibatch = SimpleNamespace(
        action=torch.zeros(2, 1),
        next_observation=seen,
        info={"cost": torch.tensor([2.0, 8.0])},
        discount=torch.tensor([0.5, 0.0]),
        weight=torch.ones(2),
    )
    # The targets are 2 / 2 + 4 / 2 = 3, and 8 / 2 = 4.
    assert own.loss(minibatch, seen, sac.policy.network).item() == pytest.approx((5 + 13) / 2)


@pytest.mark.parametrize(
    ("kind", "steps", "unit", "model"),
    [
        (lit_rl.PPO, 30_000, 1000.0, {"lr": 2e-3, "minibatch_size": 128, "gamma": 0.8}),
        (
            lit_rl.SAC,
            6000,
            0.001,
            {"lr": 3e-3, "updates_per_step": 0.25, "rollout_steps": 8, "gamma": 0.5},
        ),
    ],
)
def test_it_settles_near_the_limit_in_any_unit(kind, steps, unit, model):
    model = model | {"constraints": {"cost": 2.5 * unit}}
    run, _ = fit(ENV, steps, algorithm=kind, model=model, data={"env_kwargs": {"unit": unit}})
    # Without the limit, the cost would reach 10.
    assert 1.6 < run.metrics()[-1]["info_sum/cost"] / unit < 3
    assert lit_rl.evaluate(run.last_checkpoint, 1)["return_mean"] > 3  # the best is 5


@BOTH
def test_a_resume_is_exact(kind):
    model = LIMIT | {"network": {"memory": "gru", "memory_size": 4, "sequence_length": 4}}
    model |= {"updates_per_step": 0.1} if kind is lit_rl.SAC else {}
    unbroken, _ = fit(ENV, 1024, algorithm=kind, model=model)
    fit(ENV, 512, algorithm=kind, model=model, run_dir="run")
    resumed, _ = fit(ENV, 1024, algorithm=kind, model=model, run_dir="run")
    assert curve(resumed)[-1]["multiplier/cost"] == curve(unbroken)[-1]["multiplier/cost"]
    assert_same_weights(weights(resumed), weights(unbroken))


@BOTH
@pytest.mark.usefixtures("inductor_only_with_all")
def test_it_compiles(kind, notices):
    assert_compiled_equals_eager(notices, ENV, 256, algorithm=kind, model=LIMIT)


def test_a_limit_may_change_on_a_resume_but_not_its_key():
    fit(ENV, 128, model=LIMIT, run_dir="run")
    with pytest.raises(lit_rl.InputError, match="can't change"):
        fit(ENV, 256, model={"constraints": {"time": 1}}, run_dir="run")
    run, _ = fit(ENV, 256, model={"constraints": {"cost": 1}}, run_dir="run")
    assert run.metrics()[-1]["env_steps"] == 256


def test_a_run_that_ends_outside_says_so(notices, capsys):
    keys = [f"--env={ENV}", "--config=ppo_default", "--total_steps=1", "--run_dir=run"]
    cli("fit", *keys, "--model.constraints.time=54", "--model.constraints.cost=10")
    assert warnings_in(notices, "outside its limits", "time 55 > 54")
    assert "time 55 > 54 | eval" in capsys.readouterr().err
    lit_rl.report("run", "report.html")
    with open("report.html") as page:
        assert "outside its limits" in page.read()


def test_the_best_keeps_the_limits_or_else_is_the_nearest():
    best = Best("eval_return_mean", "max", SimpleNamespace(totals={}, episodes=0), {"cost": 5})
    envs = {"longest_episode": 0, "settings": {}, "calls": 0}
    scores = [(9, 8), (10, 9), (7, 6), (1, 5), (20, 5.1), (2, 0), (1, 1)]
    accepted = [
        best.accepts({"eval_return_mean": x, "eval_info_sum/cost": cost}, envs, [Episode(x, 1, {})])
        for x, cost in scores
    ]
    assert accepted == [True, False, True, True, False, True, False]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": {"constraints": {"cots": 1}}}, "no number cots.*Did you mean cost"),
        ({"model": {"constraints": {"cost": math.nan}}}, "finite number"),
        ({"model": {"constraints": 25}}, "a limit for each key"),
        ({"model": LIMIT, "data": {"collector": "torchrl"}}, "data.collector fast"),
        ({"model": LIMIT, "env": "tests.agent_envs:Nim"}, "one agent"),
    ],
)
def test_what_is_refused(keys, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit(**{"env": ENV} | keys)


class RareCost(gym.Wrapper):
    """Only every fourth episode gives a cost, of this much in each step."""

    def __init__(self, env, cost=1.0):
        super().__init__(env)
        self.cost, self.episodes = cost, -1

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.has_cost = (self.episodes if options is None else options["number"]) % 4 == 0
        return super().reset(seed=seed)

    def step(self, action):
        return *super().step(action)[:4], {"cost": self.cost} if self.has_cost else {}


def test_episodes_without_the_key_and_those_cut_short_count():
    cases = [{"options": {"number": x}} for x in range(4)]
    keys = {"eval_every": 1000, "eval_scenarios": cases, "eval_max_steps": 6}
    model = LIMIT | {"rollout_steps": 40}
    run, _ = fit(ENV, 160, model=model, data={"wrappers": [RareCost]}, **keys)
    assert [run.metrics()[-1][f"{x}info_sum/cost"] for x in ("", "eval_")] == [10 / 4, 6 / 4]
    assert lit_rl.compare(run, "random", scenarios=cases)[1]["limits"]["cost"]["mean"] == 6 / 4


def test_a_cost_that_is_not_finite_is_not_taken_for_none():
    with pytest.raises(lit_rl.InputError, match="NaN"):
        fit(ENV, model=LIMIT, data={"wrappers": [partial(RareCost, cost=math.nan)]})
    costs = iter([1.0, *[math.inf] * 99])

    class Diverges(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"cost": next(costs)}

    with pytest.raises(lit_rl.InputError, match="NaN or infinite"):
        lit_rl.compare(
            "random", "random", env=ENV, wrappers=[Diverges], episodes=1, limits={"cost": 9}
        )
