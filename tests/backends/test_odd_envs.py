import os
import re
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import lit_rl
from lit_rl.experiments.cli.main import main
from lit_rl.policy.checkpoint import read_checkpoint
from tests.envs import Clock
from tests.helpers import Batches
from tests.quick_runs import quick_fit, warnings_in
from tests.space_envs import AnySpaces, Legal

BOX, TWO = spaces.Box(0, 1, (2,)), spaces.Discrete(2)


def test_blackjacks_tuple_and_taxis_mask():
    assert lit_rl.load(quick_fit("Blackjack-v1")[0]).act((14, 10, 0)) in (0, 1)
    quick_fit("Taxi-v4", callbacks=[spy := Batches()])
    batch = spy.seen[0]
    assert not batch["action_mask"].all()
    assert batch["action_mask"].gather(2, batch["action"].long()).all()


@pytest.mark.parametrize(
    ("space", "key"),
    [
        (spaces.Dict(image=BOX, mission=spaces.Text(9)), "mission"),
        (spaces.Tuple([spaces.Dict(x=BOX), spaces.OneOf([BOX, TWO])]), "1"),
        (spaces.Dict(a=spaces.Dict(b=BOX, c=spaces.Sequence(spaces.Sequence(TWO)))), "a/c"),
    ],
)
def test_a_part_that_cannot_be_used_is_refused_by_key_and_can_be_left_out(space, key):
    with pytest.raises(lit_rl.InputError, match=rf"observation/{key}.*data.ignore_keys: \[{key}\]"):
        quick_fit(lambda: AnySpaces(space, TWO))
    assert os.listdir() == []
    run, _ = quick_fit(lambda: AnySpaces(space, TWO), data={"ignore_keys": [key]}, eval_every=32)
    assert lit_rl.load(run).act(space.sample()) in TWO


@pytest.mark.parametrize("backend", ["in_process", "workers"])
def test_an_env_that_reuses_its_array(backend):
    class Reusing(gym.ObservationWrapper):
        def observation(self, observation):
            array = self.__dict__.setdefault("array", observation)
            array[:] = observation
            return array

    data = {"wrappers": [Reusing], "backend": backend, "num_envs": 1}
    quick_fit("Clock-v0", 8, data=data, callbacks=[spy := Batches()])
    assert spy.seen[0]["observation"][0, :7, 0].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert spy.seen[0]["next", "observation"][0, :7, 0].tolist() == [1, 2, 3, 4, 5, 1, 2]


def faulty(fault):
    """Envs of which the third goes wrong at its 10th step."""
    made = []

    class Faulty(gym.Wrapper):
        steps = 0

        def step(self, action):
            observation, reward, *rest = super().step(action)
            self.steps += 1
            if self is made[2] and self.steps == 10:
                observation, reward = fault(observation, reward)
            return observation, reward, *rest

    def make():
        env = Legal("key", length=1000)
        env.observation_space["position"] = BOX
        shown = gym.wrappers.TransformObservation(env, lambda x: x | {"position": [0, 0]}, None)
        made.append(Faulty(shown))
        return made[-1]

    return make


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda o, r: (o | {"action_mask": np.zeros(12)}, r), "action_mask"),
        (lambda o, r: (o | {"action_mask": np.ones(5)}, r), "action_mask.* 5 "),
        (lambda o, r: (o | {"position": [0, np.nan]}, r), "observation/position.*NaN"),
        (lambda o, r: (o | {"position": [0, 0, 0]}, r), r"observation/position.*\(3,\)"),
        (lambda o, r: (o | {"state": 2}, r), r"observation/state.* 2\b"),
        (lambda o, r: ({"state": 0}, r), "observation/position"),
        (lambda o, r: (o | {"state": 0.7}, r), "observation/state.*dtype"),
        (lambda o, r: (o | {"action_mask": np.full(12, -np.inf)}, r), "action_mask.*-inf"),
        (lambda o, r: (o, np.inf), "reward.*infinite"),
        (lambda o, r: (o, [1.0, 2.0]), r"reward.*\[1.0, 2.0\]"),
    ],
)
def test_a_fault_is_named_with_its_key_env_and_step(fault, message):
    with pytest.raises(lit_rl.InputError, match=f"Env 2, step 10.*{message}"):
        quick_fit(faulty(fault), run_dir="run", checkpoint_every=1)
    assert read_checkpoint(lit_rl.Run("run").last_checkpoint)["env_steps"] == 32


def test_an_envs_own_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        quick_fit(faulty(lambda *_: 1 / 0))


def test_an_env_of_which_only_one_copy_may_be_open():
    class Robot(Clock):
        opened = resets = 0

        def __init__(self):
            assert Robot.opened == 0
            Robot.opened += 1
            super().__init__()

        def reset(self, **options):
            Robot.resets += 1
            return super().reset(**options)

        def close(self):
            Robot.opened -= 1

    for steps in (8, 16):
        run, _ = quick_fit(
            Robot, steps, data={"num_envs": 1, "restore_episodes": False}, run_dir="run"
        )
    assert (run.metrics()[-1]["env_steps"], Robot.opened, Robot.resets) == (16, 0, 2)


