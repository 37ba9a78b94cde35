"""The memory of SAC and DQN, which learns on sequences from replay."""

import pytest
import torch
from torch import nn

import lit_rl
from tests.algorithms.test_own_memory import Remembers
from tests.helpers import assert_compiled_equals_eager, fit, slow

RECALL = {"env": "lit_rl.tasks:Recall-v0", "data": {"env_kwargs": {"cues": 2, "longest_wait": 2}}}
MEMORY = {"memory": "gru", "memory_size": 8, "sequence_length": 4}
SOFT = {"temperature_init": 0.05}


class WithCritic(Remembers):
    def __init__(self, spec):
        super().__init__(spec)
        self.value = nn.Sequential(nn.Linear(self.memory_size + 1, 16), nn.ReLU(), nn.Linear(16, 1))

    def critic(self, observation, action):
        return self.value(torch.cat([observation["next_memory"], action], 1))


@pytest.mark.parametrize(
    ("algorithm", "network"),
    [
        (lit_rl.SAC, MEMORY | SOFT),
        (lit_rl.DQN, MEMORY),
        slow(lit_rl.SAC, MEMORY | SOFT | {"memory": "lstm"}),
        slow(lit_rl.SAC, {"class_path": Remembers, "sequence_length": 4} | SOFT),
    ],
)
def test_it_recalls_a_cue(algorithm, network):
    model = {"lr": 1e-2, "updates_per_step": 0.25, "network": network}
    run, _ = fit(steps=1200, algorithm=algorithm, model=model, **RECALL)
    assert lit_rl.evaluate(run.last_checkpoint, 40)["return_mean"] > 0.9  # chance: 0.5


@pytest.mark.parametrize(
    "network", [MEMORY, *({"class_path": x, "sequence_length": 4} for x in (Remembers, WithCritic))]
)
def test_only_sacs_critics_train_its_memory(network):
    reached = {}

    class Probed(lit_rl.SAC):
        def loss(self, minibatch):
            terms = super().loss(minibatch)
            (weight,) = (x for name, x in self.policy.named_parameters() if "weight_hh" in name)
            for name in ("value_loss", "policy_loss"):
                found = torch.autograd.grad(terms[name], weight, None, True, allow_unused=True)
                reached[name] = found[0] is not None
            return terms

    _, sac = fit(steps=80, algorithm=Probed, model={"network": network}, **RECALL)
    (weight,) = (x for name, x in sac.policy.named_parameters() if "weight_hh" in name)
    assert weight in set(sac.policy.network.critic_weights())
    assert reached == {"value_loss": True, "policy_loss": False}


def test_held_noise_stays_out_of_the_stored_memory_and_out_of_act():
    model = {"network": MEMORY, "exploration": {"max_hold": 8}}
    _, sac = fit("Pendulum-v1", 80, algorithm=lit_rl.SAC, model=model)
    drawn, _ = sac.replay_buffer.sample(8)
    assert drawn["observation"]["memory"].shape == (8, 8)
    _, state = sac.policy.step({"observation": torch.zeros(1, 3)})
    assert state.shape == (1, 8)


class BlindCritic(Remembers):
    def critic(self, observation, action):
        return action


def test_a_critic_that_would_leave_the_memory_untrained_is_refused():
    with pytest.raises(lit_rl.InputError, match="critic must read"):
        fit("Pendulum-v1", algorithm=lit_rl.SAC, model={"network": BlindCritic})


@pytest.mark.usefixtures("inductor_only_with_all")
@pytest.mark.parametrize("algorithm", [lit_rl.SAC, slow(lit_rl.DQN)])
def test_the_compiled_update_equals_the_eager_one(algorithm, notices):
    model = {"network": MEMORY | {"sequence_length": 2}, "updates_per_step": 0.25}
    assert_compiled_equals_eager(notices, steps=96, algorithm=algorithm, model=model, **RECALL)
