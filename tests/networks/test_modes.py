"""Layers that behave differently in training mode do their job, or are refused."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

import lit_rl
from tests.helpers import fit


class Normed(nn.Sequential):
    def __init__(self, space, pretrained=False):
        super().__init__(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8))
        self[1].running_var += pretrained


class Learns(Normed):
    train_mode = True


class Stays(Normed):
    train_mode = False


def with_encoder(kind, algorithm=lit_rl.PPO, **init_args):
    encoder = {"class_path": f"{__name__}.{kind.__name__}", "init_args": init_args}
    env = "CartPole-v1" if algorithm is lit_rl.PPO else "Pendulum-v1"
    model = {"network": {"encoders": {"observation": encoder}}}
    return fit(env, 96, algorithm=algorithm, model=model)[1]


def batches_tracked(module):
    return {int(x.num_batches_tracked) for x in module.modules() if isinstance(x, nn.BatchNorm1d)}


def test_a_batch_norm_that_would_do_nothing_is_refused(tmp_path):
    with pytest.raises(lit_rl.InputError, match=r"BatchNorm1d.*train_mode"):
        with_encoder(Normed)
    assert not list(tmp_path.iterdir())
    assert batches_tracked(with_encoder(Normed, pretrained=True)) == {0}
    assert batches_tracked(with_encoder(Stays)) == {0}


def test_an_encoder_can_ask_for_training_mode_and_a_frozen_copy_stays_out_of_it():
    ppo = with_encoder(Learns)
    assert batches_tracked(ppo) == {ppo.updates}
    assert not any(x.training for x in ppo.policy.modules())
    network = with_encoder(Learns, lit_rl.TD7).policy.network
    assert batches_tracked(network.fixed_embeddings) == {0} != batches_tracked(network.embeddings)


class Spectral(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.utils.parametrizations.spectral_norm(nn.Linear(space.shape[0], 8)))


def test_spectral_norm_follows_its_weight():
    encoders = {"observation": f"{__name__}.Spectral"}
    _, ppo = fit(steps=512, model={"lr": 0.05, "network": {"encoders": encoders}})
    for layer in (x[0] for x in ppo.modules() if isinstance(x, Spectral)):
        assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.02)


class Recurrent(lit_rl.Network):
    """Notes its mode wherever a gradient will pass through it, which is what cuDNN asks about."""

    def __init__(self, spec):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 4, 2, batch_first=True, dropout=0.5), nn.Linear(4, 1)
        self.modes = set()

    def critic(self, observation, action):
        x, _ = self.gru(torch.cat([observation["observation"], action], 1)[..., None])
        if x.requires_grad:
            self.modes.add((self.gru.training, self.gru.dropout))
        return self.head(x[:, -1])


def test_a_recurrent_layer_is_in_training_mode_for_a_backward_pass_without_its_dropout():
    class Fresh(lit_rl.SAC):
        def on_train_start(self):
            self.policy.network.modes.clear()

    _, sac = fit("Pendulum-v1", 80, algorithm=Fresh, model={"network": Recurrent})
    assert sac.policy.network.modes == {(True, 0)}
    assert (sac.policy.network.gru.training, sac.policy.network.gru.dropout) == (False, 0.5)


class Causal(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.head = nn.Linear(4, spec.outputs)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1))
        self.register_buffer("order", torch.arange(4))

    def forward(self, observation):
        x = observation["observation"][:, self.order, None]
        return self.head(((x @ x.mT + self.mask).softmax(-1) @ x)[..., 0])


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_target_network_follows_buffers_that_cannot_be_interpolated(compiled, notices):
    class Reorders(Callback):
        def on_train_start(self, trainer, dqn):
            dqn.policy.network.order.copy_(torch.tensor([3, 2, 1, 0]))

    model = {"network": Causal, "target": {"every_updates": 3, "tau": 0.5}, "compile": compiled}
    _, dqn = fit(steps=96, algorithm=lit_rl.DQN, model=model, callbacks=[Reorders()])
    assert any("eager" in line for line in notices.messages) != compiled
    assert dqn.target_network.mask.equal(dqn.policy.network.mask)
    assert dqn.target_network.order.tolist() == [3, 2, 1, 0]


def test_weight_averaging_that_would_ruin_a_mask_is_refused():
    with pytest.raises(lit_rl.InputError, match="use_buffers=False"):
        fit(algorithm=lit_rl.DQN, model={"network": Causal}, callbacks=[WeightAveraging()])
