"""`Distill`, its teachers, and PPO going on from a student."""

import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import lit_rl
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import ObservationCodec, stack
from lit_rl.envs.spaces.raw import raw_observation
from tests.batched_envs import Walks, walks
from tests.helpers import (
    Batches,
    assert_compiled_equals_eager,
    assert_same_weights,
    cli,
    fit,
    says_inexact,
    slow,
    weights,
)
from tests.jobs import DumpRank, dumps, run_job, with_callback, write_config
from tests.policy.test_export import ACTIONS, ODD
from tests.space_envs import AnySpaces, Legal, Quiz

BOX = spaces.Box(-1, 1, (1,))
MEMORY = {"memory": "gru", "memory_size": 8, "sequence_length": 4}
QUICK = {"lr": 0.02, "hidden_sizes": [16], "minibatch_size": 32}
OFF_POLICY = {"learning_starts": 16, "buffer_size": 500, "batch_size": 16}


class Cue(gym.Env):
    """The sensor shows a sign at the first of four steps, and the state shows it at each."""

    observation_space, action_space = spaces.Dict(sensor=BOX, state=BOX), spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = np.float32([self.np_random.choice([-1, 1])]), 0
        return {"sensor": self.sign, "state": self.sign}, {}

    def step(self, action):
        self.time += 1
        reward = float(abs(action[0] - 5 - 3 * self.sign[0]) < 1) / 4
        return {"sensor": 0 * self.sign, "state": self.sign}, reward, self.time == 4, False, {}


def knows_the_cue(observation):
    return 5 + 3 * observation["state"]


class Labelled(lit_rl.Distill):
    """Keeps the labels [envs, steps, width] of each batch."""

    def optimize(self, samples, minibatches):
        vars(self).setdefault("labels", []).append(samples.action.unflatten(0, (4, -1)))
        return super().optimize(samples, minibatches)


def distil(env, teacher, steps=128, algorithm=lit_rl.Distill, data=None, trainer=None, **model):
    model = QUICK | {"teacher": teacher} | model
    return fit(env, steps, algorithm=algorithm, model=model, data=data, **trainer or {})


def teacher_of_the_state(**model):
    return fit(Cue, 128, model=model, data={"ignore_keys": ["sensor"]}, run_dir="teacher")[0]


@pytest.mark.parametrize(("memory", "low", "high"), [(MEMORY, 0.99, 1), ({}, 0.2, 0.7)])
def test_a_student_learns_what_it_can_know_from_its_own_parts(memory, low, high):
    network = memory | {"critic_only": ["state"]}
    run, _ = distil(Cue, knows_the_cue, 3000, network=network)
    assert low <= lit_rl.evaluate(run.last_checkpoint, 50, env=Cue)["return_mean"] <= high
    assert lit_rl.load(run).act({"sensor": np.float32([1])}) == pytest.approx(8, abs=1)


ANSWERS = {
    "discrete": lambda a: a,
    "multi-discrete": lambda a: np.array([[a], [6 - a]]),
    "multi-binary": lambda a: np.array([a, 1 - a, a]),
    "unbounded": lambda a: [a],
    "dict": lambda a: {"move": [101 + 2 * a], "fire": a},
    "tuple": lambda a: (2 * a, 3 - 2 * a),
}


@pytest.mark.parametrize("answer", ANSWERS)
def test_it_learns_in_every_action_space(answer):
    env = partial(Quiz, "scalar", answer)
    run, _ = distil(env, lambda x: ANSWERS[answer](int(x)), 1500, optimizer={"final_lr_factor": 0})
    assert lit_rl.evaluate(run.last_checkpoint, 20, env=env)["return_mean"] > 0.9


def right_parity(observation, action_mask):
    state = observation["state"] if isinstance(observation, dict) else observation
    legal = observation["legal_actions"] if action_mask is None else action_mask.nonzero()[0] + 1
    return min(x for x in legal if (x - 1) % 2 == state)


@pytest.mark.parametrize("way", ["key", "info", "list"])
def test_it_learns_among_legal_actions_from_a_function_and_then_from_that_run(way):
    env, teacher = partial(Legal, way), right_parity
    for _ in range(2):
        teacher = distil(env, teacher, 2500)[0].last_checkpoint
        assert lit_rl.evaluate(teacher, 30, env=env)["return_mean"] > 0.9


