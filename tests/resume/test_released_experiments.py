"""A release's study, sweep and dataset open and go on. `write_experiments.py` made them."""

import json
import shutil
from pathlib import Path

import minari
import numpy as np
import pytest

import lit_rl
from tests.fixtures import write_experiments as released
from tests.helpers import ROOT, fit, snapshot


@pytest.fixture(
    autouse=True, params=ROOT.glob("tests/fixtures/experiments-*"), ids=lambda x: x.name
)
def _copied(request, _scratch_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def assert_went_on(run, before):
    assert run.metrics()[: len(before)] == before
    assert before[-1]["env_steps"] < run.metrics()[-1]["env_steps"] == released.KEYS["total_steps"]
    assert not list(run.dir.glob("config-until-*"))


def test_a_study_reports_and_goes_on(warm_workers):
    before = json.loads(Path("study/study.json").read_text())
    assert lit_rl.report("study", "report.html")["seeds"].tolist() == [2]
    assert before["verdict"] in Path("report.html").read_text()
    stopped, tested = lit_rl.Run("study/trials/2"), lit_rl.Run("study/test/trial-0/seed-200001")
    rows, files = stopped.metrics(), snapshot(tested)

    after = released.tune(4)
    assert after["trials"][:2] == before["trials"][:2]
    assert [x["state"] for x in after["trials"]] == ["complete"] * 4
    assert after["test"]["start_scores"] == [9.5, 9.5]
    assert snapshot(tested) == files
    assert_went_on(stopped, rows)


def test_a_sweep_reports_goes_on_and_takes_another_seed(warm_workers):
    assert lit_rl.report("sweep")[["seeds", "unfinished"]].to_numpy().tolist() == [[2, 1]]
    finished, stopped = (lit_rl.Run(f"sweep/model.gamma=0.9/seed-{x}") for x in (1, 2))
    rows = [finished.metrics(), stopped.metrics()]

    released.sweep([1, 2, 3])
    assert finished.metrics() == rows[0]
    assert_went_on(stopped, rows[1])
    assert lit_rl.report("sweep")[["seeds", "unfinished"]].to_numpy().tolist() == [[3, 0]]


def test_a_dataset_is_kept_and_learnt_from():
    files = snapshot(lit_rl.Run("datasets/taxi/random-v0"))
    with pytest.raises(lit_rl.InputError, match="taxi/random-v0"):
        released.record(3)
    assert snapshot(lit_rl.Run("datasets/taxi/random-v0")) == files
    lit_rl.record("random", "again-v0", 2, env="Taxi-v4", max_steps=5)
    old, new = (list(minari.load_dataset(name)) for name in ("taxi/random-v0", "again-v0"))
    assert [len(episode) for episode in old] == [5, 5]
    assert "action_mask" in old[0].infos
    np.testing.assert_equal(*([vars(episode) for episode in each] for each in (old, new)))
    run, _ = fit("Taxi-v4", algorithm=lit_rl.BC, data={"dataset": "taxi/random-v0"})
    assert run.metrics()[-1]["updates"] > 0
