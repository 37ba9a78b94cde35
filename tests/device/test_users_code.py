"""Users' networks and algorithms that were written with only the CPU in mind."""

import pytest
import torch
from torch import nn

import lit_rl
from tests.device import target
from tests.device.target import on_the_device
from tests.helpers import fit, slow

HOVER = "lit_rl.tasks:Hover-v0"


class Recurrent(lit_rl.Network):
    """Reads the observation as a sequence. cuDNN has no backward pass in evaluation mode."""

    def __init__(self, spec, layer):
        super().__init__()
        self.rnn = getattr(nn, layer)(1, 8, num_layers=2, dropout=0.5, batch_first=True)
        self.head = nn.Linear(8, spec.outputs)

    def actor(self, observation):
        return self.head(self.rnn(observation["observation"][..., None])[0][:, -1])


@pytest.mark.parametrize(
    ("algorithm", "layer"), [("PPO", "LSTM"), ("DQN", "GRU"), slow("PPO", "RNN")]
)
@on_the_device
def test_a_recurrent_layer_learns_without_its_dropout(algorithm, layer):
    network = {"class_path": Recurrent, "init_args": {"layer": layer}}
    keys = target.trainer_keys() if target.IS_REAL else {}  # the stand-in has no such layers
    model = {"network": network} | (
        {"epochs": 1, "minibatch_size": 128} if algorithm == "PPO" else {}
    )
    run, module = fit(steps=128, algorithm=getattr(lit_rl, algorithm), model=model, **keys)
    assert module.updates
    assert not module.skipped_updates
    if algorithm == "PPO":  # one update, whose ratio is 1 unless dropout was on
        assert abs(run.metrics()[0]["approx_kl"]) < 1e-6


class Shuffling(lit_rl.PPO):
    def optimize(self, samples, minibatches):
        return super().optimize(samples, torch.randperm(minibatches.numel()).view(-1, 16))


@pytest.mark.parametrize("mode", [False, slow("cuda_graphs")])
@on_the_device
def test_minibatches_may_be_drawn_on_the_cpu(mode):
    model = {"rollout_steps": 8, "minibatch_size": 16, "compile": mode}
    _, ppo = fit(HOVER, 64, algorithm=Shuffling, model=model, **target.trainer_keys())
    assert (ppo.updates, ppo.skipped_updates) == (8, 0)
    assert (ppo.compiler.fallback_reason is None) == (target.IS_REAL and bool(mode))
