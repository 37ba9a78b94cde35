"""A user's whole network: it learns, and survives all that the built-in one does."""

import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import Callback
from torch import distributions, nn

import lit_rl
from lit_rl.networks import distributions as ours
from lit_rl.networks.foreign import TorchDistribution
from tests import networks_of_users as theirs
from tests.helpers import assert_same_weights, curve, fit, in_the_rewards_unit, slow, weights
from tests.onnx_checks import assert_same_actions
from tests.space_envs import Legal

FAST = {
    lit_rl.PPO: {"lr": 3e-3, "epochs": 4, "rollout_steps": 8},
    lit_rl.SAC: {"lr": 1e-2, "updates_per_step": 0.15, "optimizer": {"final_lr_factor": 0.1}},
    lit_rl.DQN: {
        "lr": 1e-2,
        "updates_per_step": 0.06,
        "gamma": 0.9,
        "target": {"every_updates": 10},
    },
}
LEGAL = "tests.space_envs:Legal"


@pytest.mark.parametrize(
    ("algorithm", "network", "env", "way", "good"),
    [
        (lit_rl.PPO, theirs.OnlyCritic, "Aim-v0", None, -0.2),
        slow(lit_rl.PPO, theirs.SharedTrunk, "Aim-v0", None, -0.2),
        (lit_rl.PPO, theirs.Beta, "Aim-v0", None, -0.2),
        slow(lit_rl.PPO, theirs.Pair, "Aim-v0", None, -0.2),
        (lit_rl.PPO, theirs.Categorical, LEGAL, "key", 0.95),
        slow(lit_rl.PPO, theirs.OnlyActor, LEGAL, "list", 0.95),
        (lit_rl.PPO, theirs.Listed, LEGAL, "list", 0.95),
        (lit_rl.DQN, theirs.OnlyActor, LEGAL, "key", 0.95),
        (lit_rl.SAC, theirs.Ensemble, "Aim-v0", None, -0.2),
        slow(lit_rl.SAC, theirs.Probabilistic, "Aim-v0", None, -0.2),
    ],
)
def test_it_learns_loads_and_exports(algorithm, network, env, way, good):
    kwargs = {"way": way} if way else {}
    model, data = FAST[algorithm] | {"network": network}, {"env_kwargs": kwargs, "num_envs": 16}
    run, module = fit(env, 2560, algorithm=algorithm, model=model, data=data)
    assert lit_rl.evaluate(run.last_checkpoint, 50)["return_mean"] > good  # chance: -0.5, 0.6
    made = Legal(way) if way else gym.make(env)
    observations = [made.reset(seed=seed)[0] for seed in range(4)]
    loaded = lit_rl.load(run.last_checkpoint)
    assert [loaded.act(x) for x in observations] == [module.policy.act(x) for x in observations]
    if network is not theirs.OnlyCritic:
        assert_same_actions(run.last_checkpoint, [observations])


def test_quantiles_may_be_given_for_the_listed_actions_only():
    network = {"class_path": theirs.Listed, "init_args": {"quantiles": 3}, "quantiles": 3}
    model = FAST[lit_rl.DQN] | {"network": network}
    data = {"env_kwargs": {"way": "list"}, "num_envs": 16}
    run, _ = fit(LEGAL, 2560, algorithm=lit_rl.DQN, model=model, data=data)
    assert lit_rl.evaluate(run.last_checkpoint, 50)["return_mean"] > 0.95


class ScoresAll(theirs.OnlyActor):
    scores_listed_actions = True


class ScoresOne(theirs.Listed):
    def actor(self, observation):
        return self.body(observation)[:, :1]


class Undeclared(theirs.Listed):
    scores_listed_actions = False


