"""The public bases, `Algorithm` and `OffPolicy`."""

import copy

import pytest
import torch
from gymnasium.spaces import Box
from lightning import Callback
from torch import nn

import lit_rl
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


class LogsOnOneRank(Imitates):
    def loss(self, minibatch):
        extra = {"of_one_rank": torch.full((), 7.0)} if self.global_rank == 1 else {}
        return super().loss(minibatch) | extra


def step_counts(module):
    (adam,) = module.trainer.optimizers
    return {name.split(".")[0]: int(adam.state[x]["step"]) for name, x in module.named_parameters()}


@pytest.mark.usefixtures("without_inductor")
def test_a_group_that_is_left_out_keeps_its_weights_and_state_on_both_paths():
    eager, module = fit("Dice-v0", 112, algorithm=Imitates)
    assert step_counts(module) == {"policy": 48, "guess": 16}
    assert module.trainer.global_step == module.updates == 48
    assert not any("target" in name for name in module.state_dict())
    compiled, twin = fit("Dice-v0", 112, algorithm=Imitates, model={"compile": True})
    assert twin.compiler.fallback_reason is None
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
        algorithm="tests.algorithms.test_own_algorithms.LogsOnOneRank",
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
    assert run.metrics()[-1]["of_one_rank"] == 7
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


class TwoLosses(lit_rl.Algorithm):
    def build_modules(self):
        self.extra = nn.Parameter(torch.ones(1))

    def loss(self, observation):
        return {"loss": self.policy.network.value(observation).square().mean()}

    def training_step(self, batch, batch_idx):
        observation = lit_rl.Rollout(batch, self.policy).observation
        self.optimize(observation, loss=lambda _: {"loss": self.extra.square().sum()})
        before = self.extra.item()
        self.optimize(observation)
        return {"metrics": {"moved": self.extra.item() - before, "extra": before}}


def test_on_two_ranks_momentum_does_not_move_a_weight_that_the_loss_left_out():
    run, _ = fit(steps=1, algorithm=TwoLosses, devices=2, strategy="ddp_notebook")
    (row,) = run.metrics()
    assert row["moved"] == 0
    assert row["extra"] < 1


def test_two_ranks_resume_exactly_with_batch_norm_in_a_target():
    def train(name, steps):
        model = {"network": theirs.BatchNorm, "target": {"tau": 0.1}}
        keys = {"devices": 2, "strategy": "ddp_notebook", "run_dir": name}
        return fit("Aim-v0", steps, algorithm=lit_rl.SAC, model=model, **keys)[0]

    train("broken", 96)
    assert_same_weights(weights(train("broken", 128)), weights(train("unbroken", 128)))
