"""An env's arguments come back whole, or are asked for by name, and a change is noticed."""

import collections
import dataclasses
import enum
import re
import shutil
from contextlib import chdir
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from gymnasium.envs import mujoco
from gymnasium.utils.env_checker import data_equivalence

import lit_rl
from lit_rl.envs.arguments import recorded, restored
from tests.envs import Clock
from tests.helpers import ROOT
from tests.jobs import write_config
from tests.quick_runs import quick_fit, warnings_in

Level = enum.Enum("Level", "EASY HARD")


@dataclasses.dataclass
class Rules:
    cost: float


class Keeper(Clock):
    given = None

    def __init__(self, prices):
        super().__init__(terminal=3)
        Keeper.given = prices


class Tagged(gym.Wrapper):
    def __init__(self, env, table):
        super().__init__(env)


gym.register("Keeper-v0", Keeper)


def trained(prices, steps=32, **keys):
    return quick_fit("Keeper-v0", steps, data={"env_kwargs": {"prices": prices}}, **keys)[0]


def test_small_arrays_tuples_and_paths_come_back_as_they_were():
    arrays = np.arange(6, dtype=np.int8).reshape(2, 3), np.zeros((0, 2)), np.array(["a", "bc"])
    prices = {"goal": (1, [2, (3,)]), 4: arrays, "file": Path("a/b"), "token": "<pad>"}
    run = trained(prices | {"tensor": torch.ones(2, dtype=torch.float64)})
    for again in (
        lambda: lit_rl.evaluate(run, 1),
        lambda: lit_rl.train(run.config_file, run_dir="again"),
    ):
        Keeper.given = None
        again()
        assert Keeper.given.pop("tensor").dtype == torch.float64
        assert data_equivalence(Keeper.given, prices, exact=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.full((20_000, 5), x),
        lambda x: pd.DataFrame({"close": [x] * 50, "ticker": "A"}),
        lambda x: [pd.Series([x])],
        lambda x: {(0, x): "wall"},
        lambda x: {"a", "b", x},
        lambda x: torch.full((2000,), x),
        lambda x: Rules(torch.full((2,), x)),
        lambda x: np.datetime64(x, "ns"),
        lambda x: collections.Counter(a=x),
        Level,
        Rules,
    ],
)
def test_other_data_is_known_by_its_contents(make):
    first, same, other = (recorded({"prices": make(x)}) for x in (1, 1, 2))
    assert first == same != other
    assert len(yaml.safe_dump(first)) < 200
    with pytest.raises(lit_rl.InputError, match=r"kwargs\.prices .* Pass it"):
        restored(first, "kwargs", "Pass it.")


def test_evaluate_asks_for_it_and_a_resume_notices_other_data(notices):
    prices = pd.DataFrame({"close": np.ones(50)})
    run = trained(prices, run_dir="run")
    with pytest.raises(lit_rl.InputError, match=r"prices.*DataFrame.*env_kwargs="):
        lit_rl.evaluate(run, 1)
    with pytest.raises(lit_rl.InputError, match=r"prices.*DataFrame"):
        lit_rl.train(run.config_file)
    lit_rl.evaluate(run, 1, env_kwargs={"prices": prices})
    assert Keeper.given is prices
    trained(prices.copy(), 64, run_dir="run")
    assert "env_kwargs" not in notices.text
    trained(2 * prices, 96, run_dir="run")
    assert any("data.env_kwargs" in x for x in warnings_in(notices))


def test_so_it_is_for_a_wrappers_arguments():
    wrappers = [{"class_path": Tagged, "init_args": {"table": {1, 2}}}]
    run, _ = quick_fit("Clock-v0", 32, data={"wrappers": wrappers})
    with pytest.raises(lit_rl.InputError, match=r"table.*builtins\.set.*wrappers="):
        lit_rl.evaluate(run, 1)
    assert lit_rl.evaluate(run, 1, wrappers=wrappers)["returns"] == [5]


def test_a_nan_is_no_change():
    assert trained(np.array([np.nan]), run_dir="run") == trained(np.array([np.nan]), run_dir="run")


def test_the_env_gets_the_users_own_list():
    trained(log := [])
    assert Keeper.given is log


def test_a_run_of_format_1_sees_no_change_in_what_it_wrote_with_loss(notices):
    run = lit_rl.Run(shutil.copytree(ROOT / "tests/fixtures/format-1/ppo", "run"))
    saved = torch.load(run.last_checkpoint)
    saved["config"]["data"]["env_kwargs"] = {"healthy_angle_range": [-0.2, 0.2]}
    torch.save(saved, run.last_checkpoint)
    data = {"env_kwargs": {"healthy_angle_range": (-0.2, 0.2)}}
    lit_rl.train(run.config_file, run_dir="run", total_steps=320, data=data)
    assert "env_kwargs" not in notices.text


def test_a_file_that_is_not_in_this_folder_is_named_with_its_old_place():
    model = Path(shutil.copy(Path(mujoco.__file__).with_name("assets") / "hopper.xml", "mine.xml"))
    run, _ = quick_fit("Hopper-v5", 32, data={"env_kwargs": {"xml_file": "./mine.xml"}})
    where = str(model.absolute())
    with chdir(run.dir), pytest.raises(lit_rl.InputError, match=re.escape(where)):
        lit_rl.evaluate(run, 1)


def test_train_hands_objects_on_as_they_are():
    prices = {(0, 1): Path("a"), "counts": collections.Counter()}
    lit_rl.train(
        write_config(env="Keeper-v0", total_steps=64, eval_every=0),
        data={"env_kwargs": {"prices": prices}},
    )
    assert Keeper.given is prices


def test_an_env_that_changes_an_argument_for_the_other_copies_is_noticed(notices):
    quick_fit(
        lambda options: Clock(options.pop("end", 9)),
        32,
        data={"env_kwargs": {"options": {"end": 3}}},
    )
    assert any("data.env_kwargs.options" in x for x in warnings_in(notices))