def test_a_mask_that_would_go_unread_is_pointed_out(notices):
    class Lenient(Legal):
        def step(self, action):
            return super().step(self.mask.argmax() + 1)

    quick_fit(lambda: gym.wrappers.FlattenObservation(Lenient("key")))
    assert sum("action_mask" in x for x in warnings_in(notices)) == 1
    with pytest.raises(lit_rl.InputError, match=r"ignore_keys.*action_mask"):
        quick_fit(lambda: Legal("key"), data={"ignore_keys": ["action_mask"]})


class OldStep(Clock):
    def step(self, action):
        return super().step(action)[:4]


class OldReset(Clock):
    def reset(self):
        return np.float32([0])


@pytest.mark.parametrize("command", ["check", "fit"])
@pytest.mark.parametrize(("env", "message"), [("OldStep", "step "), ("OldReset", "reset ")])
def test_the_old_gym_interface_is_named(command, env, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(
            [
                command,
                "--config=ppo_default",
                "--model.compile=false",
                f"--data.env={__name__}:{env}",
            ]
        )
    assert re.search(f"{message}.*shimmy", capsys.readouterr().err)


def test_a_success_flag_is_logged():
    assert quick_fit("Clock-v0")[0].metrics()[-1]["info/success"] == 1


@pytest.mark.parametrize(
    ("observation_space", "action_space", "model", "message"),
    [
        (spaces.Discrete(10**12), TWO, {}, "observation.*size"),
        (BOX, spaces.Discrete(10**9), {}, "action space.*size"),
        (BOX, spaces.Text(3), {}, "action.*Text"),
        (BOX, TWO, {"rollout_steps": 10**12}, "would take about"),
        (spaces.Box(0, 1, (4 * 10**6,)), TWO, {"hidden_sizes": [16_000]}, "would take about"),
    ],
)
def test_what_is_too_large_is_refused_at_once(observation_space, action_space, model, message):
    started = time.process_time()
    with pytest.raises(lit_rl.InputError, match=message):
        quick_fit(lambda: AnySpaces(observation_space, action_space), model=model)
    assert time.process_time() - started < 3
    assert os.listdir() == []


def make_clock():
    return gym.make("Clock-v0")


def test_a_checkpoint_cannot_have_a_function_called_unasked():
    name = "tests.backends.test_odd_envs:make_clock"
    run, _ = quick_fit(name)
    with pytest.raises(lit_rl.InputError, match=f"--env {name}"):
        lit_rl.evaluate(run)
    assert lit_rl.evaluate(run, env=name)["return_mean"] == 5


def test_wrappers_from_a_config_are_applied_and_recorded():
    wrapper = {"class_path": "gymnasium.wrappers.TimeLimit", "init_args": {"max_episode_steps": 3}}
    data = {"env": "Clock-v0", "wrappers": [wrapper]}
    run = lit_rl.train(
        "ppo_default", total_steps=1, model={"compile": False, "rollout_steps": 8}, data=data
    )
    assert run.metrics()[-1]["return_mean"] == lit_rl.evaluate(run)["return_mean"] == 3


def test_check_reports_and_writes_nothing(capsys):
    main(["check", "--config=ppo_default", "--data.env=tests.space_envs:Everything"])
    report = capsys.readouterr().out
    for line in (
        "Observation space: Dict",
        "set: set, giving 129",
        "Memory: about",
        "from legal_actions",
    ):
        assert line in report
    assert 0.5 < float(report.split("Random policy: return ")[1].split()[0]) < 0.9
    assert "Warning" not in report
    assert os.listdir() == []


def test_check_warns_of_an_observation_outside_its_space(capsys):
    keys = ["--data.env=Clock-v0", "--data.wrappers=[tests.envs.GlobalNoise]"]
    main(["check", "--config=ppo_default", *keys])
    report = capsys.readouterr().out
    assert "Random policy: return 5 ± 0" in report
    assert "Warning: observation was not always a member of its space" in report


def test_a_constant_feature_and_one_with_a_huge_mean():
    data = {"env_kwargs": {"clue": "offset"}}
    policy = quick_fit("tests.space_envs:Quiz", 1024, data=data | {"num_envs": 64})[1].policy
    raw = torch.tensor([[1e9, 7], [1e9 + 0.01, 7]], dtype=torch.float64)
    seen = policy.prepare({"observation": raw})["observation"]
    torch.testing.assert_close(seen, torch.tensor([[-1.0, 0], [1, 0]]), atol=0.1, rtol=0)


def test_an_env_of_the_old_gym_package_is_told_of_shimmy():
    old = type("Env", (), {"__module__": "gym.core"})
    with pytest.raises(lit_rl.InputError, match="shimmy"):
        quick_fit(type("Mine", (old,), {}))


def test_a_time_out_keeps_the_mask_that_a_method_gives():
    def make():
        return gym.wrappers.TimeLimit(Legal("method"), 2)

    quick_fit(make, 32, callbacks=[spy := Batches()])
    following = spy.seen[0]["next"]
    at_time_outs = following["action_mask"][following["truncated"][..., 0]]
    assert len(at_time_outs) == 16
    assert at_time_outs.sum(1).max() <= 4
