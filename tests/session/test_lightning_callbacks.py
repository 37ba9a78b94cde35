"""Lightning's callbacks, plugins and hooks under our Trainer."""

import copy
import csv
import logging
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.profilers import SimpleProfiler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_rl
from tests.helpers import assert_same_weights, curve, fit, saved_steps, slow, snapshot, weights
from tests.jobs import SendSignal

EVALUATED = {"eval_every": 256, "eval_episodes": 2, "model": {"lr": 0.03}}


def column(run, name):
    return {int(row["env_steps"]): row[name] for row in run.metrics() if name in row}


@pytest.mark.parametrize("eval_process", [False, True])
def test_model_checkpoint_keeps_the_weights_that_got_the_best_scores(eval_process):
    keeper = callbacks.ModelCheckpoint(monitor="eval_return_mean", mode="max", save_top_k=2)
    run, _ = fit(
        "Aim-v0", 1280, callbacks=[keeper], keep_every=256, eval_process=eval_process, **EVALUATED
    )
    scores = column(run, "eval_return_mean")
    best = sorted(scores, key=scores.get)[-2:]
    kept = {saved_steps(x): x for x in keeper.best_k_models}
    assert (len(scores), sorted(kept)) == (5, sorted(best))
    for steps, path in kept.items():
        assert Path(path).parent == run.dir / "checkpoints/lightning"
        assert_same_weights(
            *(lit_rl.load(x).state_dict() for x in (path, run.numbered_checkpoint(steps)))
        )


@pytest.mark.parametrize(
    ("trigger", "saved"),
    [
        ({"every_n_train_steps": 7}, [256, 512, 768]),  # a batch has 4 updates
        ({"train_time_interval": timedelta(microseconds=1)}, [*range(128, 769, 128)]),
        ({"every_n_epochs": 2, "save_weights_only": True}, [512]),
    ],
)
def test_model_checkpoints_other_triggers(trigger, saved):
    fit(
        steps=768,
        callbacks=[callbacks.ModelCheckpoint("kept", save_top_k=-1, **trigger)],
        **EVALUATED,
    )
    assert sorted(saved_steps(x) for x in Path("kept").iterdir()) == saved
    assert lit_rl.PPO.load_from_checkpoint(max(Path("kept").iterdir())).lr == 0.03


def test_model_checkpoint_remembers_its_best_when_the_run_is_moved():
    def train(folder, steps):
        keeper = callbacks.ModelCheckpoint(monitor="env_steps", mode="min")
        fit(steps=steps, run_dir=folder, callbacks=[keeper])
        return Path(keeper.best_model_path)

    first = train("run", 256)
    shutil.move("run", "moved")
    assert list(Path("moved/checkpoints/lightning").absolute().iterdir()) == [train("moved", 512)]
    assert train("moved", 640).name == first.name


@pytest.mark.parametrize("algorithm", [lit_rl.PPO, slow(lit_rl.DQN)])
def test_early_stopping_ends_a_run_for_good_and_its_patience_survives_a_stop(algorithm, notices):
    def train(steps=9000, *others):
        stopper = callbacks.EarlyStopping("eval_return_mean", mode="max", patience=2)
        return fit(
            "Clock-v0",
            steps,
            algorithm=algorithm,
            run_dir="run",
            callbacks=[stopper, *others],
            **EVALUATED,
        )[0]

    for steps in (128, 512, 640):  # before any score, at an epoch's end, and within an epoch
        with pytest.raises(KeyboardInterrupt):
            train(9000, SendSignal("SIGINT", steps))
    run = train()
    assert list(column(run, "eval_return_mean")) == [256, 512, 768]
    assert lit_rl.report(run)["unfinished"].tolist() == [0]
    before = snapshot(run)
    notices.clear()
    train()
    assert "total_steps" in notices.text  # the way to go on
    assert snapshot(run) == before
    assert train(9001).metrics()[-1]["env_steps"] == 1280


