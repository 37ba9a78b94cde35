from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import Callback
from tensordict import TensorDict
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

import lit_rl
from tests.envs import in_frames
from tests.helpers import (
    RAW,
    Batches,
    WatchedDQN,
    assert_compiled_equals_eager,
    assert_same_weights,
    curve,
    fit,
    slow,
    transitions,
    untrained,
    warnings_in,
    weights,
)

LEGAL = "tests.space_envs:Legal"


def fit_dqn(env="CartPole-v1", steps=256, **options):
    return fit(env, steps, algorithm=lit_rl.DQN, **options)


def random_dqn(**settings):
    settings = {"hidden_sizes": [8]} | settings
    dqn = untrained(lit_rl.DQN, spaces.Box(-1, 1, (3,)), spaces.Discrete(4), **settings)
    for weight in dqn.parameters():
        torch.nn.init.normal_(weight)
    return dqn


def random_transitions(size=64):
    action, discount = torch.randint(4, (size, 1)).float(), 0.9 * (torch.rand(size) < 0.7)
    before, after = torch.randn(2, size, 3)
    return transitions(before, action, torch.randn(size), discount, after)


def offering(*offers, listed):
    """A network's input for one state of `Legal`, in a row for each offer of legal actions."""
    state = {"observation/state": torch.ones(len(offers), dtype=torch.long)}
    if not listed:
        return state | {
            "action_mask": torch.tensor(np.array([np.isin(range(4), x) for x in offers]))
        }
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, offers)), True, -1)
    return state | {"legal_actions": padded.clamp(min=0), "legal_actions:present": padded >= 0}


def network_for_offers(listed, **network):
    data = {"env_kwargs": {"way": "list" if listed else "key", "size": 4}}
    return fit_dqn(LEGAL, 1, model={"network": network}, data=data)[1].policy.network


class Values(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observation):
        return self.network({"observation": observation}).values


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize(("delta", "theirs", "factor"), [(1.0, "smooth_l1", 1), (None, "l2", 2)])
def test_the_loss_and_its_gradient_agree_with_torchrl(double, delta, theirs, factor):
    dqn, batch = (
        random_dqn(objective={"double": double, "huber_delta": delta}),
        random_transitions(),
    )
    actor = QValueActor(
        Values(dqn.policy.network), in_keys=["observation"], action_space="categorical"
    )
    oracle = DQNLoss(actor, loss_function=theirs, double_dqn=double, action_space="categorical")
    oracle.make_value_estimator(gamma=0.9)
    lagging = oracle.target_value_network_params["module", "0", "module", "network"]
    lagging.data.update_(TensorDict.from_module(dqn.target_network).data)
    ended = (batch.discount == 0)[:, None]
    outcome = {"reward": batch.reward[:, None], "done": ended, "terminated": ended}
    steps = batch.observation | {"action": batch.action[:, 0].long()}
    with pytest.warns(UserWarning, match="target network updater"):
        expected = oracle(TensorDict(steps | {"next": batch.next_observation | outcome}, [64]))[
            "loss"
        ]
    ours, learnt = factor * dqn.loss(batch)["loss"], list(dqn.policy.parameters())
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, learnt) for loss in (ours, expected)))


@pytest.mark.parametrize("double", [True, False])
def test_targets_equal_brute_force_and_ignore_illegal_actions(double):
    dqn, batch = (
        random_dqn(objective={"double": double}, network={"dueling": False}),
        random_transitions(),
    )
    online, lagging = (
        x(batch.next_observation).values for x in (dqn.policy.network, dqn.target_network)
    )
    chooser, mask = online if double else lagging, torch.ones(64, 4, dtype=torch.bool)
    mask[range(64), chooser.argmax(1)] = False
    mask[::4] = False  # nothing may be legal after a terminal, or after a time-out
    batch.next_observation["action_mask"] = mask
    for row, target in enumerate(dqn.target_value(batch)):
        legal = [action for action in range(4) if mask[row, action]]
        future = lagging[row, max(legal, key=lambda x: chooser[row, x])].item() if legal else 0
        assert target.item() == pytest.approx(
            (batch.reward + batch.discount * future)[row].item(), abs=1e-4
        )


@pytest.mark.parametrize("listed", [False, True])
def test_dueling_values_average_to_the_states_whichever_actions_are_legal(listed):
    network = network_for_offers(listed)
    network.value_head.register_forward_hook(lambda _, __, value: state_values.append(value))

    def values(*actions):
        q = network(offering(actions, listed=listed))
        return torch.cat([q.of(torch.tensor([[action]])) for action in actions])

    state_values = []
    torch.testing.assert_close(values(0, 1, 2, 3).mean(), state_values[0].squeeze())
    torch.testing.assert_close(values(0, 2), values(0, 1, 2, 3)[::2])


