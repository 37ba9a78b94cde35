"""The algorithms under Lightning's own Trainer."""

import csv
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import lit_rl
from tests.helpers import ROOT, SMALL, assert_same_weights, fit, says_inexact, warnings_in, weights
from tests.jobs import dumps, launch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def _no_global_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


def small(kind=lit_rl.PPO, **keys):
    return kind(**SMALL["PPO" if kind is lit_rl.PPO else "off-policy"] | {"compile": False} | keys)


def stock_fit(model, env="CartPole-v1", ckpt_path=None, **keys):
    trainer = lightning.Trainer(**QUIET | {"logger": CSVLogger(".")} | keys)
    trainer.fit(model, datamodule=lit_rl.EnvDataModule(env, 4), ckpt_path=ckpt_path)
    return trainer


def logged(trainer, column):
    with Path(trainer.log_dir, "metrics.csv").open() as file:
        return {int(x["step"]): float(x[column]) for x in csv.DictReader(file) if x[column]}


@pytest.mark.parametrize(
    ("kind", "env", "updates"),
    [
        (lit_rl.PPO, "CartPole-v1", 8),
        (lit_rl.DQN, "CartPole-v1", 48),
        (lit_rl.SAC, "Aim-v0", 24),
    ],
)
def test_max_steps_counts_updates_and_the_weights_are_those_of_our_trainer(kind, env, updates):
    keys = {"optimizer": {"final_lr_factor": 0.1}}
    keys |= {"updates_per_step": 0.125} if kind is lit_rl.SAC else {}
    trainer = stock_fit(model := small(kind, **keys), env, max_steps=updates)
    assert (trainer.global_step, model.updates, model.env_steps) == (updates, updates, 256)
    ours, _ = fit(env, 256, model=small(kind, **keys))
    saved = trainer.checkpoint_callback.best_model_path
    assert_same_weights(lit_rl.load(saved).state_dict(), weights(ours))
    assert list(logged(trainer, "eval_return_mean")) == [256]
    assert len(lit_rl.evaluate(saved, 1)["returns"]) == 1


def test_it_runs_with_its_default_bar_summary_and_logger(capsys):
    trainer = lightning.Trainer(max_epochs=2, limit_train_batches=3, accelerator="cpu")
    trainer.fit(model := small(), lit_rl.EnvDataModule("CartPole-v1", 4))
    assert (model.env_steps, trainer.current_epoch) == (768, 2)
    assert "3/3" in capsys.readouterr().out
    assert list(Path(trainer.log_dir).glob("events.out.*"))


@pytest.mark.parametrize(
    ("keys", "evaluated"),
    [
        ({"max_epochs": 3, "callbacks": [lit_rl.Evaluation(256, episodes=1)]}, [256, 512, 768]),
        ({"max_steps": 22, "val_check_interval": 2}, [256, 512, 768]),
        ({"max_epochs": 3, "limit_train_batches": 2, "check_val_every_n_epoch": 2}, [512, 768]),
    ],
)
def test_lightnings_limits_set_the_cadence_of_evaluation(keys, evaluated):
    trainer = stock_fit(small(), "Clock-v0", log_every_n_steps=1, **keys)
    assert logged(trainer, "eval_return_mean") == dict.fromkeys(evaluated, 5)
    assert list(logged(trainer, "loss")) == [*range(128, 769, 128)]


def test_a_stop_is_evaluated_and_saved():
    keeper = callbacks.ModelCheckpoint(monitor="eval_return_mean", mode="max")
    trainer = stock_fit(
        dqn := small(lit_rl.DQN, epsilon_steps=9),
        "Clock-v0",
        callbacks=[StopAt(96), keeper],
        max_epochs=-1,
    )
    assert (dqn.env_steps, keeper.best_model_score, logged(trainer, "updates")) == (96, 5, {96: 8})


class StopAt(lightning.Callback):
    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, module, *_):
        trainer.should_stop = module.env_steps >= self.steps


