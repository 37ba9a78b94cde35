"""The base of a user's network, and what its constructor is told."""

from collections.abc import Sequence

from gymnasium import Space, spaces
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import MEMORY, ObservationCodec
from lit_rl.networks.memory import CONTINUES, NEXT_MEMORY, unroll
from lit_rl.networks.observation_encoder import ObservationEncoder
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ACTIVATIONS, NetworkSettings


class Network(nn.Module):
    """A network of your own, made as `YourNetwork(spec, **init_args)`.

    Give it an `actor`, a `critic` or both, as modules or as methods. The algorithm's usual network
    fills the role that you leave out. A `forward` takes the actor's place: it gives DQN its
    Q-values, and may give PPO the pair (actor's output, value) from one shared trunk.

    Each is called with a dict of normalised observations, and SAC's critic with the action too.
    A large image is the exception: it comes as the env gave it, usually as bytes.

    For a state that lasts through an episode, set `memory_size` and write `next_memory`.
    """

    train_mode: bool | None = None  # True runs the loss in training mode, as for batch norm
    scores_listed_actions = False  # set it to give one output for each entry of `legal_actions`
    needs_raw_observations = False  # set it to refuse `model.normalize.observations`
    memory_size: int
    _sequence_length: int  # this and the next are set from the config, once it is built
    _critic_keys: frozenset[str]

    def next_memory(self, observation: Tensors, memory: Tensor) -> Tensor:
        """The memory [batch, memory_size] after an observation. It starts an episode as zeros.

        The actor and the critic then find the result in `observation["next_memory"]`.
        """
        raise NotImplementedError

    def with_memory(self, observation: Tensors) -> Tensors:
        """An observation from a minibatch as the actor and the critic take it.

        This runs `next_memory` along each sequence, starting from the memory that was stored.
        """
        rest = {key: x for key, x in observation.items() if key not in (MEMORY, CONTINUES)}
        seen = {key: x for key, x in rest.items() if key not in self._critic_keys}
        sequences = observation.get(CONTINUES), self._sequence_length
        return rest | {NEXT_MEMORY: unroll(self.next_memory, seen, observation[MEMORY], *sequences)}


class NetworkSpec:
    """The sizes of the problem, for a network's constructor.

    Attributes:
        observation_space: The env's observation space.
        action_space: The env's, except that a Box is flat and scaled to -1..1.
        action_size: The length of an action vector.
        outputs: How many numbers the algorithm needs from the actor or the Q-network.
    """

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        hidden_sizes: Sequence[int],
        settings: NetworkSettings,
        normalized: bool,
        outputs: int,
    ) -> None:
        self.observation_space, self.action_size = observations.space, actions.width
        self.action_space: Space = actions.space
        if not actions.choices:
            self.action_space = spaces.Box(-1, 1, (actions.width,))
        self.outputs = outputs
        self.keys_read: set[str] = set()  # so that the user can be told of keys that do nothing
        self._observations, self._normalized = observations, normalized
        self._hidden_sizes, self._settings = list(hidden_sizes), settings

    @property
    def hidden_sizes(self) -> list[int]:
        """The key `model.hidden_sizes`."""
        self.keys_read.add("hidden_sizes")
        return list(self._hidden_sizes)

    @property
    def activation(self) -> type[nn.Module]:
        """The class that `model.network.activation` names."""
        self.keys_read.add("activation")
        return ACTIVATIONS[self._settings.activation]

    def encoder(self, for_critic: bool = False) -> ObservationEncoder:
        """A new module that turns any observation into features [batch, its `width`].

        Only one that is `for_critic` reads the parts in `model.network.critic_only`.
        """
        codec = self._observations if for_critic else self._observations.for_actor
        self.keys_read.add("encoders")
        return ObservationEncoder(codec, self._settings.encoders, self._normalized)