def test_half_precision_keeps_the_gaps_between_large_values():
    network = random_dqn().policy.network
    network.value_head.bias.data.fill_(5000)
    with torch.autocast("cpu"):
        assert network({"observation": torch.ones(1, 3)}).values.unique().numel() == 4


@pytest.mark.usefixtures("without_inductor")
def test_a_target_that_reads_the_count_of_steps_learns_as_it_does_eagerly():
    class Timid(lit_rl.DQN):
        def target_value(self, minibatch):
            return super().target_value(minibatch) - 1000 / self.env_steps

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.env_steps == 96

    model = {"learning_starts": 32, "optimizer": {"eps": 1e-4}}
    # A budget that repays a compile.
    auto, eager = (
        fit(steps=10**6, algorithm=Timid, model=model | {"compile": x})[0] for x in ("auto", False)
    )
    assert_same_weights(weights(auto), weights(eager), tolerance=2e-5)


def test_a_run_that_ends_before_it_learns_says_so(notices):
    fit_dqn(steps=64, model={"learning_starts": 100})
    assert warnings_in(notices, "total_steps", "model.learning_starts")


def test_importance_weights_scale_the_loss_but_not_the_priority():
    dqn, batch = random_dqn(), random_transitions()
    whole = dqn.loss(batch)
    batch.weight /= 2
    torch.testing.assert_close(dqn.loss(batch), whole | {"loss": whole["loss"] / 2})


def test_exploration_is_uniform_over_the_legal_actions():
    exploring = {"epsilon_start": 0.3, "epsilon_end": 0.3, "learning_starts": 0}
    policy = random_dqn(**exploring).policy
    seen, mask = torch.zeros(30_000, 3), torch.tensor([True, True, False, True]).expand(30_000, 4)
    expected = 0.1 * mask[0] + 0.7 * (torch.arange(4) == policy.act_batch(seen, mask)[0])
    found = policy.act_batch(seen, mask, greedy=False).bincount() / 30_000
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)


def test_schedules_and_rows_by_hand():
    model = {
        "lr": 0.01,
        "rollout_steps": 25,
        "learning_starts": 1500,
        "updates_per_step": 0.005,
        "epsilon_start": 0.9,
        "epsilon_end": 0.1,
        "epsilon_steps": 4000,
        "replay": {"prioritized": True, "beta_start": 0.5},
        "optimizer": {"warmup_steps": 2000, "halve_every": 2500},
    }
    rows = fit_dqn("Endless-v0", 5000, model=model)[0].metrics()
    expected = {
        "env_steps": [1000, 2000, 3000, 4000, 5000],
        "updates": [0, 2, 7, 12, 17],
        "epsilon": [1, 0.5, 0.3, 0.1, 0.1],
        "beta": [0.6, 0.7, 0.8, 0.9, 1],
        "lr": [0.005, 0.01, 0.005, 0.005, 0.005],
        "buffer_size": [1000, 1996, 1996, 1996, 1996],
    }
    for name, values in expected.items():
        assert [row[name] for row in rows] == pytest.approx(values), name


@pytest.mark.parametrize(("every", "tau"), [(5, 1.0), (1, 0.1), (3, 0.5)])
def test_the_target_follows_at_its_cadence(every, tau):
    class History(Callback):
        def on_before_optimizer_step(self, trainer, dqn, optimizer):
            seen.append(dqn.policy.network.value_head.weight.detach().clone())

    seen, target = [], {"every_updates": every, "tau": tau}
    _, dqn = fit_dqn(steps=128, model={"target": target, "lr": 0.01}, callbacks=[History()])
    expected, *after_each = [*seen, dqn.policy.network.value_head.weight]
    for weight in after_each[every - 1 :: every]:
        expected = (1 - tau) * expected + tau * weight
    torch.testing.assert_close(dqn.target_network.value_head.weight, expected)


@pytest.mark.usefixtures("inductor_only_with_all")
def test_the_compiled_update_equals_the_eager_one(notices):
    model = {"replay": {"prioritized": True, "n_step": 2}, "target": {"every_updates": 5}}
    keys = {"algorithm": lit_rl.DQN, "model": model, "data": {"env_kwargs": {"way": "key"}}}
    (eager, _), (compiled, _) = assert_compiled_equals_eager(notices, LEGAL, 160, **keys)
    assert curve(compiled)[0] == pytest.approx(curve(eager)[0], rel=1e-3)


