"""The units of rewards and observations do not matter, and Q-values estimate the mean."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box, Discrete

import lit_rl
from lit_rl.data.replay.reward_sizes import RewardSizes
from lit_rl.networks.normalizer import Normalizer
from tests.helpers import ROOT, SMALL, assert_same_weights, fit, slow
from tests.jobs import run_job

# Powers of two scale without rounding.
TINY, HUGE = 2.0**-40, 2.0**30
OFTEN = {"target": {"every_updates": 5}}


class Choose(gym.Env):
    """Ten steps, each paying up to `unit` for the sign of the first number. Chance scores 5.

    `first` is the unit of each env's first 100 steps, as a multiple of the later one.
    """

    action_space = Discrete(2)

    def __init__(self, unit=1.0, first=1.0, wild_at=0, sizes=1.0, offset=0.0):
        self.unit, self.first, self.wild_at, self.steps = unit, first, wild_at, 0
        self.sizes, self.offset = np.array(sizes), offset
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.5, 0.5, 2)
        return self.sizes * self.x + self.offset, {}

    def pay(self, action):
        return float(action == (self.x[0] > 0))

    def step(self, action):
        self.steps += 1
        reward = self.unit * self.pay(action) * (self.first if self.steps <= 100 else 1)
        reward = -1e9 if self.steps == self.wild_at else reward
        return self.reset()[0], reward, self.steps % 10 == 0, False, {}


class Steer(Choose):
    """Chance scores 4, and doing nothing 5."""

    action_space = Box(-1, 1, (1,))

    def pay(self, action):
        return 1 - abs(float(action[0]) - 2 * self.x[0])


def env_for(algorithm):
    return Choose if algorithm is lit_rl.DQN else Steer


def shipped(name):
    model = yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())["model"]
    return getattr(lit_rl, model["class_path"].removeprefix("lit_rl.")), model["init_args"]


def unitless(model):
    state = model.state_dict().items()
    return {k: x for k, x in state if torch.is_tensor(x) and not k.endswith("reward_unit")}


def score(run, env, **env_kwargs):
    return lit_rl.evaluate(run.last_checkpoint, env=env, env_kwargs=env_kwargs)["return_mean"]


@pytest.mark.parametrize("first", [1.0, 0.0, 2.0**-10], ids=["steady", "sparse", "growing"])
@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        (lit_rl.DQN, {}),
        (lit_rl.DQN, {"network": {"quantiles": 4}, "replay": {"prioritized": True, "n_step": 3}}),
        (lit_rl.DQN, {"network": "tests.algorithms.test_quantiles.Own"}),
        (lit_rl.SAC, {}),
        (lit_rl.TD7, {}),
    ],
)
def test_the_unit_of_the_rewards_changes_no_weight_and_is_that_of_the_logs(algorithm, model, first):
    def trained(unit):
        data = {"num_envs": 1, "env_kwargs": {"unit": unit, "first": first}}
        keys = OFTEN | model | {"updates_per_step": 0.25, "learning_starts": 104 if first else 64}
        keys |= {"rollout_steps": 8, "hidden_sizes": [8]}
        run, module = fit(env_for(algorithm), 160, algorithm=algorithm, model=keys, data=data)
        return run.metrics()[-1], unitless(module)

    (row, weights), (other_row, others) = trained(TINY), trained(HUGE)
    assert_same_weights(others, weights)
    for name in {"q_mean", "td_error", "temperature"} & row.keys() if first else ():
        assert other_row[name] / HUGE == pytest.approx(row[name] / TINY, rel=1e-5)


@pytest.mark.parametrize("name", ["dqn_default", "sac_mujoco", "td7_mujoco", "ppo_mujoco"])
def test_no_unit_changes_a_weight_in_a_shipped_config(name):
    algorithm, model = shipped(name)
    small = SMALL["off-policy" if algorithm.is_off_policy else "PPO"] | {"hidden_sizes": [8]}
    small |= {"updates_per_step": 0.25} if algorithm.is_off_policy else {}
    sizes = [TINY, HUGE] if algorithm.is_off_policy else 1.0  # PPO acts before it has statistics

    def trained(**env_kwargs):
        keys = {"algorithm": algorithm, "model": model | small, "data": {"env_kwargs": env_kwargs}}
        return unitless(fit(env_for(algorithm), 96, **keys)[1])

    assert_same_weights(trained(unit=TINY, sizes=sizes), trained())


@pytest.mark.parametrize(("sizes", "offset"), [([1e-10, 1e10], 0.0), (1e-3, 1e6)])
@pytest.mark.parametrize("name", ["ppo_mujoco", slow("ppo_default")])
def test_ppo_learns_from_observations_of_any_size(name, sizes, offset):
    model = shipped(name)[1] | {"lr": 3e-3, "gamma": 0.5, "rollout_steps": 32, "epochs": 4}
    env_kwargs = {"sizes": sizes, "offset": offset}
    run, _ = fit(Choose, 4096, model=model, data={"num_envs": 8, "env_kwargs": env_kwargs})
    assert score(run, Choose, **env_kwargs) > 9


@pytest.mark.parametrize("size", [1.0, 1e-6])
def test_min_std_holds_down_a_rare_touch_in_any_unit(size):
    normalizer, readings = Normalizer((2,), min_std=0.1), torch.rand(10_000, 2).double()
    readings[:, 0] = torch.arange(10_000) == 7
    normalizer.update(size * readings)
    assert (normalizer.std / size).tolist() == pytest.approx([0.1, 12**-0.5], rel=0.02)


@pytest.mark.parametrize("algorithm", [lit_rl.DQN, lit_rl.SAC, lit_rl.TD7])
def test_fine_tuning_takes_the_new_unit(algorithm):
    keys = {"algorithm": algorithm, "model": OFTEN | {"updates_per_step": 0.25}}
    start, _ = fit(env_for(algorithm), 128, **keys)
    first, second = (
        fit(env_for(algorithm), 96, **keys, init_from=start, data={"env_kwargs": {"unit": x}})[1]
        for x in (1.0, HUGE)
    )
    assert_same_weights(unitless(first), unitless(second))


def test_an_old_critic_goes_on_in_the_unit_that_it_has_learnt():
    old = ROOT / "tests/fixtures/format-2/sac"
    run = lit_rl.train(old / "config.yaml", run_dir="new", init_from=old, total_steps=256)
    assert run.metrics()[-1]["updates"] > 0
    assert lit_rl.SAC.load_from_checkpoint(run.last_checkpoint).reward_unit == 1


@pytest.mark.parametrize(
    ("algorithm", "key"), [(lit_rl.TD7, "dataset"), (lit_rl.SAC, "demonstrations")]
)
def test_the_unit_of_recorded_rewards_changes_no_weight(algorithm, key):
    def trained(unit):
        rows = np.random.default_rng(0).uniform(-1, 1, (8, 10, 4))
        episodes = [
            [
                {"observation": x[:2], "action": x[2:3], "reward": unit * x[3], "done": t == 9}
                for t, x in enumerate(episode)
            ]
            for episode in rows
        ]
        source = lit_rl.Episodes(episodes, Steer().observation_space, Steer.action_space)
        data = {key: source, "env_kwargs": {"unit": 0.0}}  # only the recorded steps pay
        model = OFTEN | {"updates_per_step": 0.25}
        return unitless(fit(Steer, 96, algorithm=algorithm, model=model, data=data)[1])

    assert_same_weights(trained(TINY), trained(1.0))


class PaysByRank(Choose):
    def pay(self, action):
        return [1.0, 7.0][torch.distributed.get_rank()] if torch.distributed.is_initialized() else 0


def test_rewards_that_float32_barely_holds_skip_no_update():
    run, _ = fit(Choose, 160, algorithm=lit_rl.DQN, data={"env_kwargs": {"unit": 1e-43}})
    assert run.metrics()[-1]["updates"] > run.metrics()[-1]["skipped_updates"] == 0


def test_ranks_share_one_unit():
    trainer = {"devices": 2, "accelerator": "cpu"}
    keys = {"class_path": "lit_rl.DQN", "init_args": SMALL["off-policy"] | {"compile": False}}
    config = {"model": keys, "data": {"env": f"{__name__}:PaysByRank", "num_envs": 2}}
    Path("two.yaml").write_text(yaml.safe_dump(config | {"trainer": trainer}))
    run_job("two.yaml", "--run_dir=run", "--total_steps=128", "--eval_every=0")
    assert lit_rl.DQN.load_from_checkpoint("run").reward_unit == 5  # of 1 and 7


def test_an_old_policy_scales_its_features_as_it_did():
    saved = torch.load(ROOT / "tests/fixtures/format-2/ppo/checkpoints/last.ckpt")
    variance = saved["policy"]["weights"]["normalizers.0._extra_state"]["variance"]
    variance[:3] = torch.tensor([1e-10, 1e-3, 0.5]).double().square()
    saved["policy"]["description"]["observation_min_std"] = 0.1
    torch.save(saved, "old.ckpt")
    assert lit_rl.load("old.ckpt").normalizers[0].std[:3].tolist() == pytest.approx([1, 0.1, 0.5])


def test_the_unit_by_hand():
    sizes, stored = RewardSizes(), np.float32([0, 3, -4, 0, 4, 1e9])
    assert sizes.measure(stored, stored[:2], envs=1) == (4, 9 + 16 + 16 + 400**2)
    assert sizes.tamed(np.float32([4000, -1e9])).tolist() == [4000, -400]
    assert sizes.measure(0 * stored, np.float32([0, -2]), envs=1) == (1, 4)


def test_a_large_reward_is_real_once_it_has_come_at_five_times_in_any_number_of_envs():
    def learnt(places, reward=-1000):
        stored = np.full(6400, 0.01, np.float32)
        stored[places] = reward
        (sizes := RewardSizes()).measure(stored, stored, envs=64)
        return sizes.tamed(stored).min()

    assert learnt(np.arange(100, 164)) == learnt([0, 1000, 2000, 3000]) == pytest.approx(-1)
    assert learnt([0, 1000, 2000, 3000, 4000]) == -1000
    assert learnt([6000], -10) == learnt([0, 3000], -10) == -10
    assert learnt([0], -10) == pytest.approx(-1)


@pytest.mark.parametrize(
    ("algorithm", "env_kwargs"),
    [
        (lit_rl.DQN, {"wild_at": 30}),
        slow(lit_rl.DQN, {"first": 1e-8, "unit": 1e4}),
        slow(lit_rl.SAC, {"wild_at": 30}),
        (lit_rl.SAC, {"first": 1e-8, "unit": 1e4}),
    ],
)
def test_it_learns_through_a_change_in_the_size_of_the_rewards(algorithm, env_kwargs):
    model = {"lr": 5e-3, "gamma": 0.5, "updates_per_step": 0.25, "buffer_size": 5000}
    model |= {"batch_size": 64, "rollout_steps": 32, "optimizer": {"final_lr_factor": 0.1}}
    env, data = env_for(algorithm), {"env_kwargs": env_kwargs, "num_envs": 2}
    run, _ = fit(env, 3000, algorithm=algorithm, model=model, data=data)
    assert score(run, env, wild_at=0, first=1.0, unit=1.0) > 8


class Gamble(gym.Env):
    """Action 1 pays 1, but -60 one time in twenty, for a mean of -2.05. Action 0 pays 0."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def __init__(self):
        self.bets = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.bets += bool(action)
        return 0, bool(action) * (-60.0 if self.bets % 20 == 10 else 1.0), True, False, {}


