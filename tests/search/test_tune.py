import json
import os
import re
import signal
import time
from pathlib import Path

import optuna
import psutil
import pytest
import yaml

import lit_rl
from lit_rl.experiments.search.plan import Options, Plan
from lit_rl.experiments.search.space import parse_space
from lit_rl.experiments.search.study import Outcome, Study
from lit_rl.experiments.search.summary import summarize
from tests.helpers import TRAIN, slow
from tests.jobs import launch
from tests.search.envs import Dial

pytestmark = pytest.mark.usefixtures("warm_workers")
X = "data.env_kwargs.x"
SPACE = {X: {"low": 0.0, "high": 5.0}}
# The dial's setting is what is being designed, so each trial is scored with its own.
SMALL = {"finalists": 2, "test_seeds": 2, "vary_task": True}

OWN_X, OWN_WRAPPERS = {"data.eval_env_kwargs.x": 0.0}, {"data.eval_wrappers": []}
STACK = {"class_path": "gymnasium.wrappers.FrameStackObservation", "init_args": {"stack_size": 2}}
LEVELS = {
    "class_path": "lit_rl.Curriculum",
    "init_args": {"name": "x", "levels": [3, 0], "threshold": 0, "envs": "both"},
}


def config(total_steps=16, eval_every=16, **env_kwargs):
    steps = min(eval_every, total_steps // 2, 20)
    model = {"rollout_steps": steps, "epochs": 1, "hidden_sizes": [4], "compile": False}
    data = {"env": "tests.search.envs:Dial", "num_envs": 1, "env_kwargs": {"x": 0.0} | env_kwargs}
    top = {"total_steps": total_steps, "eval_every": eval_every, "eval_episodes": 1}
    trainer = {"accelerator": "cpu", "logger": False}
    contents = top | {"model": model, "data": data, "trainer": trainer}
    Path("config.yaml").write_text(yaml.safe_dump(contents))
    Path("space.yaml").write_text(yaml.safe_dump(SPACE))
    return "config.yaml"


def summary(folder="study"):
    path = Path(folder, "study.json")
    return json.loads(path.read_text()) if path.exists() else {"trials": []}


def finished(folder="study"):
    return [x for x in summary(folder)["trials"] if x["state"] == "complete"]


def start(*flags, folder="study"):
    command = [*TRAIN, "tune", "--config=config.yaml", "--space=space.yaml", f"--run_dir={folder}"]
    command += ["--finalists=1", "--test_seeds=2", "--jobs=1", "--vary_task", *flags]
    return launch(command)


def wait_until(condition, search):
    search.wait_for(lambda: condition() or search.process.poll() is not None)
    assert search.process.poll() is None, search.output


def test_it_finds_the_best_tests_it_on_new_seeds_and_reports():
    note = "<img src=x>$\\frac{$"
    space = SPACE | {"data.env_kwargs.note": {"choices": [note, "plain"]}}
    result = lit_rl.tune(config(noise=0.01), "study", 12, space=space, jobs=1, **SMALL)
    assert result == summary()
    assert result["trials"][0]["score"] == pytest.approx(-9, abs=0.1)
    assert result["settings"][X] == pytest.approx(3, abs=0.7)
    assert result["test"]["gain"] == pytest.approx(9 - (result["settings"][X] - 3) ** 2, abs=0.1)
    assert result["test"]["shows_gain"]
    assert result["importance"][X] > result["importance"]["data.env_kwargs.note"]
    assert len(set(Path("pids").read_text().split())) == 2  # one to check, and one for every run

    def seeds(pattern):
        return {lit_rl.Run(x).config()["seed_everything"] for x in Path("study").glob(pattern)}

    searched, tested = seeds("trials/*/") | seeds("finalists/*/*/"), seeds("test/*/*/")
    assert (len(searched), tested) == (14, set(result["test"]["seeds"]))
    assert not searched & tested
    run = lit_rl.train("study/best.yaml")
    assert run.config()["data"]["env_kwargs"]["x"] == result["settings"][X]
    assert (run.config()["seed_everything"], run.dir.parent.name) == (0, "runs")

    assert len(lit_rl.report("study", "report.html")) == 2
    page = Path("report.html").read_text()
    assert result["verdict"] in page
    assert "&lt;img src=x&gt;" in page
    assert "<img" not in page
    with pytest.raises(lit_rl.InputError, match=r"total_steps.*16.*32"):
        lit_rl.tune("config.yaml", "study", space=space, overrides={"total_steps": 32}, **SMALL)


def test_a_killed_study_loses_nothing_and_a_signal_saves_its_run():
    config(total_steps=80, eval_every=80, pause=0.008)
    with start("--trials=3") as first:
        wait_until(Path("study/trials/1/metrics.csv").exists, first)
        first.process.kill()
        assert first.finish(60) == -signal.SIGKILL
    before = finished()
    assert [x["number"] for x in before] == [0]
    with start("--trials=3") as second:
        wait_until(Path("study/trials/2/metrics.csv").exists, second)
        second.process.send_signal(signal.SIGINT)
        assert second.finish(60) == 130
    result = lit_rl.tune("config.yaml", "study", 3, space="space.yaml", **SMALL | {"finalists": 1})
    assert result["trials"][:1] == before
    assert [x["state"] for x in result["trials"]] == ["complete"] * 3
    assert len({x["settings"][X] for x in result["trials"]}) == 3
    logs = [Path(f"study/trials/{number}.log").read_text() for number in range(3)]
    assert [log.count("Run folder") for log in logs] == [1] * 3
    assert all(
        f"trials/{number}" in logs[number].split("Run folder")[1].split("\n", 1)[1]
        for number in (1, 2)
    )


@pytest.mark.parametrize("storage", [None, slow("sqlite:///shared.db")])
def test_two_workers_share_a_study(storage):
    config(total_steps=80, eval_every=80, pause=0.01)
    folders, flags = ("a/study", "b/study") if storage else ("study", "study"), ["--trials=5"]
    flags += [f"--storage={storage}"] if storage else []
    with start(*flags, folder=folders[0]) as one, start(*flags, folder=folders[1]) as two:
        assert (one.finish(), two.finish()) == (0, 0), one.output + two.output
    assert all(summary(folders[0])["verdict"] in search.output for search in (one, two))
    trials = finished(folders[0])
    assert 5 <= len(trials) == len({x["settings"][X] for x in trials}) <= 6
    assert len(list(Path().glob("**/trials/*/"))) == len(trials)
    assert len(set(Path("pids").read_text().split())) == 4
    if storage:
        assert len(optuna.load_study(study_name="study", storage=storage).trials) == len(trials)
        with pytest.raises(lit_rl.InputError, match="storage"):
            lit_rl.tune("config.yaml", folders[0], space=SPACE, **SMALL)


def test_a_crash_is_a_result():
    space = {"data.env_kwargs.crashes": {"choices": [False]}}
    result = lit_rl.tune(config(crashes=True), "study", 2, space=space, jobs=1, **SMALL)
    assert [x["state"] for x in result["trials"]] == ["failed", "complete"]
    assert re.search("status 3.*the dial broke", result["trials"][0]["failure"])
    assert result["test"]["start_failures"] == 2
    assert result["best"] == 1


def test_a_searched_reward_is_no_gain_on_the_users_own_task():
    keys = {"finalists": 1, "test_seeds": 2, "jobs": 1, "overrides": OWN_X | {"data.env": Dial}}
    result = lit_rl.tune(config(), "study", 2, space=SPACE, **keys)
    assert [x["score"] for x in result["trials"]] == [-9, -9]
    assert lit_rl.Run("study/trials/1").metrics()[-1]["return_mean"] > -9
    assert (result["best"], result["test"]["shows_gain"]) == (0, False)


def test_a_loss_is_minimised():
    lit_rl.record(lambda x: int(x[2] > 0), "poles-v0", 10, env="CartPole-v1")
    keys = {"total_steps": 2048, "data.dataset": "poles-v0", "data.env": None}
    space, brief = {"model.lr": {"choices": [1e-8]}}, {"finalists": 1, "test_seeds": 2, "jobs": 1}
    result = lit_rl.tune("bc_default", "study", 2, space=space, overrides=keys, **brief)
    assert (result["objective"], result["direction"]) == ("held_out_loss", "minimize")
    assert result["trials"][0]["score"] < result["trials"][1]["score"]
    assert result["best"] == 0


def test_pruning_on_another_objective_which_may_be_corrected():
    arguments = {"space": SPACE, "jobs": 1, "direction": "minimize", "prune": True, "finalists": 1}
    arguments["vary_task"] = True
    config(total_steps=60, eval_every=20, pause=0.01)
    with pytest.raises(lit_rl.InputError, match="eval_info/distance"):
        lit_rl.tune("config.yaml", "study", objective="eval_info/distanse", **arguments)
    result = lit_rl.tune(
        "config.yaml", "study", 8, objective="eval_info/distance", test_seeds=2, **arguments
    )
    pruned = [x for x in result["trials"] if x["state"] == "pruned"]
    assert pruned
    assert min(x["number"] for x in pruned) >= 5
    for trial in pruned:
        assert trial["score"] == pytest.approx(abs(trial["settings"][X] - 3))
        assert trial["score"] > min(x["score"] for x in result["trials"])
        assert lit_rl.Run(f"study/trials/{trial['number']}").metrics()[-1]["env_steps"] >= 20
    assert result["test"]["gain"] == pytest.approx(3 - abs(result["settings"][X] - 3))
    assert len(set(Path("pids").read_text().split())) <= 4 + len(pruned) // 2


def test_the_time_limit_stops_it_and_it_says_what_is_untested(capfd):
    started = time.monotonic()
    result = lit_rl.tune(
        config(total_steps=10**9, pause=0.01), "study", minutes=0.04, space=SPACE, jobs=1, **SMALL
    )
    assert time.monotonic() - started < 60
    assert "another worker" not in capfd.readouterr().err
    assert (result["test"], result["best"], finished()) == (None, 0, [])
    assert yaml.safe_load(Path("study/best.yaml").read_text())["total_steps"] == 10**9
    assert lit_rl.report("study", "report.html").empty


def test_it_says_when_the_time_limit_ends_the_trials(monkeypatch, capfd):
    # The real reserve depends on the machine's speed.
    monkeypatch.setattr(Plan, "_seconds_to_reserve", lambda plan: 1e9 * len(plan.study.ranked()))
    result = lit_rl.tune(config(), "study", minutes=10, space=SPACE, jobs=1, **SMALL)
    assert len(result["trials"]) == 1
    assert capfd.readouterr().err.count("more minutes") == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"space": {"model.gamma": {"low": 0.5, "high": 2}}}, "model.gamma.*2"),
        ({"space": {"data.env_kwargs.y": SPACE[X]}}, "'y'"),
        ({"space": SPACE, "overrides": {X: 1}}, "data.env_kwargs.x.*fixed"),
        (
            {"objective": "eval_length_mean", "overrides": {"eval_every": 0}},
            "eval_length_mean.*eval_every",
        ),
        ({"space": SPACE}, "data.env_kwargs.x.*data.eval_env_kwargs.x"),
        ({"space": {"eval_max_steps": {"choices": [5, 50]}}}, "eval_max_steps.*vary_task"),
        ({"space": {"data.wrappers": {"choices": [[], [STACK]]}}}, "data.eval_wrappers"),
        (
            {"space": {"data.wrappers": {"choices": [[STACK]]}}, "overrides": OWN_WRAPPERS},
            "observation_space",
        ),
        (
            {"space": SPACE, "overrides": OWN_X, "objective": "return_mean"},
            "data.env_kwargs.x.*evaluation",
        ),
        ({"overrides": {"trainer.callbacks": [LEVELS]}}, "curriculum.*vary_task"),
        ({"overrides": {"trainer.max_time": "00:00:01:00"}}, "trainer.max_time"),
        ({"overrides": {"trainer.max_time": {"minutes": 1}}}, "trainer.max_time"),
        (
            {"space": {"data.env_kwargs.note": {"choices": ["db://me:pw@x.invalid"]}}},
            "note.*secret",
        ),
        ({"overrides": {"data.env": lambda: None}}, "module:Name"),
        ({"overrides": {"data.env": "__main__:Mine"}}, "module:Name"),
        ({"overrides": {"data.env": "OnlyInMyScript-v0"}}, "module:Name"),
        ({"trials": 10**6}, "trials.*10,000"),
    ],
)
def test_bad_input_is_refused_before_any_trial(arguments, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        lit_rl.tune(config(), "study", **{"space": {"model.lr": {"choices": [0.1]}}} | arguments)
    assert not os.path.exists("study")


def played(score, trials=12, minutes=None, seconds=1.0):
    """A whole study, with `score(task)` in place of training."""
    folder, start = Path("study").absolute(), {"seed_everything": 0, "data.env": "A", X: 0.0}
    folder.mkdir()
    study = Study(folder, None, parse_space(SPACE, start), "maximize")
    plan = Plan(study, folder, Options(trials, minutes, 1, "tpe", False, 3, 5), start)
    left = 60 * (minutes or 1e9)
    while not plan.is_finished:
        task, claim = plan.take(left)
        outcome, left = Outcome(score(task), "", seconds), left - seconds
        if task.is_trial:
            study.tell(task.number, outcome, is_pruned=False)
        else:
            study.record(task.number, task.seed, outcome)
        claim.release()
    return summarize(plan, "score") | {"seconds_left": left}


def test_a_lucky_trial_loses_to_a_steady_one():
    def score(task):
        return {5: 100 if task.is_trial else -100, 7: 10}.get(task.number, 0) + task.seed % 2

    result = played(score)
    assert [x["number"] for x in result["finalists"]][:2] == [5, 7]
    assert (result["best"], result["test"]["gain"], result["test"]["shows_gain"]) == (7, 10, True)


@pytest.mark.parametrize(("on_new_seeds", "best"), [(0.1, 4), (-0.1, 0)])
def test_a_lead_that_does_not_last_is_no_gain(on_new_seeds, best):
    def score(task):
        lead = on_new_seeds if task.run.dir.parts[-3] == "test" else 10
        return lead * (task.number == 4) + task.seed % 2

    result = played(score)
    assert result["verdict"].startswith("No gain was shown")
    assert (result["best"], result["test"]["winner"]) == (best, 4)


def test_a_winner_that_fails_the_test_is_not_chosen():
    def score(task):
        if task.run.dir.parts[-3] == "test":
            return None if task.number and task.seed % 5 == 0 else 100 * task.number
        return task.number

    result = played(score)
    assert result["test"]["winner_scores"].count(0) == result["test"]["winner_failures"] == 1
    assert (result["best"], result["test"]["shows_gain"]) == (0, False)


def test_no_gain_if_the_config_itself_wins():
    result = played(lambda task: -task.number)
    assert result["verdict"].startswith("No gain:")
    assert (result["best"], result["settings"]) == (0, {})


def test_the_search_leaves_time_for_the_test():
    result = played(lambda task: task.number, trials=10_000, minutes=10, seconds=10)
    assert result["test"]["shows_gain"]
    assert 0 <= result["seconds_left"] < 60


@pytest.mark.slow
def test_a_stop_while_two_ranks_start_leaves_neither():
    def family():
        return psutil.Process(search.process.pid).children(recursive=True)

    config()
    with start("--trainer.devices=2") as search:
        wait_until(lambda: Path("study/trials/0.log").exists() and len(family()) > 1, search)
        ranks = family()
        search.process.send_signal(signal.SIGTERM)
        assert search.finish(120) == 143
    _, alive = psutil.wait_procs(ranks, timeout=5)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)
