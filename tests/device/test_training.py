"""Training on a device that is not the CPU."""

from collections import Counter

import numpy as np
import pytest
import torch
from lightning import Callback

import lit_rl
from lit_rl.networks.distributions import Categorical
from tests.batched_envs import Walks
from tests.device import target
from tests.device.target import on_the_device
from tests.helpers import Batches, assert_same_run, assert_same_weights, fit, slow
from tests.jobs import SendSignal
from tests.ranks.test_loopback import NoteListeners, listeners

HOVER = "lit_rl.tasks:Hover-v0"
MOST_A_BATCH = 12
REPLAY = {"buffer_size": 400, "batch_size": 8, "learning_starts": 16, "hidden_sizes": [8]}
PPO = {"rollout_steps": 8, "minibatch_size": 16, "hidden_sizes": [8]}


def walks(num_envs, device):
    return Walks(num_envs, device)


class Savable(Walks):
    def __init__(self, num_envs, device):
        super().__init__(num_envs, device)

    def state_dict(self):
        return {name: getattr(self, name) for name in ("place", "time", "episode")}

    def load_state_dict(self, state):
        vars(self).update(state)


class Count(Callback):
    """The traffic up to each step of the envs, and to the start of each batch."""

    def __init__(self, so_far):
        self.so_far, self.steps, self.batches = so_far, [], []

    def on_train_start(self, trainer, pl_module):
        env = trainer.datamodule.envs._inner
        step = env.step
        env.step = lambda action: self.steps.append(self.so_far()) or step(action)

    def on_train_batch_start(self, *_):
        self.batches.append(self.so_far())


def counted(env, algorithm, model):
    """The traffic within the last rollout, and that of one whole batch."""
    steps = model["rollout_steps"]
    with target.traffic() as so_far:
        keys = target.trainer_keys() | {"callbacks": [count := Count(so_far)]}
        keys |= {"eval_every": 10**6, "eval_max_steps": 1}  # or each new best would be saved
        fit(env, 3 * 4 * steps, algorithm=getattr(lit_rl, algorithm), model=model, **keys)
    return count.steps[-1] - count.steps[-steps], count.batches[-1] - count.batches[-2]


def mirrored(observation, action):
    return observation | {"policy": -observation["policy"]}, action.flip(1)


def steady(observation):
    return observation["critic"][:, :2]


@pytest.mark.parametrize(
    ("env", "algorithm", "few", "many"),
    [
        (HOVER, "PPO", PPO | {"epochs": 1}, {"epochs": 2, "minibatch_size": 8}),
        slow(walks, "PPO", PPO | {"epochs": 1, "advantages": {"recompute": True}}, {"epochs": 3}),
        (HOVER, "SAC", REPLAY | {"updates_per_step": 1 / 16}, {"updates_per_step": 3 / 16}),
        (walks, "DQN", REPLAY | {"updates_per_step": 1 / 16}, {"updates_per_step": 3 / 16}),
        (HOVER, "Distill", PPO | {"epochs": 1, "teacher": steady}, {"epochs": 2}),
        slow(HOVER, "PPO", PPO | {"epochs": 1, "mirror": mirrored}, {"epochs": 2}),
    ],
    ids=["PPO", "PPO, discrete", "SAC", "DQN", "Distill", "mirror"],
)
@on_the_device
def test_nothing_waits_within_a_rollout_or_a_round_of_updates(env, algorithm, few, many):
    few = {"rollout_steps": 4} | few
    in_rollout, in_batch = counted(env, algorithm, few)
    assert in_rollout == Counter(), in_rollout
    assert 0 < in_batch.total() <= MOST_A_BATCH, in_batch
    assert (found := counted(env, algorithm, few | many)) == (in_rollout, in_batch), found


@pytest.mark.parametrize(
    ("env", "algorithm", "model"),
    [
        (HOVER, "PPO", PPO | {"epochs": 1, "normalize": {"rewards": True}}),
        slow(
            Savable, "PPO", PPO | {"epochs": 1, "network": {"memory": "gru", "sequence_length": 4}}
        ),
        slow(HOVER, "SAC", REPLAY | {"updates_per_step": 0.1, "replay": {"n_step": 2}}),
        (Savable, "DQN", REPLAY | {"updates_per_step": 0.1, "replay": {"prioritized": True}}),
        ("CartPole-v1", "DQN", REPLAY | {"updates_per_step": 0.1, "replay": {"on_device": True}}),
    ],
    ids=["PPO", "memory", "SAC", "DQN", "envs on the CPU"],
)
@on_the_device
def test_a_resume_is_exact(env, algorithm, model):
    def train(folder, *callbacks):
        keys = {"eval_every": 32, "eval_episodes": 2, "eval_max_steps": 3, **target.trainer_keys()}
        keys |= {"run_dir": folder, "callbacks": list(callbacks), "model": model}
        keys |= {"deterministic": True}
        return fit(env, 64, algorithm=getattr(lit_rl, algorithm), **keys)[0]

    with pytest.raises(KeyboardInterrupt):
        train("job", SendSignal("SIGINT", 32 if algorithm == "PPO" else 48))
    assert_same_run(train("job"), train("unbroken"))


