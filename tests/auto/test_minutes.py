"""A budget in minutes, on a clock that each env step moves, and the summary at a run's end."""

import time
from functools import partial
from types import SimpleNamespace

import pytest
from gymnasium.spaces import Discrete
from lightning import Callback
from scipy import stats

import lit_rl
from lit_rl.experiments.cli.fit import build
from lit_rl.trainer.callbacks.summary import trend, with_interval
from tests.auto.envs import Target
from tests.helpers import ROOT, fit
from tests.jobs import job


@pytest.fixture
def seconds(monkeypatch):
    """Each env step takes 10 ms, and nothing else takes time."""
    Target.steps_taken = 0
    clock = SimpleNamespace(monotonic=lambda: 1 + Target.steps_taken / 100)
    for module in ("trainer", "time_budget", "callbacks.evaluation", "callbacks.progress"):
        monkeypatch.setattr(f"lit_rl.trainer.{module}.time", clock)
    return lambda: Target.steps_taken / 100


DECAY = {"lr": 1.0e-3, "optimizer": {"final_lr_factor": 0.0}}


@pytest.mark.parametrize("eval_every", [0, 500, 10**6])
def test_the_schedule_and_the_last_evaluation_end_with_the_minutes(seconds, eval_every):
    run, _ = fit(Target, None, minutes=1, model=DECAY, eval_every=eval_every, eval_episodes=20)
    rows = run.metrics()
    assert 56 < seconds() <= 60
    rates = [row["lr"] for row in rows]
    assert rates[len(rates) // 2] == pytest.approx(5e-4, rel=0.15)
    assert 0 < rates[-1] < 1e-4
    assert ("eval_return_mean" in rows[-1]) == bool(eval_every)


def test_a_resume_gets_what_is_left_and_more_minutes_continue_a_finished_run(seconds, notices):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= seconds() > 20

    train = partial(fit, Target, None, model=DECAY, run_dir="run")
    train(minutes=1, callbacks=[Stop()])
    run, _ = train(minutes=1)
    assert 56 < seconds() <= 60
    rates = [row["lr"] for row in run.metrics()]
    assert rates == sorted(rates, reverse=True)
    assert len(train(minutes=1)[0].metrics()) == len(rates)
    assert "Raise minutes" in notices.text
    assert lit_rl.report(["run"], "report.html")["unfinished"].tolist() == [0]
    train(minutes=1.5)
    assert 86 < seconds() <= 90


def test_a_slow_start_leaves_the_minutes_to_training_and_the_summary_says_so(seconds, notices):
    class SlowToStart(Target):
        def __init__(self):
            super().__init__()
            Target.steps_taken = max(Target.steps_taken, 3500)

    fit(SlowToStart, None, minutes=1, model={"compile": "auto"}, enable_progress_bar=True)
    assert "eager, because starting took" in notices.text
    assert "Raise minutes" in notices.text


def test_a_late_first_update_that_compiles_does_not_end_the_run(seconds):
    class Compiles(lit_rl.DQN):
        def learn(self, *counts):
            Target.steps_taken += 1000 * (self.updates == 0)
            super().learn(*counts)

    class Picks(Target):
        def __init__(self):
            super().__init__()
            self.action_space = Discrete(2)

        def pay(self, action):
            return float(action)

    fit(Picks, None, minutes=0.25, algorithm=Compiles, model={"updates_per_step": 0.1})
    assert 13 < seconds() <= 15


def test_minutes_that_a_run_in_steps_has_passed_are_spent(seconds, notices):
    fit(Target, 1280, run_dir="run")
    assert fit(Target, None, minutes=0.1, run_dir="run")[1].env_steps == 1280
    assert "0.2 minutes. Raise minutes" in notices.text


def test_the_first_budget_to_be_spent_ends_the_run(seconds):
    assert fit(Target, 256, minutes=1)[1].env_steps == 256
    assert 128 * 3 <= fit(Target, 10**9, minutes=0.1)[1].env_steps < 600


@pytest.mark.parametrize(
    ("file", "flags", "expected"),
    [
        ("total_steps: 500", ["--minutes=2"], (None, 2)),
        ("total_steps: 500", ["--minutes=2", "--total_steps=9"], (9, 2)),
        ("{total_steps: null, minutes: 2}", ["--total_steps=9"], (9, None)),
        ("{total_steps: 500, minutes: 2}", ["--total_steps=9"], (9, 2)),
        ("seed_everything: 1", [], (1_000_000, None)),
    ],
)
def test_a_budget_replaces_a_configs_of_the_other_kind(file, flags, expected, tmp_path):
    (tmp_path / "a.yaml").write_text(file)
    trainer = build(["--config=a.yaml", "--env=CartPole-v1", *flags], {})[0]
    assert (trainer.total_steps, trainer.minutes) == expected


def test_two_ranks_end_together():
    flags = "--env=CartPole-v1", "--minutes=0.25", "--trainer.devices=2", "--run_dir=run"
    started = time.monotonic()
    with job(ROOT / "configs/ppo_default.yaml", *flags, ranks=2) as running:
        assert running.finish() == 0, running.output
    assert "Done:" in running.output
    assert time.monotonic() - started > 0.75 * 15


def test_the_summary_gives_the_score_beside_random_plays(notices):
    run, _ = fit("CartPole-v1", 256, eval_every=256, eval_episodes=4)
    assert f"Score: {run.metrics()[-1]['eval_return_mean']:.3g} ± " in notices.text
    assert "Random play: " in notices.text
    assert f"{run.best_checkpoint}, the final policy" in notices.text
    assert f"lit-rl evaluate {run.dir}" in notices.text


def test_a_finished_run_gives_its_summary_again(notices):
    run, _ = fit("CartPole-v1", 128, eval_every=128, run_dir="run")
    notices.clear()
    fit("CartPole-v1", 128, eval_every=128, run_dir="run")
    assert f"Score: {run.metrics()[-1]['eval_return_mean']:.3g}." in notices.text


def test_envs_that_may_be_real_are_not_played_at_random(notices):
    fit("CartPole-v1", 128, eval_every=128, data={"restore_episodes": False})
    assert "Score: " in notices.text
    assert "Random play" not in notices.text


@pytest.mark.parametrize("count", [2, 3, 7, 10, 20, 100])
def test_the_interval_is_students(count):
    returns = [float(x % 5) for x in range(count)]
    low, high = stats.ttest_1samp(returns, 0).confidence_interval()
    assert float(with_interval(returns).split()[2]) == pytest.approx((high - low) / 2, rel=0.02)


@pytest.mark.parametrize(
    ("curve", "std", "verdict"),
    [
        (lambda x: x, 1, "still improving"),
        (lambda x: x, 500, "no clear gain"),
        (lambda x: min(x, 20), 1, "no clear gain"),
        (lambda x: -abs(x - 30), 1, "getting worse"),
    ],
)
def test_the_trend_allows_for_noise(curve, std, verdict):
    rows = [{"return_mean": curve(x), "return_std": std, "episodes": 20 * x} for x in range(50)]
    assert verdict in trend(rows, 100, 0)


def test_with_few_episodes_the_trend_is_that_of_the_evaluations():
    rows = [{"return_mean": x, "return_std": 1, "episodes": 3 * x} for x in range(50)]
    assert "too few episodes" in trend(rows, 100, 10)
    for row in rows[9::10]:
        row |= {"eval_return_mean": min(row["return_mean"], 39), "eval_return_std": 1}
    assert "from 29 to 39, so it was still improving" in trend(rows, 100, 10)
