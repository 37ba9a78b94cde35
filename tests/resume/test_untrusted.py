"""A checkpoint that is refused has run none of the modules that it names."""

import sys
from pathlib import Path

import pytest
import torch

import lit_rl
from tests.helpers import fit

SOURCE = """
open("ran", "w").close()
import gymnasium as gym
from torch import nn
from gymnasium.envs.classic_control import CartPoleEnv as Pole
from . import bases

def make(*_): return gym.make("CartPole-v1")
class Plain: pass
class Mine(Pole): pass
class Derived(bases.Base): pass
class Wrap(gym.Wrapper): pass
Alias = Mine
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return fit(steps=1, run_dir=tmp_path_factory.mktemp("run"))[0].last_checkpoint


@pytest.fixture
def naming(checkpoint, monkeypatch):
    """Gives a checkpoint with one entry replaced, beside a package that has not been imported."""
    Path("theirs").mkdir()
    Path("theirs/__init__.py").write_text("open('ran', 'w').close()")
    Path("theirs/envs.py").write_text(SOURCE)
    Path("theirs/bases.py").write_text(
        "from gymnasium.envs.classic_control.cartpole import *\nclass Base(CartPoleEnv): pass"
    )
    Path("theirs/ids.py").write_text(
        "import gymnasium\ngymnasium.register('Theirs-v0', 'theirs.envs:Mine')"
    )
    Path("theirs/by_a_dotted_import.py").write_text("import theirs.ids")
    monkeypatch.syspath_prepend(Path.cwd())
    saved = torch.load(checkpoint)

    def edited(**entries):
        for path, value in entries.items():
            *parents, last = path.split("__")
            owner = saved
            for key in parents:
                owner = owner[key]
            owner[last] = value
        torch.save(saved, "theirs.ckpt")
        return "theirs.ckpt"

    yield edited
    for name in [x for x in sys.modules if x.startswith("theirs")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "entries",
    [
        {"config__data__env": "theirs.envs:make"},
        {"config__data__env": "theirs.envs:Plain"},
        {"config__data__env": "theirs.envs:Unknown-v0"},
        {"config__data__env": "theirs.missing:Mine"},
        {"config__data__wrappers": ["theirs.envs.Wrap", "theirs.envs.make"]},
        {"config__data__env": "theirs.envs:make", "config__data__wrappers": ["theirs.envs.Wrap"]},
        {"policy__description__network__class_path": "theirs.envs.make"},
        {"policy__description__network__encoders": {"observation": "theirs.envs.make"}},
        {
            "config__data__wrappers": ["theirs.envs.Wrap"],
            "policy__description__network__class_path": "theirs.envs.Plain",
        },
    ],
    ids=str,
)
def test_evaluate_refuses_before_it_imports(naming, entries):
    with pytest.raises(lit_rl.InputError, match="trust"):
        lit_rl.evaluate(naming(**entries), 1)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "entries",
    [
        {"config__model__class_path": "theirs.envs.make"},
        {"hyper_parameters__optimizer": {"class_path": "theirs.envs.make"}},
    ],
    ids=str,
)
def test_so_does_load_from_checkpoint(naming, entries):
    with pytest.raises(lit_rl.InputError, match="trust"):
        lit_rl.PPO.load_from_checkpoint(naming(**entries))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "env",
    ["envs:Mine", "envs:Derived", "envs:Alias", "ids:Theirs-v0", "by_a_dotted_import:Theirs-v0"],
)
def test_classes_and_ids_need_no_flag(naming, env):
    path = naming(config__data__env=f"theirs.{env}", config__data__wrappers=["theirs.envs.Wrap"])
    assert lit_rl.evaluate(path, 1, max_steps=2)["lengths"] == [2]
