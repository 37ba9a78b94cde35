import json
import time
from functools import reduce
from pathlib import Path
from unittest import mock

import pytest

import lit_rl
from lit_rl.experiments.cli.main import main

CLEAN = """\
# Größe
total_steps: 1000000
run_dir: läufe/mein lauf
model:
  class_path: lit_rl.DQN
  init_args:
    lr: 0.0003
    buffer_size: 20000
    optimizer: {decay_steps: 500000}
data:
  env: CartPole-v1
"""


def built(config, *flags, **overrides):
    """The Trainer, the model and the data that `fit` or `train` would go on to train with."""
    with mock.patch.object(lit_rl.Trainer, "fit", autospec=True) as fit:
        if overrides:
            lit_rl.train(config, **overrides)
        else:
            main(["fit", f"--config={config}", *flags])
    return fit.call_args.args


def saved(content):
    path = Path("mein ordner/größe = 1.yaml")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def settings(content, *flags, **overrides):
    trainer, model, data = built(saved(content), *flags, **overrides)
    return repr((trainer.total_steps, trainer.place.folder, model.settings(), data.settings()))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("0.0003", "3e-4").replace("1000000", "1e6").replace("20000", "2.0E+4"),
        CLEAN.replace("1000000", "1_000_000").replace("500000", "0.5e6"),
    ],
    ids=range(5),
)
def test_a_config_as_people_save_it_gives_the_same_settings(content):
    assert settings(content) == settings(CLEAN)


def test_counts_with_exponents_in_flags_and_in_python():
    other = CLEAN.replace("1000000", "5").replace("20000", "5")
    assert settings(other, "--total_steps", "1e6", "--model.buffer_size=20_000") == settings(CLEAN)
    assert settings(other, total_steps=1e6, model={"buffer_size": 2e4}) == settings(CLEAN)
    assert "'1e6'" in settings(CLEAN, "--run_dir=1e6")
    assert "'1e6'" in settings(CLEAN.replace("läufe/mein lauf", "'1e6'"))
    assert repr(lit_rl.Trainer(1e6).total_steps) == "1000000"


def test_a_flag_sets_a_key_inside_a_group_to_null_and_keeps_the_others():
    flags = ["--model.network.memory=null", "--model.optimizer.max_grad_norm", "null"]
    model = built("ppo_memory", *flags)[1]
    assert (model.network.memory, model.optimizer.max_grad_norm) == (None, None)
    assert (model.network.sequence_length, model.optimizer.final_lr_factor) == (8, 0)
    dqn = built(saved("data: {env: A}"), "--model=lit_rl.DQN", *flags[1:])[1]
    assert dqn.optimizer.max_grad_norm is None


ALIASES = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}]\n" for i in range(20)
)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (CLEAN + "total_steps: 5\n", "line 12.*total_steps.*line 2"),
        (CLEAN.replace("  env", "\tenv"), "line 11.*tab"),
        (CLEAN.replace("0.0003", "0,0003"), "line 7.*0,0003"),
        (CLEAN.replace("1000000", "1,000,000"), "line 2.*comma"),
        (CLEAN.replace("decay_steps: 500000", "eps: 0,5"), "line 9.*comma"),
        (CLEAN.replace("1000000", "1.5"), "total_steps"),
        (CLEAN.replace("20000", "020"), "line 8.*020"),
        (CLEAN + "model.lr: 0.1\n", "model.lr"),
        (CLEAN.replace("lr: ", "lr:\xa0"), "line 7.*non-breaking space"),
        (CLEAN.replace(" 1000000", ""), "total_steps"),
        (CLEAN.replace(" 0.0003", ""), "lr"),
        (CLEAN + "  clip_rewards:\n", "clip_rewards"),
        (CLEAN.encode("latin-1"), "UTF-8"),
        (CLEAN + "#" * 200_000, "100,000 bytes"),
        ("a: " + "[" * 90_000, "line 1.*32"),
        ("a: &a [*a]", "aliases.*32"),
        (ALIASES, "aliases.*100,000"),
    ],
    ids=range(17),
)
def test_an_ambiguous_or_oversized_config_is_refused_at_once(content, expected):
    started = time.process_time()
    with pytest.raises(lit_rl.InputError, match=expected):
        lit_rl.train(saved(content))
    assert time.process_time() - started < 3


def test_a_flag_for_a_nested_argument_of_a_class_keeps_those_beside_it():
    trunk = {"depth": 4, "width": 9}
    network = {"class_path": "tests.networks_of_users.Pair", "init_args": {"trunk": trunk}}
    model = {"class_path": "lit_rl.PPO", "init_args": {"network": network}}
    content = json.dumps({"data": {"env": "Pendulum-v1"}, "model": model})
    assert repr(trunk | {"depth": 8}) in settings(
        content, "--model.network.init_args.trunk.depth=8"
    )


BASE = """
model:
  class_path: lit_rl.PPO
  init_args:
    network: {encoders: {a: {class_path: mlp, init_args: {sizes: [3]}}}, layouts: {a: set, b: set}}
    optimizer: {lr_scheduler: {class_path: torch.optim.lr_scheduler.StepLR, interval: step}}
data: {env: CartPole-v1, env_kwargs: {x: 1, y: {p: 1, q: 2}}, agents: {frozen: {a: random}}}
"""


def flat(section, prefix=""):
    if not isinstance(section, dict):
        return {prefix.removesuffix("."): section}
    return {k: v for name, x in section.items() for k, v in flat(x, f"{prefix}{name}.").items()}


def settings_with(*flags, **overrides):
    _, model, data = built(saved(BASE), *flags, **overrides)
    return flat({"model": model.settings()["init_args"], "data": data.settings()})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.env_kwargs.x", "a: b"),
        ("data.env_kwargs.x", "0700"),
        ("data.env_kwargs.y.p", 5),
        ("data.agents.frozen.b", "random"),
        ("model.network.layouts.a", "vector"),
        ("model.network.encoders.a.init_args.sizes", [4]),
        ("model.optimizer.lr_scheduler.interval", "epoch"),
    ],
)
def test_one_entry_of_a_dict_changes_no_other(key, value):
    config = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
    Path("later.yaml").write_text(json.dumps(config))
    expected = settings_with() | {key: value}
    assert settings_with(f"--{key}={value}") == expected
    assert settings_with("--config=later.yaml") == settings_with(**config) == expected


def test_an_empty_dict_or_another_envs_arguments_replace_it():
    def arguments(settings):
        return {key: x for key, x in settings.items() if key.startswith("data.env_kwargs")}

    assert not arguments(settings_with("--data.env_kwargs={}"))
    other = settings_with(data={"env": "Pendulum-v1", "env_kwargs": {"g": 1}})
    assert arguments(other) == {"data.env_kwargs.g": 1}


def test_the_arguments_of_another_class_replace_those_of_the_first():
    sgd = "--model.optimizer={init_args: {momentum: 0.5}, class_path: torch.optim.SGD}"
    adam = "--model.optimizer={init_args: {amsgrad: true}, class_path: torch.optim.AdamW}"
    assert built("ppo_default", sgd, adam)[1].optimizer.init_args == {"amsgrad": True}


@pytest.mark.parametrize("name", ["trial: 3/run", "007", "[a]", "1e3", "no"])
def test_a_run_folders_name_stays_text(name):
    by_flag, by_key = built("ppo_default", f"--run_dir={name}"), built("ppo_default", run_dir=name)
    assert [Path(x[0].place.folder).resolve() for x in (by_flag, by_key)] == [
        Path(name).resolve()
    ] * 2
