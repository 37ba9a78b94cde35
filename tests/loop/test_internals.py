"""If a new Lightning moves a private name that we replace or read, this says which."""

import re
from functools import reduce

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rl.utils import internals
from tests.helpers import ROOT

READ = [
    "_checkpoint_connector._ckpt_path",
    "_checkpoint_connector._loaded_checkpoint",
    "_detect_anomaly",
    "_logger_connector._first_loop_iter",
    "_signal_connector.register_signal_handlers",
    "_val_check_time_interval",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_by",
    "precision_plugin._clip_gradients",
    "strategy._checkpoint_io",
    "strategy._launcher",
    "strategy._root_device",
]
OF_MODEL_CHECKPOINT = [
    "_every_n_train_steps",
    "_monitor_candidates",
    "_save_last_checkpoint",
    "_save_topk_checkpoint",
    "_should_skip_saving_checkpoint",
    "_train_time_interval",
]


@pytest.mark.parametrize("kind", [internals._Epochs, internals._Batches, internals._Checkpoints])
def test_each_method_that_we_replace_exists(kind):
    replaced = {name for name in vars(kind) if not name.startswith("__")}
    assert replaced
    assert replaced - set(dir(kind.__base__)) == set()


def test_each_attribute_that_we_read_exists():
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    for path in READ:
        reduce(getattr, path.split("."), trainer)
    assert callable(internals.trainer_module.isolate_rng)
    assert callable(internals.forking._check_bad_cuda_fork)
    assert set(OF_MODEL_CHECKPOINT) - set(dir(ModelCheckpoint())) == set()


def test_no_other_file_reaches_into_lightning():
    private = re.compile(
        r"\b(trainer|strategy|launcher)\._|\bfit_loop\b|^from lightning.* import .*\b_", re.M
    )
    files = [
        path.name for path in (ROOT / "lit_rl").rglob("*.py") if private.search(path.read_text())
    ]
    assert files == ["internals.py"]
