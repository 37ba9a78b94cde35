"""The guides' examples, as written. `benchmarks/guides.py` trains them in full."""

import re
import shlex
from functools import partial
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import pytest

import lit_rl
from benchmarks import decision
from benchmarks.guides import DOCS, EXAMPLES, largest_gaps, resumes_exactly, write_examples
from lit_rl.experiments.cli.main import main
from tests.helpers import assert_same_weights, curve, fit, slow

SHORT = {
    "residual_ppo": {"rollout_steps": 16, "epochs": 2},
    "residual_sac": {"learning_starts": 200, "batch_size": 32, "updates_per_step": 0.2},
    "td3": {"learning_starts": 100, "batch_size": 32, "updates_per_step": 0.2},
}


@pytest.fixture(autouse=True)
def _examples(monkeypatch):
    write_examples(Path())
    monkeypatch.syspath_prepend(".")


@pytest.mark.parametrize("name", [x if x == "td3" else slow(x) for x in EXAMPLES])
def test_it_resumes_exactly_and_acts_alike_in_a_new_process_and_in_onnx(name):
    keys = {"model": SHORT[name], "eval_every": 0, "threads": 1}
    run = lit_rl.train(f"{name}.yaml", total_steps=512, run_dir="run", **keys)
    assert run.metrics()[-1]["updates"] >= 8
    assert resumes_exactly(run)
    assert largest_gaps(run) == (0, pytest.approx(0, abs=1e-4))


@pytest.mark.parametrize("name", ["residual", "td3"])
def test_it_is_under_60_lines_with_its_config(name):
    lines = [len(path.read_text().splitlines()) for path in sorted(Path().glob(f"{name}*.*"))]
    assert lines[0] + max(lines[1:]) < 60


@pytest.mark.parametrize("name", ["td3.TD3", "ddpg.DDPG"])
def test_the_off_policy_examples_learn(name):
    module, kind = name.split(".")
    model = {"lr": 1e-2, "updates_per_step": 0.2, "learning_starts": 256}
    run, _ = fit("Aim-v0", 1536, algorithm=getattr(import_module(module), kind), model=model)
    assert lit_rl.evaluate(run.last_checkpoint, 50)["return_mean"] > -0.25  # chance: -0.5


def test_a2c_learns_and_resumes_exactly():
    a2c = import_module("a2c").A2C
    unbroken, _ = fit(steps=8192, model=a2c())
    fit(steps=4096, model=a2c(), run_dir="run")
    assert curve(lit_rl.train("run/config.yaml", total_steps=8192)) == curve(unbroken)
    assert lit_rl.evaluate(unbroken.last_checkpoint)["return_mean"] > 60  # random play scores 22


def play(policy, env, seed):
    observation, _ = env.reset(seed=seed)
    policy.reset()
    actions, ends = [], [False]
    while not any(ends):
        actions.append(policy.act(observation))
        observation, _, *ends, _ = env.step(actions[-1])
    return actions


@pytest.mark.parametrize(
    ("name", "env", "steps", "keys"),
    [
        ("drqn.DRQN", "lit_rl.tasks:Recall-v0", 2048, {"learning_starts": 512}),
        ("rnd.RND", "CartPole-v1", 1024, {"rollout_steps": 32, "epochs": 2}),
    ],
)
def test_it_is_under_80_lines_resumes_exactly_and_acts_the_same_after_load(name, env, steps, keys):
    module, kind = name.split(".")
    assert len(Path(f"{module}.py").read_text().splitlines()) < 80
    make = partial(getattr(import_module(module), kind), compile=False, **keys)
    unbroken, model = fit(env, steps, model=make())
    fit(env, steps // 2, model=make(), run_dir="run")
    resumed, twin = fit(env, steps, model=make(), run_dir="run")
    assert curve(resumed)[-1] == curve(unbroken)[-1]
    assert_same_weights(list(twin.parameters()), list(model.parameters()))
    loaded = lit_rl.load(resumed.last_checkpoint)
    for seed in range(5):
        assert play(loaded, gym.make(env), seed) == play(model.policy, gym.make(env), seed)


def test_the_recurrent_q_learner_solves_recall():
    run, _ = fit("lit_rl.tasks:Recall-v0", 4000, model=import_module("drqn").DRQN(compile=False))
    assert lit_rl.evaluate(run.last_checkpoint, 100)["return_mean"] >= 0.95  # chance: 0.25


def test_no_example_imports_anything_internal():
    assert not [
        x.name for x in DOCS.glob("*.md") if re.search(r"(from|import) lit_rl\.", x.read_text())
    ]


def test_a_run_may_stand_for_a_path_and_a_class_beside_the_models_keys():
    keys = {"total_steps": 1, "eval_every": 0}
    run = lit_rl.train("ppo_default", model={"class_path": "lit_rl.PPO", "epochs": 1}, **keys)
    assert run.metrics()[0]["epochs"] == 1
    assert lit_rl.train("ppo_default", init_from=run, **keys).config()["init_from"] == str(run.dir)


def test_the_tutorial_works_as_written(capsys):
    page = (DOCS / "tutorial.md").read_text()
    shorter = {"1": "0.1", "100": "3"}  # the minutes, and the episodes
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if language == "python" and not code.startswith("# "):  # files are written already
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            main([shorter.get(word, word) for word in shlex.split(line)[1:]])
    assert "Return over 3" in capsys.readouterr().out
    assert Path("report.html").exists()
    assert Path("policy.onnx").exists()


@pytest.mark.slow
def test_the_way_from_a_log_to_a_decision_works_as_written():
    script = re.sub(r"--total_steps \d+", "--total_steps 4000", decision.commands(seed=1))
    rule, clone, agent = decision.follow(script, Path("guide"))
    assert len(agent["returns"]) == 50
    assert rule["limits"]["overload"]["kept"]
    assert clone["high"] < 0
    assert Path("guide/figures/eval_return_mean.pdf").exists()
