"""Resuming a run that has a replay buffer."""

import shutil
import signal

import pytest

import lit_rl
from lit_rl.experiments.cli.fit import build
from lit_rl.policy.checkpoint import read_checkpoint
from tests.helpers import assert_same_run, assert_same_weights, slow
from tests.jobs import (
    DumpRank,
    SendSignal,
    dumps,
    interrupted,
    run_job,
    with_callback,
    write_config,
)


def off_policy_config(name="job", **settings):
    return write_config(name, **{"algorithm": "DQN"} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": "SAC", "env": "Hopper-v5"},
        {"algorithm": "TD7", "env": "Pendulum-v1"},
        {"model": {"replay": {"folder": "mapped"}}},
        slow({"env": "tests.space_envs:Everything", "eval_episodes": 1}),
    ],
    ids=str,
)
def test_resumed_twice(settings, notices):
    reference = lit_rl.train(off_policy_config("unbroken", **settings))
    config = off_policy_config(**settings)
    interrupted(config, 64)
    interrupted(config, 1088)
    assert_same_run(lit_rl.train(config), reference)
    assert "not exact" not in notices.text


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("DQN", "CartPole-v1"), slow("SAC", "Pendulum-v1"), slow("TD7", "Pendulum-v1")],
)
def test_two_ranks_have_their_own_buffers_and_survive_kill_9(algorithm, env):
    settings, run = (
        {"algorithm": algorithm, "env": env, "trainer": {"devices": 2}},
        lit_rl.Run("job"),
    )
    run_job(off_policy_config("unbroken", **settings), with_callback(DumpRank))
    assert_same_weights(*(dump["weights"] for dump in dumps()))
    killed = with_callback(SendSignal, name="SIGKILL", at=1280)
    run_job(off_policy_config(**settings), killed, status=-signal.SIGKILL)
    assert "not exact" not in run_job("job.yaml")
    assert_same_run(run, lit_rl.Run("unbroken"))
    first, second = ({path.name for path in run.replay_folder(rank).iterdir()} for rank in (0, 1))
    assert first
    assert not first & second
    assert run.metrics()[-1]["updates"] == (1536 - 100) * 4 // 100 // 2
    assert (
        lit_rl.train("job.yaml", total_steps=1600, trainer={"devices": 1}).metrics()[-1][
            "buffer_size"
        ]
        > 400
    )


@pytest.mark.parametrize("loss", ["removed", "corrupt", "save was false"])
def test_without_its_replay_data_a_run_says_so_and_refills_without_a_burst(loss, notices):
    config = off_policy_config(
        model={"replay": {"save": loss != "save was false"}}, eval_every=64, eval_episodes=1
    )
    interrupted(config, 1024)
    run = lit_rl.Run("job")
    if loss == "removed":
        shutil.rmtree(run.dir / "replay")
    elif loss == "corrupt":
        path = max(run.replay_folder(0).iterdir())
        path.write_bytes(path.read_bytes()[:-1])
    rows = [
        row for row in lit_rl.train(config, total_steps=1280).metrics() if row["env_steps"] >= 1024
    ]
    assert "refills for 100 steps" in notices.text
    assert loss.replace("removed", "is missing") in notices.text
    assert [row["updates"] for row in rows] == [36, 36, 37, 39, 42]
    assert [row["buffer_size"] for row in rows[1:]] == [64, 128, 192, 256]


def test_restarted_episodes_keep_the_buffer_and_do_not_join_the_old_ones(notices):
    config = off_policy_config(env="Endless-v0", data={"restore_episodes": False}, total_steps=256)
    interrupted(config, 128)
    trainer, dqn, data = build(["--config", config], {})
    assert trainer.fit(dqn, data).metrics()[-1]["buffer_size"] == 256
    assert "refills" not in notices.text
    drawn = dqn.experience.buffer.sample(5000)
    steps = drawn["next_observation"]["observation"] - drawn["observation"]["observation"]
    assert steps[:, 0].tolist() == pytest.approx(drawn["reward"].tolist(), abs=0.05)


def test_a_resume_frees_files_that_are_not_wanted():
    run = lit_rl.train(off_policy_config(total_steps=128))
    changed = {"model": {"replay": {"save": False}}}
    assert lit_rl.train("job.yaml", total_steps=192, **changed).metrics()[-1]["buffer_size"] == 192
    assert not list(run.replay_folder(0).iterdir())


def test_the_best_checkpoint_holds_only_the_policy_and_starts_another_run():
    run = lit_rl.train(off_policy_config(total_steps=256))
    assert "training" not in read_checkpoint(run.best_checkpoint)
    trainer, dqn, data = build(
        ["--config", off_policy_config("next", total_steps=64)], {"init_from": "job"}
    )
    trainer.fit(dqn, data)
    assert_same_weights(list(dqn.target_network.parameters()), list(lit_rl.load(run).parameters()))
    with pytest.raises(lit_rl.InputError, match="kind is Q, but the model's is actor-critic"):
        lit_rl.train(write_config("other", init_from="job"))