def test_ckpt_path_resumes_ppo_exactly_and_keeps_a_replay_buffer(notices):
    def train(kind, epochs, path=None):
        model = small(kind, **{"epsilon_steps": 100} if kind is lit_rl.DQN else {})
        trainer = stock_fit(model, ckpt_path=path, max_epochs=epochs, limit_train_batches=8)
        return model, trainer.checkpoint_callback.best_model_path

    resumed, _ = train(lit_rl.PPO, 2, train(lit_rl.PPO, 1)[1])
    assert_same_weights(resumed.policy.state_dict(), train(lit_rl.PPO, 2)[0].policy.state_dict())
    assert not says_inexact(notices.text)
    resumed, _ = train(lit_rl.DQN, 2, train(lit_rl.DQN, 1)[1])
    assert not says_inexact(notices.text)
    assert (resumed.env_steps, resumed.updates) == (256, 48)


def test_validate_evaluates_a_loaded_module():
    run, _ = fit("Clock-v0")
    model = lit_rl.PPO.load_from_checkpoint(run.last_checkpoint)
    (result,) = lightning.Trainer(**QUIET).validate(model, lit_rl.EnvDataModule("Clock-v0"))
    assert result["eval_return_mean"] == 5


@pytest.mark.parametrize(
    ("model", "keys", "expected"),
    [
        (
            {"optimizer": {"final_lr_factor": 0}},
            {"max_time": {"minutes": 1}},
            "model.optimizer.decay_steps",
        ),
        ({}, {"max_steps": 1, "val_check_interval": 0.5}, "val_check_interval"),
        ({}, {"max_steps": 1, "precision": "64-true"}, "precision.*64-true"),
        (
            {},
            {"max_steps": 1, "callbacks": [callbacks.StochasticWeightAveraging(0.1)]},
            r"\bWeightAveraging",
        ),
    ],
)
def test_what_cannot_apply_is_refused(model, keys, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        stock_fit(small(**model), **keys)


TWO_RANKS = """
import lightning, lit_rl, torch
from tests.jobs import DumpRank
from tests.networks_of_users import BatchNorm

sizes = dict(batch_size=16, learning_starts=16, buffer_size=500, rollout_steps=1)
sac = lit_rl.SAC(network=BatchNorm, **sizes)
keys = dict(accelerator="cpu", devices=2, strategy="ddp", callbacks=[DumpRank()])
trainer = lightning.Trainer(max_steps=20, val_check_interval=4, **keys)
trainer.fit(sac, lit_rl.EnvDataModule("tests.envs:Dice-v0", 4))
assert trainer.global_step == 20 and "eval_return_mean" in trainer.callback_metrics
"""


def test_ddp_keeps_a_users_weights_and_batch_norm_statistics_alike():
    Path("two.py").write_text(TWO_RANKS)
    with launch([sys.executable, "two.py"], ranks=2) as running:
        assert running.finish() == 0, running.output
    first, second = dumps()
    assert not torch.equal(*(rank["batches"][0]["observation"] for rank in (first, second)))
    assert_same_weights(first["weights"], second["weights"])


class WithLayer(lit_rl.PPO):
    def __init__(self, width, **keys):
        super().__init__(hidden_sizes=[width], **keys)
        self.save_hyperparameters()
        self.extra = nn.Linear(width, 1)


def test_load_from_checkpoint_gives_a_subclass_with_its_arguments_and_layers():
    run, trained = fit("Pendulum-v1", model=WithLayer(8, gamma=0.8, rollout_steps=32))
    seen = np.float32([0.6, 0.8, 1])
    for kind in (WithLayer, lit_rl.PPO):
        loaded = kind.load_from_checkpoint(run.last_checkpoint, lr=0.5)
        assert (type(loaded), loaded.gamma, loaded.lr, loaded.env_steps) == (
            WithLayer,
            0.8,
            0.5,
            256,
        )
        assert loaded.policy.act(seen) == trained.policy.act(seen)
        assert torch.equal(loaded.extra.weight, trained.extra.weight)
    with pytest.raises(lit_rl.InputError, match=r"WithLayer.*lit_rl\.SAC"):
        lit_rl.SAC.load_from_checkpoint(run.last_checkpoint)


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
def test_load_from_checkpoint_reads_format_1_and_can_train_on(name):
    path = ROOT / "tests/fixtures/format-1/sac/checkpoints" / name
    sac = lit_rl.SAC.load_from_checkpoint(path)
    assert_same_weights(sac.policy.state_dict(), lit_rl.load(path).state_dict())
    before = sac.updates
    stock_fit(sac, "Pendulum-v1", max_steps=3)
    assert sac.updates >= before + 3


def test_a_state_dict_alone_makes_a_new_module_whole():
    """Lightning's ddp_spawn and ddp_notebook bring the weights back in this way."""
    _, trained = fit()
    torch.save(trained.state_dict(), "weights.pt")
    (fresh := small()).load_state_dict(torch.load("weights.pt", weights_only=True))
    assert_same_weights(fresh.policy.state_dict(), trained.policy.state_dict())
    assert fresh.env_steps == 256


def test_init_from_takes_a_subclasss_layers_from_the_best_checkpoint(notices):
    keys = {"rollout_steps": 32, "epochs": 1}
    run, first = fit(model=WithLayer(8, **keys), eval_every=128, eval_episodes=1)
    _, second = fit(model=WithLayer(8, **keys), init_from=run)
    assert torch.equal(first.extra.weight, second.extra.weight)
    fit(model=WithLayer(8, **keys), init_from=fit(model={"hidden_sizes": [8]})[0])
    assert warnings_in(notices, "extra.weight", "extra.bias")


@pytest.mark.parametrize(
    ("saving", "epochs"),
    [({"every_n_train_steps": 8}, {"limit_train_batches": 2}), ({}, {"val_check_interval": 2})],
)
def test_a_save_at_an_epochs_last_batch_loses_no_scheduler_step(saving, epochs):
    def final_rate(ckpt_path=None):
        halving = {
            "class_path": "torch.optim.lr_scheduler.ExponentialLR",
            "init_args": {"gamma": 0.5},
        }
        keeper = callbacks.ModelCheckpoint("kept", "{step}", save_top_k=-1, **saving)
        keys = {"callbacks": [lit_rl.Evaluation(episodes=1), keeper], "max_epochs": 3} | epochs
        model = small(lr=0.08, optimizer={"lr_scheduler": halving})
        return stock_fit(model, ckpt_path=ckpt_path, **keys).optimizers[0].param_groups[0]["lr"]

    assert final_rate() == final_rate("kept/step=8.ckpt") == 0.01


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"gradient_clip_val": 1}, "max_grad_norm"),
        ({"accumulate_grad_batches": 2}, "minibatch_size"),
        ({"val_check_interval": "00:00:00:01"}, "val_check_interval"),
    ],
)
def test_a_flag_that_does_not_apply_gets_the_remedy(flags, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        stock_fit(small(), max_steps=1, **flags)


def test_a_loaded_module_keeps_the_other_keys_of_a_group():
    run, _ = fit(steps=1, model={"objective": {"clip": 0.1, "entropy_coef": 0.3}})
    objective = lit_rl.PPO.load_from_checkpoint(run.dir, objective={"clip": 0.3}).objective
    assert (objective.clip, objective.entropy_coef) == (0.3, 0.3)


class Counting(lit_rl.PPO):
    clock = tally = 0

    def on_train_batch_end(self, *_):
        self.clock += 1
        self.log("hidden", 1.0, logger=False)

    def get_extra_state(self):
        return self.clock

    def set_extra_state(self, state):
        self.clock = state


def test_a_subclass_keeps_its_own_names_and_extra_state():
    for steps in (128, 256):
        run, module = fit(steps=steps, algorithm=Counting, run_dir="run")
    assert module.clock == 2
    assert "hidden" not in run.metrics()[-1]
    assert fit(steps=1, algorithm=Counting, init_from="run")[1].updates == 4
    assert Counting.load_from_checkpoint(run.last_checkpoint).env_steps == 256


def test_skipping_a_batch_is_refused_in_place_of_never_ending():
    class Skips(lit_rl.PPO):
        def on_train_batch_start(self, *_):
            return -1

    with pytest.raises(lit_rl.InputError, match="on_train_batch_start"):
        fit(algorithm=Skips)
