import csv
import os
import pty
import re
import sys
import termios

import pytest
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_rl
from lit_rl.trainer.callbacks.progress import RecentSpeed
from tests.helpers import ROOT, fit


@pytest.mark.parametrize("algorithm", [lit_rl.PPO, lit_rl.DQN, lit_rl.SAC])
def test_every_column_is_in_the_glossary_and_the_contracts_come_first(algorithm):
    run, _ = fit(
        "Pendulum-v1" if algorithm is lit_rl.SAC else "CartPole-v1",
        128,
        algorithm=algorithm,
        eval_every=1000,
    )
    columns = run.metrics_file.read_text().splitlines()[0].split(",")
    contract = "env_steps elapsed_s sps episodes return_mean length_mean lr updates world_size"
    assert columns[:9] == contract.split()
    glossary = set(re.findall(r"`(\w+)`", (ROOT / "docs/metrics.md").read_text()))
    assert set(columns) <= glossary


def test_episode_statistics_by_hand():
    run, _ = fit("Clock-v0", 256)
    rows = [(r["episodes"], r["return_mean"], r["length_mean"]) for r in run.metrics()]
    assert rows == [(4 * 6, 5, 5), (4 * 12, 5, 5)]


def test_rows_can_be_read_while_the_run_goes_on():
    class Reader(Callback):
        def on_train_batch_start(self, trainer, *_):
            counts.append(len(trainer.run.metrics()))

    counts = []
    fit(steps=384, callbacks=[Reader()])
    assert counts == [0, 1, 2]


def test_tensorboard_and_other_loggers_get_the_same_rows():
    class Logging(lit_rl.PPO):
        def training_step(self, batch, batch_idx):
            self.log("mine", 7.0)
            return super().training_step(batch, batch_idx)

    run, _ = fit(algorithm=Logging, logger=CSVLogger("other", name="", version=""))
    expected = [(row["env_steps"], pytest.approx(row["entropy"])) for row in run.metrics()]
    events = EventAccumulator(str(run.dir)).Reload().Scalars("entropy")
    assert [(event.step, event.value) for event in events] == expected
    with open("other/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(int(row["step"]), float(row["entropy"])) for row in rows] == expected
    assert [row["mine"] for row in run.metrics()] == [7, 7]


def test_progress_is_plain_lines_in_a_log(capsys):
    fit()
    text = capsys.readouterr().err
    assert re.search(r"^256/256 steps \| [\d,]+/s \| return [\d.]+ \| 0:00:00 left$", text, re.M)
    assert "\r" not in text


def test_the_speed_shown_forgets_a_fast_warm_up():
    speed = RecentSpeed()
    marks = [(0, 1000), (10, 21_000), (40, 21_600), (70, 22_200), (570, 23_200)]
    assert [speed.update(*mark) for mark in marks] == [None, 2000, 515, 20, 2]


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        fit()
    shown = b""
    while b"100%|" not in shown:
        shown += os.read(screen, 10_000)
    os.close(screen)
    assert re.search(r"\r100%\|.*256/256 steps.*/s.*return.*left", shown.decode(errors="ignore"))


def test_a_flag_in_a_row_is_written_as_a_number():
    class Flag(Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, *_):
            outputs["metrics"]["solved"] = pl_module.env_steps > 128

    assert [row["solved"] for row in fit(callbacks=[Flag()])[0].metrics()] == [0, 1]
