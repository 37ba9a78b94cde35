import html
import math
import os
import re
import signal
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from lightning import Callback

import lit_rl
from lit_rl.experiments.cli.main import main
from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.trainer.runs.health import CHECKS, findings
from tests.helpers import ROOT, Batches, fit, slow


class Toy(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=lambda env: env.np_random.normal(), length=1):
        self.reward, self.length = reward, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.normal(size=2).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        observation = self.np_random.normal(size=2).astype(np.float32)
        info = {"is_success": action == 1}
        return observation, self.reward(self), self.steps >= self.length, False, info


class Bandit(Toy):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


class Sabotage(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if pl_module.env_steps > 1500:
            batch["next", "reward"] = -batch["next", "reward"]


class Greedy(lit_rl.DQN):
    def target_value(self, minibatch):
        return 1.1 * super().target_value(minibatch)


def wide(env, steps, model=None, algorithm=lit_rl.PPO, **keys):
    """Batches of 128 steps, from so many envs that acting costs little."""
    model = {"rollout_steps": 4} | (model or {})
    return fit(env, steps, model=model, algorithm=algorithm, data={"num_envs": 32}, **keys)


BROKEN = {
    "large_updates": lambda: fit("Pendulum-v1", 512, model={"lr": 0.3, "epochs": 10}),
    "small_updates": lambda: wide("CartPole-v1", 2048, {"lr": 1e-7}),
    "entropy_collapse": lambda: wide(
        Toy, 3072, {"lr": 0.02, "epochs": 5, "objective": {"entropy_coef": 0}}, Certain
    ),
    "useless_critic": lambda: wide(Toy, 3072),
    "saturated_actions": lambda: wide("Pendulum-v1", 512, {"network": {"log_std_init": 4}}),
    "no_reward": lambda: wide(lambda: Toy(lambda env: 0.0), 512),
    "endless_episodes": lambda: fit(
        lambda: Toy(length=math.inf),
        5120,
        model={"rollout_steps": 2560, "minibatch_size": 2560, "epochs": 1, "hidden_sizes": []},
        data={"num_envs": 1},
    ),
    "runaway_values": lambda: wide(
        lambda: gym.wrappers.TimeLimit(Toy(lambda env: 1.0, math.inf), 10),
        4000,
        {"gamma": 0.95, "lr": 0.05, "target": {"every_updates": 1}, "updates_per_step": 0.06},
        Greedy,
    ),
    "fallen_return": lambda: wide(
        Bandit, 5120, {"lr": 3e-3, "objective": {"entropy_coef": 0.3}}, callbacks=[Sabotage()]
    ),
    "clipped_observations": lambda: wide("CartPole-v1", 640, {"normalize": {"clip": 0.1}}),
}


class Certain(lit_rl.PPO):
    def loss(self, minibatch):
        terms = super().loss(minibatch)
        return terms | {"loss": terms["loss"] + terms["entropy"]}


def warnings_in(notices):
    return [x.message for x in notices.records if x.levelname == "WARNING"]


def found_in(run):
    return {x.check: x for x in findings(flat_settings(run.config()), run.metrics())}


@pytest.mark.parametrize("bounds_coef", [None, 0.01])
def test_saturated_actions_suggest_a_penalty_only_if_there_is_none(bounds_coef):
    model = {"network": {"log_std_init": 4}, "objective": {"bounds_coef": bounds_coef}}
    finding = found_in(wide("Pendulum-v1", 512, model)[0])["saturated_actions"]
    assert ("bounds_coef" in finding.message) == (bounds_coef is None)


@pytest.mark.parametrize("check", CHECKS)
def test_a_broken_run_says_so_once_with_a_key_to_change(check, notices):
    run, _ = BROKEN[check]()
    finding = found_in(run)[check]
    assert notices.text.count(str(finding)) == 1
    assert len(warnings_in(notices)) == len(found_in(run))
    keys = re.findall(r"(?:model|data)(?:\.\w+)+", finding.message)
    assert keys
    public = (ROOT / "docs/public.md").read_text()
    for key in keys:
        assert f"`{key.partition('.')[2].removesuffix('.max_episode_steps')}`" in public


@pytest.mark.parametrize(
    ("algorithm", "env", "check", "model"),
    [
        (lit_rl.PPO, "Pendulum-v1", "entropy_collapse", {"network": {"log_std_init": -5}}),
        (lit_rl.DQN, lambda: Toy(lambda env: -1.0, 5), "no_reward", {"updates_per_step": 0.01}),
        (
            lit_rl.SAC,
            "Pendulum-v1",
            "clipped_observations",
            {"normalize": {"clip": 0.1}, "updates_per_step": 0.01},
        ),
    ],
)
def test_they_apply_to_other_actions_and_algorithms(algorithm, env, check, model):
    assert check in found_in(wide(env, 4096, model, algorithm)[0])


@pytest.mark.parametrize(
    ("settings", "is_reported"),
    [({}, True), ({"model.replay.hindsight": True}, False), ({"data.demonstrations": "a"}, False)],
)
def test_a_constant_reward_is_no_fault_where_replay_has_others(settings, is_reported):
    row = {"env_steps": 1000, "episodes": 50, "reward_min": -1, "reward_max": -1}
    found = findings({"total_steps": 1000} | settings, [row])
    assert [x.check for x in found] == ["no_reward"] * is_reported


def test_a_frozen_actor_is_not_told_that_its_updates_are_too_small(notices):
    run, _ = fit(steps=1664, model={"critic_warmup_steps": 1536})
    assert "approx_kl" not in notices.text
    settings = flat_settings(run.config()) | {"model.critic_warmup_steps": None}
    from_a_clone = findings(settings | {"init_from": "clone"}, run.metrics())
    assert not from_a_clone
    assert [x.check for x in findings(settings, run.metrics())] == ["small_updates"]


def test_a_resume_does_not_say_it_again_and_the_report_starts_with_it(notices):
    for steps in (512, 1024):
        run, _ = wide(lambda: Toy(lambda env: 0.0), steps, run_dir="run")
    message = found_in(run)["no_reward"].message
    assert notices.text.count(message) == 1
    lit_rl.report("run", "report.html")
    page = html.unescape(Path("report.html").read_text())
    assert page.index(message) < page.index("<table>")


@pytest.mark.parametrize("config", ["ppo_default", slow("dqn_default")])
def test_a_sound_run_hears_nothing(config, notices):
    lit_rl.train(config, total_steps=12_000, eval_every=0, model={"compile": False})
    assert not warnings_in(notices)


def test_a_sound_run_of_format_1_has_no_findings():
    row = {"reward_min": 1, "reward_max": 1, "entropy": 0.01, "return_mean": 20}
    rows = [row | {"env_steps": 50_000 * count, "episodes": 100 * count} for count in range(1, 20)]
    assert findings({"total_steps": 10**6}, rows) == []


def test_the_columns_agree_with_the_batch():
    class HalfBounded(Toy):
        action_space = gym.spaces.Box(np.float32([-3, -np.inf, 0]), np.float32([3, np.inf, 1]))

        def step(self, action):
            return super().step(0)

    model = {"network": {"log_std_init": 0.5}, "normalize": {"clip": 1.0}}
    run, _ = fit(HalfBounded, model=model, callbacks=[batches := Batches()])
    (first, second), (earlier, batch) = run.metrics(), batches.seen
    assert first["action_std"] == pytest.approx(math.exp(0.5))
    saturated = batch["action"][..., [0, 2]].abs() >= 0.99
    assert second["action_saturation"] == pytest.approx(saturated.float().mean().item())
    seen = earlier["observation"].flatten(0, 1)
    clipped = (batch["observation"] - seen.mean(0)).abs() / seen.std(0, correction=0) >= 1
    assert second["observations_clipped"] == pytest.approx(clipped.float().mean().item(), abs=0.01)
    returns = batch["next", "reward"].flatten()
    assert second["return_std"] == pytest.approx(returns.std(correction=0).item(), rel=1e-4)


def test_a_rare_reward_between_two_rows_of_replay_is_not_missed():
    def reward(env):
        env.count = getattr(env, "count", 0) + 1
        return 7.0 * (env.count == 111)

    model = {"rollout_steps": 10, "learning_starts": 10**6}
    run, _ = fit(
        lambda: Toy(reward), 3000, algorithm=lit_rl.DQN, model=model, data={"num_envs": 10}
    )
    assert [row["reward_max"] for row in run.metrics()] == [0, 7, 0]


def test_the_success_rate_is_in_the_progress_line_and_the_report(capsys):
    run, _ = fit(Bandit, 512, eval_every=512, model={"lr": 0.01}, run_dir="run")
    rate = run.metrics()[-1]["info/is_success"]
    assert f"success {rate:.0%} | eval 1, success 100%" in capsys.readouterr().err
    assert lit_rl.report(run, "report.html")["success"].tolist() == [1]
    assert "<td>100%" in Path("report.html").read_text()


def test_watch_waits_for_a_run_and_follows_it():
    page, seen = Path("report.html"), []

    def train_and_look():
        try:
            for steps in (128, 256):
                fit(steps=steps, run_dir="run")
                deadline = time.monotonic() + 60
                while not (page.exists() and f"{steps} of {steps}" in page.read_text()):
                    assert time.monotonic() < deadline
                    time.sleep(0.1)
                seen.append("refresh" in page.read_text())
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=train_and_look, daemon=True).start()
    main(["report", "run", "--watch"])
    assert seen == [True, True]
    assert "refresh" not in page.read_text()