class ForcedGamble(Gamble):
    action_space = Box(-1, 1, (1,))

    def step(self, action):
        return super().step(1)


@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        (lit_rl.DQN, {}),
        (lit_rl.DQN, {"network": {"quantiles": 4}}),
        (lit_rl.DQN, {"replay": {"prioritized": True}}),
        (lit_rl.TD7, {}),
    ],
)
def test_values_estimate_the_mean_of_a_gamble(algorithm, model):
    model |= {"lr": 3e-3, "hidden_sizes": [8], "batch_size": 256, "updates_per_step": 0.2}
    model |= {"rollout_steps": 20, "optimizer": {"final_lr_factor": 0.0}}
    env = Gamble if algorithm is lit_rl.DQN else ForcedGamble
    run, module = fit(env, 2000, algorithm=algorithm, model=model | {"buffer_size": 4000})
    value = run.metrics()[-1]["q_mean"]
    if algorithm is lit_rl.DQN:
        value = module.policy.network({"observation": torch.zeros(1).long()}).values[0, 1].item()
    assert value == pytest.approx(-2.05, abs=0.6)


def test_values_do_not_run_away_while_their_unit_grows():
    """Each step costs 1, so no value is below -200."""
    model = {"gamma": 0.995, "lr": 5e-4, "epochs": 10, "minibatch_size": 256}
    model |= {"advantages": {"recompute": True}, "normalize": {"value_targets": True}}
    model |= {"network": {"critic_activation": "relu", "layer_norm": True}, "rollout_steps": 64}
    run, _ = fit("MountainCar-v0", 6144, model=model, data={"num_envs": 8})
    assert -220 < min(row["value_mean"] for row in run.metrics()) < -50
