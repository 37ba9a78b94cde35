import inspect
import re

import pytest
import stable_baselines3 as sb3

import lit_rl
from lit_rl.experiments.keys import keys_of, known_keys
from lit_rl.utils.sb3_names import sb3_hint
from tests.cli.test_commands import refusal

INTERNAL = (
    "rollout_buffer_class",
    "rollout_buffer_kwargs",
    "stats_window_size",
    "_init_setup_model",
)


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_each_of_its_arguments_is_ours_too_or_leads_to_a_key_that_exists(name):
    ours = getattr(lit_rl, name)
    for argument in inspect.signature(getattr(sb3, name)).parameters:
        if argument not in (*keys_of(ours), *INTERNAL):
            hint = sb3_hint(f"model.{argument}", ours.is_off_policy)
            assert hint, argument
            for key in re.findall(r"(?:model|data)(?:\.\w+)+", hint):
                keys = keys_of(ours, "model.") if argument != "action_noise" else [key]
                known = [*keys, *(x for x in known_keys() if x.startswith("data."))]
                assert any(x.startswith(key) for x in known), (argument, key)


@pytest.mark.parametrize(
    ("config", "flag", "expected"),
    [
        ("dqn_default", "--model.learning_rate=1", "model.lr"),
        ("ppo_default", "--learning-rate=1", "model.lr"),
        ("ppo_default", "--model.batch_size=1", "model.minibatch_size"),
        ("ppo_default", "--model.n_steps=1", "model.rollout_steps"),
        ("sac_mujoco", "--model.n_steps=1", "model.replay.n_step"),
        ("sac_mujoco", "--model.ent_coef=auto", "model.network.temperature_init"),
        ("ppo_default", "--model.policy_kwargs.net_arch=[8]", "model.hidden_sizes"),
        ("ppo_default", "--total_timesteps=1", "total_steps"),
        ("ppo_default", "--data.n_envs=1", "data.num_envs"),
    ],
)
def test_a_flag_gets_its_hint(config, flag, expected, capsys):
    assert expected in refusal(capsys, "fit", f"--config={config}", flag)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: lit_rl.DQN(learning_rate=1), r"\blr\b"),
        (lambda: lit_rl.PPO("MlpPolicy", "CartPole-v1"), "policy.*spaces"),
        (lambda: lit_rl.EnvDataModule("CartPole-v1", n_envs=2), "num_envs"),
        (lambda: lit_rl.EnvDataModule(env_id="CartPole-v1"), r"env_id.*\benv\b"),
        (lambda: lit_rl.Trainer(total_timesteps=1), "total_steps"),
        (lambda: lit_rl.train("ppo_default", model={"n_epochs": 1}), "model.epochs"),
        (lambda: lit_rl.train("ppo_default", seed=1), "seed_everything"),
    ],
)
def test_so_does_an_argument(call, expected):
    with pytest.raises((TypeError, lit_rl.InputError), match=expected):
        call()