def test_early_stopping_on_a_training_column_waits_for_its_first_value():
    stopper = callbacks.EarlyStopping("return_mean", mode="max", stopping_threshold=1)
    run, _ = fit("Endless-v0", 9000, data={"env_kwargs": {"terminal": 70}}, callbacks=[stopper])
    assert column(run, "return_mean") == {384: 70}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"callbacks": [callbacks.EarlyStopping("retrun_mean")]}, "retrun_mean.*return_mean"),
        (
            {"callbacks": [callbacks.ModelCheckpoint(monitor="eval_return_mean")]},
            "eval_return_mean",
        ),
        ({"best_monitor": "eval_info/success"}, "eval_info/success"),
        ({"best_monitor": "val_loss"}, "val_loss"),
        ({"callbacks": [callbacks.LearningRateMonitor()], "logger": False}, "trainer.logger"),
        ({"callbacks": [callbacks.GradientAccumulationScheduler({0: 2})]}, "minibatch_size"),
        ({"callbacks": [callbacks.Timer()], "max_time": "00:00:01:00"}, "max_time"),
        ({"callbacks": [lit_rl.Evaluation()]}, "eval_every"),
    ],
)
def test_what_would_be_ignored_is_refused(keys, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit(**keys)


def test_model_checkpoint_may_not_share_our_folder():
    with pytest.raises(lit_rl.InputError, match="dirpath"):
        fit(callbacks=[callbacks.ModelCheckpoint("run/checkpoints")], run_dir="run")


def test_max_time_stops_each_launch_and_the_next_goes_on():
    for steps in (128, 256):
        timer = callbacks.Timer(timedelta(hours=1))
        run_out = callbacks.LambdaCallback(
            on_train_batch_start=lambda *_, x=timer: setattr(x, "_offset", 3600)
        )
        run, _ = fit(
            steps=9000,
            run_dir="run",
            callbacks=[timer, run_out],
            **EVALUATED | {"eval_every": 1000},
        )
        assert (run.metrics()[-1]["env_steps"], column(run, "eval_return_mean")) == (steps, {})
    run, _ = fit(steps=512, run_dir="run", max_time={"hours": 1}, **EVALUATED)
    assert run.metrics()[-1]["env_steps"] == 512


def test_the_best_checkpoint_follows_any_column_either_way():
    run, _ = fit("Aim-v0", 1024, run_dir="run", best_monitor="value_loss", best_mode="min")
    losses = column(run, "value_loss")
    assert saved_steps(run.best_checkpoint) == min(losses, key=losses.get)
    run, _ = fit("Clock-v0", 512, best_monitor="eval_info/success", **EVALUATED)
    assert torch.load(run.best_checkpoint)["score"] == {"eval_info/success": 1}


def test_monitors_of_the_rate_and_the_device_become_columns_on_the_same_axis():
    monitors = [callbacks.LearningRateMonitor(), callbacks.DeviceStatsMonitor()]
    logger, model = CSVLogger("other", name="", version=""), {"optimizer": {"final_lr_factor": 0}}
    run, _ = fit(steps=384, model=model, callbacks=monitors, logger=logger)
    assert column(run, "lr-Adam") == column(run, "lr")
    assert len(column(run, "DeviceStatsMonitor.on_train_batch_end/cpu_percent")) == 3
    steps = {int(x["step"]) for x in csv.DictReader(Path("other/metrics.csv").read_text().split())}
    assert steps == {0, 128, 256, 384}


@pytest.mark.parametrize(("algorithm", "env"), [(lit_rl.PPO, "Taxi-v4"), (lit_rl.SAC, "Aim-v0")])
def test_weight_averaging_follows_each_update_is_evaluated_and_resumes_exactly(algorithm, env):
    class ByHand(Callback):
        def on_before_zero_grad(self, trainer, module, optimizer):
            history.append(next(module.policy.parameters()).detach().clone())

        def on_validation_start(self, trainer, module):
            self.last = next(module.policy.parameters()).detach().clone()

    def train(name, steps, *others):
        keys = {
            "eval_every": 128,
            "eval_episodes": 1,
            "eval_max_steps": 5,
            "best_monitor": "env_steps",
            "model": {"updates_per_step": 0.125} if algorithm is lit_rl.SAC else {},
        }
        averaging = callbacks.EMAWeightAveraging(decay=0.8)
        return fit(
            env, steps, algorithm=algorithm, run_dir=name, callbacks=[averaging, *others], **keys
        )

    history, by_hand = [], ByHand()
    run, module = train("unbroken", 256, by_hand)
    _, average, *later = [*history, by_hand.last]
    for weight in later:
        average = 0.8 * average + 0.2 * weight
    for policy in (
        module.policy,
        lit_rl.load(run.last_checkpoint),
        lit_rl.load(run.best_checkpoint),
    ):
        torch.testing.assert_close(next(policy.parameters()), average)
        assert_same_weights(policy.normalizers.state_dict(), module.policy.normalizers.state_dict())
    train("broken", 128)
    assert_same_weights(weights(train("broken", 256)[0]), weights(run))


def test_a_profiler_reports_to_the_log_or_into_the_run_folder(caplog):
    logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
    try:
        fit(profiler="simple")
    finally:
        logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert "optimizer_step" in caplog.text
    run, _ = fit(profiler=SimpleProfiler(filename="profile"))
    assert "optimizer_step" in (run.dir / "fit-profile.txt").read_text()


class InMemory(CheckpointIO):
    def __init__(self):
        self.files = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.files[path] = copy.deepcopy(checkpoint)

    def load_checkpoint(self, path, map_location=None):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def remove_checkpoint(self, path):
        del self.files[path]


@pytest.mark.parametrize("kind", [InMemory, AsyncCheckpointIO])
def test_a_checkpoint_plugin_saves_and_resumes_the_run(kind):
    def train(steps, **keys):
        return fit(
            steps=steps,
            algorithm=lit_rl.DQN,
            model={"epsilon_steps": 99, "updates_per_step": 0.0625},
            eval_every=128,
            eval_episodes=1,
            **keys,
        )[0]

    plugin = kind()
    train(128, run_dir="run", plugins=[plugin])
    run = train(256, run_dir="run", plugins=[plugin])
    assert curve(run) == curve(train(256))
    names = {Path(x).name for x in getattr(plugin, "files", run.dir.glob("checkpoints/*"))}
    assert names == {"best.ckpt", "last.ckpt"}
    assert run.last_checkpoint.exists() == (kind is AsyncCheckpointIO)


def test_a_loggers_log_model_finds_the_runs_checkpoints():
    class Uploading(CSVLogger):
        def after_save_checkpoint(self, callback):
            found.update((Path(x).name, tag) for _, x, _, tag in _scan_checkpoints(callback, {}))

    found = set()
    fit(logger=Uploading("other"), **EVALUATED)
    assert found == {("best.ckpt", "best"), ("last.ckpt", "latest")}


def test_no_hook_of_the_module_needs_super():
    hooks = [x for x in vars(Callback) if x.startswith("on_") and hasattr(lit_rl.PPO, x)]
    hooks += ["setup", "teardown", "configure_callbacks", "validation_step"]
    silent = type("Silent", (lit_rl.PPO,), dict.fromkeys(hooks, lambda *_, **__: None))
    keys = {
        "steps": 512,
        "eval_every": 256,
        "model": {"optimizer": {"final_lr_factor": 0, "max_grad_norm": 0.01}},
    }
    fit(**keys, algorithm=silent, run_dir="run")
    assert len(hooks) > 20
    assert curve(lit_rl.Run("run")) == curve(fit(**keys)[0])


def test_hooks_come_in_lightnings_order_and_the_row_has_its_scores():
    class Order(Callback):
        def on_train_epoch_start(self, trainer, module):
            seen.append(f"epoch {trainer.current_epoch}")

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            seen.append(batch["returns"].tolist())

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            seen.append(
                (batch_idx, trainer.global_step, outputs["metrics"].get("eval_return_mean"))
            )

    seen = []
    fit("Clock-v0", 384, callbacks=[Order()], **EVALUATED)
    assert seen == ["epoch 0", (0, 4, None), [5, 5], (1, 8, 5), "epoch 1", [5, 5], (2, 12, 5)]


def test_self_log_writes_each_value_once_from_any_hook():
    class Logging(lit_rl.PPO):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                self.log("once", 7.0)
            self.log("mean", float(batch_idx), on_step=False, on_epoch=True, batch_size=1)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("shortest", batch["lengths"].min().float())
            self.logger.experiment.add_scalar("by_hand", 3, self.env_steps)

        def on_train_epoch_end(self):
            self.log("epoch", float(self.current_epoch))

    run, _ = fit("Clock-v0", 512, algorithm=Logging, **EVALUATED)
    found = [column(run, name) for name in ("once", "mean", "shortest", "epoch")]
    assert found == [{256: 7}, {256: 0.5, 512: 2.5}, {256: 5, 512: 5}, {256: 0, 512: 1}]
    assert len(EventAccumulator(str(run.dir)).Reload().Scalars("by_hand")) == 2


@pytest.mark.parametrize("hook", ["optimizer_step", "configure_gradient_clipping"])
def test_a_hook_that_lightning_would_never_call_is_refused(hook):
    with pytest.raises(lit_rl.InputError, match=hook):
        fit(algorithm=type("Hooked", (lit_rl.PPO,), {hook: lambda *_: None}))
