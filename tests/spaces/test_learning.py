"""Each kind of observation, action and mask is learnt to near its best return, which is 1."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping

import lit_rl
from tests.helpers import fit, slow
from tests.space_envs import ANSWERS, CLUES

QUICK = {"lr": 2e-3, "epochs": 4, "hidden_sizes": [32], "gamma": 0.5}
# Each of these is read or answered as another case is.
FURTHER = {"integers", "multi-binary", "channels first", "grey", "tuple", "info", "method"}


def cases(names):
    return [slow(name) if name in FURTHER else name for name in names]


def score(env, steps, **kwargs):
    # Once a task is solved, advantages are noise, on which a rate this high can wreck a policy.
    solved = EarlyStopping("return_mean", mode="max", patience=steps, stopping_threshold=0.97)
    keys = {"data": {"env_kwargs": kwargs}, "callbacks": [solved], "logger": False}
    run, _ = fit(f"tests.space_envs:{env}", steps, model=QUICK, **keys)
    return lit_rl.evaluate(run.last_checkpoint, episodes=100)["return_mean"]


@pytest.mark.parametrize("clue", cases(CLUES))
def test_observations(clue):
    steps = 4000 if clue == "graph edges" else 1500  # that answer is an XOR of node and edge
    assert score("Quiz", steps, clue=clue) > 0.95


@pytest.mark.parametrize("answer", cases(ANSWERS))
def test_actions(answer):
    assert score("Quiz", 3000, answer=answer) > 0.9


@pytest.mark.parametrize("way", cases(["key", "info", "method", "list"]))
def test_legal_actions(way):
    assert score("Legal", 2000, way=way) > 0.95