def test_observations_are_stored_raw_and_scaled_by_the_present_statistics():
    class Seeing(lit_rl.DQN):
        def loss(self, minibatch):
            scale = self.policy.normalizers[0]
            times.append(minibatch.observation["observation"] * scale.std + scale.mean)
            return super().loss(minibatch)

    times = []
    fit("Endless-v0", algorithm=Seeing)
    torch.testing.assert_close(torch.cat(times), torch.cat(times).round(), atol=1e-4, rtol=0)
    assert torch.cat(times).max() > 50


@pytest.mark.parametrize(("terminal", "discounts"), [(None, [0.25, 0.5]), (5, [0, 0])])
def test_a_time_out_bootstraps_and_a_terminal_does_not(terminal, discounts):
    # Each batch is a whole episode, so that no return is cut at the newest step.
    model = RAW | {"gamma": 0.5, "replay": {"n_step": 2}, "rollout_steps": 5}
    data = {"env_kwargs": {"terminal": terminal}}
    drawn = fit("Clock-v0", 100, algorithm=WatchedDQN, model=model, data=data)[1].drawn()
    columns = drawn.observation[:, 0], drawn.next_observation[:, 0], drawn.reward, drawn.discount
    found = sorted(set(zip(*(x.tolist() for x in columns), strict=True)))
    early = [(time, time + 2, 1.5, 0.25) for time in range(3)]
    assert found == [*early, (3, 5, 1.5, discounts[0]), (4, 5, 1, discounts[1])]


@pytest.mark.parametrize(
    ("env", "kwargs", "options"),
    [
        ("Corridor-v0", {}, {}),
        ("Corridor-v0", {}, {"precision": "bf16-mixed"}),
        (LEGAL, {"way": "info"}, {}),
        (LEGAL, {"way": "list"}, {}),
        slow("tests.space_envs:Quiz", {"clue": "set"}, {}),
        slow("tests.space_envs:Quiz", {"clue": "grey"}, {}),
    ],
    ids=str,
)
def test_it_learns(env, kwargs, options):
    model = {"lr": 3e-3, "gamma": 0.9, "target": {"every_updates": 20}, "epsilon_steps": 1500}
    model |= {"replay": {"prioritized": True, "n_step": 2}, "updates_per_step": 0.125}
    model |= {"rollout_steps": 16}
    run, _ = fit_dqn(env, 2000, model=model, data={"env_kwargs": kwargs}, **options)
    assert lit_rl.evaluate(run.last_checkpoint, episodes=50)["return_mean"] > 0.95


def stacks_in_replay(*wrappers, **data):
    """Check that replay gives what was collected. Returns the stacks that it saves for a step."""
    data |= {"wrappers": list(wrappers)}
    run, dqn = fit(algorithm=WatchedDQN, model=RAW, data=data, callbacks=[spy := Batches()])
    collected = torch.cat(spy.seen)["observation"].flatten(0, 1)
    assert {x.numpy().tobytes() for x in dqn.drawn().observation} <= {
        x.numpy().tobytes() for x in collected
    }
    return sum(x.stat().st_size for x in run.dir.glob("replay/*/*")) / collected.nbytes


@pytest.mark.parametrize("data", [{}, {"backend": "workers", "num_workers": 1}], ids=str)
def test_a_frame_stack_wrappers_frames_are_stored_once(data):
    assert 1 / 4 < stacks_in_replay(in_frames, **data) < 2 / 4


def test_a_stack_that_a_later_wrapper_changes_is_stored_whole():
    def backwards(env):
        return gym.wrappers.TransformObservation(env, lambda x: x[::-1], None)

    assert stacks_in_replay(in_frames, backwards) > 1


@pytest.mark.parametrize(
    ("env", "model", "expected"),
    [
        ("Pendulum-v1", {}, "DQN.*discrete"),
        ("CartPole-v1", {"buffer_size": 10}, r"model\.buffer_size.* 40\b"),
        ("CartPole-v1", {"replay": {"folder": __file__}}, r"model\.replay\.folder"),
        ("ALE/Pong-v5", {"buffer_size": 10**9}, r"7,09\d\.\d GB"),
        ("CartPole-v1", {"buffer_size": 10**14, "replay": {"folder": "mapped"}}, "mapped.*GB"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(env, model, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit_dqn(env, model=model, data={"num_envs": 4 if env == "CartPole-v1" else 1})
    assert not list(Path().iterdir())


@pytest.mark.usefixtures("inductor_only_with_all")
def test_compiled_convolutions_equal_eager_ones(notices):
    cnn = {"class_path": "cnn", "init_args": {"convolutions": [[4, 8, 8, 0]], "width": 16}}
    model = {"network": {"encoders": {"observation": cnn}}, "optimizer": {"eps": 1e-4}}
    assert_compiled_equals_eager(notices, "ALE/Pong-v5", 112, algorithm=lit_rl.DQN, model=model)
