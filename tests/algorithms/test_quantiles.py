import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from torch import nn

import lit_rl
from lit_rl.algorithms.losses import quantile_loss
from tests.algorithms.test_dqn import (
    LEGAL,
    network_for_offers,
    offering,
    random_dqn,
    random_transitions,
)
from tests.helpers import assert_compiled_equals_eager, fit
from tests.onnx_checks import assert_same_actions, shaken
from tests.space_envs import Legal


class Own(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        encoder = spec.encoder()
        hidden = nn.Linear(encoder.width, 32), nn.ReLU()
        self.actor = nn.Sequential(encoder, *hidden, nn.Linear(32, spec.outputs))


def fit_dqn(env, steps, network=None, model=None, **keys):
    model = {"network": {"quantiles": 4} | (network or {})} | (model or {})
    return fit(env, steps, algorithm=lit_rl.DQN, model=model, **keys)


def test_the_loss_by_hand():
    quantiles, target = torch.tensor([[0.0, 1.0]]), torch.tensor([[0.5, 4.0]])
    # The errors are 0.5 and 4 for the quantile 1/4, and -0.5 and 3 for the quantile 3/4.
    plain = (0.5 / 4 + 4 / 4 + 0.5 / 4 + 3 * 3 / 4) / 4
    smooth = (0.125 / 4 + 6 / 4 + 0.125 / 4 + 4 * 3 / 4) / 2 / 4
    assert quantile_loss(quantiles, target, None).item() == pytest.approx(plain)
    assert quantile_loss(quantiles, target, 2.0).item() == pytest.approx(smooth)


@pytest.mark.parametrize("double", [True, False])
def test_targets_equal_brute_force_and_ignore_illegal_actions(double):
    dqn = random_dqn(objective={"double": double}, network={"quantiles": 3})
    batch, mask = random_transitions(), torch.rand(64, 4) < 0.4
    after, reward, discount = batch.next_observation, batch.reward, torch.rand(64)
    online, lagging = (x(after).quantiles for x in (dqn.policy.network, dqn.target_network))
    after["action_mask"], batch.discount = mask, discount
    means, found = (online if double else lagging).mean(2), dqn.target_quantiles(batch)
    for row in range(64):
        legal = mask[row].nonzero()[:, 0].tolist()
        future = lagging[row, max(legal, key=lambda x: means[row, x])] if legal else torch.zeros(3)
        torch.testing.assert_close(found[row], reward[row] + discount[row] * future)
    torch.testing.assert_close(found.mean(1), dqn.target_value(batch))


@pytest.mark.parametrize("network", [{}, {"class_path": Own}], ids=["built in", "own"])
@pytest.mark.parametrize("listed", [False, True])
def test_an_actions_quantiles_do_not_depend_on_which_others_are_legal(listed, network):
    built = network_for_offers(listed, quantiles=5, **network)
    if not network:
        value_head, state_values = built.action_head.value_head, []
        value_head.register_forward_hook(lambda _, __, value: state_values.append(value[0]))
    offers = [(0, 1, 2, 3), (2, 0), (3,)]
    q = built(offering(*offers, listed=listed))
    for row, actions in enumerate(offers):
        for action in actions:
            found = q.quantiles_of(torch.full((3, 1), action))[row]
            torch.testing.assert_close(found, q.quantiles[0, action])
        assert q.mode()[row].item() in actions
    if not network:
        torch.testing.assert_close(q.quantiles[0].mean(0), state_values[0])


class Lottery(gym.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.np_random.uniform(0, 2) if action else 0.5, True, False, {}


def test_it_learns_the_quantiles_of_a_random_reward():
    model = {
        "lr": 5e-3,
        "objective": {"huber_delta": None},
        "epsilon_end": 1.0,
        "rollout_steps": 16,
    }
    _, dqn = fit_dqn(Lottery, 2400, model=model | {"optimizer": {"final_lr_factor": 0.0}})
    found = dqn.policy.network({"observation": torch.zeros(1, dtype=torch.long)}).quantiles[0]
    expected = torch.tensor([[0.5] * 4, [0.25, 0.75, 1.25, 1.75]])
    torch.testing.assert_close(found, expected, atol=0.12, rtol=0)


@pytest.mark.parametrize(("way", "network"), [("list", {}), ("key", {"class_path": Own})], ids=str)
def test_it_learns_with_every_other_switch_and_exports(way, network):
    model = {"lr": 3e-3, "gamma": 0.9, "target": {"every_updates": 20}, "epsilon_steps": 1500}
    model |= {"replay": {"prioritized": True, "n_step": 2}, "updates_per_step": 0.125}
    model |= {"rollout_steps": 16}
    run, _ = fit_dqn(LEGAL, 2000, network, model, data={"env_kwargs": {"way": way}})
    assert lit_rl.evaluate(run.last_checkpoint, episodes=50)["return_mean"] > 0.95
    env = Legal(way)
    assert_same_actions(shaken(run), [[env.reset(seed=seed)[0] for seed in range(8)]])


@pytest.mark.usefixtures("inductor_only_with_all")
def test_the_compiled_update_equals_the_eager_one(notices):
    model = {"network": {"quantiles": 4}, "optimizer": {"eps": 1e-4}}
    data = {"env_kwargs": {"way": "key"}}
    assert_compiled_equals_eager(notices, LEGAL, 128, algorithm=lit_rl.DQN, model=model, data=data)


def test_a_changed_target_is_not_passed_over():
    class Timid(lit_rl.DQN):
        def target_value(self, minibatch):
            return super().target_value(minibatch) - 1

    with pytest.raises(lit_rl.InputError, match="target_quantiles"):
        Timid(network={"quantiles": 8})