@pytest.mark.parametrize(
    ("network", "way", "expected"),
    [
        (ScoresAll, "key", "legal_actions"),
        (ScoresAll, "list", r"\[batch, listed actions\]"),
        (ScoresOne, "list", r"ScoresOne.*\[3, 2\].*\[3, 1\]"),
        (Undeclared, "list", "scores_listed_actions"),
    ],
)
def test_listed_scores_need_a_list_its_length_and_the_attribute(network, way, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit(LEGAL, 64, model={"network": network}, data={"env_kwargs": {"way": way}})


def test_a_mapped_distribution_has_the_density_of_its_affine_transform():
    beta = distributions.Beta(torch.rand(5, 2) + 1, torch.rand(5, 2) + 1)
    oracle = distributions.TransformedDistribution(beta, distributions.AffineTransform(-1, 2))
    ours = TorchDistribution(beta, discrete=False)
    action, log_prob = ours.sample_with_log_prob()
    torch.testing.assert_close(log_prob, oracle.log_prob(action).sum(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.log_prob(action), log_prob, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.entropy(), beta.entropy().sum(1) + 2 * np.log(2))
    torch.testing.assert_close(ours.mode(), 2 * beta.mean - 1)


def test_sacs_actor_loss_leaves_a_users_critics_alone():
    class ActorOnly(lit_rl.SAC):
        def loss(self, minibatch):
            return {"loss": super().loss(minibatch)["policy_loss"]}

    class Look(Callback):
        def on_after_backward(self, trainer, sac):
            reached.update(name for name, x in sac.named_parameters() if x.grad is not None)

    reached = set()
    fit("Aim-v0", 80, algorithm=ActorOnly, model={"network": theirs.Ensemble}, callbacks=[Look()])
    assert reached
    assert all("built_in_actor" in name for name in reached)


def test_batch_norm_learns_its_statistics_only_in_updates_and_resumes_exactly():
    def train(name, steps):
        model = {"network": theirs.BatchNorm, "target": {"tau": 1.0}}
        return fit(
            "Pendulum-v1",
            steps,
            algorithm=lit_rl.SAC,
            model=model,
            run_dir=name,
            eval_every=80,
            eval_max_steps=5,
        )

    train("broken", 80)
    (run, sac), (unbroken, _) = train("broken", 96), train("unbroken", 96)
    assert_same_weights(weights(run), weights(unbroken))
    norm = sac.policy.network.critic.layers[1]
    assert norm.num_batches_tracked == sac.updates == 32
    assert not any(layer.training for layer in sac.policy.modules())
    assert_same_weights(sac.target_network.module.layers[1].running_mean, norm.running_mean)


def test_it_is_named_by_flags_recorded_in_the_config_and_starts_another_run(notices):
    keys = {"total_steps": 128, "eval_every": 0, "data": {"num_envs": 1}}
    network = {"class_path": theirs.OnlyActor, "init_args": {"scale": 0.5}}
    run = lit_rl.train("ppo_default", model={"network": network, "lr": 1e-9}, **keys)
    assert [x for x in notices.messages if "networks_of_users.OnlyActor" in x and "critic" in x]
    assert curve(lit_rl.train(run.config_file, run_dir="again")) == curve(run)
    tuned = lit_rl.train(run.config_file, run_dir="tuned", init_from=run, seed_everything=5)
    assert_same_weights(*(in_the_rewards_unit(lit_rl.load(x)) for x in (tuned, run)), 1e-5)
    with pytest.raises(lit_rl.InputError, match=r"model\.network\.init_args"):
        lit_rl.train(
            run.config_file, total_steps=256, model={"network": {"init_args": {"scale": 2}}}
        )
    with pytest.raises(lit_rl.InputError, match=r"class_path.*OnlyActor"):
        lit_rl.train("ppo_default", init_from=run, **keys)


class Narrow(theirs.OnlyActor):
    def forward(self, observation):
        return super().forward(observation)[:, :1]


class Nameless(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.pi = nn.Linear(4, 2)


class TakesATensor(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.actor = nn.Linear(4, 2)


class Gaussian(theirs.OnlyActor):
    def forward(self, observation):
        return distributions.Normal(super().forward(observation)[:, :1], 1.0)


def local_class():
    class Local(theirs.OnlyActor):
        pass

    return Local


class Swap(Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda _, ppo: ppo.policy.network.actor.__setitem__(1, nn.ReLU()))


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (Narrow, r"spec.outputs.*\[3, 2\].*\[3, 1\]"),
        (Nameless, "actor.*critic.*forward"),
        (TakesATensor, "dict.*observation"),
        (Gaussian, "Gaussian.*Discrete"),
        (local_class(), "Local"),
        (nn.Linear(4, 2), "Linear"),
        ("torch.nn.Linear", "Linear.*lit_rl.Network"),
        ({"class_path": theirs.OnlyActor, "memory": "gru"}, "memory"),
        ({"class_path": theirs.OnlyActor, "init_args": {"size": 3}}, "'size'"),
        (
            {"class_path": theirs.OnlyActor, "init_args": {"scale": torch.tensor([1.0, 2])}},
            "init_args",
        ),
        ({"init_args": {"scale": 2}}, "model.network.class_path"),
        ({"encoders": {"observation": functools.partial(nn.Identity)}}, "functools.partial"),
    ],
)
def test_what_could_not_train_or_load_is_refused_before_anything_is_written(network, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit(model={"network": network})
    assert not list(Path().iterdir())


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_a_swapped_layer_is_refused_before_the_first_update(hook):
    ppo = lit_rl.PPO(rollout_steps=8)
    with pytest.raises(lit_rl.InputError, match=r"lit_rl\.Network"):
        fit(model=ppo, callbacks=[Swap(hook)])
    assert ppo.updates == 0


def test_an_edited_class_does_not_load_as_another_policy(monkeypatch, notices):
    run, _ = fit(model={"network": theirs.OnlyActor}, run_dir="run")
    monkeypatch.setattr(theirs.OnlyActor, "forward", lambda self, x: self.body(x).relu())
    with pytest.raises(lit_rl.InputError, match=r"network.*class"):
        lit_rl.load(run)
    fit(steps=384, model={"network": theirs.OnlyActor}, run_dir="run")
    assert [x for x in notices.records if x.levelname == "WARNING" and "weights" in x.message]


class Misspelt(theirs.OnlyActor):
    def __init__(self, spec):
        super().__init__(spec)
        self.value_net = theirs.Body(spec, 1)


def test_weights_that_no_role_uses_are_named(notices):
    fit(steps=1, model={"network": Misspelt})
    assert "value_net" in notices.text


def test_the_critic_of_a_users_network_can_have_its_own_rate():
    _, ppo = fit(steps=1, model={"network": theirs.SharedTrunk, "critic_lr": 0.1})
    (group,) = ppo.parameter_groups()
    assert group["params"] == list(ppo.policy.network.critic.parameters())


def test_without_rsample_the_entropy_and_its_gradient_are_still_estimated():
    torch.manual_seed(0)
    scale = torch.tensor(2.0, requires_grad=True)
    twice = distributions.Independent(distributions.Normal(torch.zeros(10**5, 2, 1), scale), 1)
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(torch.ones(10**5, 2)), twice
    )
    entropy = TorchDistribution(mixture, discrete=False).entropy().mean()
    assert entropy.item() == pytest.approx(distributions.Normal(0, 2).entropy().item(), abs=0.02)
    assert torch.autograd.grad(entropy, scale)[0].item() == pytest.approx(1 / 2, abs=0.05)


def test_the_greedy_action_of_a_distribution_without_a_mean_is_its_centre():
    cauchy = distributions.Cauchy(torch.tensor([[0.25]]), 1)
    assert TorchDistribution(cauchy, discrete=False).mode().item() == 0.25


def test_a_gaussian_with_a_deviation_for_each_state_has_one_entropy_a_sample():
    log_std = torch.tensor([[0.0, 1.0], [2.0, -1.0], [0.5, 0.5]])
    expected = distributions.Normal(0, log_std.exp()).entropy().sum(1)
    torch.testing.assert_close(ours.Gaussian(torch.zeros(3, 2), log_std).entropy(), expected)
