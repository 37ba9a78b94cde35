"""Which policy `load`, `evaluate` and `export` give."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback

import lit_rl
from lit_rl.experiments.cli.main import main
from lit_rl.policy.metrics_file import best_mode
from lit_rl.trainer.callbacks.best import Score
from tests.envs import Clock
from tests.helpers import fit

PAYS = {}


class Scripted(Clock):
    """An episode is one step. It pays what `Script` says, times `level`, and its seed's luck."""

    def __init__(self, level=1.0, luck=0.0, noise=0.0):
        super().__init__(terminal=1)
        self.level, self.luck, self.noise = level, luck, noise

    def set_level(self, level):
        self.level = float(level)

    def step(self, action):
        observation, _, *rest = super().step(action)
        fresh = np.random.default_rng([PAYS["batch"], self.np_random.integers(2**31)])
        chance = self.luck * self.np_random.normal() + self.noise * fresh.normal()
        return observation, PAYS["now"] * self.level + chance, *rest


class Script(Callback):
    """The pay of each batch, and of the evaluation after it."""

    def __init__(self, *pays):
        self.pays = pays

    def on_train_start(self, trainer, model):
        PAYS["batch"] = batch = min(model.env_steps // 128, len(self.pays) - 1)
        PAYS["now"] = self.pays[batch]

    def on_train_batch_end(self, trainer, model, *_):
        self.on_train_start(trainer, model)


def train(pays, kwargs=None, callbacks=(), **keys):
    keys = {"eval_every": 128, "run_dir": "run", "data": {"env_kwargs": kwargs or {}}} | keys
    return fit(Scripted, 128 * len(pays), callbacks=[Script(*pays), *callbacks], **keys)[0]


def best_batch(run):
    return torch.load(run.best_checkpoint)["env_steps"] // 128


@pytest.mark.parametrize(
    ("pays", "kwargs", "keys", "best"),
    [
        ([1, 3, 2], {}, {}, 2),
        ([1, 3, 3], {}, {}, 3),
        ([1, 3, 2], {"luck": 100}, {}, 2),  # the same seeds meet the same luck
        ([1, 3, 2.9], {"noise": 1}, {}, 3),
        ([9, 8.9, 8.8, 4], {"noise": 1}, {}, 3),
        ([1, 3, 2], {}, {"eval_every": 0}, 2),
        ([1, 3, 2.9], {"noise": 1}, {"eval_every": 0}, 3),
        ([3, 1, 2], {}, {"best_mode": "min"}, 2),
    ],
)
def test_a_later_policy_wins_unless_an_earlier_one_is_better_beyond_the_noise(
    pays, kwargs, keys, best
):
    assert best_batch(train(pays, kwargs, **keys)) == best


def test_the_noise_by_hand():
    assert Score(4.1, 0.3).is_clearly_above(Score(3, 0.4))
    assert not Score(3.9, 0.3).is_clearly_above(Score(3, 0.4))
    # The differences 1, 2, 3 have a standard error of 1 / sqrt(3), and -1, 2, 5 thrice that.
    others = Score(20, 9, np.array([10, 20, 30]))
    assert Score(22, 9, np.array([11, 22, 33])).is_clearly_above(others)
    assert not Score(22, 9, np.array([9, 22, 35])).is_clearly_above(others)


def test_small_losses_do_not_add_up_unnoticed_nor_does_a_resume_forget_the_top():
    """Two standard errors of a difference are about 0.25, and each step down is 0.1."""
    pays = [9 - 0.1 * n for n in range(9)]
    train(pays[:2], {"noise": 1}, eval_every=0)
    assert best_batch(train(pays, {"noise": 1}, eval_every=0)) < 7


def test_a_loss_is_minimised():
    lower = ["loss", "held_out_loss", "td_error", "eval_info/cost", "loss/red"]
    assert {best_mode(x, None) for x in lower} == {"min"}
    assert {best_mode(x, None) for x in [None, "eval_return_mean", "info/glossy"]} == {"max"}
    run = train([1, 1, 1], best_monitor="value_loss")
    losses = [row["value_loss"] for row in run.metrics()]
    assert best_batch(run) == 1 + np.argmin(losses)


@pytest.mark.parametrize("keys", [{}, {"eval_every": 0}, {"eval_process": True}], ids=str)
def test_the_best_starts_afresh_at_each_level(keys):
    envs = "evaluation" if "eval_process" in keys else "both"
    harder = lit_rl.Curriculum("pay", {0: 9.0, 256: 2.0}, envs=envs)
    run, _ = fit("tests.callbacks.envs:Wage", 640, callbacks=[harder], **{"eval_every": 128} | keys)
    assert best_batch(run) == 5
    assert lit_rl.evaluate(run, 1)["return_mean"] == 2
    if "eval_process" in keys:
        assert (run.metrics()[-1]["return_mean"], run.metrics()[-1]["eval_return_mean"]) == (1, 2)


class Fixed(Scripted):
    def step(self, action):
        return np.float32([0]), self.level, True, False, {}


@pytest.mark.parametrize("change", ["env_kwargs", "eval_env_kwargs"])
def test_and_after_a_resume_on_another_task_even_before_its_first_score(change):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    old = fit(Fixed, 128, run_dir="run", eval_every=128)[0].best_checkpoint.read_bytes()
    keys = {"run_dir": "run", "eval_every": 512, "data": {change: {"level": 0.5}}}
    run, _ = fit(Fixed, 512, callbacks=[Stop()], **keys)
    assert lit_rl.evaluate(run, 1, env=Fixed)["return_mean"] == 0.5
    assert best_batch(fit(Fixed, 512, **keys)[0]) == 4
    assert (run.dir / "checkpoints/best-at-128.ckpt").read_bytes() == old


def test_evaluate_says_which_checkpoint_it_played(capsys):
    fit("Clock-v0", run_dir="run", eval_every=128)
    main(["evaluate", "run", "--episodes=1"])
    printed, best = capsys.readouterr(), Path("run/checkpoints/best.ckpt")
    assert str(best) in printed.out
    assert [line for line in printed.err.splitlines() if str(best) in line and "256" in line]


@pytest.mark.parametrize("name", ["level", "set_level"])
def test_evaluate_plays_the_level_that_the_policy_has_met(name):
    levels = lit_rl.Curriculum(name, {0: 2, 128: 3, 256: 4}, envs="both")
    run, _ = fit(f"{__name__}:Fixed", 256, callbacks=[levels], eval_every=128)

    def score(source=run, **keys):
        return lit_rl.evaluate(source, 1, **keys)["return_mean"]

    assert score() == score(run.last_checkpoint) == run.metrics()[-1]["eval_return_mean"] == 3
    assert (score(env_attrs={}), score(env_attrs={name: 7})) == (1, 7)
    if name == "level":
        assert score(env_kwargs={"level": 5}) == 5
    else:
        with pytest.raises(lit_rl.InputError, match="env_attrs"):
            score(env_kwargs={"level": 5})


def test_a_finished_run_that_goes_on_takes_the_level_that_was_due():
    def train(steps):
        levels = lit_rl.Curriculum("level", {0: 2, 128: 3})
        return fit(Fixed, steps, callbacks=[levels], run_dir="run")[0]

    train(128)
    assert train(256).metrics()[-1]["return_mean"] == 3


def test_a_checkpoint_hands_a_method_no_text():
    levels = lit_rl.Curriculum("set_level", {0: "2"}, envs="both")
    run, _ = fit(f"{__name__}:Fixed", 128, callbacks=[levels])
    with pytest.raises(lit_rl.InputError, match="env_attrs"):
        lit_rl.evaluate(run, 1)
    assert lit_rl.evaluate(run, 1, env_attrs={"set_level": "2"})["return_mean"] == 2
