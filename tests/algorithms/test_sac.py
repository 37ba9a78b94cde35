from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss

import lit_rl
from tests.helpers import (
    RAW,
    Batches,
    assert_compiled_equals_eager,
    curve,
    fit,
    slow,
    transitions,
    untrained,
)
from tests.space_envs import AnySpaces


class Actor(nn.Module):
    """Reseeds, so that both libraries draw the same noise."""

    def __init__(self, network):
        super().__init__()
        self.body, self.head = network.actor, network.action_head
        self.head.register_forward_hook(lambda *_: torch.manual_seed(1) and None)

    def forward(self, observation):
        mean, log_std = self.head(self.body(observation)).chunk(2, -1)
        return mean, log_std.exp()


class Critic(nn.Module):
    """One of the twins, in plain layers."""

    def __init__(self, twins, index):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*weight.shape[1:]) for weight in twins.weights)
        for layer, weight, bias in zip(self.layers, twins.weights, twins.biases, strict=True):
            layer.load_state_dict({"weight": weight[index].T, "bias": bias[index, 0]})
        self.norm = nn.LayerNorm(8, elementwise_affine=False) if twins.layer_norm else nn.Identity()

    def forward(self, observation, action):
        x = torch.cat([observation, action], -1)
        for layer in self.layers[:-1]:
            x = self.norm(layer(x)).relu()
        return self.layers[-1](x)