@pytest.mark.parametrize(
    ("algorithm", "actions", "model"),
    [
        (lit_rl.PPO, ACTIONS, {"network": MEMORY | {"critic_only": ["c"]}}),
        (lit_rl.DQN, spaces.Discrete(5, start=3), OFF_POLICY),
        slow(lit_rl.SAC, spaces.Box(2, 5, (2,)), OFF_POLICY | {"network": MEMORY}),
    ],
)
def test_the_labels_are_what_the_teacher_would_do_along_the_students_episodes(
    algorithm, actions, model
):
    space = spaces.Dict(a=BOX, b=spaces.Box(50, 90, (2,)), c=BOX, d=ODD["items"])
    env, data = partial(AnySpaces, space, actions), {"ignore_keys": ["a"]}
    run, _ = fit(env, 256, algorithm=algorithm, model=model | {"lr": 0.02}, data=data)
    keys = {"callbacks": [seen := Batches()]}
    with pytest.raises(lit_rl.InputError, match="Say what the student must not read"):
        distil(env, run)
    model = {"rollout_steps": 8, "network": {"critic_only": ["b"]}}
    _, student = distil(env, run, 96, Labelled, trainer=keys, **model)
    teacher, codec = lit_rl.load(run), student.policy.observations
    for row in range(4):
        teacher.reset()
        for batch, labels in zip(seen.seen, student.labels, strict=True):
            for step, label in zip(batch[row].unbind(0), labels[row], strict=True):
                arrays = {k: x.numpy() for k, x in step.items() if k.startswith("observation")}
                wanted = codec.actions.encode(teacher.act(raw_observation(codec, arrays)))
                found = codec.actions.encode(codec.actions.decode(label[None].numpy())[0])
                assert found == pytest.approx(wanted, abs=1e-4)
                if step["next", "done"]:
                    teacher.reset()


def test_a_function_gets_each_observation_as_the_env_gave_it():
    stacked = spaces.Sequence(spaces.Dict(a=BOX, b=spaces.Discrete(2, start=4)), stack=True)
    space = spaces.Dict(ODD.spaces | {"rows": stacked, "edges": spaces.Graph(BOX, BOX)}, seed=0)
    codec = ObservationCodec(space, ActionCodec(BOX))
    samples = [space.sample() for _ in range(20)]
    padded = stack([codec.encode(x) for x in samples])
    for row, sample in enumerate(samples):
        found = raw_observation(codec, {key: x[row] for key, x in padded.items()})
        assert data_equivalence(codec.encode(found), codec.encode(sample), exact=True)
        assert found in space
        assert found["items"] == sample["items"]


@pytest.mark.parametrize(
    ("env", "kind"), [(Walks, torch.Tensor), (partial(walks, wrapped=True), np.ndarray)]
)
def test_a_function_gets_a_batched_envs_whole_batch(env, kind):
    def outward(observation):
        assert (type(observation["policy"]), observation["policy"].shape) == (kind, (4, 1))
        return observation["policy"][:, 0] > 0

    policy = lit_rl.load(
        distil(env, outward, 1000, network={"critic_only": ["critic"]})[0].last_checkpoint
    )
    assert [policy.act({"policy": np.float32([x])}) for x in (-1, 0, 1)] == [0, 0, 1]


class Stateful:
    reset = __call__ = print


@pytest.mark.parametrize(
    ("env", "teacher", "cause"),
    [
        (Cue, None, "needs model.teacher"),
        (Cue, "nowhere", "model.teacher: .*nowhere"),
        (Cue, "tests.envs:nothing", "model.teacher: Can't import"),
        (Cue, lambda x: x["truth"], "no key 'truth'.*critic_only"),
        (Cue, Stateful(), "can't keep a state"),
        (Cue, lambda x: [np.nan], "model.teacher gave .*not a legal action"),
        (partial(Legal, "info"), lambda x: 1, "not a legal action"),
        (Walks, lambda x: 0 * x["policy"] + 2, "model.teacher: .*not a legal one"),
        (Walks, lambda x: x["critic"], r"action has shape \(4, 2\), not \(4,\)"),
        ("tests.agent_envs:Nim", print, "one agent"),
    ],
)
def test_a_teacher_that_cannot_label_is_refused(env, teacher, cause):
    with pytest.raises(lit_rl.InputError, match=cause):
        distil(env, teacher)


def test_a_run_must_find_its_parts_and_its_actions():
    teacher = teacher_of_the_state()
    with pytest.raises(
        lit_rl.InputError, match=r"reads state.*critic_only and not data.ignore_keys"
    ):
        distil(Cue, teacher, data={"ignore_keys": ["state"]})
    with pytest.raises(lit_rl.InputError, match="its action space"):
        distil("CartPole-v1", teacher)
    plain, _ = fit(partial(AnySpaces, BOX, Cue.action_space), 1)
    with pytest.raises(lit_rl.InputError, match="could read sensor or state"):
        distil(Cue, plain)
    distil(Cue, plain, network={"critic_only": ["state"]})


