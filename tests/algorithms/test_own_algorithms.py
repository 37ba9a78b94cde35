"""The public bases, and TorchRL's losses on them."""

import copy

import pytest
import torch
from gymnasium.spaces import Box
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

import lit_rl
from lit_rl.algorithms.off_policy import Transitions
from tests import networks_of_users as theirs
from tests.helpers import assert_same_weights, fit, weights
from tests.jobs import DumpRank, dumps, run_job, with_callback, write_config


class Imitates(lit_rl.OffPolicy):
    """Two groups, of which the second learns on every third update."""

    default_network = theirs.OnlyActor

    def build_modules(self):
        self.guess = nn.Linear(1, 1)

    def parameter_groups(self):
        return [{"name": "guess", "params": self.guess.parameters(), "lr": 0.1}]

    def groups_to_update(self, number):
        return ["main"] if number % 3 else None

    def loss(self, minibatch):
        action = self.policy.network.distribution(minibatch.observation).mode()
        terms = {"loss": (action - minibatch.action).square().mean()}
        if "guess" in self.updating:
            error = (self.guess(minibatch.action[:, :1])[:, 0] - minibatch.reward).square().mean()
            terms = {"loss": terms["loss"] + error, "guess_error": error}
        return terms


def step_counts(module):
    (adam,) = module.trainer.optimizers
    return {name.split(".")[0]: int(adam.state[x]["step"]) for name, x in module.named_parameters()}


def test_a_group_that_is_left_out_keeps_its_weights_and_state_on_both_paths():
    eager, module = fit("Dice-v0", 112, algorithm=Imitates)
    assert step_counts(module) == {"policy": 48, "guess": 16}
    assert module.trainer.global_step == module.updates == 48
    assert not any("target" in name for name in module.state_dict())
    compiled, twin = fit("Dice-v0", 112, algorithm=Imitates, model={"compile": True})
    assert twin.compiler.obstacle is None
    assert step_counts(twin) == step_counts(module)
    assert_same_weights(list(twin.parameters()), list(module.parameters()), 2e-5)
    assert compiled.metrics()[0]["guess_error"] == pytest.approx(
        eager.metrics()[0]["guess_error"], rel=1e-3
    )


class ChangeOfMind(Callback):
    """One weight starts frozen and then learns; another is frozen in mid-run."""

    def setup(self, trainer, module, stage):
        self.layers = module.policy.network.body.layers
        self.layers[0].weight.requires_grad_(False)

    def on_train_batch_end(self, trainer, module, *_):
        if module.env_steps == 256:
            self.layers[0].weight.requires_grad_(True)
            self.layers[0].bias.requires_grad_(False)


def test_two_ranks_agree_with_partial_updates_and_frozen_layers():
    model = {"learning_starts": 100, "batch_size": 16, "updates_per_step": 0.1, "buffer_size": 500}
    config = write_config(
        algorithm="tests.algorithms.test_own_algorithms.Imitates",
        env="tests.envs:Dice-v0",
        model=model,
        trainer={"devices": 2},
        total_steps=640,
        keep_every=384,
    )
    changes = with_callback(ChangeOfMind).replace(__name__, "tests.algorithms.test_own_algorithms")
    run_job(config, changes, with_callback(DumpRank))
    assert_same_weights(*(rank["weights"] for rank in dumps()))
    run = lit_rl.Run("job")
    middle, end = lit_rl.load(run.numbered_checkpoint(384)).state_dict(), weights(run)
    name = "network.module.body.layers.0"
    assert not torch.equal(middle[f"{name}.weight"], end[f"{name}.weight"])
    assert torch.equal(middle[f"{name}.bias"], end[f"{name}.bias"])


def test_a_target_of_a_target_stays_a_generation_behind():
    class Generations(Imitates):
        def build_modules(self):
            super().build_modules()
            self.fixed = self.make_target(self.guess)
            self.older = self.make_target(self.fixed)

        def on_before_optimizer_step(self, optimizer):
            seen.append(self.guess.weight.item())

    seen, target = [], {"every_updates": 3, "tau": 1.0}
    _, module = fit("Dice-v0", 112, algorithm=Generations, model={"target": target})
    assert module.fixed.weight.item() == module.guess.weight.item() != seen[-1]
    assert module.older.weight.item() == seen[-1]


def test_exploration_is_uniform_and_then_gaussian_around_the_action():
    network = (
        lit_rl.OffPolicy(network=theirs.OnlyActor)
        .build_policy(Box(-1, 1, (2,)), Box(-1, 1, (2,)))
        .network
    )
    network.requires_grad_(False)
    network.module.scale, observation = 0.0, {"observation": torch.zeros(20_000, 2)}
    network.noise.fill_(0.1)
    assert network.distribution(observation).sample().std() == pytest.approx(0.1, rel=0.03)
    network.epsilon.fill_(1)
    assert network.distribution(observation).sample().std() == pytest.approx(3**-0.5, rel=0.03)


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
    before, after = ({"observation": torch.randn(4, 4)} for _ in range(2))
    action, reward, discount = torch.ones(4, 1), torch.randn(4), torch.tensor([0, 0.5, 0.25, 0.125])
    weight = torch.ones(4)
    with dqn.loss_module.target_value_network_params.to_module(
        dqn.policy.network.actor, preserve_module_state=False
    ):
        best = dqn.policy.network.distribution(after).values.amax(1)
    error = dqn.policy.network.distribution(before).of(action) - reward - discount * best
    terms = dqn.loss(Transitions(before, action, reward, discount, after, weight))
    torch.testing.assert_close(terms["loss"], error.square().mean())
    torch.testing.assert_close(terms["priority"], error.abs())


def test_a_torchrl_algorithm_can_be_copied_averaged_and_loaded():
    run, sac = fit(
        "Aim-v0", 96, algorithm=theirs.TorchRLSAC, callbacks=[EMAWeightAveraging(decay=0.5)]
    )
    for twin in (copy.deepcopy(sac), theirs.TorchRLSAC.load_from_checkpoint(run.last_checkpoint)):
        assert_same_weights(dict(twin.named_parameters()), dict(sac.named_parameters()))


class Idle(lit_rl.Algorithm):
    def training_step(self, batch, batch_idx):
        return self.policy.network.value({"observation": batch["observation"][0]}).mean()


class Unshared(theirs.TorchRLDQN):
    def make_loss(self):
        return theirs.objectives.DQNLoss(
            copy.deepcopy(self.policy.network.actor), action_space="categorical"
        )


class Misnamed(Imitates):
    def groups_to_update(self, number):
        return ["gues"]


class Forgetful(Imitates):
    def build_modules(self):
        super().build_modules()
        self.make_target(self.guess)


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (Idle, "Call self.optimize"),
        (lit_rl.OffPolicy, "Set model.network.class_path"),
        (Unshared, "would not train the policy"),
        (Misnamed, "no parameter group gues. Did you mean guess"),
        (Forgetful, "in an attribute"),
    ],
)
def test_a_mistake_is_named(algorithm, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit(algorithm=algorithm)


def test_an_algorithm_may_step_lightnings_optimiser_itself():
    class ByHand(lit_rl.Algorithm):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(lit_rl.Rollout(batch, self.policy).network.value_head.bias.sum())
            optimizer.step()

    run, module = fit(algorithm=ByHand)
    assert [row["updates"] for row in run.metrics()] == [1, 2]
    assert module.policy.normalizers[0].moments.samples == 256
