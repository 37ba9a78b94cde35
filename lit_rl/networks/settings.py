"""What a network looks like, apart from its spaces and layer sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar, Literal

from torch import nn

from lit_rl.networks.layers import mlp
from lit_rl.utils.config_values import name_the_class, settings_group
from lit_rl.utils.errors import InputError, check_choice, check_range

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
Activation = Literal["tanh", "relu", "elu", "silu"]


@settings_group
class NetworkSettings:
    """The shape of the network.

    Args:
        activation: The function after each hidden layer.
        encoders: By the name of a part of the observation, an encoder to replace its usual one:
            a built-in's name or a class path, alone or as `class_path` with `init_args`.
        layouts: By the name of a Box, what its axes mean, in place of a guess: vector, grayscale,
            channels_first, channels_last, set or sequence.
        critic_only: Parts of the observation that only the critic reads, so acting needs none.
        sequence_length: With memory, the steps that a gradient flows back through.
        class_path: A subclass of `lit_rl.Network`, to use in place of the built-in network.
        init_args: Arguments for its constructor.
    """

    # The kind of network that the algorithm needs; checkpoints record it.
    kind: ClassVar[str] = "actor"
    activation: Activation = "relu"
    encoders: dict[str, Any] = field(default_factory=dict)
    layouts: dict[str, str] = field(default_factory=dict)
    critic_only: list[str | int] = field(default_factory=list)
    sequence_length: int = 16
    class_path: str | type | None = None
    init_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name_the_class(self, "model.network")
        if not isinstance(self.layouts, Mapping):
            raise InputError(f"model.network.layouts must be like {{observation: {self.layouts}}}")
        if not isinstance(self.critic_only, list | tuple):
            raise InputError(f"model.network.critic_only must be a list, like [{self.critic_only}]")
        if self.critic_only and self.kind == "Q":
            raise InputError("DQN acts by its Q-values, so model.network.critic_only can't apply")
        check_choice("model.network.activation", self.activation, ACTIVATIONS)
        check_range("model.network.sequence_length", self.sequence_length, at_least=1)


@settings_group
class BuiltInSettings(NetworkSettings):
    """What the built-in networks have in common.

    Args:
        candidate_width: With `legal_actions`, the length of each action's learnt vector.
        memory: A recurrent layer, for an env that hides part of its state.
        memory_size: Its width.
    """

    candidate_width: int = 32
    memory: Literal["gru", "lstm"] | None = None
    memory_size: int = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("model.network.candidate_width", self.candidate_width, at_least=1, at_most=1024)
        check_choice("model.network.memory", self.memory, ("gru", "lstm", None))
        check_range("model.network.memory_size", self.memory_size, at_least=1, at_most=4096)


@settings_group
class ActorCriticSettings(BuiltInSettings):
    """The shape of the actor and the critic.

    Args:
        log_std_init: Log of the first standard deviation of Box actions, whose bounds count as ±1.
        shared: Whether actor and critic share their encoders and hidden layers.
        critic_hidden_sizes: Widths of the critic's hidden layers; null for `hidden_sizes`.
        critic_activation: The function after each of them; null for `activation`.
        layer_norm: Normalise the critic's hidden layers.
    """

    kind = "actor-critic"
    activation: Activation = "tanh"
    log_std_init: float = -0.5
    shared: bool = False
    critic_hidden_sizes: list[int] | None = None
    critic_activation: Activation | None = None
    layer_norm: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shared and (keys := ["critic_only"] * bool(self.critic_only) + self.critic_keys):
            named = " and ".join(f"model.network.{key}" for key in keys)
            raise InputError(
                f"{named} need{'s' * (len(keys) == 1)} a separate critic: shared false"
            )
        for size in self.critic_hidden_sizes or ():
            check_range("model.network.critic_hidden_sizes", size, at_least=1, at_most=16_384)
        activations = (*ACTIVATIONS, None)
        check_choice("model.network.critic_activation", self.critic_activation, activations)
        check_range("model.network.log_std_init", self.log_std_init, at_least=-10, at_most=5)

    @property
    def critic_keys(self) -> list[str]:
        """The keys that are set and apply only to the built-in critic."""
        keys = ("critic_hidden_sizes", "critic_activation", "layer_norm")
        return [key for key in keys if getattr(self, key) not in (None, False)]

    def critic_layers(self, inputs: int, hidden_sizes: Sequence[int]) -> tuple[nn.Module, int]:
        """The critic's hidden layers, and the width of their output."""
        own = self.critic_hidden_sizes
        sizes = [inputs, *(hidden_sizes if own is None else own)]
        activation = ACTIVATIONS[self.critic_activation or self.activation]
        return mlp(sizes, activation, self.layer_norm), sizes[-1]


@settings_group
class QSettings(BuiltInSettings):
    """The shape of the Q-network.

    Args:
        dueling: Learn the state's value and each action's advantage in separate heads.
        quantiles: Learn this many quantiles of each action's return; null for only its mean.
    """

    kind = "Q"
    dueling: bool = True
    quantiles: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("model.network.quantiles", self.quantiles, at_least=1, at_most=1024)


@settings_group
class SoftSettings(BuiltInSettings):
    """The shape of SAC's actor and critics.

    Args:
        layer_norm: Normalise the critics' hidden layers.
        unit_weights: With `layer_norm`, keep the weights of each of their units at length 1.
        temperature_init: The starting weight of the policy's entropy, in typical rewards.
    """

    kind = "soft actor-critic"
    layer_norm: bool = False
    unit_weights: bool = False
    temperature_init: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("model.network.temperature_init", self.temperature_init, above=0)
        if self.unit_weights and not self.layer_norm:
            raise InputError("model.network.unit_weights needs layer_norm. Set both, or neither.")
