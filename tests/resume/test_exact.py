"""A broken run must end as an unbroken one does, bit for bit."""

import signal

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import lit_rl
from tests.helpers import (
    assert_same_run,
    assert_same_weights,
    curve,
    fit,
    saved_steps,
    says_eager,
    says_inexact,
    slow,
    weights,
)
from tests.jobs import SendSignal, interrupted, run_job, with_callback, write_config


@pytest.mark.parametrize(
    ("env", "compiled", "ranks"),
    [("Hopper-v5", True, 1), ("CartPole-v1", False, 1), slow("Hopper-v5", True, 2)],
)
def test_sigterm_then_kill_9(env, compiled, ranks):
    settings = {"env": env, "model": {"compile": compiled}, "trainer": {"devices": ranks}}
    settings |= {"total_steps": 640}
    train = lit_rl.train if ranks == 1 else run_job
    train(write_config("unbroken", **settings))
    config, run = write_config(**settings), lit_rl.Run("job")
    last_rank = ranks - 1
    run_job(config, with_callback(SendSignal, name="SIGTERM", at=128, rank=last_rank), status=143)
    assert saved_steps(run) == 128
    killed = with_callback(SendSignal, name="SIGKILL", at=512)
    assert not says_inexact(run_job(config, killed, status=-signal.SIGKILL))
    assert saved_steps(run) == 256 < run.metrics()[-1]["env_steps"]
    train(config)
    assert_same_run(run, lit_rl.Run("unbroken"))
    elapsed = [row["elapsed_s"] for row in run.metrics()]
    assert elapsed == sorted(elapsed)


@pytest.mark.parametrize(
    "settings",
    [
        slow({"env": "Ant-v5"}),
        slow({"env": "Ant-v5", "data": {"backend": "in_process"}}),
        {"env": "Pendulum-v1", "eval_every": 0},
        {"env": "Taxi-v4"},
        {"env": "Hopper-v5", "model": {"network": {"memory": "lstm", "sequence_length": 4}}},
        slow({"env": "tests.space_envs:Everything"}),
        {"env": "Pendulum-v1", "trainer": {"precision": "bf16-mixed"}},
    ],
    ids=str,
)
def test_resumed_twice(settings, notices):
    reference = lit_rl.train(write_config("unbroken", total_steps=640, **settings))
    config = write_config(total_steps=640, **settings)
    interrupted(config, 128)
    interrupted(config, 448)
    assert_same_run(lit_rl.train(config), reference)
    assert not says_inexact(notices.text)


def test_three_ranks_with_memory_round_alike_after_a_resume():
    model = {"optimizer": {}, "network": {"memory": "gru", "sequence_length": 4}}
    settings = {"trainer": {"devices": 3}, "model": model, "eval_every": 0}
    run_job(write_config(**settings), "--total_steps=768", "--keep_every=384")
    run = lit_rl.Run("job")
    expected = weights(run)
    min(run.dir.glob("checkpoints/step-*")).replace(run.last_checkpoint)
    run_job("job.yaml", "--total_steps=768")
    assert_same_weights(weights(run), expected)


def test_a_run_that_began_without_a_compiler_stays_eager(monkeypatch, notices):
    budget = {"total_steps": 10**7, "eval_every": 0}  # which would repay a compile
    interrupted(write_config("unbroken", **budget), 256)
    config = write_config(model={"compile": "auto"}, **budget)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        interrupted(config, 128)
    notices.clear()
    interrupted(config, 256)
    assert_same_run(lit_rl.Run("job"), lit_rl.Run("unbroken"))
    assert says_eager(notices.text)
    assert "no-such-compiler" in notices.text


def test_a_notebook_cell_that_is_stopped_and_run_again_goes_on():
    reference = lit_rl.train(write_config("unbroken", total_steps=320))
    config, handler = write_config(run_dir=None, total_steps=320), signal.getsignal(signal.SIGINT)
    interrupted(config, 128)
    assert signal.getsignal(signal.SIGINT) is handler
    run = lit_rl.train(config, trainer={"callbacks": [SendSignal("SIGINT", 128)]})
    assert list(run.dir.parent.iterdir()) == [run.dir]
    assert_same_run(run, reference)


@pytest.mark.parametrize("same_trainer", [True, False])
def test_a_stopped_model_stays_usable_and_trains_on(same_trainer):
    def new_trainer(at=256):
        return lit_rl.Trainer(
            384, init_from=source, eval_episodes=1, callbacks=[SendSignal("SIGINT", at)]
        )

    def new_model():
        return lit_rl.PPO(rollout_steps=32, epochs=1, compile=False)

    source, _ = fit(steps=1)
    ppo, trainer, data = new_model(), new_trainer(), lit_rl.EnvDataModule("CartPole-v1", 4)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(ppo, data)
    assert ppo.policy.act([0, 0, 0, 0]) in (0, 1)
    run = (trainer if same_trainer else new_trainer()).fit(ppo, data)
    assert_same_run(run, new_trainer(at=-1).fit(new_model(), data))


def test_the_fp16_loss_scale_is_resumed():
    def train(name, steps):
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        return fit(steps=steps, run_dir=name, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])[
            0
        ]

    train("broken", 256)
    assert curve(train("broken", 640)) == curve(train("unbroken", 640))
