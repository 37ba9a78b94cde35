"""TD7's networks: state and state-action embeddings, an actor and twin critics that read them."""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lit_rl.networks.network import Network, NetworkSpec
from lit_rl.networks.readers import Tensors
from lit_rl.utils.errors import InputError


class TD7Network(Network):
    """The networks of Fujimoto et al. (2023), over any observation.

    `embeddings` is trained. The actor and the critics read `fixed_embeddings`, an earlier copy,
    so that their inputs stay the same between target updates.
    """

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        if not spec.hidden_sizes:
            raise InputError("model.hidden_sizes needs at least one layer")
        self.embeddings = Embeddings(spec)
        self.fixed_embeddings = copy.deepcopy(self.embeddings).requires_grad_(False)
        self.actor_layers, self.critics = Actor(spec), Critics(spec)

    def actor(self, observation: Tensors) -> Tensor:
        return self.actor_layers(observation, self.fixed_embeddings(observation))


class Embeddings(nn.Module):
    """Maps a state to z, and predicts the next state's z from z and an action."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.encoder, sizes = spec.encoder(), [*spec.hidden_sizes, spec.hidden_sizes[0]]
        self.state = _layers([self.encoder.width, *sizes], nn.ELU)
        self.dynamics = _layers([sizes[0] + spec.action_size, *sizes], nn.ELU)

    def forward(self, observation: Tensors) -> Tensor:
        return average_l1_norm(self.state(self.encoder(observation)))

    def predict(self, z: Tensor, action: Tensor) -> Tensor:
        return self.dynamics(torch.cat([z, action], 1))


class Actor(nn.Module):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.encoder, sizes = spec.encoder(), spec.hidden_sizes
        self.first = nn.Linear(self.encoder.width, sizes[0])
        self.rest = _layers([2 * sizes[0], *sizes, spec.action_size], spec.activation)

    def forward(self, observation: Tensors, z: Tensor) -> Tensor:
        features = average_l1_norm(self.first(self.encoder(observation)))
        return _with_float32_output(self.rest, torch.cat([features, z], 1)).tanh()


class Critics(nn.Module):
    """Two Q-networks over one encoder of the observation."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.encoder, sizes = spec.encoder(for_critic=True), spec.hidden_sizes
        inputs = self.encoder.width + spec.action_size
        self.first = nn.ModuleList(nn.Linear(inputs, sizes[0]) for _ in range(2))
        self.rest = nn.ModuleList(_layers([3 * sizes[0], *sizes, 1], nn.ELU) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor, z: Tensor, next_z: Tensor) -> Tensor:
        """Values [2, batch], from the encoder's features, z, and the prediction of the next z."""
        inputs = torch.cat([features, action], 1)
        values = [
            _with_float32_output(rest, torch.cat([average_l1_norm(first(inputs)), next_z, z], 1))
            for first, rest in zip(self.first, self.rest, strict=True)
        ]
        return torch.cat(values, 1).T


def average_l1_norm(x: Tensor) -> Tensor:
    """Divide each row by its mean absolute value, so that embeddings can't collapse or explode."""
    return x / x.float().abs().mean(1, keepdim=True).clamp(min=1e-8)


def _layers(sizes: Sequence[int], activation: type[nn.Module]) -> nn.Sequential:
    """Dense layers with torch's own initialisation, and no activation after the last."""
    layers = [x for pair in pairwise(sizes) for x in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _with_float32_output(layers: nn.Module, x: Tensor) -> Tensor:
    """Run the last layer in float32: half precision loses small gaps between large values."""
    *hidden, last = layers.children()
    for layer in hidden:
        x = layer(x)
    with torch.autocast(x.device.type, enabled=False):
        return last(x.float())
