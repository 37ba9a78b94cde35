from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import Callback
from torch import nn

import lit_rl
from tests.helpers import (
    assert_compiled_equals_eager,
    assert_same_weights,
    curve,
    fit,
    slow,
    transitions,
    untrained,
    weights,
)
from tests.onnx_checks import assert_same_actions

OFTEN = {"target": {"every_updates": 5}, "replay": {"max_priority_every": 5}}


def fit_td7(env="Pendulum-v1", steps=96, model=None, **keys):
    return fit(env, steps, algorithm=lit_rl.TD7, model=OFTEN | (model or {}), **keys)


def random_td7(**keys):
    both = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))
    return randomised(untrained(lit_rl.TD7, *both, hidden_sizes=[6, 5], **keys))


def randomised(td7):
    for weight in td7.parameters():  # so that no two copies agree
        nn.init.normal_(weight, std=0.6)
    td7.updating = {"main", "critic", "embedding"}
    return td7


def random_transitions(size=32):
    before, after = torch.randn(2, size, 3)
    action, discount = 2 * torch.rand(size, 2) - 1, 0.9 * (torch.rand(size) < 0.7)
    return transitions(before, action, torch.randn(size), discount, after)


def through(module, x, activation=lambda x: np.where(x > 0, x, np.expm1(x))):
    """One sample through a module's dense layers, in NumPy."""
    layers = [x for x in module.modules() if isinstance(x, nn.Linear)]
    for layer in layers:
        x = layer.weight.detach().double().numpy() @ x + layer.bias.detach().numpy()
        x = x if layer is layers[-1] else activation(x)
    return x


def scaled(x):
    return x / np.abs(x).mean()


def embed(embeddings, state, action):
    z = scaled(through(embeddings.state, state))
    return z, through(embeddings.dynamics, np.r_[z, action])


def act(actor, embeddings, state):
    inputs = np.r_[scaled(through(actor.first, state)), scaled(through(embeddings.state, state))]
    return np.tanh(through(actor.rest, inputs, lambda x: np.maximum(x, 0)))


def values(critics, embeddings, state, action):
    z, next_z = embed(embeddings, state, action)
    firsts = [scaled(through(x, np.r_[state, action])) for x in critics.first]
    pairs = zip(critics.rest, firsts, strict=True)
    return np.array([through(rest, np.r_[first, next_z, z])[0] for rest, first in pairs])


@pytest.mark.parametrize("beta", [0, 1])
def test_the_losses_agree_with_a_calculation_by_hand(beta):
    td7, batch = random_td7(replay={"beta_start": beta, "beta_end": beta}), random_transitions()
    network = td7.policy.network
    td7.target_range.extents.fill_(torch.inf)
    futures = td7.target_value(SimpleNamespace(**vars(batch) | {"reward": 0, "discount": 1}))
    low, high = futures.quantile(torch.tensor([0.25, 0.75])).tolist()
    td7.target_range.extents.copy_(torch.tensor([-low, high]))
    torch.manual_seed(1)
    noises = (0.2 * torch.randn(32, 2)).clamp(-0.5, 0.5).numpy()
    rows, fixed, older = [], network.fixed_embeddings, td7.target_embeddings
    for i, noise in enumerate(noises):
        state = batch.observation["observation"][i].numpy()
        following = batch.next_observation["observation"][i].numpy()
        action, reward, discount = batch.action[i].numpy(), batch.reward[i], batch.discount[i]
        prediction = embed(network.embeddings, state, action)[1]
        next_z = embed(network.embeddings, following, action)[0]
        next_action = np.clip(act(td7.target_actor, older, following) + noise, -1, 1)
        future = values(td7.target_critics, older, following, next_action).min()
        target = reward.item() + discount.item() * np.clip(future, low, high)
        errors = np.abs(values(network.critics, fixed, state, action) - target)
        chosen = act(network.actor_layers, fixed, state)
        rows.append(
            {
                "embedding_loss": np.mean((prediction - next_z) ** 2),
                "value_loss": np.where(
                    (errors < 1) | bool(beta), errors**2 / 2, errors - 0.5
                ).sum(),
                "policy_loss": -values(network.critics, fixed, state, chosen).mean(),
                "priority": max(1, *errors),
                "target": target,
                "is_clamped": not low < future < high,
            }
        )
    expected = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    assert set(expected["is_clamped"]) == {True, False}
    torch.manual_seed(1)
    found = {name: x.detach().numpy() for name, x in td7.loss(batch).items()}
    losses = {x: expected[x].mean() for x in ("embedding_loss", "value_loss", "policy_loss")}
    for name, value in (losses | {"loss": sum(losses.values())}).items():
        assert found[name] == pytest.approx(value, rel=1e-4), name
    assert found["priority"] == pytest.approx(expected["priority"], rel=1e-4)
    extents = [-expected["target"].min(initial=0), expected["target"].max(initial=0)]
    assert td7.value_range.extents.tolist() == pytest.approx(extents, rel=1e-4)


