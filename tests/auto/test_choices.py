"""What `auto` finds out about an env, and what it makes of that."""

from functools import partial

import pytest
import torch
import yaml
from lightning import Callback

import lit_rl
from lit_rl.experiments.auto.history import _ahead, _past
from lit_rl.experiments.cli.fit import build
from lit_rl.trainer.runs.changes import changed_settings, flat_settings
from tests.agent_envs import Nim, Signal
from tests.auto.envs import Chain, Fuel, Late, Target, Told
from tests.batched_envs import Walks, cart_poles
from tests.helpers import assert_same_weights, cli, curve, slow, warnings_in, weights

QUIET = {"threads": 1, "model": {"compile": False}}


def chosen(env, *flags, **keys):
    trainer, model, data = build(flags, {"env": env, **keys})
    return flat_settings(trainer.config_for(model, data))


def learner(settings):
    return settings["model.class_path"].removeprefix("lit_rl.")


def test_the_past_stays_within_an_episode():
    observation = torch.tensor([[1.0], [2], [4], [10], [20]])
    past = _past(observation, torch.tensor([True, False, False, True, False]))
    assert _ahead(torch.tensor([True, False, False, True, False]))[1:4].tolist() == [
        [1, 2, 2, 2], [2, 2, 2, 2], [3, 4, 4, 4],
    ]  # fmt: skip
    assert past[2].tolist() == pytest.approx([2, 3, 3, 3, 3, 3, 1, 7 / 3])
    assert past[3].tolist() == [0] * 6 + [10, 10]
    assert past[4].tolist() == [10] * 6 + [10, 15]


@pytest.mark.parametrize(
    ("env", "memory"),
    [
        (Late, "gru"),
        ("lit_rl.tasks:BlindCartPole-v0", "gru"),
        ("CartPole-v1", None),
        slow("lit_rl.tasks:BlindPendulum-v0", "gru"),
        slow("Hopper-v5", None),
        slow(Target, None),
    ],
)
def test_only_an_env_that_hides_state_gets_memory(env, memory):
    assert chosen(env)["model.network.memory"] == memory


@pytest.mark.parametrize(("env", "bonus"), [(Chain, 1), (Fuel, 1), (Target, 0), ("CartPole-v1", 0)])
def test_only_rewards_that_show_no_way_get_a_bonus(env, bonus):
    assert chosen(env, total_steps=10_000)["model.exploration.bonus"] == bonus


def test_the_learner_follows_the_budget_and_the_discount_the_episodes():
    few, many = (chosen(partial(Target, length=1000), total_steps=x) for x in (1e4, 1e7))
    assert (learner(few), few["model.learning_starts"], few["probe_steps"]) == ("SAC", 1000, 400)
    assert (learner(many), many["model.gamma"]) == ("PPO", 0.999)
    assert chosen(Target, total_steps=1e4)["model.gamma"] == 0.975


def test_an_env_that_never_ends_is_scored_over_a_fixed_span():
    assert chosen(partial(Target, length=-1), total_steps=1e4)["eval_max_steps"] == 1000
    assert chosen(Target, total_steps=1e4)["eval_max_steps"] is None


def test_bounds_that_stand_for_none_go_to_ppo():
    assert learner(chosen(partial(Target, 100), total_steps=1e4)) == "PPO"
    assert learner(chosen(partial(Target, 100, 100), total_steps=1e4)) == "SAC"


