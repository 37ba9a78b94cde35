"""Nothing that happens to a job may cost the run."""

import errno
import os
import resource
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback

import lit_rl
from lit_rl import RunError
from tests.helpers import fit, saved_steps, snapshot, warnings_in
from tests.jobs import job, run_job, with_callback, write_config


@pytest.mark.parametrize(
    ("cadence", "expected"),
    [
        ({"checkpoint_every": 300}, [0, 0, 0, 384, 384, 640]),
        ({"checkpoint_every": 0, "checkpoint_seconds": 0}, [0, 128, 256, 384, 512, 640]),
    ],
)
def test_there_is_a_checkpoint_from_the_start_and_then_on_cadence(cadence, expected):
    class Look(Callback):
        def on_train_batch_start(self, *_):
            found.append(saved_steps("run"))

    found = []
    run, _ = fit(steps=768, run_dir="run", keep_every=500, callbacks=[Look()], **cadence)
    assert found == expected
    assert saved_steps(run) == 768
    (numbered,) = run.dir.glob("checkpoints/step-*")
    assert torch.load(numbered, weights_only=True)["env_steps"] == 512


class FillDisk(Callback):
    """From step 384, no file may pass 10 kB. With `fatal`, trying to kills the process."""

    def __init__(self, fatal: bool):
        self.fatal = fatal

    def on_train_batch_end(self, trainer, pl_module, *_):
        if pl_module.env_steps == 384:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if self.fatal else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))


@pytest.mark.parametrize(("fatal", "status"), [(False, 1), (True, -signal.SIGXFSZ)])
def test_a_full_disk_or_a_kill_in_mid_save_leaves_the_previous_checkpoint(fatal, status):
    keys = {"total_steps": 576, "eval_every": 0, "trainer": {"logger": False}}
    config = write_config(env="Pendulum-v1", **keys)
    fault = with_callback(FillDisk, fatal=fatal)
    output, run = run_job(config, fault, status=status), lit_rl.Run("job")
    assert fatal or ("last.ckpt" in output and "Traceback" not in output)
    assert (run.dir / "checkpoints/.last.ckpt.partial").exists() == fatal
    assert saved_steps(run) == 256
    with run.metrics_file.open("a") as file:
        file.write("57")  # a row that was cut off
    assert [row["env_steps"] for row in lit_rl.train(config).metrics()] == [*range(64, 577, 64)]


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
@pytest.mark.parametrize("fault", ["corrupt", "format 999"])
def test_an_unreadable_checkpoint_is_reported_and_nothing_is_overwritten(name, fault):
    run, _ = fit(run_dir="run")
    path = run.dir / "checkpoints" / name
    if fault == "corrupt":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        torch.save(torch.load(path) | {"format_version": 999}, path)
    before = snapshot(run)
    with pytest.raises(lit_rl.InputError, match=f"{name}.*{fault}"):
        fit(steps=512, run_dir="run")
    assert snapshot(run) == before


def test_a_run_without_its_last_checkpoint_is_not_overwritten():
    run, _ = fit(run_dir="run")
    run.last_checkpoint.unlink()
    before = snapshot(run)
    with pytest.raises(lit_rl.InputError, match=r"last.ckpt.*run_dir"):
        fit(run_dir="run")
    assert snapshot(run) == before


def test_state_that_could_not_be_loaded_is_refused_when_saved():
    class Hoarder(Callback):
        def state_dict(self):
            return {"where": Path()}

    with pytest.raises(RunError, match=r"PosixPath.*Hoarder/where"):
        fit(callbacks=[Hoarder()])


