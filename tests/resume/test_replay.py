"""Resuming a run that has a replay buffer."""

import shutil
import signal

import pytest
import torch

import lit_rl
from tests.helpers import (
    RAW,
    WatchedDQN,
    assert_same_run,
    assert_same_weights,
    fit,
    says_inexact,
    slow,
    warnings_in,
)
from tests.jobs import (
    DumpRank,
    SendSignal,
    dumps,
    interrupted,
    run_job,
    with_callback,
    write_config,
)

RECIPE = {
    "objective": {"actor_stride": 2, "action_penalty": 1.0, "slow_start": 40},
    "exploration": {"max_hold": 32},
    "replay": {"n_step": 3, "recency": 1.0},
    "network": {"layer_norm": True, "unit_weights": True, "memory": "gru", "sequence_length": 4},
}


def replay_files(run, rank=0):
    return sorted(run.dir.glob(f"replay/rank-{rank}/*"))


def off_policy_config(name="job", **settings):
    return write_config(name, **{"algorithm": "DQN"} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": "SAC", "env": "Hopper-v5"},
        {"algorithm": "SAC", "env": "lit_rl.tasks:Parking-v0", "model": RECIPE},
        {"algorithm": "TD7", "env": "Pendulum-v1"},
        {"model": {"replay": {"folder": "mapped"}}},
        slow({"env": "tests.space_envs:Everything", "eval_episodes": 1}),
    ],
    ids=str,
)
def test_resumed_twice(settings, notices):
    reference = lit_rl.train(off_policy_config("unbroken", total_steps=768, **settings))
    config = off_policy_config(total_steps=768, **settings)
    interrupted(config, 64)  # before the first update
    interrupted(config, 576)  # once the buffer has wrapped around
    assert_same_run(lit_rl.train(config), reference)
    assert not says_inexact(notices.text)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("DQN", "CartPole-v1"), slow("SAC", "Pendulum-v1"), slow("TD7", "Pendulum-v1")],
)
def test_two_ranks_have_their_own_buffers_and_survive_kill_9(algorithm, env):
    settings = {"algorithm": algorithm, "env": env, "trainer": {"devices": 2}, "eval_episodes": 2}
    run = lit_rl.Run("job")
    run_job(off_policy_config("unbroken", **settings), with_callback(DumpRank))
    assert_same_weights(*(dump["weights"] for dump in dumps()))
    killed = with_callback(SendSignal, name="SIGKILL", at=1280)
    run_job(off_policy_config(**settings), killed, status=-signal.SIGKILL)
    assert not says_inexact(run_job("job.yaml"))
    assert_same_run(run, lit_rl.Run("unbroken"))
    first, second = ({path.name for path in replay_files(run, rank)} for rank in (0, 1))
    assert first
    assert not first & second
    assert run.metrics()[-1]["updates"] == (1536 - 100) * 4 // 100 // 2
    assert (
        lit_rl.train("job.yaml", total_steps=1600, trainer={"devices": 1}).metrics()[-1][
            "buffer_size"
        ]
        > 400
    )


@pytest.mark.parametrize("loss", ["missing", "corrupt", "replay.save"])
def test_without_its_replay_data_a_run_says_so_and_refills_without_a_burst(loss, notices):
    config = off_policy_config(
        model={"replay": {"save": loss != "replay.save"}},
        eval_every=64,
        eval_episodes=1,
        eval_max_steps=1,
    )
    interrupted(config, 1024)
    run = lit_rl.Run("job")
    if loss == "missing":
        shutil.rmtree(run.dir / "replay")
    elif loss == "corrupt":
        path = replay_files(run)[-1]
        path.write_bytes(path.read_bytes()[:-1])
    rows = [
        row for row in lit_rl.train(config, total_steps=1280).metrics() if row["env_steps"] >= 1024
    ]
    assert warnings_in(notices, loss, "100")  # the steps for which it refills
    assert [row["updates"] for row in rows] == [36, 36, 37, 39, 42]
    assert [row["buffer_size"] for row in rows[1:]] == [64, 128, 192, 256]


def test_restarted_episodes_keep_the_buffer_and_do_not_join_the_old_ones(notices):
    keys = {"algorithm": WatchedDQN, "model": RAW | {"replay": {"n_step": 3}}, "run_dir": "run"}
    for steps in (128, 256):
        run, dqn = fit("Endless-v0", steps, data={"restore_episodes": False}, **keys)
    assert run.metrics()[-1]["buffer_size"] == 256
    assert not warnings_in(notices, "buffer")
    drawn = dqn.drawn()
    steps = (drawn.next_observation - drawn.observation)[:, 0]
    assert steps.tolist() == pytest.approx(drawn.reward.tolist(), abs=0.05)


def test_a_resume_frees_files_that_are_not_wanted():
    run = lit_rl.train(off_policy_config(total_steps=128))
    changed = {"model": {"replay": {"save": False}}}
    assert lit_rl.train("job.yaml", total_steps=192, **changed).metrics()[-1]["buffer_size"] == 192
    assert not replay_files(run)


def test_the_best_checkpoint_holds_only_the_policy_and_starts_another_run():
    run = lit_rl.train(off_policy_config(total_steps=256))
    assert "training" not in torch.load(run.best_checkpoint)
    _, dqn = fit(steps=1, algorithm=lit_rl.DQN, model={"hidden_sizes": [16]}, init_from=run)
    assert_same_weights(list(dqn.target_network.parameters()), list(lit_rl.load(run).parameters()))
    with pytest.raises(lit_rl.InputError, match=r"Q.*actor-critic"):
        lit_rl.train(write_config("other", init_from="job"))