@pytest.mark.parametrize("hidden", [[], ["state"]])
def test_a_student_of_a_teacher_that_had_every_part_reads_what_its_actor_did(hidden):
    teacher, _ = fit(Cue, 1, model={"network": {"critic_only": hidden}})
    assert distil(Cue, teacher)[1].policy.description["network"]["critic_only"] == hidden


def test_a_student_takes_the_teachers_share_of_a_wide_box():
    wide = spaces.Box(-100, 100, (1,))
    run, _ = fit(partial(AnySpaces, BOX, wide), 1)
    saved = torch.load(run.last_checkpoint)
    saved["policy"]["weights"]["action_range.factor"].fill_(1 / 64)
    torch.save(saved, "narrow.ckpt")
    _, student = distil(partial(AnySpaces, BOX, wide), "narrow.ckpt")
    assert student.policy.action_range.factor == 1 / 64


def test_a_resume_is_exact_unless_the_teacher_has_changed(notices):
    teacher = teacher_of_the_state(network=MEMORY)
    keys = {"network": MEMORY | {"sequence_length": 2}, "rollout_steps": 6}  # ends in mid-episode
    unbroken, _ = distil(Cue, teacher, 96, **keys)
    for steps in (24, 96):
        resumed, _ = distil(Cue, teacher, steps, trainer={"run_dir": "run"}, **keys)
    assert_same_weights(weights(resumed), weights(unbroken))
    assert not says_inexact(notices.text)
    shutil.rmtree("teacher")
    distil(Cue, teacher_of_the_state(), 144, trainer={"run_dir": "run"}, **keys)
    assert says_inexact(notices.text)


def test_a_student_loads_without_its_teacher():
    run, model = distil(Cue, teacher_of_the_state())
    shutil.rmtree("teacher")
    loaded = lit_rl.Distill.load_from_checkpoint(run.last_checkpoint)
    assert_same_weights(loaded.policy.state_dict(), model.policy.state_dict())


@pytest.mark.usefixtures("inductor_only_with_all")
def test_it_compiles(notices):
    model = {"teacher": knows_the_cue, "network": MEMORY}
    assert_compiled_equals_eager(notices, Cue, 256, algorithm=lit_rl.Distill, model=model)


@pytest.mark.slow
def test_two_ranks_end_with_one_student():
    env, teacher = f"{__name__}:Cue", str(teacher_of_the_state().dir)
    config = write_config(
        algorithm="Distill", env=env, model={"teacher": teacher}, trainer={"devices": 2}
    )
    run_job(config, with_callback(DumpRank))
    assert_same_weights(*(rank["weights"] for rank in dumps()))


def test_the_command_line_needs_only_the_teacher_and_then_only_the_student(capsys):
    teacher_of_the_state()
    common = f"--env={__name__}:Cue", "--total_steps=1", "--model.compile=false", "--eval_every=0"
    cli("check", "--config=distill_default", common[0], "--model.teacher=teacher")
    cli("fit", *common, "--model.teacher=teacher", "--run_dir=student")
    assert "The student reads sensor." in capsys.readouterr().err
    cli("fit", *common, "--init_from=student", "--run_dir=better")
    assert lit_rl.load("better").description["network"]["critic_only"] == ["state"]
    assert lit_rl.Run("better").config()["model"]["init_args"]["advantages"]["gae_lambda"] == 0.98


@pytest.mark.parametrize("source", ["student", "fewer keys", "plain space"])
def test_ppo_goes_on_with_a_critic_that_reads_more(source):
    if source == "student":
        first, _ = distil(Cue, knows_the_cue, network=MEMORY | {"critic_only": ["state"]})
    elif source == "fewer keys":
        first, _ = fit(
            Cue, model={"network": MEMORY | {"log_std_init": -3}}, data={"ignore_keys": ["state"]}
        )
    else:
        first, _ = fit(partial(AnySpaces, BOX, Cue.action_space), model={"network": MEMORY})
    before = lit_rl.load(first.last_checkpoint)
    model = {"hidden_sizes": before.description["hidden_sizes"], "network": MEMORY}
    if source != "plain space":
        with pytest.raises(lit_rl.InputError, match=r"critic_only to \[state\]"):
            fit(Cue, model=model, init_from=first.last_checkpoint)
    model["network"] = MEMORY | {"critic_only": ["state"], "critic_hidden_sizes": [5]}
    _, after = fit(Cue, 256, model=model, init_from=first.last_checkpoint)
    for name in ("actor", "action_head.mean", "memories.0"):  # they wait for the new critic
        assert_same_weights(
            *(x.network.get_submodule(name).state_dict() for x in (before, after.policy))
        )
    assert torch.equal(*(x.network.action_head.log_std for x in (before, after.policy)))
    counts = [x.moments.samples for x in (before.normalizers[0], *after.policy.normalizers)]
    assert counts[1:] == [counts[0] + 256, counts[0] * (source == "student") + 256]
