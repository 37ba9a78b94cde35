"""What a resume keeps belongs to the same task."""

import os
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import lightning
import numpy as np
import pytest
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

import lit_rl
from lit_rl.envs.arguments import fingerprint
from tests.envs import Clock
from tests.helpers import (
    SMALL,
    WatchedDQN,
    assert_same_run,
    assert_same_weights,
    fit,
    says_inexact,
    snapshot,
)

PAY = 1


class Paid(Clock):
    def __init__(self, pay=1.0, api_key=None, render_mode=None, log=None):
        super().__init__(terminal=4)
        self.pay, self.log = float(Path(pay).read_text() if isinstance(pay, str) else pay), log

    def step(self, action):
        if self.log:
            with open(self.log, "a") as file:
                file.write("x")
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


class Maker:
    def __init__(self, pay):
        self.pay = pay

    def __call__(self):
        return Paid(self.pay)


def by_global(pay):
    globals()["PAY"] = pay
    return lambda: Paid(PAY)


def by_file(pay):
    Path("pay.txt").write_text(str(pay))
    return partial(Paid, "pay.txt")


def by_named_file(pay):
    Path("pay.txt").write_text(str(pay))
    return lambda: Paid("pay.txt")


def by_folder(pay):
    Path("prices").mkdir(exist_ok=True)
    Path("prices/pay.txt").write_text(str(pay))
    return lambda folder="prices": Paid(f"{folder}/pay.txt")


def by_variable(pay):
    os.environ["LIT_RL_TEST_PAY"] = str(pay)
    return lambda: Paid(int(os.environ["LIT_RL_TEST_PAY"]))


def by_module(pay):
    (config := ModuleType("config")).PAY = pay
    return lambda: Paid(config.PAY)


def by_settings(pay, total_steps=0):
    settings = Namespace(pay=pay, total_steps=total_steps)
    return lambda: Paid(settings.pay)


