from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import Callback

import lit_rl
from lit_rl.tasks.bit_flip import BitFlip
from lit_rl.tasks.goals import TerminateAtGoal
from tests.device import target
from tests.device.target import on_the_device
from tests.helpers import Batches, assert_same_run, fit, slow
from tests.jobs import interrupted, write_config

HINDSIGHT = {"replay": {"hindsight": True}}
GOALS = "achieved_goal", "desired_goal"
FEW_BITS = "tests.replay.test_hindsight:FewBits"


class FewBits(BitFlip):
    def __init__(self):
        super().__init__(6)


class Walk(gym.Env):
    """Steps at random among numbered places. Each observation has a number of its own."""

    episodes = []  # noqa: RUF012
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        achieved_goal=spaces.Discrete(50, start=1),
        desired_goal=spaces.Discrete(50, start=1),
        number=spaces.Box(0, np.inf, (2,)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index, self.goal = len(self.episodes), self.np_random.integers(1, 51)
        self.episodes.append([])
        return self.observe(), {}

    def observe(self):
        path = self.episodes[self.index]
        path.append((self.np_random.integers(1, 51), bool(path) and self.np_random.random() < 0.05))
        number = np.float32([self.index, len(path) - 1])
        return {"achieved_goal": path[-1][0], "desired_goal": self.goal, "number": number}

    def step(self, action):
        seen, path = self.observe(), self.episodes[self.index]
        pair = path[-1][0], self.goal, {}
        terminated = path[-1][1] or self.compute_terminated(*pair)
        return seen, self.compute_reward(*pair), terminated, len(path) > 9, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return achieved_goal - 2 * desired_goal

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal % 7 == desired_goal % 7)


@pytest.mark.parametrize(("n_step", "size"), [(1, 2000), (3, 2000), (4, 150)])
def test_relabelled_samples_equal_brute_force(n_step, size):
    Walk.episodes.clear()
    replay = {"hindsight": True, "hindsight_share": 1.0, "n_step": n_step}
    model = {"gamma": 0.5, "replay": replay, "learning_starts": 400, "buffer_size": size}
    _, dqn = fit(Walk, 400, algorithm=lit_rl.DQN, model=model, seed_everything=n_step)
    drawn, _ = dqn.replay_buffer.sample(3000)
    before, after, chances = drawn["observation"], drawn["next_observation"], Counter()
    assert (before["observation/desired_goal"] == after["observation/desired_goal"]).all()
    for row, (index, time) in enumerate(before["observation/number"].astype(int)):
        goal, future = before["observation/desired_goal"][row] + 1, Walk.episodes[index][time + 1 :]
        places = [place for place, _ in future]
        assert goal in places
        chances["is next"] += goal == places[0]
        chances["expected"] += places.count(places[0]) / len(places)
        reward, discount, steps = 0, 1, 0
        while steps < min(n_step, len(future)) and discount:
            (place, has_fallen), steps = future[steps], steps + 1
            reward += discount * (place - 2 * goal)
            discount *= 0.5 * (not has_fallen and place % 7 != goal % 7)
        assert drawn["reward"][row] == pytest.approx(reward)
        assert after["observation/number"][row].tolist() == [index, time + steps]
        if time + steps < len(Walk.episodes[index]) - 1 or discount == 0:
            assert drawn["discount"][row] == pytest.approx(discount)
    assert chances["is next"] == pytest.approx(chances["expected"], rel=0.08)


def test_a_fifth_keep_their_own_goal():
    model = HINDSIGHT | {"learning_starts": 400}
    _, dqn = fit(lambda: BitFlip(30), 400, algorithm=lit_rl.DQN, model=model)
    seen = dqn.replay_buffer.sample(2000)[0]["observation"]
    goals = dqn.replay_buffer.latest(2000, 2000)[1]["observation"]["observation/desired_goal"]
    real = set(map(bytes, goals))
    share = np.mean([bytes(goal) in real for goal in seen["observation/desired_goal"]])
    assert share == pytest.approx(0.2, abs=0.04)