@pytest.mark.filterwarnings("ignore:.*target network updater")
@pytest.mark.parametrize("layer_norm", [False, True])
def test_the_losses_and_their_gradients_agree_with_torchrl(layer_norm):
    model = {"hidden_sizes": [8, 8], "network": {"layer_norm": layer_norm, "temperature_init": 0.3}}
    sac = untrained(lit_rl.SAC, spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,)), **model)
    network = sac.policy.network
    for weight in sac.target_network.parameters():
        nn.init.normal_(weight)
    ended, reward, action = torch.rand(64, 1) < 0.3, torch.randn(64, 1), torch.rand(64, 2)
    discount = 0.9 * ~ended[:, 0]
    batch = transitions(torch.randn(64, 3), action, reward[:, 0], discount, torch.randn(64, 3))
    before, after = batch.observation, batch.next_observation

    def critics(twins):
        return [ValueOperator(Critic(twins, i), ["observation", "action"]) for i in range(2)]

    module = TensorDictModule(Actor(network), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(
        module, ["loc", "scale"], spec=Bounded(-1, 1, (2,)), distribution_class=TanhNormal
    )
    oracle = SACLoss(
        actor, critics(network.critics), loss_function="l2", alpha_init=0.3, target_entropy=-1
    )
    oracle.make_value_estimator(gamma=0.9)
    lagging = torch.stack([TensorDict.from_module(x).data for x in critics(sac.target_network)])
    oracle.target_qvalue_network_params.data.update_(lagging)
    outcome = after | {"reward": reward, "done": ended, "terminated": ended}
    theirs, ours = (
        oracle(TensorDict(before | {"action": action, "next": outcome}, [64])),
        sac.loss(batch),
    )
    names = {
        "value_loss": "loss_qvalue",
        "policy_loss": "loss_actor",
        "temperature_loss": "loss_alpha",
    }
    for name, other in names.items():
        torch.testing.assert_close(ours[name], theirs[other], atol=1e-4, rtol=1e-4)
    first_layer = oracle.qvalue_network_params["module", "layers", "0", "weight"]
    actor_weight = network.actor[0].weight
    found = torch.autograd.grad(
        ours["loss"], [actor_weight, network.critics.weights[0], network.log_temperature]
    )
    total = sum(theirs[name] for name in names.values())
    expected = torch.autograd.grad(total, [actor_weight, first_layer, oracle.log_alpha])
    torch.testing.assert_close((found[0], found[1].mT, found[2]), expected, atol=1e-4, rtol=1e-4)


class AsShown(lit_rl.Network):
    """The observation holds the means and the log standard deviations."""

    def __init__(self, spec):
        super().__init__()

    def actor(self, observation):
        return observation["observation"]


def test_log_probabilities_with_uneven_bounds_are_torchrls_but_for_the_scale():
    low, high = torch.tensor([10.0, -3.0]), torch.tensor([14.0, 0.5])
    both = spaces.Box(-99, 99, (4,)), spaces.Box(low.numpy(), high.numpy())
    policy = untrained(lit_rl.SAC, *both, **RAW, network=AsShown).policy
    mean, log_std = torch.randn(100, 2), -torch.rand(100, 2)

    def draw(mean):
        shown = {"observation": torch.cat([mean, log_std], 1)}
        return policy.network.distribution(shown).numbers.sample_with_log_prob()

    def scaled(action):
        return low + (high - low) * (action + 1) / 2

    torch.testing.assert_close(policy.act_batch(torch.cat([mean, log_std], 1)), scaled(mean.tanh()))
    sample, log_prob = draw(mean)
    expected = TanhNormal(mean, log_std.exp(), low=low, high=high).log_prob(scaled(sample))
    found = log_prob - ((high - low) / 2).log().sum()
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    assert draw(mean + 50)[1].isfinite().all()


def test_the_first_steps_are_uniform_and_then_come_several_updates_a_step():
    model, batches = {"learning_starts": 2000, "updates_per_step": 2.5}, Batches()
    run, _ = fit("Aim-v0", 2016, algorithm=lit_rl.SAC, model=model, callbacks=[batches])
    actions = torch.cat([batch["action"].flatten() for batch in batches.seen[:-1]])
    assert np.histogram(actions, 5, (-1, 1))[0] == pytest.approx([400] * 5, abs=60)
    assert run.metrics()[-1]["updates"] == 40


def test_a_policy_from_init_from_plays_its_own_first_steps():
    def first_actions(**keys):
        data, model = {"num_envs": 1}, RAW | {"network": AsShown}
        fit(
            env,
            4,
            algorithm=lit_rl.SAC,
            model=model,
            data=data,
            callbacks=[spy := Batches()],
            **keys,
        )
        return spy.seen[0]["action"]

    # A mean of 5, with little noise.
    shown = spaces.Box(np.float32([5, -3]), np.float32([5.1, -2.9]))
    env = partial(AnySpaces, shown, spaces.Box(-1, 1, (1,)))
    assert first_actions(run_dir="first").min() < 0.99 < first_actions(init_from="first").min()


@pytest.mark.usefixtures("inductor_only_with_all")
def test_the_compiled_update_equals_the_eager_one(notices):
    model = {"replay": {"prioritized": True, "n_step": 2}, "optimizer": {"max_grad_norm": 0.5}}
    keys = {"algorithm": lit_rl.SAC, "model": model}
    (eager, _), (compiled, _) = assert_compiled_equals_eager(notices, "Dice-v0", 96, **keys)
    assert curve(compiled)[0] == pytest.approx(curve(eager)[0], rel=1e-3)


@pytest.mark.parametrize("precision", ["32-true", slow("bf16-mixed")])
def test_it_learns_and_tunes_its_entropy(precision):
    model = {"lr": 1e-2, "updates_per_step": 0.25, "network": {"temperature_init": 0.1}}
    model |= {"optimizer": {"final_lr_factor": 0.1}, "rollout_steps": 16}
    # The entropy trails its target until the size of the rewards in the buffer has settled.
    run, _ = fit("Aim-v0", 5000, algorithm=lit_rl.SAC, model=model, precision=precision)
    assert lit_rl.evaluate(run.last_checkpoint, episodes=50)["return_mean"] > -0.1
    assert run.metrics()[-1]["entropy"] == pytest.approx(-0.5, abs=0.15)


@pytest.mark.parametrize(
    "space", [spaces.Box(0, np.inf), spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, 0)])]
)
def test_actions_that_it_cannot_span_are_refused(space):
    with pytest.raises(lit_rl.InputError, match=r"SAC.*bounds"):
        untrained(lit_rl.SAC, spaces.Discrete(2), space)


