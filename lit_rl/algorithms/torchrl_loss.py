"""A TorchRL loss module as the algorithm."""

import copy
import math
from typing import Any, Self

import torch
from gymnasium import Space
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.distributions import Distribution
from torchrl.objectives import KLPENPPOLoss, LossModule, SoftUpdate

from lit_rl.algorithms.base import Algorithm
from lit_rl.algorithms.off_policy import OffPolicy, Transitions
from lit_rl.algorithms.ppo import PPO, Samples
from lit_rl.envs.spaces.examples import example_observations
from lit_rl.envs.spaces.observations import CANDIDATES, MASK
from lit_rl.networks.foreign import TorchDistribution
from lit_rl.networks.readers import Tensors
from lit_rl.utils.errors import InputError
from lit_rl.utils.trees import tree_map

# These losses write an absolute TD error as the priority. TorchRL's others write a squared one.
_ABSOLUTE_ERROR = ("SACLoss", "DiscreteSACLoss", "CrossQLoss", "TQCLoss")


class _WithLossModule(Algorithm):
    loss_module: Any

    def make_loss(self) -> LossModule:
        """The loss, built on the TensorDictModules of `self.policy.network`."""
        raise InputError(f"{type(self).__name__} needs a method make_loss(self)")

    def build_modules(self) -> None:
        self.loss_module = self.make_loss()
        if not isinstance(self.loss_module, LossModule):
            raise InputError("make_loss must return one of TorchRL's loss modules")
        try:  # some losses create this buffer lazily, and it must exist before a checkpoint loads
            getattr(self.loss_module, "target_entropy", None)
        except RuntimeError:
            raise InputError(
                "Give the loss a target_entropy, such as minus the action's size"
            ) from None
        used = set(self.loss_module.parameters())
        if used.isdisjoint(self.policy.parameters()):
            raise InputError(
                "The loss would not train the policy. Give it self.policy.network.actor"
            )
        # A loss trains its own stacked copies of a critic, so freeze the unused original.
        for weight in self.policy.parameters():
            weight.requires_grad_(weight.requires_grad and weight in used)
        self._read_actor()

    def _read_actor(self) -> None:
        """The loss calls the actor itself, so it sees none of our rescaling or masking."""
        actor = getattr(self.policy.network, "actor", None)
        if not isinstance(actor, TensorDictModuleBase):
            raise InputError("A TorchRL loss needs a network whose `actor` is a TensorDictModule")
        if self.policy.memory_width:
            raise InputError("A TorchRL loss would not call the network's `next_memory`")
        example = example_observations(self.policy.observations)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            output = self.policy.network.actor_output(tree_map(torch.from_numpy, example))
        self._actor_reads_masks = MASK in actor.in_keys
        self._is_one_hot = getattr(self.loss_module, "action_space", None) == "one_hot"
        if not isinstance(output, Distribution):
            return
        if self.policy.actions.choices:
            self._is_one_hot |= bool(output.event_shape) or "OneHot" in type(output).__name__
        elif TorchDistribution(output, discrete=False).is_rescaled:
            raise InputError(
                f"A TorchRL loss gets actions on ±1, so its {type(output).__name__} must have "
                "those bounds. They are mapped onto the env's."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copied loss would stop sharing weights with the policy, so make a new one."""
        twin = memo[id(self)] = object.__new__(type(self))
        state = self.__getstate__()
        state["_modules"] = {k: x for k, x in state["_modules"].items() if k != "loss_module"}
        twin.__setstate__(copy.deepcopy(state, memo))
        if hasattr(self, "loss_module"):
            with torch.random.fork_rng(devices=[]):
                twin.build_modules()
            twin._modules = {name: twin._modules[name] for name in self._modules}
            twin.loss_module.load_state_dict(self.loss_module.state_dict())
        return twin

    def _action(self, action: Tensor) -> Tensor:
        """Our flat float vector in the form that the loss reads."""
        choices = self.policy.actions.choices
        if len(choices) != 1 or self.policy.actions.continuous:
            return action
        index = action[:, 0].long()
        return torch.nn.functional.one_hot(index, choices[0]) if self._is_one_hot else index

    def _terms(self, batch: TensorDictBase) -> Tensors:
        """The mean of each output, plus `loss`: the sum of those whose names start with "loss"."""
        if CANDIDATES in batch or (self.policy.masked and not self._actor_reads_masks):
            raise InputError(
                f"A TorchRL loss would count illegal actions. Have the env give {MASK} and the "
                "actor read it, as with MaskedCategorical or QValueActor's action_mask_key."
            )
        outputs = self.loss_module(batch)
        terms = {key: x.float().mean() for key, x in outputs.items() if torch.is_tensor(x)}
        losses = [x for key, x in terms.items() if key.startswith("loss")]
        return terms | {"loss": torch.stack(losses).sum()}


class TorchRLOffPolicy(_WithLossModule, OffPolicy):
    """Trains one of TorchRL's off-policy losses, such as `TD3Loss`. A subclass writes `make_loss`.

    It takes the keys of `OffPolicy`. The loss's targets are updated as `model.target` says.
    The policy's weights are the parameter group "main", and the loss's other weights are "critic".
    """

    def build_modules(self) -> None:
        super().build_modules()
        loss = self.loss_module
        if self.target_pairs():
            SoftUpdate(loss, tau=0.5)  # never stepped; without one, the loss warns on each call
        if "_value_estimator" not in dict(loss.named_children()):
            loss.make_value_estimator(gamma=self.gamma)
        if not math.isclose(loss.value_estimator.gamma, self.gamma, rel_tol=1e-6):
            raise InputError("The loss's value estimator has its own gamma. Set model.gamma alone.")

    def parameter_groups(self) -> list[dict[str, Any]]:
        acting = set(self.policy.parameters())
        others = [weight for weight in self.loss_module.parameters() if weight not in acting]
        return [{"name": "critic", "params": others}] if others else []

    def target_pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = super().target_pairs()
        for name, targets in self.loss_module.named_children():
            if name.startswith("target_") and name.endswith("_params"):
                sources = getattr(self.loss_module, name.removeprefix("target_"))
                found = targets.items(include_nested=True, leaves_only=True)
                pairs += [(x, sources[key]) for key, x in found if x.is_floating_point()]
        return pairs

    def loss(self, minibatch: Transitions) -> Tensors:
        keys, discount = self.loss_module.tensor_keys, minibatch.discount[:, None]
        self.loss_module.value_estimator.gamma.fill_(self.gamma)  # a resume loads the old one
        ended = discount == 0
        outcome = {"reward": minibatch.reward[:, None], "terminated": ended, "done": ended}
        steps: dict[str, Any] = minibatch.observation | {"action": self._action(minibatch.action)}
        if self.replay.n_step > 1 and 0 < self.gamma < 1:
            span = discount.log() / math.log(self.gamma)
            steps["steps_to_next_obs"] = torch.where(ended, 1, span.round())
        if self.replay.prioritized:
            if not hasattr(keys, "priority_weight"):
                raise InputError(
                    f"{type(self.loss_module).__name__} takes no prioritised replay, as it has no "
                    "importance weights. Set model.replay.prioritized to false."
                )
            steps[keys.priority_weight] = minibatch.weight
        batch = TensorDict(steps | {"next": minibatch.next_observation | outcome}, [len(ended)])
        terms = self._terms(batch)
        if self.replay.prioritized:
            error = batch[keys.priority].detach().flatten()
            is_absolute = any(x.__name__ in _ABSOLUTE_ERROR for x in type(self.loss_module).__mro__)
            terms["priority"] = error if is_absolute else error.sqrt()
        return terms


class TorchRLOnPolicy(_WithLossModule, PPO):
    """Trains one of TorchRL's on-policy losses, such as `ClipPPOLoss`, on PPO's samples.

    It takes the keys of `PPO`, apart from `objective`. A subclass writes `make_loss`.
    """

    def build_policy(self, observation_space: Space, action_space: Space) -> Any:
        if self.objective != type(self.objective)():
            raise InputError("model.objective does not apply here. Set the loss up in make_loss.")
        return super().build_policy(observation_space, action_space)

    def unused_keys(self) -> dict[str, str]:
        own = {f"objective.{name}": "with a TorchRL loss" for name in vars(self.objective)}
        return super().unused_keys() | own

    def build_modules(self) -> None:
        super().build_modules()
        if isinstance(self.loss_module, KLPENPPOLoss):
            raise InputError(
                "KLPENPPOLoss needs the old distributions, which are not kept. Use ClipPPOLoss."
            )
        critic = self.policy.network.critic_weights()
        if "critic" in self.policy.network.built_in_roles or (
            critic and not any(weight.requires_grad for weight in critic)
        ):
            raise InputError(
                "The loss would not train the critic that the advantages come from. "
                "Give the network a `critic`, and pass it to the loss."
            )

    def loss(self, minibatch: Samples) -> Tensors:
        keys, action = self.loss_module.tensor_keys, self._action(minibatch.action)
        columns = {
            keys.action: action,
            keys.sample_log_prob: minibatch.old_log_prob,
            keys.advantage: minibatch.advantage[:, None],
            keys.value_target: minibatch.value_target[:, None],
            keys.value: minibatch.old_value[:, None],
        }
        terms = self._terms(TensorDict(minibatch.observation | columns, [len(action)]))
        return terms | {"approx_kl": terms["kl_approx"]} if "kl_approx" in terms else terms