MAKERS = {
    "partial": lambda pay: partial(Paid, pay=pay),
    "closure": lambda pay: lambda: Paid(pay),
    "default": lambda pay: lambda pay=pay: Paid(pay),
    "constant": lambda pay: (lambda: Paid(1)) if pay == 1 else (lambda: Paid(2)),
    "object": Maker,
    "global": by_global,
    "file": by_file,
    "named file": by_named_file,
    "settings": by_settings,
    "folder": by_folder,
    "variable": by_variable,
    "module": by_module,
    "operator": lambda pay: (lambda x=1: Paid(x * x)) if pay == 1 else (lambda x=1: Paid(x + x)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_what_is_bound_into_an_envs_function_is_part_of_the_task(make, notices):
    train = partial(fit, run_dir="run", model={"rollout_steps": 4})
    train(make(1), 16)
    train(make(1), 32)
    assert not says_inexact(notices.text)
    with pytest.raises(lit_rl.InputError, match=r"data\.env.*total_steps"):
        train(make(2), 32)
    run, _ = train(make(2), 48)
    assert run.metrics()[-1]["return_mean"] == 8


def test_what_the_env_does_not_read_or_only_writes_is_not(notices):
    def make():
        made.append(1)
        return by_settings(1)()

    made = []
    for steps in (128, 256, 384):
        fit(make, steps, run_dir="a")
        fit(by_settings(1, steps), steps, run_dir="b")
        fit(Paid, steps, run_dir="c", data={"env_kwargs": {"log": "log.txt"}})
    assert not says_inexact(notices.text)


def test_nor_is_a_namesake_of_an_attribute_or_a_file_written_at_the_end(notices, monkeypatch):
    def make():
        env = Paid()
        env.summary = "summary.txt"
        return env

    for steps in (128, 256):
        monkeypatch.setitem(globals(), "summary", steps)
        fit(make, steps, run_dir="run")
        Path("summary.txt").write_text("done")
    assert not says_inexact(notices.text)


def test_the_order_of_a_set_of_names_is_not():
    """Python makes a frozenset of `x in {"a", "b"}`, whose order differs between processes."""
    names = [str(x) for x in range(300)]
    assert list(forward := frozenset(names)) != list(backward := frozenset(names[::-1]))
    assert fingerprint([forward]) == fingerprint([backward]) != fingerprint([forward - {"0"}])


def dqn(steps, model=None, run_dir="run", **data):
    model = model or {"rollout_steps": 32, "updates_per_step": 0.125}
    return fit(Paid, steps, algorithm=WatchedDQN, model=model, data=data, run_dir=run_dir)


def rewards_in(model):
    return set(model.drawn().reward.tolist())


@pytest.mark.parametrize(
    "change",
    [{"env_kwargs": {"pay": 2}}, {"clip_rewards": True}, {"wrappers": [gym.Wrapper]}],
    ids=str,
)
def test_a_buffer_of_another_task_is_refused(change):
    before = snapshot(dqn(128)[0])
    with pytest.raises(lit_rl.InputError, match="keep_replay"):
        dqn(256, **change)
    assert snapshot(lit_rl.Run(Path("run").absolute())) == before


@pytest.mark.parametrize(("keeps", "rewards"), [(True, {1, 2}), (False, {2})])
def test_it_is_kept_or_emptied_as_the_user_says(keeps, rewards):
    dqn(128)
    assert rewards_in(dqn(256, env_kwargs={"pay": 2}, keep_replay=keeps)[1]) == rewards
    assert rewards_in(dqn(384, env_kwargs={"pay": 2}, keep_replay=keeps)[1]) == rewards


def test_that_answer_is_not_kept_for_a_later_change():
    dqn(128)
    assert (
        dqn(256, env_kwargs={"pay": 2}, keep_replay=True)[0].config()["data"]["keep_replay"] is None
    )


@pytest.mark.parametrize("start", [{"run_dir": "old"}, {"init_from": "old"}], ids=str)
@pytest.mark.parametrize(("pay", "is_forgotten"), [(1e4, True), (2, False)])
def test_ppo_forgets_the_scale_of_far_larger_rewards(start, pay, is_forgotten):
    fit(Paid, 128, run_dir="old", data={"env_kwargs": {"pay": pay}})
    scale = fit(Paid, 256, **start)[1].policy.value_scale
    assert scale.std < 5
    assert scale.moments.samples == 128 * (("init_from" in start) + 2 - is_forgotten)


def test_a_new_password_or_a_window_is_the_same_task():
    dqn(128, env_kwargs={"api_key": "a"})
    dqn(128, env_kwargs={"api_key": "b"})
    run, _ = dqn(256, env_kwargs={"api_key": "b", "render_mode": "rgb_array"})
    assert run.metrics()[-1]["buffer_size"] == 256


def test_a_second_fit_of_one_model_is_held_to_the_same():
    _, model = dqn(128)
    with pytest.raises(lit_rl.InputError, match="keep_replay"):
        dqn(256, model, "other", env_kwargs={"pay": 2})
    dqn(256, model, "other", env_kwargs={"pay": 2}, keep_replay=False)
    assert rewards_in(model) == {2}


def test_demonstrations_of_the_old_task_are_refused():
    def shown(pay):
        return [[{"observation": np.float32([0]), "action": 0, "reward": pay, "done": True}]]

    dqn(128, demonstrations=shown(1))
    changed = {"env_kwargs": {"pay": 2}, "keep_replay": False}
    with pytest.raises(lit_rl.InputError, match=r"data\.demonstrations"):
        dqn(256, demonstrations=shown(1), **changed)
    assert dqn(256, demonstrations=shown(2), **changed)[1].env_steps == 256


@pytest.mark.parametrize("prioritized", [False, True])
def test_under_lightnings_trainer_the_buffer_is_in_the_checkpoint(prioritized, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")

    def train(epochs, path=None):
        keys = {"compile": False, "epsilon_steps": 100}
        keys["replay"] = {"prioritized": prioritized}
        model = lit_rl.DQN(**SMALL["off-policy"] | keys | {"buffer_size": 200})
        limits = {"max_epochs": epochs, "limit_train_batches": 8, "limit_val_batches": 0}
        trainer = lightning.Trainer(**limits, accelerator="cpu", enable_progress_bar=False)
        trainer.fit(model, lit_rl.EnvDataModule("CartPole-v1", 4), ckpt_path=path)
        return trainer, model

    first, unbroken = train(2)[0], train(3)[1]
    _, resumed = train(3, first.checkpoint_callback.best_model_path)
    assert_same_weights(resumed.policy.state_dict(), unbroken.policy.state_dict())
    first.save_checkpoint("after.ckpt")
    assert train(3, "after.ckpt")[1].updates == unbroken.updates


class At(Callback):
    def __init__(self, steps, act):
        self.steps, self.act = steps, act

    def on_train_batch_start(self, trainer, model, *_):
        if model.env_steps == self.steps:
            self.act()


@pytest.mark.parametrize("algorithm", [lit_rl.PPO, lit_rl.DQN])
def test_a_folder_that_is_moved_stays_whole(algorithm):
    def train(folder, steps, *callbacks):
        keys = {"eval_every": 128, "eval_episodes": 1, "checkpoint_every": 128}
        callbacks = [*callbacks, ModelCheckpoint()]
        model = (
            {"epsilon_steps": 100, "updates_per_step": 0.0625} if algorithm is lit_rl.DQN else {}
        )
        return fit(
            steps=steps,
            algorithm=algorithm,
            model=model,
            run_dir=folder,
            callbacks=callbacks,
            **keys,
        )[0]

    run = train("run", 512, At(256, lambda: os.rename("run", "moved")))
    assert not Path("run").exists()
    assert run.config()["run_dir"] == str(run.dir) == os.path.abspath("moved")
    assert len(list(run.dir.glob("checkpoints/lightning/*"))) == 1
    assert_same_run(train("moved", 640), train("unbroken", 640))


def test_a_folder_that_is_gone_is_not_made_again():
    with pytest.raises(lit_rl.RunError, match=os.path.abspath("run")):
        fit(steps=512, run_dir="run", callbacks=[At(128, lambda: shutil.rmtree("run"))])
    assert not Path("run").exists()
