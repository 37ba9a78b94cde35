"""`model.mirror`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import lit_rl
from tests.batched_envs import Walks
from tests.helpers import (
    assert_compiled_equals_eager,
    assert_same_weights,
    cli,
    fit,
    warnings_in,
    weights,
)
from tests.space_envs import Legal

MEMORY = {"memory": "gru", "memory_size": 4, "sequence_length": 4}


class OneSided(gym.Env):
    """The target is always on the right, where the best action is 5 + 3 times its place."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(0.2, 1, 1).astype(np.float32)
        return self.place, {}

    def step(self, action):
        return self.place, -abs(float(action[0] - 5 - 3 * self.place[0])), True, False, {}


def left_for_right(observation, action):
    return -observation, 10 - action


def pole(observation, action):
    return -observation, 1 - action


class Keeps(lit_rl.PPO):
    needs_next_observation = True

    def optimize(self, samples, minibatches):
        self.given = samples, minibatches
        with torch.no_grad():
            self.first_terms = self.loss(
                torch.utils._pytree.tree_map(lambda x: x[minibatches[0]], samples)
            )
        return super().optimize(samples, minibatches)


def test_it_learns_the_side_that_it_never_meets():
    model = {"mirror": left_for_right, "lr": 0.01, "optimizer": {"final_lr_factor": 0}}
    policy = lit_rl.load(fit(OneSided, 8000, model=model)[0].last_checkpoint)
    actions = [policy.act(np.float32([x]))[0] for x in (-0.7, 0.7)]
    assert actions == pytest.approx([2.9, 7.1], abs=0.5)


def test_an_image_keeps_all_of_its_original_but_the_observations_and_the_action():
    model = {"mirror": left_for_right, "normalize": {"observations": False}, "lr": 0.01}
    _, ppo = fit(OneSided, 512, algorithm=Keeps, model=model | {"epochs": 1})
    samples, minibatches = ppo.given
    for name in ("observation", "next_observation", "action"):
        column = getattr(samples, name)
        original, image = (column if name == "action" else column["observation"]).chunk(2)
        torch.testing.assert_close(image, -original)
    assert samples.action.abs().max() > 1  # it is mirrored before it is clipped
    for name in ("old_log_prob", "old_value", "value_target", "advantage"):
        assert torch.equal(*getattr(samples, name).chunk(2))
    assert torch.equal(minibatches.chunk(2, 1)[0] + 128, minibatches.chunk(2, 1)[1])
    assert ppo.first_terms["approx_kl"] < 1e-6  # a lopsided policy must not look as if it had moved
    assert ppo.updates == ppo.planned_updates(4, 128, 1)


def test_the_normalizers_meet_both_sides():
    def far_off():
        return gym.wrappers.TransformObservation(OneSided(), lambda x: 1 + x / 100, None)

    _, ppo = fit(far_off, 128, model={"mirror": left_for_right})
    assert ppo.policy.normalizers[0].mean.item() == pytest.approx(0, abs=1e-6)


def test_a_forgotten_action_is_pointed_out(notices):
    fit(steps=1, model={"mirror": lambda x, a: (-x, a)})
    assert warnings_in(notices, "model.mirror", "actions")


def test_an_image_has_the_memory_that_its_own_episode_would_give():
    model = {"mirror": lambda x, a: (x, a), "network": MEMORY, "normalize": {"observations": False}}
    _, ppo = fit("CartPole-v1", 384, algorithm=Keeps, model=model)
    same = ppo.given[0].observation["memory"].chunk(2)
    torch.testing.assert_close(*same)
    _, ppo = fit("CartPole-v1", 384, algorithm=Keeps, model=model | {"mirror": pole})
    assert not torch.allclose(*ppo.given[0].observation["memory"].chunk(2), atol=1e-3)


def test_parts_ids_and_masks_come_in_the_envs_own_form():
    def in_the_observation(observation, action):
        state, mask = observation["state"], observation["action_mask"]
        return {"state": 1 - state, "action_mask": mask[:, ::-1]}, 13 - action

    def beside_it(observation, action, action_mask):
        return 1 - observation, 13 - action, action_mask[:, ::-1]

    for way, mirror in {"key": in_the_observation, "info": beside_it}.items():
        samples, _ = fit(partial(Legal, way), 1, algorithm=Keeps, model={"mirror": mirror})[1].given
        original, image = samples.observation["action_mask"].chunk(2)
        assert torch.equal(image, original.flip(1))
        assert sum(samples.action.chunk(2)).eq(11).all()


def test_a_batched_env_of_tensors_gets_tensors_which_it_may_change():
    def mirror(observation, action):
        observation["policy"].neg_()
        return observation, 1 - action

    samples, _ = fit(Walks, 1, algorithm=Keeps, model={"mirror": mirror})[1].given
    original, image = samples.observation["observation/policy"].chunk(2)
    assert torch.corrcoef(torch.cat([original, image], 1).T)[0, 1] == pytest.approx(-1)


class OwnImprove(lit_rl.PPO):
    def improve(self, rollout):
        return {}


@pytest.mark.parametrize(
    ("keys", "mirror", "cause"),
    [
        ({}, 3, "must be a function"),
        ({}, "tests.envs:nothing", "Can't import"),
        ({}, lambda x: x, r"must take \(observation, action\)"),
        ({}, lambda x, a: x, r"must return \(observation, action\)"),
        ({}, lambda x, a: (x[:, :3], a), "observation has shape"),
        ({}, lambda x, a: (x["a"], a), "IndexError.*gets a batch"),
        ({}, lambda x, a: (x, -a), "not a legal one"),
        ({}, lambda x, a: (x * [1, 1, 1.01, 1], a), "twice.*observation at index 2"),
        ({}, lambda x, a: (x * np.nan, a), "NaN"),
        ({}, lambda x, a: (x[:, [0, 2, 3, 1]], a), "twice.*observation at index 1"),
        ({"env": partial(Legal, "info")}, pole, r"take \(observation, action, action_mask\)"),
        ({"env": partial(Legal, "info")}, lambda x, a, m: (x, 13 - a, m), "not a legal one"),
        ({"env": partial(Legal, "list")}, pole, "lists of legal actions"),
        ({"env": "tests.agent_envs:Nim"}, pole, "one agent"),
        ({"algorithm": OwnImprove}, pole, "PPO's own `improve`"),
    ],
)
def test_a_mirror_that_is_wrong_is_refused(keys, mirror, cause):
    with pytest.raises(lit_rl.InputError, match=cause):
        fit(**keys, model={"mirror": mirror})


def test_a_resume_from_the_command_line_is_exact():
    keys = "--config=ppo_memory", "--env=CartPole-v1", f"--model.mirror={__name__}:pole"
    keys += "--data.num_envs=2", "--eval_every=0", "--model.optimizer.final_lr_factor=1"
    for folder, steps in [("unbroken", 192), ("run", 64), ("run", 192)]:
        cli("fit", *keys, f"--run_dir={folder}", f"--total_steps={steps}")
    assert_same_weights(*(weights(lit_rl.Run(x)) for x in ("run", "unbroken")))


@pytest.mark.usefixtures("inductor_only_with_all")
def test_it_compiles(notices):
    # Symmetry cancels the biases' gradients, and a small eps would magnify their rounding.
    model = {"mirror": pole, "optimizer": {"eps": 1e-3}}
    assert_compiled_equals_eager(notices, "CartPole-v1", 256, model=model)
