"""A resume on an env that acts on the world."""

from pathlib import Path

import numpy as np
import pytest
import torch

import lit_rl
from tests.envs import Broker, Clock, orders
from tests.helpers import assert_same_weights, cli, fit, says_inexact, weights


class Live(Broker):
    def price(self):
        return np.random.default_rng().random() * (self.time >= self.live_from)


def trade(day, steps, env=Broker, backend="auto", **kwargs):
    Path("day").write_text(str(day))
    data = {"num_envs": 1, "env_kwargs": kwargs, "backend": backend}
    return fit(env, steps, data=data, run_dir="run")[0]


@pytest.mark.parametrize(
    ("keys", "replayed"),
    [
        ({}, 0),
        ({"backend": "workers"}, 0),
        ({"live_from": 3}, 3),
        ({"in_reward": True}, 1),
    ],
)
def test_a_replay_ends_at_the_first_answer_that_differs(keys, replayed, notices):
    trade(1, 128, **keys)
    trade(2, 160, **keys)
    assert orders() == 160 + replayed
    assert says_inexact(notices.text)


def test_so_does_the_replay_after_an_envs_failure():
    Path("outage").touch()
    with pytest.raises(ConnectionError):
        trade(1, 256, live_from=1)
    Path("outage").unlink()
    trade(2, 160, live_from=1)
    assert orders() == 150 + 1 + 32


@pytest.mark.parametrize(("live_from", "replayed"), [(0, 0), (1, 4)])
def test_an_episode_of_format_2_is_replayed_only_as_far_as_the_env_repeats_itself(
    live_from, replayed
):
    run = trade(1, 128, Live, live_from=live_from)
    without_checksums(run)
    trade(1, 160, Live, live_from=live_from)
    assert orders() <= 160 + replayed


def test_a_simulator_goes_on_exactly_without_checksums_too():
    without_checksums(fit("Pendulum-v1", 128, run_dir="run")[0])
    resumed, unbroken = (fit("Pendulum-v1", 256, run_dir=x)[0] for x in ("run", "unbroken"))
    assert_same_weights(weights(resumed), weights(unbroken))


def without_checksums(run):
    saved = torch.load(run.last_checkpoint)
    for episode in saved["training"]["ranks"][0]["data"]["collector"]["envs"]["episodes"]:
        episode["checksums"] = {"__ndarray__": torch.zeros(0).long()}
    torch.save(saved, run.last_checkpoint)


class Foragers(Clock):
    def step(self, action):
        return np.float32([0]), [1.0, 0.0], False, False, {}


def test_a_reward_for_each_agent_points_to_pettingzoo():
    with pytest.raises(lit_rl.InputError, match="PettingZoo"):
        fit(Foragers)


def test_an_unknown_id_says_how_to_name_its_module(capsys):
    with pytest.raises(SystemExit):
        cli("check", "--config=ppo_default", "--data.env=highway-fast-v0")
    assert "MODULE:highway-fast-v0" in capsys.readouterr().err
