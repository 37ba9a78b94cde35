"""`compare`, scenarios, traces, and `evaluate` of a function."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from scipy import stats

import lit_rl
from lit_rl.experiments.cli.fit import build
from lit_rl.experiments.differences import paired
from lit_rl.tasks.battery import LOG, Battery, rule
from tests.envs import GlobalNoise, Throttle, half_throttle, throttles
from tests.helpers import cli, fit, warnings_in

ENV = "tests.envs:Throttle-v0"
CASES = [{"options": {"bonus": 1}}, {"name": "steep", "env_kwargs": {"gain": 4}}, 7]


def full_throttle(observation):
    return [1]


def test_the_interval_is_that_of_a_paired_t_test():
    own, baseline = np.random.default_rng(0).normal(size=(2, 12))
    found = paired(own, baseline)
    assert [found["low"], found["high"]] == pytest.approx(
        stats.ttest_rel(own, baseline).confidence_interval()
    )


@pytest.mark.parametrize("noise", ["normal", "exponential", "standard_gamma"])
def test_equal_players_seem_to_differ_one_time_in_twenty(noise):
    rng = np.random.default_rng(0)
    luck = getattr(rng, noise)(0.5, size=(1000, 2, 20)) + 100 * rng.random((1000, 1, 20))
    found = [paired(*pair) for pair in luck]
    assert 30 <= sum(not x["low"] <= 0 <= x["high"] for x in found) <= 70


def test_each_scenario_is_met_once_and_the_numbers_are_right():
    half, full = lit_rl.compare(
        half_throttle, full_throttle, env=ENV, scenarios=CASES, limits={"cost": 3}
    )
    assert (half["returns"], full["returns"]) == ([15, 20, 5], [20, 40, 10])
    assert (half["difference"], full["difference"]) == (0, 10)
    assert full["info_sum"]["cost"] == {"mean": 10, "difference": 7.5, "low": 7.5, "high": 7.5}
    assert full["info"]["cost"]["difference"] == 0.75
    assert [x["scenario"] for x in full["worst"]] == ["bonus 1", "seed 7", "steep"]
    assert [x["limits"]["cost"]["kept"] for x in (half, full)] == [True, False]
    assert "not shown to differ" in full["verdict"]
    assert "breaks the limit of 3 on cost" in full["verdict"]


def test_the_command_takes_a_run_a_function_and_random(capsys):
    run, _ = fit(ENV, model={"constraints": {"cost": 3}})
    Path("cases.json").write_text(json.dumps(CASES))
    players = "tests.envs:half_throttle", run.dir, "random"
    capsys.readouterr()
    cli("compare", *players, "--scenarios=cases.json", "--json")
    found = json.loads(capsys.readouterr().out)
    assert [x["player"] for x in found] == list(map(str, players))
    assert found[1]["returns"] == pytest.approx(lit_rl.evaluate(run, scenarios=CASES)["returns"])
    assert found[2]["limits"]["cost"]["limit"] == 3
    cli("compare", *players, "--episodes=1")
    assert "One case can't show" in capsys.readouterr().out


def test_a_run_and_its_own_function_are_equal_even_under_global_noise():
    run, _ = fit("CartPole-v1", data={"wrappers": [GlobalNoise]})
    policy = lit_rl.load(run)
    ours, theirs = lit_rl.compare([run, lambda x: policy.act(x)], episodes=6)
    assert len(set(ours["returns"])) > 1
    assert "the same return" in theirs["verdict"]


def test_a_function_gets_exactly_what_a_plain_loop_gives():
    env, total = Battery(), 0
    observation, _ = env.reset(seed=3)
    for _ in range(168):
        observation, reward, *_ = env.step(rule(observation))
        total += reward
    assert lit_rl.evaluate(rule, env=Battery, scenarios=[3])["returns"] == [total]


def test_a_rule_with_a_state_is_reset_and_its_actions_are_clipped(notices):
    class Ramp:
        def reset(self):
            self.throttle = 0

        def __call__(self, observation):
            self.throttle += 0.25
            return self.throttle

    result = lit_rl.evaluate(Ramp(), 2, env=ENV)
    assert result["returns"] == [8.5, 8.5]
    assert (result["info_sum"]["time"], result["info"]["time"]) == (55, 10)
    assert warnings_in(notices, "clipped")


def test_a_function_reads_text():
    def make():
        space = spaces.Dict(time=Throttle.observation_space, order=spaces.Text(4))
        return gym.wrappers.TransformObservation(
            gym.make(ENV), lambda x: {"time": x, "order": "go"}, space
        )

    assert lit_rl.evaluate(lambda x: x["order"] == "go", 1, env=make)["returns"] == [10]


def test_runs_meet_the_first_runs_env():
    plain, steep = (fit(ENV, data={"env_kwargs": {"gain": x}})[0] for x in (1, 100))
    assert lit_rl.compare(plain, steep, episodes=2)[1]["return_mean"] < 10


def test_batched_envs_and_many_agents_compare_with_random_play():
    def make(num_envs):
        return throttles(num_envs, "SameStep")

    run, _ = fit(make)
    assert (
        len(lit_rl.compare("random", run, env=make, episodes=5, output="a.html")[1]["returns"]) == 5
    )
    with pytest.raises(lit_rl.InputError, match="single Gymnasium env"):
        lit_rl.compare(run, half_throttle, env=make)
    run, _ = fit("tests.agent_envs:Nim")
    assert len(lit_rl.compare("random", run, episodes=4, output="a.html")[0]["returns"]) == 4


@pytest.mark.parametrize("keys", [{}, {"eval_process": True}], ids=str)
def test_training_evaluates_on_scenarios(keys):
    run, _ = fit(ENV, eval_every=1000, eval_scenarios=CASES, data={"num_envs": 2}, **keys)
    expected = lit_rl.evaluate(run.last_checkpoint, scenarios=CASES)
    assert run.metrics()[-1]["eval_return_mean"] == pytest.approx(expected["return_mean"])
    assert run.config()["eval_scenarios"][2] == {"seed": 7}


def test_a_list_of_scenarios_is_the_same_from_python_a_flag_a_file_and_a_resolved_config():
    def scenarios(*flags, **keys):
        trainer, model, data = build(["--config=ppo_default", *flags], keys)
        return trainer.config_for(model, data)["eval_scenarios"]

    cases = [*CASES, {"name": "0700", "options": {"ticker": "0700", "open": "no"}}]
    run, _ = fit(ENV, 64, eval_every=64, eval_scenarios=cases, data={"num_envs": 2})
    expected = run.config()["eval_scenarios"]
    assert expected[-1] == cases[-1]
    Path("cases.json").write_text(json.dumps(cases))
    assert scenarios(eval_scenarios=cases) == expected
    assert scenarios(f"--eval_scenarios={json.dumps(cases)}") == expected
    assert scenarios("--eval_scenarios=cases.json") == expected
    assert lit_rl.train(run.config_file, total_steps=128).config()["eval_scenarios"] == expected


@pytest.mark.parametrize("kind", [lit_rl.PPO, lit_rl.DQN, lit_rl.SAC, lit_rl.TD7])
def test_a_trace_has_each_step_and_a_value_in_the_rewards_unit(kind):
    action = spaces.Discrete(2) if kind is lit_rl.DQN else Throttle.action_space

    def make():  # one step, which pays 100
        env = gym.make("tests.envs:Clock-v0", terminal=1)
        return gym.wrappers.TransformReward(
            gym.wrappers.TransformAction(env, np.sum, action), lambda x: 100
        )

    model = (
        {"lr": 1e-2, "epochs": 30} if kind is lit_rl.PPO else {"lr": 1e-2, "updates_per_step": 1}
    )
    run, _ = fit(make, 512 if kind is lit_rl.PPO else 200, algorithm=kind, model=model)
    lit_rl.evaluate(run.last_checkpoint, 3, env=make, trace="trace.parquet")
    trace = pd.read_parquet("trace.parquet")
    assert trace["value"].tolist() == pytest.approx([100] * 3, rel=0.3)
    assert trace[
        ["episode", "observation", "reward", "terminated", "info/time"]
    ].values.tolist() == [[x, 0, 100, True, 1] for x in range(3)]


def test_a_trace_can_be_cloned_and_the_page_shows_what_the_clone_reads():
    def make():
        space = spaces.Dict(
            {"<b>aim</b>": spaces.Box(-1, 1, (1,)), "noise": spaces.Box(0, 1, (2,))}
        )
        seen = lambda x: {"<b>aim</b>": x, "noise": np.random.rand(2).astype("f")}  # noqa: E731
        return gym.wrappers.TransformObservation(gym.make("tests.envs:Aim-v0"), seen, space)

    def teacher(observation):
        return 12 + observation["<b>aim</b>"]

    lit_rl.evaluate(teacher, 300, env=make, trace="trace.csv")
    run, _ = fit(
        make, 12_800, model=lit_rl.BC(lr=1e-2, compile=False), data={"dataset": "trace.csv"}
    )
    cases = [{"name": "=1+<script>"}, 2, 3, 4, 5, 6]
    found = lit_rl.compare(
        teacher, run, env=make, scenarios=cases, output="a.html", trace="trace.csv"
    )
    assert found[1]["difference"] > -0.2
    page = Path("a.html").read_text()
    assert "<script>" not in page
    assert "<b>aim" not in page
    features = page.split("depend on")[1]
    assert features.index("aim") < features.index("noise/0")
    assert pd.read_csv("trace.csv")["scenario"][0] == "'=1+<script>"


def test_the_examples_log_is_of_its_rule():
    log = pd.read_csv(LOG)
    weeks = [{"options": {"week": x}} for x in log["week"].unique()]
    returns = lit_rl.evaluate(rule, env=Battery, scenarios=weeks)["returns"]
    assert returns == pytest.approx(log.groupby("week")["saved"].sum().tolist(), abs=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scenarios": [{"week": 1}]}, "unknown key week.*options"),
        ({"scenarios": [1.5]}, "scenario 1: a seed"),
        ({"scenarios": []}, "must be a list"),
        ({"scenarios": "nowhere.yaml"}, "Can't read"),
        ({"scenarios": [1, 2], "episodes": 5}, "played once"),
        ({"limits": {"cots": 1}}, "Did you mean cost"),
        ({"env": None}, "needs an env"),
        ({"trace": "log.csv"}, "not a trace"),
    ],
)
def test_what_is_refused(keys, message):
    Path("log.csv").write_text("a,b\n1,2\n")
    with pytest.raises(lit_rl.InputError, match=message):
        lit_rl.compare(half_throttle, "random", **{"env": ENV} | keys)
    assert Path("log.csv").read_text() == "a,b\n1,2\n"


def test_the_report_draws_every_column_with_labels_a_baseline_and_figures():
    class Own(lit_rl.PPO):
        def loss(self, minibatch):
            return super().loss(minibatch) | {"my/$term$": minibatch.advantage.mean()}

    runs = [fit(ENV, algorithm=Own, run_dir=name)[0] for name in "ab"]
    keys = {"labels": ["_one $x$", "two"], "baseline": {"the rule": 5}, "figures": "figures"}
    assert lit_rl.report(runs, "a.html", **keys)["setting"].tolist() == keys["labels"]
    page = Path("a.html").read_text()
    for column in set(runs[0].dataframe()) - {"env_steps", "elapsed_s", "return_mean"}:
        assert f"<figcaption>{column}<" in page
    assert "the rule" in page
    assert Path("figures/return_mean.pdf").read_bytes().startswith(b"%PDF")
    assert "_one $x$" in Path("figures/info_sum-cost.svg").read_text()


def test_a_scenarios_seed_decides_the_global_generators():
    def make():
        return gym.wrappers.TransformReward(gym.make(ENV), lambda _: np.random.rand())

    first, second = (
        lit_rl.compare("random", "random", env=make, scenarios=x)[0] for x in ([7, 8], [8, 9])
    )
    assert first["returns"][0] != first["returns"][1] == second["returns"][0]


def test_scenarios_that_a_run_would_save_hold_no_secret():
    with pytest.raises(lit_rl.InputError, match="secrets"):
        lit_rl.Trainer(eval_scenarios=[{"options": {"feeds": ("https://u:pw@example.invalid",)}}])