def test_the_action_penalty_by_hand_on_every_other_sample():
    both = spaces.Box(-99, 99, (4,)), spaces.Box(-1, 1, (2,))
    objective = {"action_penalty": 0.7, "actor_stride": 2}
    sac = untrained(lit_rl.SAC, *both, **RAW, network=AsShown, objective=objective)
    means = torch.tensor([[0.5, 0.0], [0.9, 0.9], [-0.1, 0.3], [0.9, 0.9]]).atanh()
    seen, zeros = torch.cat([means, torch.zeros(4, 2)], 1), torch.zeros(4)

    def policy_loss(weight):
        sac._penalty_weight.fill_(weight)
        torch.manual_seed(0)
        return sac.loss(transitions(seen, means, zeros, zeros, seen))["policy_loss"].item()

    assert policy_loss(0.7) - policy_loss(0) == pytest.approx(0.7 * (0.25 + 0.1) / 2, abs=1e-5)


def test_the_action_penalty_fades_and_spares_a_policy_from_init_from(monkeypatch):
    keys = {"algorithm": lit_rl.SAC, "model": {"objective": {"action_penalty": 2.0}}}
    _, sac = fit("Aim-v0", 64 + 64, **keys)
    assert sac._penalty_weight == 2 / 2**6  # its last batch began three quarters of the way
    monkeypatch.setattr("lit_rl.algorithms.sac._PENALTY_HALF_LIFE", 4)
    _, sac = fit("Aim-v0", 64 + 48, run_dir="first", **keys)
    assert sac._penalty_weight == 2 / 2**8  # its last batch came after 32 updates
    _, sac = fit("Aim-v0", 80, init_from="first", **keys)
    assert sac._penalty_weight == 0
    assert fit("Aim-v0", 96, model=sac)[1]._penalty_weight == 0


@pytest.mark.parametrize(("slow_start", "steps", "tau"), [(128, 1, 0.05), (16, 3, 0.2)])
def test_a_slow_start_has_one_step_targets_and_a_rising_tau(slow_start, steps, tau):
    class Watched(lit_rl.SAC):
        def learn(self, updates, at_once):
            self.discounts = []
            super().learn(updates, at_once)

        def loss(self, minibatch):
            self.discounts += minibatch.discount.tolist()
            self.before = [target.clone() for target, _ in self.target_pairs()]
            return super().loss(minibatch)

    model = {"gamma": 0.5, "replay": {"n_step": 3}, "target": {"tau": 0.2}, "lr": 0.1}
    model["objective"] = {"slow_start": slow_start}
    _, sac = fit("Pendulum-v1", 64 + 32, algorithm=Watched, model=model)  # twice 16 updates
    assert min(sac.discounts) == 0.5**steps
    for before, (target, online) in zip(sac.before, sac.target_pairs(), strict=True):
        torch.testing.assert_close(target, before + tau * (online - before))


def test_the_critics_units_keep_weights_of_length_one():
    model = {
        "lr": 0.1,
        "hidden_sizes": [8, 8],
        "network": {"layer_norm": True, "unit_weights": True},
    }
    *hidden, last = fit("Aim-v0", 96, algorithm=lit_rl.SAC, model=model)[
        1
    ].policy.network.critics.weights
    for weight in hidden:
        torch.testing.assert_close(weight.norm(dim=1), torch.ones(2, 8))
    assert (last.norm(dim=1) - 1).abs().min() > 1e-3
    with pytest.raises(lit_rl.InputError, match="needs layer_norm"):
        lit_rl.SAC(network={"unit_weights": True})
