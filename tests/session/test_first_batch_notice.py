import threading
import time

import gymnasium as gym
import pytest

from tests.helpers import fit

SECONDS = "lit_rl.trainer.callbacks.progress._MOST_SILENT_SECONDS"
NOTICE = "The first batch"


def timers():
    return [x for x in threading.enumerate() if NOTICE in str(getattr(x, "args", ""))]


def cartpole_that(before_step):
    return lambda: gym.wrappers.TransformAction(
        gym.make("CartPole-v1"), lambda action: (before_step(), action)[1], None
    )


def test_a_slow_first_batch_is_announced_once_while_an_env_is_still_in_its_step(
    notices, monkeypatch
):
    def wait_for_the_notice():
        deadline = time.monotonic() + 20
        while NOTICE not in notices.text:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        time.sleep(0.005)  # later batches are slow too

    monkeypatch.setattr(SECONDS, 0.05)
    fit(cartpole_that(wait_for_the_notice), 96, data={"num_envs": 1})
    assert notices.text.count(NOTICE) == 1


def test_the_notice_is_called_off_when_the_first_batch_arrives(notices, monkeypatch):
    monkeypatch.setattr(SECONDS, 600)
    waiting = []
    fit(cartpole_that(lambda: waiting.append(len(timers()))), 64, data={"num_envs": 1})
    assert waiting == [1] * 32 + [0] * 32
    assert NOTICE not in notices.text


def test_a_failure_in_the_first_batch_leaves_no_notice_to_come(monkeypatch):
    monkeypatch.setattr(SECONDS, 600)
    with pytest.raises(ZeroDivisionError):
        fit(cartpole_that(lambda: 1 / 0), data={"num_envs": 1})
    assert not timers()