def test_dqn_learns_to_flip_bits():
    model = HINDSIGHT | {"lr": 5e-3, "gamma": 0.8, "hidden_sizes": [64], "batch_size": 64}
    model |= {"target": {"every_updates": 25}, "updates_per_step": 0.25, "buffer_size": 5000}
    run, _ = fit(FEW_BITS, 4000, algorithm=lit_rl.DQN, model=model)
    assert lit_rl.evaluate(run.last_checkpoint, 50)["info"]["success"] > 0.8


def test_it_resumes_exactly_with_demonstrations(notices):
    lit_rl.record("random", "bits-v0", 3, env=FewBits)
    replay = {"hindsight": True, "n_step": 2, "prioritized": True}
    keys = {"algorithm": "DQN", "env": FEW_BITS, "model": {"replay": replay}}
    keys["data"] = {"demonstrations": "bits-v0"}
    reference, config = lit_rl.train(write_config("unbroken", **keys)), write_config(**keys)
    interrupted(config, 1088)
    assert_same_run(lit_rl.train(config), reference)
    assert "not exact" not in notices.text


class Line(gym.Env):
    """Its goal hardly varies, and is far from most places. It ends there without a rule."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(dict.fromkeys(GOALS, spaces.Box(-99, 99, (1,))))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.places = np.float32([[0], [3 + self.np_random.random() / 100]])
        return dict(zip(GOALS, self.places.copy(), strict=True)), {}

    def step(self, action):
        self.places[0] += 2 * action - 1
        reward = self.compute_reward(*self.places, {})
        seen = dict(zip(GOALS, self.places.copy(), strict=True))
        return seen, reward, reward == 0, self.places[0, 0] < -4, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(abs(achieved_goal - desired_goal)[0] > info.get("radius", 0.5))


def test_relabelled_goals_are_not_clipped_and_end_episodes_as_real_ones_do(notices):
    _, dqn = fit(Line, 400, algorithm=lit_rl.DQN, model=HINDSIGHT | {"learning_starts": 400})
    drawn, _ = dqn.replay_buffer.sample(500)
    assert dqn._prepared(drawn).observation["observation/desired_goal"].abs().max() < 4
    assert ((drawn["discount"] == 0) == (drawn["reward"] == 0)).all()
    assert notices.text.count("relabelled ones now do too") == 1


def test_a_resume_without_the_buffer_remembers_that_goals_end_episodes(notices):
    model = {"replay": {"hindsight": True, "save": False}}
    for steps in (512, 1024):
        fit(Line, steps, algorithm=lit_rl.DQN, model=model, run_dir="run")
    assert notices.text.count("terminated at its goal") == 1


def test_the_copy_that_computes_rewards_has_an_index_of_its_own():
    indices = []

    def make(env_index):
        indices.append(env_index)
        return FewBits()

    fit(make, 32, algorithm=lit_rl.DQN, model=HINDSIGHT, eval_every=32, eval_episodes=4)
    assert sorted(indices) == list(range(9))


def test_relabelled_rewards_follow_a_setting_of_the_env():
    class Priced(Walk):
        price = 1

        def compute_reward(self, achieved_goal, desired_goal, info):
            return self.price * super().compute_reward(achieved_goal, desired_goal, info)

    class RaisePrice(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.datamodule.set_env_attr("price", 2)
            self.reward = trainer.datamodule.env_method("compute_reward")(5, 1, {})

    fit(Priced, 48, algorithm=lit_rl.DQN, model=HINDSIGHT, callbacks=[spy := RaisePrice()])
    assert spy.reward == 2 * (5 - 2 * 1)


def test_a_wrapper_ends_episodes_at_the_goal():
    class Endless(Line):
        def step(self, action):
            observation, reward, _, *rest = super().step(action)
            return observation, reward, False, *rest

    env = TerminateAtGoal(Endless())
    env.reset(seed=0)
    assert [env.step(1)[2] for _ in range(3)] == [False, False, True]
    assert not env.compute_terminated(np.ones(1), np.zeros(1), {})


class Track(gym.Env):
    """Moves along a line for eight steps, and pays -1 away from its goal."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(dict.fromkeys(GOALS, spaces.Box(-20, 20, (1,))))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.integers(4, size=(2, 1)).astype(np.float32)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return dict(zip(GOALS, (self.place, self.goal), strict=True))

    def step(self, action):
        self.place, self.time = self.place + action - 1, self.time + 1
        info = self.details(action)
        return self.observe(), self.pay(info), False, self.time == 8, info

    def details(self, action):
        return {}

    def pay(self, info):
        return self.compute_reward(self.place, self.goal, info)

    def base(self, achieved_goal, desired_goal):
        return -1.0 * (abs(achieved_goal - desired_goal)[..., 0] > 0.5)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.base(achieved_goal, desired_goal)


