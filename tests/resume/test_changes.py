"""Resuming with other settings, and starting from another run's weights."""

import re

import gymnasium as gym
import pytest
from lightning import Callback

import lit_rl
from tests.helpers import (
    assert_same_weights,
    cli,
    fit,
    in_the_rewards_unit,
    says_inexact,
    snapshot,
    weights,
)


def test_a_finished_run_says_so_and_changes_nothing(notices):
    run, _ = fit(run_dir="run")
    before = snapshot(run)
    notices.clear()
    cli("fit", "--config", run.config_file)
    assert "total_steps" in notices.text  # the way to go on
    assert snapshot(run) == before


def test_the_command_line_wins():
    run, _ = fit(run_dir="run")
    changes = ["--total_steps=384", "--model.lr=0.01", "--model.optimizer.eps=1e9"]
    before = in_the_rewards_unit(lit_rl.load(run.last_checkpoint))
    cli("fit", "--config", run.config_file, *changes)
    assert [row["lr"] for row in run.metrics()] == [3e-4, 3e-4, 0.01]
    assert_same_weights(in_the_rewards_unit(lit_rl.load(run.last_checkpoint)), before, 1e-5)
    assert run.config()["model"]["init_args"]["lr"] == 0.01
    assert "lr: 0.0003" in (run.dir / "config-until-256.yaml").read_text()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"steps": 512, "model": {"hidden_sizes": [8]}}, "model.hidden_sizes"),
        ({"steps": 512, "model": {"normalize": {"rewards": True}}}, "model.normalize.rewards"),
        ({"steps": 512, "seed_everything": 5}, "seed_everything"),
        ({"steps": 512, "env": "Acrobot-v1"}, "data.env"),
        ({"steps": 512, "data": {"wrappers": [gym.wrappers.TimeAwareObservation]}}, "space"),
        ({"model": {"lr": 0.1}}, "model.lr.*total_steps"),
    ],
)
def test_a_change_that_cannot_apply_is_refused_by_name(change, named):
    run, _ = fit(run_dir="run")
    before = snapshot(run)
    with pytest.raises(lit_rl.InputError, match=named):
        fit(run_dir="run", **change)
    assert snapshot(run) == before


@pytest.mark.parametrize(
    ("env", "first", "second", "reason"),
    [
        ("Unrepeatable-v0", {}, {}, "state"),
        ("CartPole-v1", {}, {"num_envs": 2}, "data.num_envs"),
        ("CartPole-v1", {}, {"restore_episodes": False}, "data.restore_episodes"),
        ("CartPole-v1", {"collector": "torchrl"}, {"collector": "torchrl"}, "TorchRL"),
        ("Hopper-v5", {}, {"backend": "in_process"}, "back.?end"),
    ],
)
def test_episodes_that_cannot_go_on_restart_with_a_notice(env, first, second, reason, notices):
    fit(env, 256, run_dir="run", data=first, model={"normalize": {"rewards": True}})
    run, _ = fit(env, 512, run_dir="run", data=second, model={"normalize": {"rewards": True}})
    (line,) = [line for line in notices.messages if says_inexact(line)]
    assert re.search(reason, line)
    assert run.metrics()[-1]["env_steps"] == 512
    assert lit_rl.load(run.last_checkpoint).normalizers[0].moments.samples == 512


def test_a_users_callback_keeps_its_state():
    class Count(Callback):
        batches = 0

        def on_train_batch_end(self, *_):
            self.batches += 1

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    fit(run_dir="run", callbacks=[Count()])
    fit(steps=384, run_dir="run", callbacks=[count := Count()])
    assert count.batches == 3


def test_init_from_takes_the_weights_and_nothing_else():
    source, _ = fit("Pendulum-v1", eval_every=1000, eval_episodes=1)
    before, model = snapshot(source), {"lr": 1e-12, "optimizer": {"final_lr_factor": 0}}
    run, _ = fit("Pendulum-v1", 128, init_from=source, seed_everything=1, model=model)
    (row,) = run.metrics()
    assert (row["env_steps"], row["updates"], row["lr"]) == (128, 4, 1e-12)
    tuned, original = lit_rl.load(run), lit_rl.load(source)
    assert_same_weights(in_the_rewards_unit(tuned), in_the_rewards_unit(original), 5e-5)
    assert tuned.normalizers[0].moments.samples == 256 + 128
    assert snapshot(source) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": {"hidden_sizes": [64, 32]}}, r"network.actor.*\[64, 64\].*\[32, 64\]"),
        ({"model": {"network": {"activation": "relu"}}}, "activation"),
        ({"env": "Acrobot-v1"}, "observation_space"),
    ],
)
def test_init_from_names_a_mismatch_and_leaves_no_run(change, named, tmp_path):
    source, _ = fit()
    with pytest.raises(lit_rl.InputError, match=named):
        fit(init_from=source.last_checkpoint, run_dir="new", **change)
    assert not (tmp_path / "new").exists()


def test_turning_evaluation_off_keeps_the_best_that_it_chose():
    run, _ = fit("Clock-v0", run_dir="run", eval_every=128)
    best = run.best_checkpoint.read_bytes()
    fit("Clock-v0", 384, run_dir="run")
    assert (run.dir / "checkpoints/best-at-256.ckpt").read_bytes() == best


def test_a_change_of_precision_is_announced(notices):
    fit(run_dir="run")
    fit(steps=384, run_dir="run", precision="bf16-mixed")
    assert re.search("trainer.precision.*32-true.*bf16-mixed", notices.text)


def test_adams_state_follows_its_weights_into_other_groups():
    unclipped = {"optimizer": {"max_grad_norm": None}}
    fit(steps=128, run_dir="run", model=unclipped)
    run, _ = fit(run_dir="run", model=unclipped | {"critic_lr": 3e-4})
    assert_same_weights(weights(run), weights(fit(model=unclipped)[0]))


def test_the_same_devices_as_text_are_no_change(notices):
    fit(run_dir="run", devices=1)
    run, _ = fit(steps=384, run_dir="run", devices="1")
    assert len(run.metrics()) == 3
    assert "total_steps" in notices.text  # the only change
    assert "trainer.devices" not in notices.text


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer: setattr(trainer, "total_steps", 512),
        lambda trainer: setattr(trainer, "eval_every", 1),
        lambda trainer: setattr(trainer.datamodule, "env_kwargs", {}),
        lambda trainer: setattr(trainer.datamodule, "num_envs", 2),
    ],
)
def test_a_key_of_the_run_or_its_data_that_is_set_during_a_fit_is_refused(change):
    class Changes(Callback):
        def on_train_batch_end(self, trainer, *_):
            change(trainer)

    with pytest.raises(lit_rl.InputError, match="resume"):
        fit(callbacks=[Changes()])


def test_init_from_is_refused_for_a_model_that_has_trained():
    run, model = fit(steps=128)
    with pytest.raises(lit_rl.InputError, match="init_from"):
        fit(model=model, init_from=run)
