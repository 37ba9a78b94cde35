from pathlib import Path

import numpy as np
import optuna
import pytest
from scipy import stats

import lit_rl
from lit_rl.experiments.runner import Runner
from lit_rl.experiments.search.space import default_space, parse_space, read_space
from lit_rl.experiments.statistics import difference_interval
from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.utils.config_files import with_settings
from tests.helpers import ROOT


def draws(space, count=200):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.settings(study.ask(space.distributions).params) for _ in range(count)]


def test_each_kind_of_range_gives_its_values():
    Path("space.yaml").write_text("""
model:
  init_args:
    lr: {low: 1e-5, high: 1e-1, log: true}
    gamma: {low: 0.9, high: 0.99999, log: complement}
  epochs: {low: 2, high: 8, step: 2}
  objective.clip: {low: 0, high: 1}
  hidden_sizes: {choices: [[8], [8, 8]]}
data.env_kwargs.mode: {choices: ["1", 1, null, "no", false, {1: a}]}
data.env_kwargs.size: {low: 1e3, high: 1e4, type: int}
data.env_kwargs.mass: {low: 1000.1, high: 1000.4, step: 0.1}
""")
    space = parse_space(read_space("space.yaml"), {"model.objective.clip": 0.2, "model.epochs": 3})
    found = draws(space)
    values = {key.rpartition(".")[2]: [x[key] for x in found] for key in space.ranges}
    assert np.median(np.log10(values["lr"])) == pytest.approx(-3, abs=0.4)
    assert np.median(np.log10(1 - np.array(values["gamma"]))) == pytest.approx(-3, abs=0.4)
    assert 0.9 <= min(values["gamma"]) < max(values["gamma"]) <= 0.99999
    assert set(values["epochs"]) == {2, 4, 6, 8}
    assert len(set(values["clip"])) > 100
    assert set(map(repr, values["hidden_sizes"])) == {"[8]", "[8, 8]"}
    assert set(map(repr, values["mode"])) == {"'1'", "1", "None", "'no'", "False", "{1: 'a'}"}
    assert {type(x) for x in values["size"]} == {int}
    assert set(values["mass"]) == {1000.1, 1000.2, 1000.3, 1000.4}
    for settings in found:
        assert space.settings(space.parameters(settings)) == settings


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ([1e-4, 1e-2], "low.*high"),
        ({"low": 1}, "low.*high"),
        ({"low": 2, "high": 1}, "high.*2"),
        ({"low": 0, "high": 1, "log": True}, "low.*0"),
        ({"low": "a", "high": 1}, "low.*'a'"),
        ({"low": 0.1, "hihg": 1}, "hihg.*high"),
        ({"low": 0.1, "high": 1, "log": "complement"}, "high.*complement"),
        ({"low": 0.1, "high": 1, "log": True, "step": 0.1}, "log.*step"),
        ({"low": 0, "high": 1, "step": 0.3}, "step.*0.3"),
        ({"low": 0.5, "high": 2, "type": "int"}, "type int"),
        ({"low": 0, "high": 1}, "type.*int.*float"),
        ({"low": 0.1, "high": 1, "type": "loguniform"}, "log: true"),
        ({"choices": []}, "choices.*100"),
        ({"choices": [1, 1]}, "choices.*1"),
        ({"choices": [len]}, "builtins.len"),
        ({"choices": [1], "low": 1}, "choices.*low"),
    ],
)
def test_a_bad_range_is_named(entry, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        parse_space(read_space({"model.lr": entry}), {})


@pytest.mark.parametrize(
    "name", ["ppo_default", "ppo_mujoco", "ppo_memory", "dqn_default", "sac_mujoco"]
)
def test_a_default_space_is_documented_holds_the_config_and_builds(name):
    description = Runner(".").resolve([f"--config={name}"])
    start, entries = flat_settings(description["config"]), default_space(description)
    space = parse_space(entries, start)
    assert ("model.network.log_std_init" in entries) == (name == "ppo_mujoco")
    assert all(f"`{key}`" in (ROOT / "docs/tuning.md").read_text() for key in entries)
    assert space.settings(space.parameters(start)) == {x: start[x] for x in entries if start[x]}
    (settings,) = draws(space, 1)
    trial = Runner(".").resolve([with_settings(description["config"], settings)])
    assert flat_settings(trial["config"]) == start | settings


def test_the_default_space_leaves_out_the_objective_of_a_torchrl_loss():
    arguments = ["--data.env=Pendulum-v1", "--model=tests.networks_of_users.TorchRLPPO"]
    entries = default_space(Runner(".").resolve(arguments))
    assert "model.epochs" in entries
    assert not [key for key in entries if "objective" in key]
    with pytest.raises(lit_rl.InputError, match="objective"):
        Runner(".").resolve([*arguments, "--model.objective.clip=0.3"])


def test_the_interval_is_welchs_and_covers_the_truth():
    generator = np.random.default_rng(0)
    pairs = [(generator.normal(1, 3, 5), generator.normal(0, 1, 5)) for _ in range(1000)]
    intervals = [difference_interval(*pair) for pair in pairs]
    assert intervals[0] == pytest.approx(
        stats.ttest_ind(*pairs[0], equal_var=False).confidence_interval()
    )
    assert np.mean([low < 1 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.025)
    assert difference_interval([5, 5], [2, 2]) == (3, 3)
