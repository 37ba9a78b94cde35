import signal

import pytest

import lit_rl
from tests.helpers import assert_same_run, assert_same_weights, says_inexact, slow
from tests.jobs import (
    DumpRank,
    SendSignal,
    dumps,
    run_job,
    with_callback,
    write_config,
)

SELF_PLAY = {"class_path": "lit_rl.SelfPlay", "init_args": {"every": 200, "pool_size": 2}}
GAME = {
    "env": "pettingzoo:classic/tictactoe-v3",
    "model": {"network": {"memory": "lstm", "memory_size": 4, "sequence_length": 4}},
    "data": {"agents": {"eval_against": "random", "ids": True}},
    "trainer": {"callbacks": [SELF_PLAY]},
}
TEAMS = {
    "env": "mpe2:mpe/simple_adversary-v3",
    "data": {"agents": {"critic": "state", "frozen": {"adversary": "random"}}, "num_workers": 2},
    "total_steps": 512,
    "eval_episodes": 1,
}


@pytest.mark.parametrize(
    "settings",
    [
        GAME | {"total_steps": 640},
        TEAMS,
        slow(TEAMS | {"data": TEAMS["data"] | {"backend": "workers"}}),
    ],
    ids=["self-play", "teams", "workers"],
)
def test_resumed_twice(settings, notices):
    reference = lit_rl.train(write_config("unbroken", **settings))
    config = write_config(**settings)
    for steps in (64, 448):
        stop = {"class_path": "tests.jobs.SendSignal", "init_args": {"name": "SIGINT", "at": steps}}
        callbacks = [*settings.get("trainer", {}).get("callbacks", []), stop]
        with pytest.raises(KeyboardInterrupt):
            lit_rl.train(config, trainer={"callbacks": callbacks})
    assert_same_run(lit_rl.train(config), reference)
    assert not says_inexact(notices.text)


@pytest.mark.slow
def test_two_ranks_with_two_groups_agree_and_survive_kill_9():
    groups = {"groups": {"first": "player_0"}, "eval_against": "random"}
    settings = {"env": "tests.agent_envs:Nim", "data": {"agents": groups}}
    settings |= {"trainer": {"devices": 2, "callbacks": [SELF_PLAY]}, "eval_process": True}
    run_job(write_config("unbroken", **settings), with_callback(DumpRank))
    assert_same_weights(*(dump["weights"] for dump in dumps()))
    killed = with_callback(SendSignal, name="SIGKILL", at=1280)
    run_job(write_config(**settings), killed, status=-signal.SIGKILL)
    assert not says_inexact(run_job("job.yaml"))
    assert_same_run(lit_rl.Run("job"), lit_rl.Run("unbroken"))
