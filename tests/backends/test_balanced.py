"""With `data.backend: auto`, known envs move to more processes, and no result changes."""

import time
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.utils.env_checker import data_equivalence

from lit_rl.envs import balanced
from lit_rl.envs.backends import Backend
from lit_rl.envs.commands import Command
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.self_contained import is_self_contained
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import MASK
from tests.helpers import slow
from tests.jobs import helper_processes


@pytest.fixture(autouse=True)
def _no_orphans():
    yield
    assert not helper_processes()


class Twins:
    """Envs that may move, beside the same envs in one process."""

    def __init__(self, env, **kwargs):
        self.moving, self.plain = (
            Backend(name).open(EnvRecipe(env, kwargs), 3, cores=2)
            for name in ("auto", "in_process")
        )
        self.width, self.rng = ActionCodec(self.plain.action_space).width, np.random.default_rng(0)
        self.latest = self.agree("reset", [1, 2, 3])

    def agree(self, method, *arguments):
        found, expected = (getattr(x, method)(*arguments) for x in (self.moving, self.plain))
        assert data_equivalence(found, expected, exact=True)
        return expected

    def step(self, count=1):
        for _ in range(count):
            odds = self.rng.random((3, self.width, 2))
            if MASK in self.latest:
                odds = (self.rng.random(self.latest[MASK].shape) + self.latest[MASK])[:, None]
            self.latest = self.agree("step", odds.argmax(-1).astype(np.float32)).observation

    def step_until(self, is_away):
        deadline = time.monotonic() + 60
        while (self.moving._away is not None) != is_away:
            assert time.monotonic() < deadline
            self.step()

    def close(self):
        self.moving.close()
        self.plain.close()


@pytest.fixture
def _eager_to_move(monkeypatch):
    monkeypatch.setattr(balanced, "_MIN_SECONDS_PER_WORKER", 1e-9)
    monkeypatch.setattr(balanced, "_SECONDS_PER_CHECK", 1e-9)
    monkeypatch.setattr(balanced, "_SECONDS_BEFORE_RETRY", 0.01)
    monkeypatch.setattr(balanced, "_SECONDS_BEFORE_HINT", 1e-9)
    monkeypatch.setattr(balanced, "_CHECKS_BEFORE_RETURN", 10**9)


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("Taxi-v4", {"max_episode_steps": 30}),
        slow("Reacher-v5", {}),
        ("lit_rl.tasks:CoverWorld-v0", {}),
        slow("lit_rl.tasks:LeafHop-v0", {"max_episode_steps": 30}),
    ],
)
@pytest.mark.usefixtures("_eager_to_move")
def test_moving_changes_nothing(env, kwargs, monkeypatch):
    with closing(Twins(env, **kwargs)) as twins:
        twins.step_until(is_away=True)
        twins.step(40)
        twins.agree("state")
        saved, latest = twins.plain.state(), twins.latest
        twins.step(5)
        twins.agree("restore", saved)
        twins.latest = latest
        twins.step_until(is_away=True)

        with monkeypatch.context() as busy:
            no_time = property(lambda _: 0.0, lambda *_: None)
            busy.setattr(balanced.WorkerEnvs, "own_seconds", no_time, raising=False)
            busy.setattr(balanced, "_CHECKS_BEFORE_RETURN", 3)
            twins.step_until(is_away=False)
        twins.step_until(is_away=True)
        twins.step(40)


@pytest.mark.usefixtures("_eager_to_move")
def test_a_command_brings_the_envs_back_for_good():
    with closing(Twins("Pendulum-v1")) as twins:
        twins.step_until(is_away=True)
        twins.agree("command", Command.setting("g", 2.0))
        twins.step(250)
        assert not helper_processes()


class Windy(PendulumEnv):
    pass


@pytest.mark.usefixtures("_eager_to_move")
def test_a_users_env_stays_and_gets_one_hint(notices):
    with closing(Twins(Windy)) as twins:
        twins.step(20)
        assert not helper_processes()
    assert notices.text.count("data.backend split") == 1


def may_move(*arguments):
    recipe = EnvRecipe(*arguments)
    return is_self_contained(recipe, recipe.make())


@pytest.mark.parametrize(
    "recipe",
    [
        ("Pendulum-v1", {}, [gym.wrappers.NormalizeObservation]),
        ("Pendulum-v1", {}, [lambda env: env]),
        ("Pendulum-v1", {"render_mode": "rgb_array"}),
        (lambda: gym.make("Pendulum-v1", disable_env_checker=True),),
        ("FrozenLake-v1", {"map_name": None}),
        ("Reacher-v5", {"xml_file": "reacher.xml"}),
        ("lit_rl.tasks:LeafHop-v0", {"real_time": True}),
        ("lit_rl.tasks:OpenSpiel-v0", {"game": "tic_tac_toe", "opponents": [len]}),
    ],
)
def test_what_a_user_adds_keeps_a_known_env_in_the_process(recipe):
    assert not may_move(*recipe)


def test_so_does_a_patch(monkeypatch):
    assert may_move("Pendulum-v1", {"g": 5.0}, [gym.wrappers.ClipAction])
    assert may_move("lit_rl.tasks:OpenSpiel-v0", {"game": "tic_tac_toe"})
    monkeypatch.setattr(PendulumEnv, "_get_obs", lambda self: np.zeros(3))
    assert not may_move("Pendulum-v1")
