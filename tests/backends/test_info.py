"""What is logged of an env's `info`, and what `reset` and `step` may return."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import lit_rl
from tests.batched_envs import Walks
from tests.envs import Clock
from tests.helpers import curve
from tests.quick_runs import quick_fit, warnings_in

MAX_KEYS = 200  # as the manual says


def changed(change):
    class Changed(Clock):
        def step(self, action):
            return change(self, *super().step(action))

    return lambda: Changed(terminal=4)


def test_last_values_and_sums_of_numbers_in_any_form():
    def detailed(env, *result):
        info = {
            "terms": {"pose": {"x": env.time}},
            "tensor": torch.tensor(3.0, requires_grad=True),
            "zero_d": np.array(4),
            "one": np.array([5.0]),
            "two\nlines": 1.0,
            "many": np.zeros(2),
            "text": np.array("a"),
            "lost": np.nan,
        }
        return *result[:4], info | ({"early": True} if env.time == 2 else {})

    row = quick_fit(changed(detailed), 32, eval_every=32)[0].dataframe().iloc[-1]
    last = {"terms/pose/x": 4, "tensor": 3, "zero_d": 4, "one": 5, "two lines": 1}
    sums = {"terms/pose/x": 10, "tensor": 12, "zero_d": 16, "one": 20, "two lines": 4, "early": 1}
    for prefix, expected in (("info/", last), ("info_sum/", sums)):
        for name in (prefix, f"eval_{prefix}"):
            assert {
                k.removeprefix(name): x for k, x in row.items() if k.startswith(name)
            } == expected


def test_a_native_envs_reward_terms_add_up_to_its_return():
    row = quick_fit("Hopper-v5", 192)[0].metrics()[-1]
    terms = [row[f"info_sum/reward_{name}"] for name in ("forward", "ctrl", "survive")]
    assert sum(terms) == pytest.approx(row["return_mean"])
    assert terms[2] == pytest.approx(row["length_mean"] - 1)


def test_new_keys_stop_at_the_limit_across_a_resume(notices):
    env = changed(lambda env, *x: (*x[:4], {f"level {env.np_random.integers(10**9)}": 1}))
    quick_fit(env, 224, run_dir="run")
    run, _ = quick_fit(env, 288, run_dir="run")
    assert sum(name.startswith("info_sum/") for name in run.dataframe()) == MAX_KEYS
    assert any(str(MAX_KEYS) in x for x in warnings_in(notices))
    assert curve(run) == curve(quick_fit(env, 288)[0])


@pytest.mark.parametrize("is_batched", [False, True])
def test_keys_that_a_file_cannot_hold_are_renamed(is_batched):
    info = {"lone \ud800": 1.0, "x" * 200_000 + "a": 2.0, "x" * 200_000 + "b": 3.0, "é": 4.0}

    class Simulator(Walks):
        def step(self, action):
            return *super().step(action)[:4], info

    env = Simulator if is_batched else changed(lambda _, *x: (*x[:4], info))
    for steps in (32, 64):
        run, _ = quick_fit(env, steps, run_dir="run", eval_every=32)
    first, last = run.metrics()
    columns = {name: x for name, x in last.items() if name.startswith("info/")}
    assert sorted(columns.values()) == [1, 2, 3, 4]
    assert (first["info/lone \\ud800"], first["eval_info/é"]) == (1, 4)
    assert max(map(len, columns)) < 200


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, *x: (*x[:4], None), "info .*None"),
        (lambda _, *x: (*x[:2], None, *x[3:]), "terminated .*None"),
        (lambda _, *x: (*x[:3], [False, False], x[4]), r"truncated .*\[False, False\]"),
        (lambda _, *x: (x[0], torch.ones(2), *x[2:]), "reward .*tensor"),
        (lambda _, *x: (*x[:3], x[4]), "step .*shimmy"),
    ],
)
@pytest.mark.parametrize("wrappers", [[], [lambda env: gym.wrappers.TimeLimit(env, 9)]])
def test_a_wrong_result_is_named_at_any_depth(change, message, wrappers):
    with pytest.raises(lit_rl.InputError, match=message):
        quick_fit(changed(change), data={"wrappers": wrappers})


def test_rewards_and_flags_may_be_tensors():
    env = changed(
        lambda _, *x: (x[0], torch.ones(1, requires_grad=True), torch.tensor([x[2]]), 0, {})
    )
    assert quick_fit(env)[0].metrics()[-1]["return_mean"] == 4
