"""Changing the envs while they train."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import Callback
from torchrl.envs import GymWrapper

import lit_rl
from tests.batched_envs import Walk, Walks, walks
from tests.callbacks.envs import BreaksOnce, Wage
from tests.data.test_torchrl import transformed
from tests.helpers import Batches, assert_same_run, fit, slow
from tests.jobs import SendSignal

BACK_ENDS = {
    "in process": (Walk, {}),
    "wrapped": (Walk, {"wrappers": ["gymnasium.wrappers.RecordEpisodeStatistics"]}),
    "workers": (Wage, {"backend": "workers", "num_workers": 2}),
    "sync": (walks, {}),
    "async": (walks, {"env_kwargs": {"kind": "Async"}}),
    "tensors": (Walks, {}),
}


class After(Callback):
    """Does something to the datamodule after the first batch."""

    def __init__(self, act):
        self.act = act

    def on_train_batch_end(self, trainer, *_):
        if "result" not in vars(self):
            self.result = self.act(trainer.datamodule)


def pays(spy):
    """What a step to place 1 has earned, in each batch."""
    ones = [(x["next", "reward"], x["next", "observation/policy"] == 1) for x in spy.seen]
    return [reward[is_one].unique().item() for reward, is_one in ones]


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_call_and_a_setting_reach_every_back_end(name):
    env, data = BACK_ENDS[name]
    call = After(lambda x: (x.set_env_attr("pay", 3), x.call_envs("double", times=2))[1])
    fit(env, data=data, callbacks=[call, spy := Batches()])
    assert pays(spy) == [1, 12]
    assert set(call.result) == {12}


def test_a_restarted_worker_gets_the_settings_and_calls_again_in_order():
    def change(envs):
        envs.call_envs("double")
        envs.set_env_attr("pay", 3)
        envs.call_envs("double")
        envs.call_envs("double")

    data = {"restart_failed_envs": True, "num_workers": 1}
    fit(BreaksOnce, 384, data=data, callbacks=[After(change), spy := Batches()])
    assert spy.seen[1]["next", "failed"].any()
    assert spy.seen[2]["next", "reward"].unique().tolist() == [12]


@pytest.mark.parametrize(
    ("on", "eval_process"),
    [("training", False), ("evaluation", False), ("both", False), slow("evaluation", True)],
)
def test_they_reach_only_the_chosen_envs(on, eval_process):
    mute = After(lambda x: x.set_env_attr("pay", 0, on=on))
    keys = {"eval_every": 256, "eval_process": eval_process}
    row = fit(Walk, callbacks=[mute], **keys)[0].metrics()[-1]
    assert (row["reward_std"] == 0) == (on != "evaluation")
    assert (row["eval_return_min"] == row["eval_return_max"] == 0) == (on != "training")


def test_a_dotted_name_reaches_into_mujoco():
    weightless = lit_rl.Curriculum("model.opt.gravity", {0: [0, 0, 0]})
    gravity = After(lambda x: x.call_envs("model.opt.gravity.tolist"))
    fit("Hopper-v5", 128, callbacks=[weightless, gravity])
    assert gravity.result == [[0, 0, 0]] * 4


def test_a_call_reaches_a_torchrl_env_under_its_transforms():
    seeds = After(lambda x: x.call_envs("generator.initial_seed"))
    fit(transformed, 128, callbacks=[seeds])
    assert len(set(seeds.result)) == 4


@pytest.mark.parametrize(("interpolate", "expected"), [(False, [1, 1, 5, 5]), (True, [1, 3, 5, 5])])
def test_a_schedule(interpolate, expected):
    curriculum = lit_rl.Curriculum("pay", {0: 1, 256: 5}, interpolate=interpolate)
    run, _ = fit(Walks, 512, callbacks=[curriculum, spy := Batches()])
    assert pays(spy) == [row["curriculum/pay"] for row in run.metrics()] == expected


def test_levels_follow_a_metric():
    keys = {"levels": [1, 2, 3], "monitor": "reward_max", "threshold": 3, "min_steps": 256}
    fit(Walks, 768, callbacks=[lit_rl.Curriculum("pay", **keys), spy := Batches()])
    assert pays(spy) == [1, 1, 2, 2, 3, 3]
    keys["threshold"] = 3.5
    fit(Walks, 512, callbacks=[lit_rl.Curriculum("pay", **keys), spy := Batches()])
    assert pays(spy) == [1] * 4


@pytest.mark.parametrize(
    ("env", "name", "keys"),
    [
        ("Pendulum-v1", "g", {"schedule": {0: 1.0, 1000: 9.0}, "interpolate": True}),
        ("lit_rl.tasks:Hover-v0", "wind", {"levels": [0, 1, 2, 3], "monitor": "updates"}),
    ],
)
def test_it_resumes_exactly_in_the_middle_of_episodes(env, name, keys, notices):
    keys |= {"threshold": 1, "min_steps": 250} if "levels" in keys else {}

    def train(folder, *others):
        callbacks = [lit_rl.Curriculum(name, envs="both", **keys), *others]
        trainer = {"run_dir": folder, "eval_every": 300, "eval_episodes": 2, "eval_max_steps": 20}
        model = {"hidden_sizes": [16], "epochs": 1, "normalize": {"rewards": True}}
        return fit(env, 896, model=model, callbacks=callbacks, **trainer)[0]

    with pytest.raises(KeyboardInterrupt):
        train("job", SendSignal("SIGINT", 384))
    assert_same_run(run := train("job"), train("unbroken"))
    assert len({row[f"curriculum/{name}"] for row in run.metrics()}) >= 4
    assert "not exact" not in notices.text


@pytest.mark.parametrize("name", ["in process", "async", "tensors"])
def test_evaluate_sets_what_the_run_had_set(name):
    env, data = BACK_ENDS[name]
    run, _ = fit(env, data=data, callbacks=[lit_rl.Curriculum("pay", {0: 0}, envs="both")])
    assert not any(lit_rl.evaluate(run, 3, env=env)["returns"])
    assert any(lit_rl.evaluate(run, 3, env=env, env_attrs={})["returns"])


@pytest.mark.parametrize(
    ("env", "name", "values"),
    [("Clock-v0", "terminal", [2, 2, 3, 3]), ("Pendulum-v1", "g", [2, 2.25, 2.5, 2.75])],
)
def test_whole_numbers_stay_whole_unless_the_attribute_is_a_float(env, name, values):
    rising = lit_rl.Curriculum(
        name, {0: 2, 500 if name == "terminal" else 512: 3}, interpolate=True
    )
    run, _ = fit(env, 512, callbacks=[rising])
    assert [row[f"curriculum/{name}"] for row in run.metrics()] == values


def test_a_tensor_keeps_its_shape():
    reading = After(lambda x: (x.set_env_attr("reward", 2), x.call_envs("reward.clone"))[1])
    fit(Walks, 128, callbacks=[reading])
    assert torch.equal(reading.result[0], torch.full((4,), 2.0))


@pytest.mark.parametrize("name", BACK_ENDS)
def test_an_attribute_that_the_env_lacks_is_refused(name):
    env, data = BACK_ENDS[name]
    with pytest.raises(lit_rl.InputError, match="pai"):
        fit(env, data=data, callbacks=[lit_rl.Curriculum("pai", {0: 1})])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "schedule.*levels"),
        ({"levels": [1, 2]}, "threshold"),
        ({"schedule": {5: 1}}, "schedule.* 0"),
        ({"schedule": {0: "easy"}, "interpolate": True}, "easy"),
        ({"levels": [1, 2], "threshold": 1, "monitor": "retrun_mean"}, "retrun_mean.*return_mean"),
        ({"levels": [1, 2], "threshold": 1, "monitor": "eval_return_mean"}, "eval_return_mean"),
    ],
)
def test_a_curriculum_that_cannot_work_is_refused(keys, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit(Walks, callbacks=[lit_rl.Curriculum("pay", **keys)])


def test_a_batched_envs_tensor_is_filled_so_that_its_views_change():
    def make(num_envs):
        env.gravity = torch.zeros(num_envs, 3)
        env.downward = env.gravity[:, 2]
        return env

    env = Walks(4)
    fit(make, callbacks=[lit_rl.Curriculum("gravity", {0: [0, 0, -5]})])
    assert env.downward.tolist() == [-5] * 4


def test_a_schedule_that_joins_a_resumed_run_starts_at_the_value_that_is_due():
    fit(Walks, 128, run_dir="job")
    schedule = lit_rl.Curriculum("pay", {0: 2, 64: 3})
    fit(Walks, 256, run_dir="job", callbacks=[schedule, spy := Batches()])
    assert pays(spy) == [3]


def test_a_setting_reaches_the_env_inside_torchrls_wrapper():
    def make(env_index):
        made.append(gym.make("CartPole-v1"))
        return GymWrapper(made[-1], categorical_action_encoding=True)

    made = []
    fit(make, callbacks=[lit_rl.Curriculum("gravity", {0: 1.5})])
    assert [env.unwrapped.gravity for env in made[-4:]] == [1.5] * 4


@pytest.mark.parametrize("levels", [torch.zeros(4).long(), np.zeros(4, int)])
def test_a_fraction_is_not_rounded_into_whole_numbers(levels):
    env = Walks(4)
    env.levels = levels
    with pytest.raises(lit_rl.InputError, match=r"levels.*0\.9.*int64"):
        fit(lambda: env, callbacks=[lit_rl.Curriculum("levels", {0: 0.9})])
