import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import Callback

import lit_rl
from tests.helpers import assert_same_run, assert_same_weights, fit, weights
from tests.jobs import SendSignal

CLONE = {"lr": 1e-2, "hidden_sizes": [16], "optimizer": {"final_lr_factor": 0.1}}


def aim_badly(observation, rng):
    return np.float32(observation + 12 + rng.uniform(-0.3, 1))


def clone(env, dataset, steps=8000, model=None, **data):
    data = {"dataset": dataset, "num_envs": 8} | data
    return fit(env, steps, algorithm=lit_rl.BC, model=CLONE | (model or {}), data=data)[0]


def steps_of(env, player, seeds):
    def episode(seed):
        (observation, _), steps, ends = env.reset(seed=seed), [], [False]
        while not any(ends):
            following, reward, *ends, _ = env.step(action := player(observation))
            steps.append(
                {"observation": observation, "action": action, "reward": reward, "done": any(ends)}
            )
            observation = following
        return steps

    return list(map(episode, seeds))


def test_cloning_needs_no_env_and_scores_held_out_episodes():
    lit_rl.record(aim_badly, "aim-v0", 200, env="Aim-v0")
    run = clone(None, "aim-v0", 20_000, {"minibatch_size": 64}, held_out=0.25)
    variance = (1.3 / 2) ** 2 / 12  # of the player's noise, in units of the action's bounds
    best = np.log(2 * np.pi * np.e * variance) / 2
    assert run.metrics()[0]["held_out_loss"] == pytest.approx(best, abs=0.25)
    assert not run.best_checkpoint.exists()
    with pytest.raises(lit_rl.InputError, match="--env"):
        lit_rl.evaluate(run)
    assert lit_rl.evaluate(run, env="Aim-v0")["return_mean"] == pytest.approx(-0.35, abs=0.1)


def test_held_out_episodes_are_not_learnt_from():
    ids = gym.make("Taxi-v4")
    episodes = [[{"observation": i, "action": i % 6, "reward": 0, "done": True}] for i in range(40)]
    source = lit_rl.Episodes(episodes, ids.observation_space, ids.action_space)
    model = {"rollout_steps": 8, "minibatch_size": 64}
    run = clone(None, source, 6000, model, held_out=0.25)
    last = run.metrics()[-1]
    assert last["loss"] < 1 < 1.5 < last["held_out_loss"]  # guessing gives log 6, or 1.8
    assert sum(lit_rl.load(run).act(i) == i % 6 for i in range(40)) in range(30, 38)


def test_a_clone_keeps_to_masks_from_info():
    lit_rl.record("random", "taxi-v0", 2, env="Taxi-v4")
    run = clone("Taxi-v4", "taxi-v0", 512)
    assert run.metrics()[-1]["loss"] < 1.3  # among all six actions it would be 1.8
    with pytest.raises(lit_rl.InputError, match="action_mask"):
        lit_rl.load(run).act(0)


def test_episodes_without_the_envs_masks_are_cloned_but_give_no_values(notices):
    step = {"observation": 0, "action": 0, "reward": 0, "done": True}
    masked = step | {"action_masks": np.ones(6)}
    for given, count in [(masked, 0), (step, 1)]:
        fit("Taxi-v4", 16, algorithm=lit_rl.BC, data={"dataset": [[given]]})
        assert notices.text.count("record_infos") == count
    fit("Taxi-v4", 16, algorithm=lit_rl.DQN, data={"demonstrations": [[masked]]})
    with pytest.raises(lit_rl.InputError, match=r"data.demonstrations.*record_infos"):
        fit("Taxi-v4", 16, algorithm=lit_rl.DQN, data={"demonstrations": [[step]]})


@pytest.mark.parametrize(
    ("config", "normalize"), [("ppo_default", {}), ("ppo_mujoco", {"clip": 5.0, "min_std": 0.1})]
)
def test_the_shipped_configs_go_on_from_a_clone(config, normalize):
    episodes = list(lit_rl.record("random", "swing-v0", 2, env="Pendulum-v1", max_steps=9))
    keys = {"total_steps": 1, "eval_every": 0, "best_monitor": "loss"}
    data = {"env": "Pendulum-v1", "num_envs": 2}
    first = lit_rl.train(
        "bc_default", model={"normalize": normalize}, data=data | {"dataset": episodes}, **keys
    )
    assert torch.load(first.best_checkpoint)["score_mode"] == "min"
    assert lit_rl.train(config, init_from=first, data=data, **keys).metrics()[0]["updates"]
    with pytest.raises(lit_rl.InputError, match=r"model\.normalize\.clip"):
        lit_rl.train(config, init_from=first, model={"normalize": {"clip": 1}}, data=data, **keys)


def test_a_clone_with_memory_from_episodes_in_python():
    def remember(observation):
        return env.cue

    env = Cue()
    network = {"memory": "gru", "memory_size": 16, "sequence_length": 8}
    model = {"compile": False, "network": network, "minibatch_size": 64, "lr": 1e-2}
    data = {"env": "tests.datasets.test_learning:Cue", "num_envs": 8}
    data["dataset"] = steps_of(env, remember, range(40))
    run = lit_rl.train("bc_default", total_steps=4000, eval_episodes=20, model=model, data=data)
    assert run.metrics()[-1]["eval_return_mean"] == 1
    assert run.metrics()[-1]["held_out_loss"] < 0.1


