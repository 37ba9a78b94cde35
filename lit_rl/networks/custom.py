"""Building a user's `Network`, and checking it on example observations before training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.examples import EXAMPLES, example_observations
from lit_rl.envs.spaces.observations import (
    CANDIDATE_PRESENT,
    CANDIDATES,
    MASK,
    MEMORY,
    ObservationCodec,
)
from lit_rl.networks.foreign import call, tensordict_bases
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.memory import NEXT_MEMORY
from lit_rl.networks.network import Network, NetworkSpec
from lit_rl.networks.outputs import OutputHead
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import SoftSettings
from lit_rl.utils.config_values import as_count, import_class, import_name
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.notices import log


class CustomNetwork(nn.Module):
    """Holds the user's network as `module`, and passes on lookups of its attributes."""

    outputs_per_number = 1  # actor outputs for each dimension of a Box action
    takes_critic = actor_trains_memory = True

    def __init__(
        self,
        observations: ObservationCodec,
        actions: ActionCodec,
        hidden_sizes: Sequence[int],
        settings: Any,
        normalized: bool,
    ) -> None:
        super().__init__()
        if settings.class_path is None:
            raise InputError("This algorithm has no built-in network. Set model.network.class_path")
        if getattr(settings, "memory", None):
            raise InputError(
                "model.network.memory applies only to the built-in network. "
                "Give yours a `next_memory`."
            )
        scored = self._scored_actions(actions)
        self.class_path: str = settings.class_path
        self.built_in_roles: list[str] = []
        self._critic_keys = frozenset(observations.critic_keys)
        self._actions = actions
        self.output_head = OutputHead(observations, scored, getattr(settings, "log_std_init", None))
        outputs = self.outputs_per_number * scored.continuous + sum(scored.choices)
        self._quantiles: int | None = getattr(settings, "quantiles", None)
        outputs *= self._quantiles or 1
        spec = NetworkSpec(observations, actions, hidden_sizes, settings, normalized, outputs)
        example = {k: torch.from_numpy(x) for k, x in example_observations(observations).items()}
        import_name(settings.class_path)  # first, since its module may import tensordict
        kind = import_class(settings.class_path, Network, *tensordict_bases())
        try:
            self.module: Any = _with_roles(kind(spec, **settings.init_args)).eval()
            self._check_roles()
            self._add_memory(settings.sequence_length, example)
            if normalized and self.module.needs_raw_observations:
                raise InputError("it needs model.normalize.observations false")
            with torch.inference_mode(False), torch.enable_grad():
                self._complete(spec, settings, example)
                self._trace_roles(example, torch.zeros(EXAMPLES, actions.width))
        except InputError as error:
            raise InputError(f"{self.class_path}: {error}") from None
        except (TypeError, ValueError, RuntimeError, AttributeError, LookupError) as error:
            raise InputError(
                f"{self.class_path} fails: {first_line(error)}. It is made as (spec, **init_args) "
                f"and called with a dict of the tensors {', '.join(example)}."
                + " SAC's critic gets the action too." * isinstance(settings, SoftSettings)
                + f" Only the critic gets {', '.join(self._critic_keys)}." * bool(self._critic_keys)
            ) from error
        self._unread_keys = [
            key for key in self._sizing_keys(settings) if key not in spec.keys_read
        ]
        if getattr(settings, "log_std_init", 0) and self.output_head.head is None:
            self._unread_keys.append("log_std_init")
        if settings.encoders and "encoders" not in spec.keys_read:
            raise InputError(
                f"model.network.encoders needs {self.class_path} to use spec.encoder()"
            )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def distribution(self, observation: Tensors) -> Any:
        return self._distribution(self.with_memory(observation))

    def distribution_and_memory(self, observation: Tensors) -> tuple[Any, Tensor]:
        observation = self.with_memory(observation)
        return self._distribution(observation), observation[NEXT_MEMORY].float()

    def _distribution(self, observation: Tensors) -> Any:
        raise NotImplementedError

    def with_memory(self, observation: Tensors) -> Tensors:
        is_ready = not self.memory_width or NEXT_MEMORY in observation
        return observation if is_ready else self.module.with_memory(observation)

    def _add_memory(self, sequence_length: int, example: Tensors) -> None:
        """If the network has a memory, check it, and add one to the example."""
        self.memory_width = 0
        if type(self.module).next_memory is Network.next_memory:
            return
        if "actor" in self.built_in_roles:
            raise InputError("with `next_memory` it needs an `actor` that reads the memory")
        self.memory_width = as_count("its memory_size", getattr(self.module, "memory_size", None))
        self.module._sequence_length, self.module._critic_keys = sequence_length, self._critic_keys
        example[MEMORY] = torch.zeros(EXAMPLES, self.memory_width)
        if getattr(self.with_memory(example)[NEXT_MEMORY], "shape", None) != example[MEMORY].shape:
            raise InputError(
                "`next_memory` must give one tensor [batch, memory_size]. Concatenate any parts."
            )

    def critic_weights(self) -> list[nn.Parameter]:
        """The parameters that only the critic uses."""
        return [x for name, x in self.named_parameters() if name in self._critic_only]

    def announce(self) -> None:
        """Log which parts and settings are used, since a misspelt `actor` or `critic` may pass."""
        built_in = "".join(f", with the built-in {role}" for role in self.built_in_roles)
        idle = f" It does not read {', '.join(self._unread_keys)}." * bool(self._unread_keys)
        log.info(f"Network: {self.class_path}{built_in}.{idle}")
        if self._unused_weights:
            name = self._unused_weights[0].removeprefix("module.")
            log.warning(f"Neither the actor nor the critic uses the weight {name}.")

    def _sizing_keys(self, settings: Any) -> list[str]:
        """The config keys that shape the built-in network."""
        switches = "dueling", "layer_norm", "unit_weights"
        return ["hidden_sizes", "activation", *(x for x in switches if getattr(settings, x, False))]

    def _scored_actions(self, actions: ActionCodec) -> ActionCodec:
        """The actions that the outputs are for. Refuse any that this kind can't act in."""
        return actions

    def _complete(self, spec: NetworkSpec, settings: Any, example: Tensors) -> None:
        """Add what the algorithm needs beside the user's parts."""

    def _values(self, observation: Tensors, action: Tensor) -> Tensor | None:
        """The critic's output, if the algorithm calls one."""
        return None

    def actor_output(self, observation: Tensors) -> Any:
        """The output of the part that chooses actions."""
        observation = self._for_actor(observation) if self._critic_keys else observation
        if "actor" in self.built_in_roles:
            return self.built_in_actor(observation)
        actor = self.module if _has_forward(self.module) else self.module.actor
        if MASK in getattr(actor, "in_keys", ()) and MASK not in observation:
            first = next(iter(observation.values()))
            shape = first.shape[0], sum(self._actions.choices)
            observation = observation | {MASK: first.new_ones(shape, dtype=torch.bool)}
        return call(actor, observation)

    def _for_actor(self, observation: Tensors) -> Tensors:
        return {key: x for key, x in observation.items() if key not in self._critic_keys}

    def _check_critic_reads_its_parts(
        self, example: Tensors, action: Tensor, values: Tensor
    ) -> None:
        try:
            without = self._values(self._for_actor(example), action)
        except (LookupError, RuntimeError, TypeError, AttributeError):
            return
        if without is not None and torch.equal(without, values):
            raise InputError(
                "the critic does not read model.network.critic_only. "
                "Give it layers of its own, on spec.encoder(for_critic=True)."
            )

    def _check_roles(self) -> None:
        acts = _has_forward(self.module) or hasattr(self.module, "actor")
        if not acts and not (self.takes_critic and hasattr(self.module, "critic")):
            critic = ", a `critic`" * self.takes_critic
            raise InputError(f"it needs an `actor`{critic} or a `forward`")
        if not acts:
            self.built_in_roles.append("actor")
        if self.module.scores_listed_actions:
            self.output_head.expect_listed_scores()

    def _add_built_in_actor(self, spec: NetworkSpec) -> None:
        if "actor" in self.built_in_roles:
            encoder = spec.encoder()
            sizes = [encoder.width, *spec.hidden_sizes]
            hidden = mlp(sizes, spec.activation)
            self.built_in_actor = nn.Sequential(
                encoder, hidden, linear(sizes[-1], spec.outputs, gain=0.01)
            )

    def _trace_roles(self, example: Tensors, action: Tensor) -> None:
        """Run the actor and the critic, and find from the gradients which weights each one uses."""
        self.output_head.check(self.distribution(example), self._actions)
        if self.module.scores_listed_actions:  # the example lists only one action
            doubled = {key: example[key].repeat(1, 2) for key in (CANDIDATES, CANDIDATE_PRESENT)}
            self.distribution(example | doubled)
        values = self._values(example, action)
        if self._critic_keys and values is not None:
            self._check_critic_reads_its_parts(example, action, values)
        with torch.set_grad_enabled(self.actor_trains_memory):
            remembered = self.with_memory(example)
        output = without_value(self.actor_output(remembered))
        acting = self._reached(self.output_head.tensors_of(output))
        valuing = self._reached([] if values is None else [values])
        self._critic_only = valuing - acting
        own = {f"module.{name}" for name, x in self.module.named_parameters() if x.requires_grad}
        self._unused_weights = sorted(own - acting - valuing)

    def _reached(self, outputs: list[Tensor]) -> set[str]:
        weights = {name: x for name, x in self.named_parameters() if x.requires_grad}
        sums = [x.sum() for x in outputs if x.requires_grad]
        if not sums:
            return set()
        gradients = torch.autograd.grad(sums, list(weights.values()), allow_unused=True)
        return {name for name, x in zip(weights, gradients, strict=True) if x is not None}


def without_value(output: Any) -> Any:
    """The actor's output, which a shared trunk gives together with the value."""
    return output[0] if type(output) is tuple else output


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _with_roles(made: nn.Module) -> nn.Module:
    """A TensorDictModule is an actor, unless it is one of TorchRL's actor-critic pairs."""
    if isinstance(made, Network):
        return made
    network = Network()
    if hasattr(type(made), "get_value_operator"):
        network.actor = made.get_policy_operator()  # type: ignore[operator]
        network.critic = made.get_value_operator()  # type: ignore[operator]
    else:
        network.actor = made
    return network
