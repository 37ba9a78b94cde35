import copy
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
from lit_rl.algorithms.off_policy import Transitions
from lit_rl.envs.spaces.observations import stack
from tests.helpers import assert_same_weights, curve, fit, slow, weights


def fit_dqn(env="CartPole-v1", steps=256, **options):
    return fit(env, steps, algorithm=lit_rl.DQN, **options)


def random_dqn(**settings):
    dqn = lit_rl.DQN(hidden_sizes=[8], **settings)
    dqn.policy = dqn.build_policy(spaces.Box(-1, 1, (3,)), spaces.Discrete(4))
    dqn.target_network = copy.deepcopy(dqn.policy.network)
    for weight in dqn.parameters():
        torch.nn.init.normal_(weight)
    return dqn


def random_transitions(size=64):
    before, after = ({"observation": torch.randn(size, 3)} for _ in range(2))
    action, discount = torch.randint(4, (size, 1)).float(), 0.9 * (torch.rand(size) < 0.7)
    return Transitions(before, action, torch.randn(size), discount, after, torch.ones(size))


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
    legal = {"legal_actions": spaces.Sequence(spaces.Discrete(4))} if listed else {}
    space = spaces.Dict({"x": spaces.Box(-1, 1, (3,))} | legal)
    policy, x = lit_rl.DQN().build_policy(space, spaces.Discrete(4)), np.float32([1, 0, -1])

    def values(*actions):
        given = {"x": x, "legal_actions": actions}, None if listed else np.isin(range(4), actions)
        arrays = stack([policy.observations.encode(*given)])
        q = policy.network({key: torch.tensor(array) for key, array in arrays.items()})
        return torch.cat([q.of(torch.tensor([[action]])) for action in actions])

    value = policy.network.value_head(policy.network.hidden(torch.tensor(x)))[0]
    torch.testing.assert_close(values(0, 1, 2, 3).mean(), value)
    torch.testing.assert_close(values(0, 2), values(0, 1, 2, 3)[::2])


def test_half_precision_keeps_the_gaps_between_large_values():
    network = random_dqn().policy.network
    network.value_head.bias.data.fill_(5000)
    with torch.autocast("cpu"):
        assert network({"observation": torch.ones(1, 3)}).values.unique().numel() == 4


@pytest.mark.usefixtures("without_inductor")
def test_a_target_that_reads_the_count_of_steps_is_not_compiled():
    class Timid(lit_rl.DQN):
        def target_value(self, minibatch):
            return super().target_value(minibatch) - 1 / self.env_steps

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.updates > 0

    settings = {"compile": "auto", "learning_starts": 32}
    _, dqn = fit(steps=10**6, algorithm=Timid, model=settings)
    assert "the count of steps" in dqn.compiler.obstacle


def test_a_run_that_ends_before_it_learns_says_so(notices):
    fit_dqn(steps=64, model={"learning_starts": 100})
    assert "Nothing will be learnt" in notices.text


def test_importance_weights_scale_the_loss_but_not_the_priority():
    dqn, batch = random_dqn(), random_transitions()
    whole, halved = dqn.loss(batch), dqn.loss(batch._replace(weight=batch.weight / 2))
    torch.testing.assert_close(halved, whole | {"loss": whole["loss"] / 2})


def test_exploration_is_uniform_over_the_legal_actions():
    network = random_dqn().policy.network
    network.epsilon.fill_(0.3)
    mask = torch.tensor([True, True, False, True]).expand(30_000, 4)
    values = network({"observation": torch.zeros(30_000, 3), "action_mask": mask})
    expected = 0.1 * mask[0] + 0.7 * (torch.arange(4) == values.mode()[0])
    found = values.sample()[:, 0].long().bincount() / 30_000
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
    _, dqn = fit_dqn(model={"target": target, "lr": 0.01}, callbacks=[History()])
    expected, *after_each = [*seen, dqn.policy.network.value_head.weight]
    for weight in after_each[every - 1 :: every]:
        expected = (1 - tau) * expected + tau * weight
    torch.testing.assert_close(dqn.target_network.value_head.weight, expected)