def test_only_a_users_state_that_loses_its_type_is_warned_of_and_once(notices):
    class Tally(Callback):
        def state_dict(self):
            return {"seen": Counter("aab")}

    class Counts(lit_rl.PPO):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["counts"] = Counter("ab")

    fit(eval_every=128, algorithm=Counts, callbacks=[Tally()])
    assert len(warnings_in(notices)) == 2
    assert warnings_in(notices, "Counter", "Tally/seen")
    assert warnings_in(notices, "Counter", "/counts")


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGUSR1", 143)])
def test_a_second_job_is_refused_and_a_signal_saves_the_first(name, status):
    config = write_config(total_steps=10**9, checkpoint_every=0)
    run = lit_rl.Run("job")
    with job(config) as first:
        first.wait_for_rows(run)
        with pytest.raises(lit_rl.InputError, match=str(run.dir.absolute())):
            lit_rl.train(config)
        os.kill(first.process.pid, getattr(signal, name))
        assert first.finish(30) == status
    assert "Traceback" not in first.output
    assert saved_steps(run) == run.metrics()[-1]["env_steps"]


def test_sigterm_before_the_first_batch_saves_and_says_that_it_stopped():
    class Early(Callback):
        def on_fit_start(self, *_):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        fit(steps=512, run_dir="run", callbacks=[Early()])
    assert (stop.value.code, saved_steps(lit_rl.Run("run"))) == (143, 128)


def test_the_config_of_a_copied_run_does_not_lead_back_to_the_original():
    original, _ = fit(run_dir="run")
    copy, before = lit_rl.Run(shutil.copytree("run", "copy")), snapshot(original)
    with pytest.raises(lit_rl.InputError, match=r"copy.*run_dir"):
        lit_rl.train(copy.config_file, total_steps=384)
    assert snapshot(original) == before


def test_a_used_trainer_does_not_pass_its_run_off_as_another_models():
    trainer = lit_rl.Trainer(1, eval_every=0)
    trainer.fit(lit_rl.PPO(rollout_steps=8), lit_rl.EnvDataModule("CartPole-v1"))
    with pytest.raises(lit_rl.InputError, match="Trainer"):
        trainer.fit(lit_rl.PPO(rollout_steps=8), lit_rl.EnvDataModule("CartPole-v1"))


def test_a_stop_at_the_start_of_an_epoch_saves():
    class Stop(Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            trainer.should_stop = trainer.current_epoch == 2

    run, model = fit(steps=5000, callbacks=[Stop()])
    assert torch.load(run.last_checkpoint)["env_steps"] == model.env_steps == 384


def test_a_read_error_is_not_called_corruption(monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    run, _ = fit(steps=128)
    monkeypatch.setattr("zipfile.ZipFile.testzip", stale)
    with pytest.raises(lit_rl.InputError, match=r"ckpt.*Stale file handle"):
        lit_rl.load(run)


def test_a_refused_resume_does_not_tie_the_model_to_that_run():
    first, _ = fit(steps=128, run_dir="run")
    other = lit_rl.PPO(hidden_sizes=[8], rollout_steps=32, compile=False)
    with pytest.raises(lit_rl.InputError, match="run_dir"):
        fit(model=other, run_dir="run")
    assert fit(model=other)[0].dir != first.dir


def test_numpy_scalars_of_a_callback_or_a_module_come_back_with_their_dtype():
    scalars = [np.float32(0.1), np.float64(0.1), np.uint64(2**63 + 1), np.int8(-3), np.bool_(True)]
    state, loaded = {(np.int64(1), np.int64(2)): scalars}, []

    class Keeper(Callback):
        def state_dict(self):
            return state

        def load_state_dict(self, state_dict):
            loaded.append(state_dict)

    class Keeping(lit_rl.PPO):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = state

        def on_load_checkpoint(self, checkpoint):
            loaded.append(checkpoint["mine"])

    for steps in (128, 256):
        fit(steps=steps, algorithm=Keeping, callbacks=[Keeper()], run_dir="run")
    assert loaded == [state, state]
    for each in loaded:
        assert [type(x) for x in each[1, 2]] == [type(x) for x in scalars]


def test_a_numpy_scalar_that_could_not_be_loaded_is_refused_when_it_is_saved():
    class Dated(Callback):
        def state_dict(self):
            return {"day": np.datetime64("2020-01-01")}

    with pytest.raises(RunError, match=r"datetime64.*Dated/day"):
        fit(callbacks=[Dated()])


def test_a_stop_before_the_first_step_is_a_short_error():
    with pytest.raises(lit_rl.RunError, match="max_time"):
        fit(max_time={"seconds": 0})
