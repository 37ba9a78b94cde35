"""What a run keeps when its env fails, or when another program has saved its metrics."""

from pathlib import Path

import pytest
import torch

import lit_rl
from lit_rl.errors import RunError
from lit_rl.runs.metrics_file import MetricsFile, read_metrics
from tests.envs import Aim
from tests.helpers import assert_same_weights, fit, weights


class Fails(Aim):
    error, steps = None, 0

    def step(self, action):
        self.steps += 1
        if self.error and self.steps == 100:
            raise self.error
        return super().step(action)


@pytest.mark.parametrize(
    ("algorithm", "error", "raised"),
    [(lit_rl.PPO, OSError("lost contact"), OSError), (lit_rl.SAC, SystemExit(0), RunError)],
)
def test_the_last_whole_batch_is_saved(algorithm, error, raised, monkeypatch, notices):
    keys = {"algorithm": algorithm, "model": {"rollout_steps": 32}, "data": {"num_envs": 1}}
    with monkeypatch.context() as patch:
        patch.setattr(Fails, "error", error)
        with pytest.raises(raised):
            fit(Fails, 160, run_dir="run", **keys)
    run = lit_rl.Run("run")
    assert torch.load(run.last_checkpoint)["env_steps"] == 96
    assert_same_weights(weights(run), weights(fit(Fails, 96, **keys)[0]))
    assert fit(Fails, 160, run_dir="run", **keys)[1].env_steps == 160
    assert "episodes restart, because an env had failed" in notices.text


@pytest.mark.parametrize(
    "text",
    [
        "env_steps,x\n128.0,1\n256.0,2\n384.0,3\n",
        "env_steps,x\r128,1\r256,2\r",
        "env_steps,x\n128,1\n,\n256,2",
        "env_steps,x\n128,1\n256,2\n3",
    ],
)
def test_a_resume_keeps_the_rows_of_a_file_that_was_saved_again(text):
    (path := Path("metrics.csv")).write_bytes(text.encode())
    MetricsFile(path, 256).append({"env_steps": 384, "x": 5})
    assert [tuple(row.values()) for row in read_metrics(path)] == [(128, 1), (256, 2), (384, 5)]


def test_files_that_cannot_be_read_are_each_set_aside(notices):
    contents = b"env_steps;x\n128;1\n", b"env_steps,note\n128,good\n", "env_steps".encode("utf-16")
    for number, content in enumerate(contents, 1):
        (path := Path("metrics.csv")).write_bytes(content)
        MetricsFile(path, 128).append({"env_steps": 256})
        assert read_metrics(path) == [{"env_steps": 256}]
        assert Path(f"metrics-unreadable-{number}.csv").read_bytes() == content
        assert f"metrics-unreadable-{number}.csv" in notices.text
