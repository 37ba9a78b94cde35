"""A policy: raw observation in, environment action out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.description import describe_space, rebuild_space
from lit_rl.envs.spaces.observations import MASK, MEMORY, ObservationCodec, refuse_non_finite, stack
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.networks import adapters
from lit_rl.networks.action_range import ActionRange, wide_radii
from lit_rl.networks.actor_critic import ActorCritic
from lit_rl.networks.held_noise import held_noise
from lit_rl.networks.modes import TrainingMode
from lit_rl.networks.normalizer import ObservationNormalizers, RewardScale, Scale
from lit_rl.networks.q_network import QNetwork
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import ActorCriticSettings, NetworkSettings, QSettings, SoftSettings
from lit_rl.networks.soft_actor_critic import SoftActorCritic
from lit_rl.policy.batch_actor import BatchActor
from lit_rl.policy.compatibility import check_checkpoint_fits, check_weights_fit
from lit_rl.policy.fingerprint import fingerprint, matches
from lit_rl.utils.config_values import as_data
from lit_rl.utils.errors import InputError, first_line
from lit_rl.utils.notices import log
from lit_rl.utils.process_state import standard_defaults
from lit_rl.utils.transfers import download, upload

# For each settings class: the built-in network, and the adapter for a `class_path` network.
_KINDS: dict[Any, tuple[Any, Any]] = {
    ActorCriticSettings: (ActorCritic, adapters.CustomActorCritic),
    QSettings: (QNetwork, adapters.CustomQNetwork),
    SoftSettings: (SoftActorCritic, adapters.CustomSoftActorCritic),
    NetworkSettings: (adapters.CustomActor, adapters.CustomActor),
}
_MOST_EXAMPLES, _EXAMPLE_BYTES = 32, 2**16


class Policy(nn.Module):
    """A network with its spaces and normalisers. `lit_rl.load` returns one."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden_sizes: Sequence[int],
        network: NetworkSettings,
        normalize_observations: bool,
        observation_clip: float,
        observation_min_std: float = 0.0,
        guessed_layouts: Mapping[str, str] | None = None,
    ) -> None:
        """`guessed_layouts` come from a checkpoint, and override what we would guess now."""
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.actions = ActionCodec(action_space)
        self.observations = ObservationCodec(observation_space, self.actions)
        self.observations.set_layouts(network.layouts)
        self.observations.set_critic_only(network.critic_only)
        self._critic_keys = frozenset(self.observations.critic_keys)
        for box in self.observations.boxes:
            if box.layout_is_guessed:
                box.layout = (guessed_layouts or {}).get(box.key, box.layout)
        self.description: dict[str, Any] = {
            "observation_space": describe_space(observation_space),
            "action_space": describe_space(action_space),
            "hidden_sizes": list(hidden_sizes),
            "kind": network.kind,
            "network": as_data(network),
            "normalize_observations": normalize_observations,
            "observation_clip": observation_clip,
            "observation_min_std": observation_min_std,
            "layouts": {box.key: box.layout for box in self.observations.boxes},
        }
        built_in, adapter = _KINDS[type(network)]
        self.network = (adapter if network.class_path else built_in)(
            self.observations, self.actions, hidden_sizes, network, normalize_observations
        )
        leaves = self.observations.leaves if normalize_observations else []
        self.normalizers = ObservationNormalizers(leaves, observation_clip, observation_min_std)
        self.reward_scale = RewardScale()  # of discounted sums of past rewards
        self.value_scale = Scale()  # of the critic's targets
        radii = wide_radii(self.actions)
        self.action_range = ActionRange(radii) if radii.any() else None
        self.masked = False  # whether training has met a mask that forbade something
        # The same for a user's game loop, which may mask only some steps, so `act` needs none.
        self.sometimes_masked = False
        self.examples: Tensors = {}  # encoded observations from training, to try exports on
        # How `act` was called; recorded episodes must not all be greedy.
        self.act_modes_used: set[str] = set()
        self.memory_width: int = vars(self.network).get("memory_width", 0)
        self.max_hold = 1  # above 1, rollouts hold their noise for up to this many steps
        # The consecutive steps that stay together in a minibatch.
        self.sequence_length = network.sequence_length if self.memory_width else 1
        self.learning = TrainingMode(self.network)  # a context, for while a loss runs
        self.train_mode = bool(self.learning.chosen)
        self.reset()
        self.eval()

    def reset(self, rows: Any = None) -> None:
        """Call this at the start of each episode. It zeroes a recurrent policy's state.

        After `act_batch`, `rows` has a flag for each row whose episode has ended.
        """
        if rows is not None:
            if self._batch_actor is not None:
                self._batch_actor.forget(rows)
            return
        self._batch_actor: BatchActor | None = None
        self._state: np.ndarray | None = None

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def state_width(self) -> int:
        """In rollouts, the state is the memory and then any held noise."""
        return self.memory_width + (1 + self.actions.width) * (self.max_hold > 1)

    @property
    def learners(self) -> list["Policy"]:
        """This and `current` let training treat a `Policy` like `Policies` with one group."""
        return [self]

    @property
    def current(self) -> "Policy":
        return self

    def act(self, observation: Any, action_mask: Any = None, *, greedy: bool = True) -> Any:
        """The action for one raw observation: the best, or with `greedy=False` as in training.

        `action_mask` is for an env that gives its mask in `info` or from `action_masks()`.
        """
        self.act_modes_used.add("greedy" if greedy else "sampled")
        arrays = self.observations.for_actor.encode(observation, action_mask)
        if self.masked and MASK not in arrays:
            raise InputError("This policy learnt with masks: call act(observation, action_mask)")
        self.observations.check_playable(arrays)
        refuse_non_finite(arrays)
        return self.actions.decode(self.choose_one(arrays, greedy)[None])[0]

    @standard_defaults()
    def act_batch(self, observations: Any, action_mask: Any = None, *, greedy: bool = True) -> Any:
        """As `act`, with the batch as the first axis of each array or tensor.

        Arrays give arrays, and tensors give tensors on their own device.
        """
        self.act_modes_used.add("greedy" if greedy else "sampled")
        if self._batch_actor is None or self._batch_actor.device != self.device:
            self._batch_actor = BatchActor(self)
        return self._batch_actor.act(self, observations, action_mask, greedy)

    def choose_one(self, arrays: Arrays, greedy: bool) -> np.ndarray:
        """The action vector for the next encoded observation of the present episode."""
        action, self._state = self.choose(stack([arrays]), self._state, greedy=greedy)
        return action[0]

    @standard_defaults()
    @torch.inference_mode()
    def choose(
        self, observation: Arrays, state: Any = None, is_first: Any = None, *, greedy: bool = False
    ) -> tuple[np.ndarray, Any]:
        """`step` on NumPy arrays."""
        tensors = {key: torch.from_numpy(item) for key, item in observation.items()}
        if state is not None:
            state = torch.from_numpy(state)
            is_first = None if is_first is None else torch.from_numpy(is_first)
        action, state = self.step(tensors, state, is_first, greedy)
        return action.cpu().numpy(), None if state is None else state.cpu().numpy()

    @standard_defaults()
    @torch.no_grad()
    def choose_tensors(self, *arguments: Any, greedy: bool = False) -> tuple[Tensor, Any]:
        """`step`, whatever the caller has made torch's defaults."""
        return self.step(*arguments, greedy=greedy)  # type: ignore[misc]

    def step(
        self,
        observation: Tensors,
        state: Tensor | None = None,
        is_first: Tensor | None = None,
        greedy: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The one way to act, behind rollouts, evaluation, `act` and export.

        Args:
            observation: Raw and encoded, for a batch of envs.
            state: What the last call returned, or None to start afresh. Noise is held only if this
                has room for it, as zeros of `state_width` do.
            is_first: [envs], true where an episode starts, and so the state starts afresh.

        Returns:
            The action vectors [envs, width], and the next state or None if the policy has none.
            Both are on the policy's device.
        """
        if state is not None and is_first is not None:
            state = state.masked_fill(is_first[:, None], 0)
        if not (width := self.memory_width):
            if unread := self._critic_keys:
                observation = {key: x for key, x in observation.items() if key not in unread}
            distribution, memory = self.network.distribution(self.prepare(observation)), None
        else:
            if state is None:
                count = next(iter(observation.values())).shape[0]
                state = torch.zeros(count, width, device=self.device)
            prepared = self.prepare(observation | {MEMORY: state[:, :width]})
            distribution, memory = self.network.distribution_and_memory(prepared)
        if greedy or state is None or state.shape[1] == width:
            return self.for_env(distribution.mode() if greedy else distribution.sample()), memory
        # Only a collector gives a state that has room for held noise.
        held = held_noise(upload(state[:, width:], self.device), self.max_hold)
        state = held if memory is None else torch.cat([memory, held], 1)
        return self.for_env(distribution.sample(held[:, 1:])), state

    def for_env(self, action: Tensor) -> Tensor:
        """The network's action in the unit of the bounds. PPO may use only a part of a wide Box."""
        return action if self.action_range is None else action * self.action_range()

    def from_env(self, action: Tensor) -> Tensor:
        return action if self.action_range is None else action / self.action_range()

    def prepare(self, observations: Tensors) -> Tensors:
        """Raw observations as the network takes them: normalised, on its device."""
        device = self.device
        return {
            key: upload(item, device, torch.float32 if item.is_floating_point() else None)
            for key, item in self.normalizers(observations).items()
        }

    def keep_examples(self, observations: Tensors) -> None:
        """Keep a few of these raw observations, evenly spread, in the parts that acting needs."""
        own = {k: x for k, x in observations.items() if k not in (MEMORY, *self._critic_keys)}
        count, size = len(next(iter(own.values()))), sum(x.nbytes for x in own.values())
        kept = min(count, _MOST_EXAMPLES, max(3, _EXAMPLE_BYTES * count // max(1, size)))
        stride = max(1, (count - 1) // max(1, kept - 1))
        self.examples = {key: x[::stride][:kept].clone() for key, x in own.items()}

    def train(self, mode: bool = True) -> "Policy":
        """Stay in eval mode: dropout would make the update's policy differ from the rollout's."""
        return super().train(False)

    @standard_defaults()
    def to_checkpoint(self) -> dict[str, Any]:
        weights = {
            name: item.detach().to("cpu", copy=True) if torch.is_tensor(item) else item
            for name, item in self.state_dict().items()
        }
        saved = {"description": self.description, "weights": weights, "masked": self.masked}
        saved |= {"sometimes_masked": self.sometimes_masked, "examples": download(self.examples)}
        return saved | {"fingerprint": fingerprint(self.network, self.observations)}

    @standard_defaults()
    def acts_as(self, saved: Mapping[str, Any]) -> bool:
        """Whether this network, with a checkpoint's weights, gives the outputs that it records."""
        if saved["fingerprint"] is None:
            return True
        return matches(fingerprint(self.network, self.observations), saved["fingerprint"])

    def load_weights(self, saved: Mapping[str, Any], *, same_spaces: bool) -> None:
        """Take a checkpoint's weights and normalisers, or name what does not fit.

        The bounds of an observation may differ, and unless `same_spaces` is set, its dtype.
        """
        if "members" in saved:
            raise InputError("The checkpoint is of a run with many agents, and this env has one")
        check_checkpoint_fits(self.description, self.state_dict(), saved, same_spaces)
        self.load_state_dict(saved["weights"])
        self.masked = same_spaces and saved["masked"]
        self.sometimes_masked = same_spaces and saved["sometimes_masked"]
        self.examples = saved["examples"] if same_spaces else {}
        if same_spaces and not self.acts_as(saved):
            log.warning("The network's code has changed, so the saved weights now act differently.")

    @classmethod
    @standard_defaults()
    def from_checkpoint(cls, saved: Mapping[str, Any]) -> "Policy":
        try:
            description = saved["description"]
            settings = {kind.kind: kind for kind in _KINDS}[description["kind"]]
            with torch.random.fork_rng(devices=[]):  # loading must not advance the caller's RNG
                policy = cls(
                    rebuild_space(description["observation_space"]),
                    rebuild_space(description["action_space"]),
                    description["hidden_sizes"],
                    settings(**description["network"]),
                    description["normalize_observations"],
                    description["observation_clip"],
                    description["observation_min_std"],
                    description["layouts"],
                )
            check_weights_fit(policy.state_dict(), saved["weights"])
            policy.load_state_dict(saved["weights"])
            policy.masked = saved["masked"]
            policy.sometimes_masked, policy.examples = saved["sometimes_masked"], saved["examples"]
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"The checkpoint's policy is damaged: {first_line(error)}") from None
        if not policy.acts_as(saved):
            raise InputError(
                "The rebuilt network does not act as the saved one did. Its class was edited, "
                "its layers were changed after it was made, or it has a tensor or a layer that "
                "is not saved (use register_buffer and nn.ModuleList)."
            )
        return policy
