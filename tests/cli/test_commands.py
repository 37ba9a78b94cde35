import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml

import lit_rl
from lit_rl.experiments.cli.fit import build
from lit_rl.experiments.cli.main import main
from tests.helpers import ENVIRONMENT, ROOT, command, curve, fit

SMALL = ["--total_steps=128", "--data.num_envs=2", "--model.compile=false", "--eval_episodes=1"]


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert stop.value.code == 2
    *_, message = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ")
    return message


def test_fit_then_evaluate(capsys):
    trained = command("fit", "--config", ROOT / "configs/ppo_mujoco.yaml", *SMALL)
    assert trained.returncode == 0, trained.stderr
    assert os.listdir() == ["runs"]
    (folder,) = Path("runs").glob("ppo_mujoco-*")
    for name in ("config.yaml", "metrics.csv", "events.out.tfevents.*", "versions.txt"):
        assert list(folder.glob(name))
    assert sorted(os.listdir(folder / "checkpoints")) == ["best.ckpt", "last.ckpt"]
    main(["evaluate", str(folder), "--episodes=2", "--seed=3", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert list(result) == ["return_mean", "return_std", "returns", "lengths", "info", "info_sum"]
    assert result["lengths"] == [1000, 1000]
    assert result == lit_rl.evaluate(folder, 2, 3) != lit_rl.evaluate(folder, 2, 4)


def test_a_run_made_in_python_has_a_config_that_fit_takes():
    first, _ = fit(model={"objective": {"clip": 0.1}, "hidden_sizes": (8,)})
    assert curve(lit_rl.train(first.config_file, run_dir="again")) == curve(first)


def test_the_printed_config_has_each_flag_and_the_rest_of_its_group(capsys):
    flags = "--model.advantages.gae_lambda=0.5", "--model.optimizer=torch.optim.SGD"
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--config=ppo_mujoco", "--print_config", *flags, "--data.env_kwargs.x=1"])
    config = yaml.safe_load(capsys.readouterr().out)
    advantages, optimizer = map(config["model"]["init_args"].get, ("advantages", "optimizer"))
    assert (advantages["gae_lambda"], advantages["recompute"]) == (0.5, True)
    assert (optimizer["class_path"], config["data"]["env_kwargs"]) == ("torch.optim.SGD", {"x": 1})
    assert os.listdir() == []


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"], ["sweep", "--help"]])
def test_help_does_not_load_torch(arguments):
    result = command(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0
    assert "usage:" in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--total_step=5", r"total_step\b.*total_steps"),
        ("--model.gama=1", "model.gama.*model.gamma"),
        ("--model.clip=1", "model.objective.clip"),
        ("--trainer.max_steps=5", "total_steps"),
        ("--data.env=HalfChetah-v5", "HalfCheetah-v5"),
        ("--data.env=Hopper", "Hopper-v5"),
        ("--data.env=nowhere:Env-v0", "nowhere"),
        ("--data.env_kwargs.colour=red", "colour"),
        ("--data.eval_env_kwargs.colour=red", "colour"),
        ("--data.wrappers=[os.system]", "os.system"),
        ("--data.num_envs=0", "data.num_envs"),
        ("--model.gamma=1.5", "model.gamma"),
        ("--model.lr=.nan", "model.lr"),
        ("--model.lr=fast", "model.lr"),
        ("--model.objective.clip=0", "model.objective.clip"),
        ("--model.buffer_size=5", "model.buffer_size.*DQN"),
        ("--data.life_loss_terminals=maybe", "data.life_loss_terminals.*true"),
        ("--model=lit_rl.PPX", "PPX"),
        ("--total_steps=-1", "total_steps"),
        ("--trainer.accelerator=abacus", "abacus"),
        ("--data.env_kwargs.ctrl_cost_weight=abc", "ctrl_cost_weight"),
        ("--trainer.callbacks=BatchSizeFinder", "sweep"),
        ("--trainer.strategy=ddp_spawn", "trainer.strategy"),
        ("--trainer.logger=lightning.pytorch.loggers.CometLogger", "comet"),
        ("--model.hidden_sizes=32,32", r"hidden_sizes.*\[64,64\]"),
        ("--config=ppo_mujco", "ppo_mujoco"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_nothing(argument, expected, capsys):
    assert re.search(expected, refusal(capsys, "fit", "--config=ppo_mujoco", *SMALL, argument))
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("total_steps: 5\ndata: [\n", "bad.yaml, line 3"),
        ("- a list\n", "bad.yaml"),
        ("data: {env: CartPole-v1, envs: 3}", "data.envs"),
        ("model: {class_path: lit_rl.PPO, init_args: {lrr: 3}}", "model.lrr"),
        ("total_steps: 5", "data.env"),
        ("data: {env: CartPole-v1}\ntrainer:\n", "trainer"),
    ],
)
def test_a_bad_config_is_named(text, expected, capsys):
    Path("bad.yaml").write_text(text)
    assert expected in refusal(capsys, "fit", "--config", "bad.yaml")
    assert os.listdir() == ["bad.yaml"]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_a_bad_checkpoint_is_named(capsys):
    good = fit()[0].last_checkpoint.read_bytes()
    middle = len(good) // 2
    Path("cut.ckpt").write_bytes(good[:middle])
    Path("flipped.ckpt").write_bytes(good[:middle] + bytes(64) + good[middle + 64 :])
    Path("empty.ckpt").touch()
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save({"format_version": 1, "policy": Payload()}, "code.ckpt")
    os.mkdir("folder")
    for name in ["missing.ckpt", "folder", *map(str, Path().glob("*.ckpt"))]:
        assert name in refusal(capsys, "evaluate", name)
    assert not Path("executed").exists()


def test_a_policy_acts_alike_in_a_fresh_process_without_the_trainer():
    run, ppo = fit("Pendulum-v1", 512)
    observation = [0.6, 0.8, -3.0]
    script = (
        f"import sys, lit_rl; action = lit_rl.load({str(run.last_checkpoint)!r}).act({observation})"
        "; assert 'lightning' not in sys.modules; print(action.tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT)
    action = ppo.policy.act(np.float32(observation))
    assert json.loads(printed) == action.tolist()
    assert action in ppo.policy.action_space
    assert ppo.policy.act(observation, greedy=False) != action


def test_an_env_from_a_function_trains_and_must_be_passed_again():
    def make():
        return gym.make("Clock-v0")

    run = lit_rl.Trainer(100).fit(lit_rl.PPO(compile=False), lit_rl.EnvDataModule(make))
    assert lit_rl.evaluate(run, env=make)["return_mean"] == 5
    with pytest.raises(lit_rl.InputError, match="env"):
        lit_rl.evaluate(run)


@pytest.mark.parametrize("place", [0, 1, 2])
def test_print_config_shows_every_key_wherever_it_stands(place, capsys):
    flags = ["--config=ppo_default", "--model.lr=0.5"]
    flags.insert(place, "--print_config")
    with pytest.raises(SystemExit):
        main(["fit", *flags])
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["total_steps"], config["model"]["init_args"]["lr"]) == (300_000, 0.5)


def test_a_call_keeps_nothing_of_the_one_before_though_its_class_is_defined_again(monkeypatch):
    def built(default, *flags):
        class Own(lit_rl.PPO):
            def __init__(self, weight: float = default, **keys):
                super().__init__(**keys)
                self.weight = weight

        Own.__qualname__ = "Own"
        monkeypatch.setitem(globals(), "Own", Own)  # as when a notebook's cell runs again
        _, model, data = build([f"--model={__name__}.Own", "--env=CartPole-v1", *flags], {})
        assert type(model) is Own
        return model.weight, model.objective.clip, data.settings()["env_kwargs"]

    plain = built(1.0)
    assert built(1.0, "--model.objective.clip=0.7", "--data.env_kwargs.x=1") == (1, 0.7, {"x": 1})
    assert built(2.0) == (2, *plain[1:])


def test_a_refused_print_config_does_not_spoil_the_next(capsys):
    command = ["fit", "--config=sac_default", "--total_steps=777", "--print_config"]
    refusal(capsys, *command, "--nope=1")
    with pytest.raises(SystemExit):
        main(command)
    assert yaml.safe_load(capsys.readouterr().out)["total_steps"] == 777


@pytest.mark.parametrize("after", [[], ["--env=Pendulum-v1"], ["--config=auto", "--minutes=1"]])
def test_model_help_explains_an_algorithms_keys(after, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["fit", "--model.help", "lit_rl.SAC", *after])
    assert stop.value.code == 0
    assert "slow_start" in capsys.readouterr().out


@pytest.mark.parametrize("config", [[], ["--config=ppo_default"]])
def test_a_misspelt_algorithm_is_refused(config, capsys):
    assert "Sac" in refusal(capsys, "fit", *config, "--model=Sac", "--env=Pendulum-v1")