def test_offline_the_actor_is_held_near_the_stored_action():
    batch = random_transitions()
    assert "bc_loss" not in random_td7().loss(batch)
    step = {"observation": np.zeros(3), "action": np.zeros(2), "reward": 1, "done": True}
    data = {"dataset": [[step]] * 8}
    td7 = randomised(fit_td7("Dice-v0", 1, {"hidden_sizes": [6, 5]}, data=data)[1])
    network, sizes, distances = td7.policy.network, [], []
    for state, action in zip(batch.observation["observation"].numpy(), batch.action, strict=True):
        chosen = act(network.actor_layers, network.fixed_embeddings, state)
        sizes.append(np.abs(values(network.critics, network.fixed_embeddings, state, chosen)))
        distances.append((chosen - action.numpy()) ** 2)
    expected = 0.1 * np.mean(sizes) * np.mean(distances)
    assert td7.loss(batch)["bc_loss"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("term", "part"),
    [("embedding_loss", "embeddings"), ("value_loss", "critics"), ("policy_loss", "actor_layers")],
)
def test_each_loss_reaches_only_its_own_weights(term, part):
    td7 = random_td7()
    td7.loss(random_transitions())[term].backward()
    reached = {x for x in td7.parameters() if x.grad is not None}
    assert reached == set(getattr(td7.policy.network, part).parameters())


def test_the_copies_move_up_together_and_the_actor_learns_every_second_time():
    class History(Callback):
        def on_before_optimizer_step(self, trainer, td7, optimizer):
            network = td7.policy.network
            tensors = network.embeddings.state[0].weight, network.actor_layers.first.weight
            seen.append([x.detach().clone() for x in (*tensors, td7.value_range.extents)])

    seen = []
    _, td7 = fit_td7(steps=80, callbacks=[History()])
    assert td7.updates == len(seen) == 16
    embeddings, actors, extents = zip(*seen, strict=True)  # each before an update, from the first
    assert td7.policy.network.fixed_embeddings.state[0].weight.equal(embeddings[15])
    assert td7.target_embeddings.state[0].weight.equal(embeddings[10])
    assert td7.target_actor.first.weight.equal(actors[15])
    assert td7.target_range.extents.equal(extents[14])
    assert [not actors[i].equal(actors[i + 1]) for i in range(4)] == [False, True, False, True]


def test_a_target_that_is_not_a_number_leaves_the_range_alone():
    value_range = random_td7().value_range
    value_range.note(torch.tensor([-1.0, 3.0]))
    value_range.note(torch.tensor([torch.nan, 2.0]))
    assert value_range.clamp(torch.tensor([-5.0, 1.0, 5.0])).tolist() == [-1, 1, 3]


@pytest.mark.parametrize(("every", "highest"), [(None, 9), (4, 2)])
def test_new_transitions_get_the_highest_priority_ever_or_still_there(every, highest):
    class Falling(lit_rl.TD7):
        def loss(self, minibatch):
            if self.env_steps == 48:
                weights_seen.append(minibatch.weight)
            priority = torch.full_like(minibatch.reward, 9 if self.updates == 0 else 2)
            return super().loss(minibatch) | {"priority": priority}

    # With these, an importance weight is the lowest priority over the transition's own.
    replay = {"max_priority_every": every, "alpha": 1, "beta_start": 1, "beta_end": 1}
    model, weights_seen = {"learning_starts": 8, "batch_size": 512, "replay": replay}, []
    fit("Pendulum-v1", 48, algorithm=Falling, model=model)
    assert weights_seen[0].min().item() == pytest.approx(2 / highest, rel=1e-5)


@pytest.mark.usefixtures("inductor_only_with_all")
def test_the_compiled_update_equals_the_eager_one(notices):
    keys = {"algorithm": lit_rl.TD7, "model": OFTEN | {"optimizer": {"eps": 1e-4}}}
    (eager, plain), (compiled, td7) = assert_compiled_equals_eager(notices, "Dice-v0", 96, **keys)
    assert_same_weights(td7.target_range.extents, plain.target_range.extents, tolerance=1e-4)
    assert curve(compiled)[0] == pytest.approx(curve(eager)[0], rel=1e-3)


def test_it_acts_alike_however_it_is_loaded():
    run, td7 = fit_td7(steps=80)
    observations = [td7.policy.observation_space.sample() for _ in range(4)]
    _, tuned = fit_td7(steps=16, init_from=run, model={"normalize": {"observations": True}})
    assert_same_weights(tuned.policy.network.state_dict(), td7.policy.network.state_dict())
    assert_same_weights(lit_rl.TD7.load_from_checkpoint(run).policy.state_dict(), weights(run))
    assert_same_actions(run.last_checkpoint, [observations])
    assert type(lit_rl.load(run).network.module) is lit_rl.TD7Network


@pytest.mark.parametrize("precision", ["32-true", slow("bf16-mixed")])
def test_it_learns(precision):
    model = {"updates_per_step": 0.25, "optimizer": {"final_lr_factor": 0.1}}
    model |= {"learning_starts": 256, "exploration": {"noise": 0.3}, "lr": 1e-2}
    run, _ = fit_td7("Aim-v0", 1600, model=model, precision=precision)
    assert lit_rl.evaluate(run.last_checkpoint, episodes=50)["return_mean"] > -0.1


@pytest.mark.parametrize(
    ("env", "model", "message"),
    [
        ("CartPole-v1", {}, "TD7.*Box"),
        ("Pendulum-v1", {"hidden_sizes": []}, "model.hidden_sizes"),
        ("Pendulum-v1", {"network": "tests.networks_of_users.OnlyActor"}, "lit_rl.TD7Network"),
        ("Pendulum-v1", {"exploration": {"epsilon": 0.1}}, "exploration.epsilon"),
    ],
)
def test_what_cannot_work_is_refused(env, model, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit_td7(env, model=model)