class Costly(Track):
    """A crash replaces the reward, so the goal's share can't be taken out and put back."""

    def details(self, action):
        crash = {"crash": True} if self.place[0] == 2 else {}
        return crash | {"motor": {"push": np.float32([action, 1])}, "frame": np.zeros((64, 64))}

    def compute_reward(self, achieved_goal, desired_goal, info):
        cost = (info["motor"]["push"] ** 2).sum() / 8
        return -10.0 if "crash" in info else self.base(achieved_goal, desired_goal) - cost


class CostlyInBatches(Costly):
    def pay(self, info):
        return self.compute_reward(self.place[None], self.goal[None], [info])[0]

    def compute_reward(self, achieved_goal, desired_goal, info):
        rows = zip(achieved_goal, desired_goal, info, strict=True)
        return np.array([Costly.compute_reward(self, *row) for row in rows])


def drawn_from(env, algorithm=lit_rl.DQN, **keys):
    """Samples of random play, with the goals that each achieved and had."""
    model = HINDSIGHT | {"learning_starts": 400}
    _, learner = fit(env, 400, algorithm=algorithm, model=model, **keys)
    drawn, _ = learner.replay_buffer.sample(1000)
    achieved = drawn["next_observation"]["observation/achieved_goal"]
    return drawn, achieved, drawn["observation"]["observation/desired_goal"]


@pytest.mark.parametrize(
    ("env", "data"),
    [(Costly, {}), (CostlyInBatches, {}), slow(Costly, {"backend": "split", "num_workers": 1})],
)
def test_a_relabelled_reward_is_computed_with_the_steps_own_info(env, data):
    drawn, achieved, desired = drawn_from(env, data=data)
    expected = -1.0 * (achieved != desired) - (drawn["action"] ** 2 + 1) / 8
    assert 0 < (achieved == 2).mean() < 0.5
    assert drawn["reward"] == pytest.approx(np.where(achieved == 2, -10, expected)[:, 0])


def test_a_resume_keeps_the_infos():
    keys = {"algorithm": "DQN", "env": f"{__name__}:Costly"}
    keys["model"] = {"replay": {"hindsight": True, "n_step": 2}, "buffer_size": 600}
    reference, config = lit_rl.train(write_config("unbroken", **keys)), write_config(**keys)
    interrupted(config, 1088)
    assert_same_run(lit_rl.train(config), reference)


def test_a_function_that_takes_a_batch_but_indexes_it_as_one_goal():
    class Indexing(Track):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return self.base(achieved_goal, desired_goal[0])

    drawn, achieved, desired = drawn_from(Indexing)
    assert np.array_equal(drawn["reward"], -1.0 * (achieved != desired)[:, 0])


def test_a_maze_whose_goal_moves_when_it_is_reached():
    maze = {"maze_map": [[1] * 4, [1, 0, 0, 1], [1] * 4], "reset_target": True}
    model = HINDSIGHT | {"learning_starts": 2000, "rollout_steps": 100, "buffer_size": 4000}
    keys = {"model": model, "data": {"env_kwargs": maze}, "callbacks": [spy := Batches()]}
    fit("gymnasium_robotics:PointMaze_UMaze-v3", 2000, algorithm=lit_rl.SAC, **keys)
    goal = "observation/desired_goal"
    assert any((x[goal] != x["next", goal]).any() for x in spy.seen)