@on_the_device
def test_a_run_teaches_on_the_device():
    model = PPO | {"epochs": 1, "network": {"memory": "gru", "sequence_length": 4}}
    teacher, _ = fit(HOVER, 32, model=model, data={"ignore_keys": ["policy"]})
    in_rollout, in_batch = counted(HOVER, "Distill", model | {"teacher": teacher})
    assert in_rollout == Counter(), in_rollout
    assert 0 < in_batch.total() <= MOST_A_BATCH, in_batch


@pytest.mark.slow
@on_the_device
def test_constraints_run_on_the_device():
    model = PPO | {"epochs": 1, "constraints": {"cost/steps": 1}}
    run, _ = fit(walks, 128, model=model, **target.trainer_keys())
    assert run.metrics()[-1]["multiplier/cost/steps"] > 0


class SameChoices(Batches):
    """Takes chance out of a run, since each device has its own generator."""

    def on_train_start(self, trainer, pl_module):
        def choose(observations, state, is_first):
            return (observations["observation/critic"].sum(1, keepdim=True) % 3 > 0).float(), None

        trainer.datamodule.collector.actor = lambda *_: choose


@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        ("PPO", PPO | {"minibatch_size": 32, "normalize": {"rewards": True}}),
        ("DQN", REPLAY | {"updates_per_step": 0.2, "replay": {"n_step": 3}}),
    ],
    ids=["PPO", "DQN"],
)
@on_the_device
def test_it_learns_what_the_cpu_does(algorithm, model):
    trained = []
    for keys in (target.trainer_keys(), {}):
        keys |= {"model": model, "callbacks": [spy := SameChoices()]}
        run, _ = fit(walks, 64, algorithm=getattr(lit_rl, algorithm), **keys)
        trained.append((lit_rl.load(run).state_dict(), spy.seen[-1]["next", "reward"].device))
    assert [device for _, device in trained] == [target.device(), torch.device("cpu")]
    assert_same_weights(trained[0][0], trained[1][0], tolerance=1e-4)


class Faulty(Walks):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward / (self.index - 2), *rest


@on_the_device
def test_a_fault_is_named_before_its_batch_is_learnt_from():
    keys = target.trainer_keys() | {"callbacks": [spy := Batches()]}
    with pytest.raises(lit_rl.InputError, match=r"Env 2.*reward"):
        fit(lambda num_envs, device: Faulty(num_envs, device), model=PPO, **keys)
    assert not spy.seen


@on_the_device
def test_a_policy_acts_on_the_device_as_on_the_cpu():
    policy = lit_rl.load(fit(HOVER, 128)[0])
    seen = {"policy": torch.randn(5, 7), "critic": torch.randn(5, 9)}
    expected = policy.act_batch(seen)
    found = policy.to(target.device()).act_batch({k: x.to(policy.device) for k, x in seen.items()})
    assert found.device == target.device()
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=0)


@on_the_device
def test_sampling_follows_the_probabilities_and_never_takes_an_illegal_action():
    logits = torch.tensor([0.2, 0, 0.8, 0]).log().clamp(min=-1e9).expand(20_000, 4)
    drawn = Categorical(logits.to(target.device())).sample().cpu().long().flatten()
    counts = np.bincount(drawn, minlength=4)
    assert counts[1] == counts[3] == 0
    assert counts[0] == pytest.approx(4000, abs=250)


@pytest.mark.parametrize(("hidden", "is_on_cpu"), [([64, 64], True), ([1024, 1024], False)])
@on_the_device
def test_auto_takes_the_cpu_for_a_small_network_with_envs_on_the_cpu(hidden, is_on_cpu):
    class Where(Callback):
        def on_train_start(self, trainer, pl_module):
            self.device = pl_module.device

    keys = target.trainer_keys() | {"callbacks": [where := Where()], "eval_every": 0}
    trainer = lit_rl.Trainer(64, **keys)
    trainer.place.chooses_device = True  # which naming a device has turned off
    ppo = lit_rl.PPO(rollout_steps=16, epochs=1, hidden_sizes=hidden, compile=False)
    trainer.fit(ppo, lit_rl.EnvDataModule("CartPole-v1", 4))
    assert (where.device.type == "cpu") == is_on_cpu


@pytest.mark.parametrize("is_started", [False, True])
@on_the_device
def test_the_callers_generator_on_the_device_goes_on_where_it_was(is_started):
    def draw():
        return torch.empty(3, device=target.device()).uniform_().tolist()

    torch.manual_seed(5)
    first = draw() if is_started else None
    fit(HOVER, 32, model=PPO | {"epochs": 1}, **target.trainer_keys())
    found = [first or draw(), draw()]
    torch.manual_seed(5)
    assert found == [draw(), draw()]


@pytest.mark.skipif(not target.IS_REAL, reason="needs a GPU")
@on_the_device
def test_nccl_listens_on_loopback():
    keys = target.trainer_keys() | {"strategy": "ddp", "callbacks": [NoteListeners()]}
    assert fit(HOVER, 256, **keys)[1].updates
    assert torch.distributed.get_backend() == "nccl"
    assert listeners(1) <= {"127.0.0.1", "::1"}