@pytest.mark.usefixtures("inductor_only_with_all")
def test_the_compiled_update_equals_the_eager_one():
    model = {"replay": {"prioritized": True, "n_step": 2}, "target": {"every_updates": 5}}
    data = {"env_kwargs": {"way": "key"}}
    eager, _ = fit_dqn("tests.space_envs:Legal", model=model, data=data)
    compiled, dqn = fit_dqn("tests.space_envs:Legal", model=model | {"compile": True}, data=data)
    assert dqn.compiler.obstacle is None
    assert_same_weights(weights(compiled), weights(eager), tolerance=2e-5)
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
    model = {"gamma": 0.5, "replay": {"n_step": 2}}
    _, dqn = fit_dqn("Clock-v0", 80, model=model, data={"env_kwargs": {"terminal": terminal}})
    drawn = dqn.experience.buffer.sample(500)
    before, after = (drawn[x]["observation"][:, 0] for x in ("observation", "next_observation"))
    found = sorted(set(zip(before, after, drawn["reward"], drawn["discount"], strict=True)))
    early = [(time, time + 2, 1.5, 0.25) for time in range(3)]
    assert found == [*early, (3, 5, 1.5, discounts[0]), (4, 5, 1, discounts[1])]


@pytest.mark.parametrize(
    ("env", "kwargs", "options"),
    [
        ("Corridor-v0", {}, {}),
        ("Corridor-v0", {}, {"precision": "bf16-mixed"}),
        ("tests.space_envs:Legal", {"way": "info"}, {}),
        ("tests.space_envs:Legal", {"way": "list"}, {}),
        slow("tests.space_envs:Quiz", {"clue": "set"}, {}),
        slow("tests.space_envs:Quiz", {"clue": "grey"}, {}),
    ],
    ids=str,
)
def test_it_learns(env, kwargs, options):
    model = {"lr": 3e-3, "gamma": 0.9, "target": {"every_updates": 20}, "epsilon_steps": 1500}
    model |= {"replay": {"prioritized": True, "n_step": 2}, "updates_per_step": 0.125}
    run, _ = fit_dqn(env, 2000, model=model, data={"env_kwargs": kwargs}, **options)
    assert lit_rl.evaluate(run.last_checkpoint, episodes=50)["return_mean"] > 0.95


@pytest.mark.parametrize("backend", ["auto", "workers"])
def test_a_frame_stack_wrappers_frames_are_stored_once(backend):
    stacked = {
        "class_path": "gymnasium.wrappers.FrameStackObservation",
        "init_args": {"stack_size": 3},
    }
    _, dqn = fit_dqn(data={"wrappers": [stacked], "backend": backend, "num_workers": 1})
    assert dqn.experience.buffer.storage.columns.arrays["observation"].shape == (2000, 4)


def test_a_stack_that_a_later_wrapper_changes_is_stored_whole():
    def make():
        stacked = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 3)
        return gym.wrappers.TransformObservation(stacked, lambda x: x[::-1], None)

    storage = fit_dqn(make)[1].experience.buffer.storage
    assert storage.columns.arrays["observation"].shape == (2000, 3, 4)


@pytest.mark.parametrize(
    ("env", "model", "expected"),
    [
        ("Pendulum-v1", {}, "DQN takes one Discrete action"),
        ("CartPole-v1", {"buffer_size": 10}, "buffer_size must be at least 40"),
        ("CartPole-v1", {"replay": {"folder": __file__}}, "is not a folder"),
        ("ALE/Pong-v5", {"buffer_size": 10**9}, "would take about 7,092.1 GB"),
        ("CartPole-v1", {"buffer_size": 10**14, "replay": {"folder": "a"}}, "a has .* GB free"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(env, model, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit_dqn(env, model=model, data={"num_envs": 4 if env == "CartPole-v1" else 1})
    assert not list(Path().iterdir())


@pytest.mark.usefixtures("inductor_only_with_all")
def test_compiled_convolutions_equal_eager_ones():
    cnn = {"class_path": "cnn", "init_args": {"convolutions": [[4, 8, 8, 0]], "width": 16}}
    model = {"network": {"encoders": {"observation": cnn}}, "optimizer": {"eps": 1e-4}}
    eager, _ = fit_dqn("ALE/Pong-v5", 112, model=model)
    compiled, dqn = fit_dqn("ALE/Pong-v5", 112, model=model | {"compile": True})
    assert dqn.compiler.obstacle is None
    assert_same_weights(weights(compiled), weights(eager), tolerance=2e-5)
