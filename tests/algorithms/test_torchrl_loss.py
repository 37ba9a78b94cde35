"""TorchRL's loss modules as algorithms."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import modules, objectives

import lit_rl
from tests import networks_of_users as theirs
from tests.helpers import RAW, assert_same_weights, fit, transitions, untrained


@pytest.mark.parametrize(
    ("algorithm", "env", "model", "good"),
    [
        (
            theirs.TorchRLSAC,
            "Aim-v0",
            {"lr": 1e-2, "updates_per_step": 0.1},
            -0.25,
        ),
        (theirs.TorchRLPPO, "Aim-v0", {"lr": 3e-3, "epochs": 3}, -0.2),
        (
            theirs.TorchRLDQN,
            "Corridor-v0",
            {
                "lr": 1e-2,
                "gamma": 0.7,
                "updates_per_step": 0.1,
                "learning_starts": 600,
                "replay": {"n_step": 2, "prioritized": True},
                "optimizer": {"final_lr_factor": 0},
                "target": {"tau": 0.2},
            },
            0.99,
        ),
    ],
)
def test_a_torchrl_loss_learns(algorithm, env, model, good):
    run, _ = fit(env, 2560, algorithm=algorithm, model=model)
    assert lit_rl.evaluate(run.last_checkpoint, 50)["return_mean"] > good


def test_a_torchrl_loss_gets_n_step_targets_as_by_hand():
    model = {"gamma": 0.5, "replay": {"n_step": 3, "prioritized": True}}
    _, dqn = fit(steps=80, algorithm=theirs.TorchRLDQN, model=model)
    action, reward, discount = torch.ones(4, 1), torch.randn(4), torch.tensor([0, 0.5, 0.25, 0.125])
    batch = transitions(torch.randn(4, 4), action, reward, discount, torch.randn(4, 4))
    before, after = batch.observation, batch.next_observation
    with dqn.loss_module.target_value_network_params.to_module(
        dqn.policy.network.actor, preserve_module_state=False
    ):
        best = dqn.policy.network.distribution(after).values.amax(1)
    error = dqn.policy.network.distribution(before).of(action) - reward - discount * best
    terms = dqn.loss(batch)
    torch.testing.assert_close(terms["loss"], error.square().mean())
    torch.testing.assert_close(terms["priority"], error.abs())


def test_a_torchrl_algorithm_can_be_copied_averaged_and_loaded():
    run, sac = fit(
        "Aim-v0", 96, algorithm=theirs.TorchRLSAC, callbacks=[EMAWeightAveraging(decay=0.5)]
    )
    for twin in (copy.deepcopy(sac), theirs.TorchRLSAC.load_from_checkpoint(run.last_checkpoint)):
        assert_same_weights(dict(twin.named_parameters()), dict(sac.named_parameters()))


class Masked(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {"action_mask": np.array([1, 1, 0])}

    def step(self, action):
        observation, info = self.reset()
        return observation, float(action), True, False, info


class Drawing(lit_rl.Network):
    def __init__(self, spec, kind, bound=1.0):
        super().__init__()
        inputs, kind, options = spec.observation_space.shape[0], getattr(modules, kind), {}
        layers, keys = nn.Linear(inputs, spec.outputs), ["logits"]
        if kind is modules.TanhNormal:
            layers = nn.Sequential(nn.Linear(inputs, 2 * spec.action_size), NormalParamExtractor())
            keys, options = ["loc", "scale"], {"low": -bound, "high": bound}
        elif kind in (modules.Delta, modules.TanhDelta):
            keys = ["param"]
        masks = kind is modules.MaskedCategorical
        self.actor = modules.ProbabilisticActor(
            TensorDictModule(layers, ["observation"], keys),
            {"logits": "logits", "mask": "action_mask"} if masks else keys,
            distribution_class=kind,
            distribution_kwargs=options,
            return_log_prob=True,
        )
        self.critic = modules.ValueOperator(nn.Linear(inputs, 1), ["observation"])


def drawing(kind, **arguments):
    return {"network": {"class_path": Drawing, "init_args": {"kind": kind} | arguments}}


@pytest.mark.parametrize(
    ("env", "kind"),
    [("Aim-v0", "TanhNormal"), ("CartPole-v1", "OneHotCategorical"), (Masked, "MaskedCategorical")],
)
def test_the_loss_sees_the_policy_that_acted(env, kind):
    run, _ = fit(env, 1, algorithm=theirs.TorchRLPPO, model=drawing(kind) | {"lr": 1e-12})
    assert run.metrics()[0]["kl_approx"] == pytest.approx(0, abs=1e-4)
    assert run.metrics()[0]["clip_fraction"] == 0


@pytest.mark.parametrize("kind", ["Delta", "TanhDelta"])
def test_a_deterministic_actor_gets_the_exploration_noise(kind):
    space = gym.spaces.Box(-1, 1, (2,))
    # Few enough steps that the loss is never called.
    model = drawing(kind) | RAW | {"exploration": {"noise": 0.05}, "learning_starts": 1}
    policy = untrained(lit_rl.OffPolicy, space, space, **model).policy
    actions = policy.act_batch(torch.zeros(20_000, 2), greedy=False)
    assert actions.std(0).tolist() == pytest.approx([0.05, 0.05], rel=0.03)


def test_an_absolute_error_is_the_priority_as_it_is():
    model = {"replay": {"prioritized": True}}
    _, sac = fit("Aim-v0", 80, algorithm=theirs.TorchRLSAC, model=model)
    zeros, reward = torch.zeros(2, 1), torch.tensor([100.0, 200.0])
    terms = sac.loss(transitions(zeros, zeros, reward, 0 * reward, zeros))
    assert terms["priority"].diff().item() == pytest.approx(100, abs=1e-3)


class OwnCritic(lit_rl.TorchRLOnPolicy):
    def make_loss(self):
        critic = copy.deepcopy(self.policy.network.critic)
        return objectives.ClipPPOLoss(self.policy.network.actor, critic)


class WithoutTargetEntropy(theirs.TorchRLSAC):
    def make_loss(self):
        critic = modules.ValueOperator(theirs.mlp(4, 1), ["observation", "action"])
        return objectives.SACLoss(self.policy.network.actor, critic)


@pytest.mark.parametrize(
    ("algorithm", "env", "model", "expected"),
    [
        (theirs.TorchRLSAC, "Aim-v0", drawing("TanhNormal", bound=2.0), "TanhNormal"),
        (theirs.TorchRLPPO, Masked, drawing("OneHotCategorical"), "action_mask"),
        (OwnCritic, "Aim-v0", drawing("TanhNormal"), "critic"),
        (WithoutTargetEntropy, "Aim-v0", {}, "target_entropy"),
    ],
)
def test_a_loss_that_would_learn_something_else_is_refused(algorithm, env, model, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit(env, algorithm=algorithm, model=model)