def test_rounding_at_the_threshold_is_no_disagreement():
    class Precise(Track):
        def pay(self, info):
            return self.base(self.place.astype(float) + 1e-9, self.goal)

        def base(self, achieved_goal, desired_goal):
            return -1.0 * (abs(achieved_goal - desired_goal)[..., 0] > 1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.goal += 1
            return self.observe(), {}

    drawn, achieved, desired = drawn_from(Precise)
    assert drawn["reward"][(achieved - desired)[:, 0] == 1].max() == 0


def test_one_fall_at_the_goal_does_not_make_goals_end_episodes():
    class Falling(Track):
        falls = 1

        def step(self, action):
            observation, reward, _, *rest = super().step(action)
            falls, self.falls = self.falls and reward == 0, self.falls and reward != 0
            return observation, reward, bool(falls), *rest

    assert drawn_from(Falling)[0]["discount"].mean() > 0.9


class Tracks:
    """`Track` as a simulator whose methods take only tensors."""

    single_observation_space, single_action_space = Track.observation_space, Track.action_space

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device

    def reset(self, seed=None):
        self.place, self.time = torch.zeros(self.num_envs, 1, device=self.device), 0
        return {"achieved_goal": self.place, "desired_goal": self.place + 2}, {}

    def step(self, action):
        self.place, self.time = self.place + action[:, None] - 1, self.time + 1
        final = {"achieved_goal": self.place, "desired_goal": self.place * 0 + 2}
        reward = self.compute_reward(*final.values(), {})
        cut = torch.full_like(action, self.time) == 8
        seen = self.reset()[0] if self.time == 8 else final
        return seen, reward, cut & False, cut, {"final_obs": final}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -((achieved_goal - desired_goal).abs()[:, 0] > 0.5).float()

    def close(self):
        pass


@on_the_device
def test_a_simulator_on_a_device():
    model = HINDSIGHT | {"learning_starts": 96}
    _, dqn = fit(Tracks, 128, algorithm=lit_rl.DQN, model=model, **target.trainer_keys())
    drawn, _ = dqn.replay_buffer.sample(200)
    achieved, desired = (drawn["next_observation"][f"observation/{x}"] for x in GOALS)
    assert np.array_equal(drawn["reward"], -1.0 * (achieved != desired)[:, 0])
    assert (desired != 2).mean() > 0.5


def test_the_shipped_config_learns_and_scores_the_envs_own_task():
    class Passing(Track):
        """It goes through its goal and can't stop there."""

        action_space = spaces.Box(-1, 1, (1,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.place = self.goal - 2
            return self.observe(), {}

        def step(self, action):
            return super().step(2)

        def details(self, action):
            return {"is_success": self.place[0] == self.goal[0]}

    keys = {"total_steps": 128, "threads": 1, "model": {"compile": False}}
    row = lit_rl.train("sac_goals", data={"env": Passing}, **keys).metrics()[-1]
    assert (row["info/is_success"], row["eval_info/is_success"], row["length_mean"]) == (0, 0, 8)


class NeverEnds(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal[0] == 1)


class NeedsInfo(Track):
    def pay(self, info):
        return self.base(self.place, self.goal)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["cost"]


class ReadsSuccess(Track):
    def details(self, action):
        return {"is_success": self.base(self.place, self.goal) == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["is_success"] - 1


class IgnoresTheGoals(Track):
    def details(self, action):
        return {"pay": self.base(self.place, self.goal)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["pay"]


class LatePenalty(Track):
    steps = 0

    def pay(self, info):
        self.steps += 1
        return super().pay(info) - 10 * (self.steps == 1400)


class Tiny(Track):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1e-6 * self.base(achieved_goal, desired_goal)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", "achieved_goal and desired_goal"),
        (NeverEnds, "true for a step that did not terminate"),
        (NeedsInfo, "raised KeyError: 'cost'"),
        (ReadsSuccess, "raised KeyError: 'is_success'.*compute those from the two goals"),
        (IgnoresTheGoals, "to depend on the two goals"),
        (LatePenalty, "whole reward, but it gave .* pass what it needs in info"),
        (lambda: gym.wrappers.TransformReward(Tiny(), lambda x: 2 * x), "where the step gave"),
        (lambda: gym.wrappers.TransformReward(BitFlip(), lambda x: x + 5), "where the step gave"),
    ],
)
def test_an_env_whose_rewards_it_cannot_work_out_is_refused(env, message):
    model = HINDSIGHT | {"learning_starts": 6000, "rollout_steps": 50}
    with pytest.raises(lit_rl.InputError, match=message):
        fit(env, 6000, algorithm=lit_rl.DQN, model=model)