def test_slow_steps_count_only_with_minutes():
    env = partial(Target, seconds=0.01)
    timed = chosen(env, minutes=0.2, threads=2)
    assert (learner(timed), timed["data.backend"], timed["total_steps"]) == ("SAC", "split", None)
    assert 0 < timed["probe_steps"] <= 48
    assert learner(chosen(Target, minutes=0.2)) == "PPO"
    by_steps = [chosen(x, total_steps=1000, threads=2) for x in (env, Target)]
    assert by_steps[0] | {"data.env": 0} == by_steps[1] | {"data.env": 0}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("lit_rl.tasks:BitFlip-v0", {"model.replay.hindsight": True}),
        (Signal, {"data.agents.ids": True, "data.agents.eval_against": None}),
        (Nim, {"data.agents.eval_against": "random"}),
        (Walks, {"model.network.critic_only": ["critic"]}),
        (partial(cart_poles, 6), {"data.num_envs": 6, "probe_steps": 0}),
        (Told, {"data.ignore_keys": ["note"]}),
        ("lit_rl.tasks:CoverWorld-v0", {"model.network.shared": True}),
        slow("lit_rl.tasks:LeafHop-v0", {}),
        slow("lit_rl.tasks:Parking-v0", {"model.class_path": "lit_rl.SAC"}),
        slow("ALE/Pong-v5", {"model.class_path": "lit_rl.DQN", "data.clip_rewards": False}),
    ],
)
def test_it_trains_on_each_kind_of_env(env, expected, notices):
    run = lit_rl.train(env=env, total_steps=400, eval_every=0, **QUIET)
    assert expected.items() <= flat_settings(run.config()).items()
    assert run.metrics()[-1]["updates"] > 0
    assert not warnings_in(notices, "no effect")
    assert ("Leaving out note" in notices.text) == (env is Told)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--model.gamma=0.5", "--data.num_envs=3"], {"model.gamma": 0.5, "data.num_envs": 3}),
        (["--model.epochs=2"], {"model.class_path": "lit_rl.PPO", "model.epochs": 2}),
        (["--model.network.shared=true"], {"model.critic_lr": None}),
        (["--model.network.layer_norm=false"], {"model.network.unit_weights": False}),
        (["--model.epsilon_end=0.3"], {"model.class_path": "lit_rl.DQN"}),
        (
            ["--config=auto", "--model=PPO"],
            {"model.class_path": "lit_rl.PPO", "model.gamma": 0.993},
        ),
        (
            ["--model.network.memory=lstm", "--model.batch_size=12"],
            {"model.network.sequence_length": 4},
        ),
        (["--model=PPO"], {"probe_steps": 0, "model.gamma": 0.99}),
    ],
)
def test_the_users_keys_win(flags, expected):
    assert expected.items() <= chosen(Chain, *flags, total_steps=2000).items()


@pytest.mark.parametrize("config", ["ppo_default", "dqn_default"])
def test_a_fine_tune_keeps_the_algorithm_and_the_network(config):
    source = lit_rl.train(config, total_steps=1, eval_every=0, **QUIET)
    run = lit_rl.train(env="CartPole-v1", total_steps=300, init_from=source, eval_every=0, **QUIET)
    assert lit_rl.load(run).description == lit_rl.load(source).description


def test_a_batched_simulator_is_timed_as_a_batch():
    assert chosen("lit_rl.tasks:Hover-v0", minutes=10)["data.num_envs"] >= 256


def test_the_seeds_of_a_sweep_share_their_settings(warm_workers):
    keys = {"env": "tests.auto.envs:Chain", "minutes": 0.05, "model.epochs": 1}
    first, second = (x.config() for x in lit_rl.sweep("auto", "sweep", [1, 2], overrides=keys))
    assert changed_settings(first, second).keys() == {"seed_everything"}


def test_an_unknown_key_is_refused_before_any_step():
    Target.steps_taken = 0
    with pytest.raises(lit_rl.InputError, match=r"Did you mean model\.gamma"):
        chosen(Target, "--model.gama=0.5")
    assert Target.steps_taken == 0


def test_the_probe_counts_and_a_run_resumes_and_repeats_exactly():
    keys = {"env": "tests.auto.envs:Target", "total_steps": 3200, "eval_every": 0, "threads": 1}
    keys["model"] = {"compile": False, "epochs": 2}
    Target.steps_taken = 0
    whole = lit_rl.train(run_dir="whole", **keys)
    assert Target.steps_taken == 3200 == 128 + whole.metrics()[-1]["env_steps"]

    class Stop(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.should_stop |= module.env_steps > 1000

    lit_rl.train(run_dir="parts", trainer={"callbacks": [Stop()]}, **keys)
    Target.steps_taken = 0
    resumed = lit_rl.train(run_dir="parts", **keys)
    assert Target.steps_taken < 2048 + 128  # no second probe
    for other in (resumed, lit_rl.train(whole.config_file, run_dir="again")):
        assert curve(other) == curve(whole)
        assert_same_weights(weights(other), weights(whole))


def test_the_commands_take_it(capsys):
    flags = "--env", "tests.auto.envs:Chain", "--total_steps=2000"
    cli("check", *flags)
    output = capsys.readouterr()
    assert "Random policy" in output.out
    assert "A bonus for unusual observations" in output.err
    with pytest.raises(SystemExit):
        cli("fit", *flags, "--print_config")
    assert yaml.safe_load(capsys.readouterr().out)["model"]["class_path"] == "lit_rl.SAC"