class Cue(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(4), 0
        return np.eye(4, dtype=np.float32)[self.cue], {}

    def step(self, action):
        self.time += 1
        is_over = self.time == 3
        return np.zeros(4, np.float32), float(is_over and action == self.cue), is_over, False, {}


@pytest.mark.parametrize(
    "network", [{"critic_hidden_sizes": [8], "layer_norm": True}, {"shared": True}], ids=str
)
def test_ppo_warms_its_own_critic_up_before_it_changes_a_clone(network):
    def actor(run):
        policy = lit_rl.load(run.last_checkpoint).network
        critic = set(policy.critic_weights())
        return [x for x in policy.parameters() if x not in critic]

    lit_rl.record(aim_badly, "aim-v0", 20, env="Aim-v0")
    first = clone("Aim-v0", "aim-v0", 512, {"network": {"shared": "shared" in network}})
    model = {"hidden_sizes": [16], "rollout_steps": 8, "network": network, "lr": 0.1}
    run, _ = fit("Aim-v0", 320, model=model, init_from=first, run_dir="ppo")
    run, _ = fit("Aim-v0", 20 * 32, model=model, init_from=first, run_dir="ppo")  # a resume
    assert_same_weights(actor(run), actor(first))
    assert run.metrics()[-1]["value_loss"] < run.metrics()[0]["value_loss"] / 2
    run, _ = fit("Aim-v0", 21 * 32, model=model, init_from=first, run_dir="ppo")
    assert not actor(run)[0].equal(actor(first)[0])
    later, _ = fit("Aim-v0", 32, model=model, init_from=run)
    assert not actor(later)[0].equal(actor(run)[0])


def test_td7_does_better_than_the_data_that_it_learns_from():
    dataset = lit_rl.record("random", "aim-v0", 150, env="Aim-v0")
    model = {"lr": 3e-3, "updates_per_step": 0.25, "target": {"every_updates": 10}}
    model["optimizer"] = {"final_lr_factor": 0.1}
    run, _ = fit("Aim-v0", 1600, algorithm=lit_rl.TD7, model=model, data={"dataset": dataset})
    assert np.mean([episode.rewards.sum() for episode in dataset]) < -0.9
    assert lit_rl.evaluate(run.last_checkpoint, 50)["return_mean"] > -0.3
    assert run.metrics()[-1]["bc_loss"] > 0


@pytest.mark.parametrize("prioritized", [False, True])
def test_each_minibatch_has_its_share_of_demonstrations_after_the_buffer_has_wrapped(prioritized):
    class Counting(lit_rl.SAC):
        def loss(self, minibatch):
            shares.append((minibatch.reward > 50).float().mean().item())
            return super().loss(minibatch)

    step = {"observation": np.zeros(1), "action": np.full(1, 12.0), "reward": 99, "done": True}
    replay = {"demonstration_share": 0.125, "prioritized": prioritized}
    shares, model = [], {"buffer_size": 80, "updates_per_step": 0.0625, "replay": replay}
    data = {"demonstrations": [[step]]}
    _, sac = fit("Aim-v0", 256, algorithm=Counting, model=model, data=data)
    assert shares == [0.125] * 12
    fit("Aim-v0", 320, model=sac, data={"demonstrations": [[step | {"reward": 0}]]})
    assert shares[-1] == 0  # each fit of the module has its own


@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        (lit_rl.BC, {"network": {"memory": "gru", "memory_size": 4}}),
        (
            lit_rl.TD7,
            {"updates_per_step": 0.04, "buffer_size": 300, "target": {"every_updates": 3}},
        ),
    ],
    ids=["BC", "TD7"],
)
def test_a_run_on_a_dataset_resumes_exactly(algorithm, model, notices):
    def train(folder, *callbacks):
        keys = {"run_dir": folder, "eval_every": 200, "eval_episodes": 1, "eval_max_steps": 9}
        keys |= {"model": model | {"rollout_steps": 16}, "data": {"dataset": "swing-v0"}}
        return fit("Pendulum-v1", 640, algorithm=algorithm, callbacks=list(callbacks), **keys)[0]

    lit_rl.record("random", "swing-v0", 5, env="Pendulum-v1", max_steps=37)
    with pytest.raises(KeyboardInterrupt):
        train("stopped", SendSignal("SIGINT", 384))
    assert_same_run(train("stopped"), train("unbroken"))
    assert "not exact" not in notices.text


def test_a_resume_from_step_0_counts_the_demonstrations_once():
    class Crash(Callback):
        def on_train_batch_start(self, *_):
            raise MemoryError

    shown = steps_of(gym.make("CartPole-v1"), lambda _: 0, range(3))
    keys = {"steps": 96, "algorithm": lit_rl.DQN, "data": {"demonstrations": shown}}
    with pytest.raises(MemoryError):
        fit(**keys, run_dir="broken", callbacks=[Crash()])
    assert lit_rl.Run("broken").last_checkpoint.exists()
    assert_same_weights(weights(fit(**keys, run_dir="broken")[0]), weights(fit(**keys)[0]))


@pytest.mark.usefixtures("inductor_only_with_all")
def test_the_compiled_update_of_a_clone_equals_the_eager_one(notices):
    lit_rl.record("random", "swing-v0", 2, env="Pendulum-v1", max_steps=37)
    model = {"optimizer": {"eps": 1e-4}, "lr": 1e-3}
    runs = [clone(None, "swing-v0", 768, model | {"compile": x}) for x in (False, True)]
    assert sum("eager" in line for line in notices.messages) == 1
    assert_same_weights(*map(weights, runs), tolerance=2e-5)
