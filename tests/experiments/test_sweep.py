import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import lit_rl
from tests.helpers import TRAIN, assert_same_run
from tests.jobs import launch, write_config
from tests.search.test_tune import config as dial


def test_a_killed_sweep_goes_on_and_a_failed_run_stops_no_other(warm_workers):
    config = write_config(total_steps=3200, eval_every=1600, checkpoint_every=1600)
    grid, run = ["--grid", "model.lr", "1e30", "1e-3"], lit_rl.Run("sweep/model.lr=0.001/seed-7")
    command = [*TRAIN, "sweep", "--config", config, "--run_dir=sweep", "--seeds", "7", *grid]
    with launch([*command, "--model.gamma", "0.9", "--jobs=2"]) as first:
        first.wait_for_rows(run, 1)
        first.process.kill()
        with pytest.raises(lit_rl.RunError, match=r"1 of 2.*diverged"):
            lit_rl.sweep(
                config, "sweep", [7], {"model.lr": [1e30, 0.001]}, overrides={"model.gamma": 0.9}
            )
        assert first.finish(30) == -signal.SIGKILL
    assert "Resuming" in (output := Path(f"{run.dir}.log").read_text())
    again = lit_rl.sweep(config, "sweep", [7], {"model.lr": [1e-3]}, overrides={"model.gamma": 0.9})
    assert [x.dir for x in again] == [run.dir.absolute()]
    assert Path(f"{run.dir}.log").read_text() == output
    assert_same_run(run, lit_rl.train(config, seed_everything=7, model={"lr": 1e-3, "gamma": 0.9}))


@pytest.mark.slow
def test_a_run_behind_a_launcher_trains_and_a_stop_saves_it(monkeypatch):
    """On Windows, a venv's python.exe starts the real one as its child."""
    (launcher := Path("python")).write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher.absolute()))
    config = write_config(total_steps=10**9, checkpoint_every=0)

    def interrupt():
        while not any(Path().glob("sweep/*/*/checkpoints/best.ckpt")):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        lit_rl.sweep(config, "sweep", [1])
    (run,) = map(lit_rl.Run, Path().glob("sweep/*/seed-1"))
    assert torch.load(run.last_checkpoint)["env_steps"] == run.metrics()[-1]["env_steps"] > 0


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"seeds": [1, 1]}, "seeds.*1"),
        ({"overrides": {"data.env_kwargs.walls": {1, 2}}}, "builtins.set"),
        ({"grid": {"model.lr": [1e-3, -1]}}, "model.lr.*-1"),
        ({"grid": {"model.n_epochs": [1, 2]}}, "model.n_epochs.*model.epochs"),
        ({"overrides": {"data.env_kwargs.colour": 1}}, "colour"),
        (
            {"grid": {"data.env_kwargs.sutton_barto_reward": [True, False]}},
            "sutton_barto_reward.*vary_task",
        ),
        ({"grid": {"model.lr": 0.1}}, "model.lr.*0.1"),
        ({"grid": {"seed_everything": [1, 2]}}, "seed_everything.*seeds"),
        ({"grid": {"a": range(1000), "b": range(1000)}}, "10,000"),
    ],
)
def test_a_bad_sweep_is_refused_and_leaves_nothing(arguments, expected, warm_workers):
    with pytest.raises(lit_rl.InputError, match=expected):
        lit_rl.sweep("ppo_default", "sweep", **arguments)
    assert not list(Path().iterdir())


def test_a_run_that_max_time_paused_goes_on_in_the_next_sweep(warm_workers, capsys):
    config = write_config(
        total_steps=10**9, eval_every=0, trainer={"max_time": {"milliseconds": 1}}
    )
    steps = [lit_rl.sweep(config, "sweep", [1])[0].metrics()[-1]["env_steps"] for _ in range(2)]
    assert 0 < steps[0] < steps[1]
    assert capsys.readouterr().err.count("paused") == 2


def test_tasks_are_compared_only_if_they_are_one(warm_workers):
    grid = {"data.env_kwargs.x": [0, 3]}
    lit_rl.sweep(dial(), "own", [1], grid, overrides={"data.eval_env_kwargs.x": 1})
    lit_rl.sweep(dial(), "varied", [1], grid, vary_task=True)
    table = lit_rl.report(["own", "varied"])
    tasks = [f"tests.search.envs:Dial, data.env_kwargs.x={x}" for x in (1, 1, 0, 3)]
    assert (table["env"].tolist(), table["iqm"].tolist()) == (tasks, [-4, -4, -9, 0])


def test_a_key_that_is_taken_back_is_a_change(warm_workers):
    lit_rl.sweep(dial(), "sweep", [1], overrides={"model.gamma": 0.5})
    with pytest.raises(lit_rl.InputError, match=r"model\.gamma"):
        lit_rl.sweep(dial(), "sweep", [1])


@pytest.mark.slow
def test_a_run_of_a_sweep_starts_its_further_ranks():
    (run,) = lit_rl.sweep(dial(), "sweep", [1], overrides={"trainer.devices": 2})
    assert run.metrics()[-1]["world_size"] == 2
