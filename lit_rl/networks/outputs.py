"""From what a user's actor returns to a distribution over the legal actions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch import distributions as td

from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.examples import EXAMPLES
from lit_rl.envs.spaces.observations import CANDIDATE_PRESENT, CANDIDATES, MASK, ObservationCodec
from lit_rl.networks.distributions import ILLEGAL, Candidates, Categorical
from lit_rl.networks.foreign import TorchDistribution, unwrapped
from lit_rl.networks.heads import ActionHead
from lit_rl.networks.readers import Tensors
from lit_rl.networks.soft_policy import SoftPolicy, squashed_gaussian
from lit_rl.utils.errors import InputError


class OutputHead(nn.Module):
    """Takes a tensor, a torch distribution, or an object that follows our `Distribution`."""

    def __init__(
        self, observations: ObservationCodec, actions: ActionCodec, log_std_init: float | None
    ) -> None:
        super().__init__()
        self.actions, self._has_candidates = actions, observations.has_candidates
        self._scores_listed = False
        # Only a policy gradient method learns a standard deviation beside the actor's means.
        has_parameters = log_std_init is not None or not actions.continuous
        self.head = ActionHead(None, actions, log_std_init or 0) if has_parameters else None
        if not has_parameters and actions.choices:  # SAC, which reads the numbers itself
            self._choice_head = ActionHead(None, actions.only_choices(), 0)

    def expect_listed_scores(self) -> None:
        """The actor's columns follow the observation's `legal_actions`, and not the action ids."""
        if not self._has_candidates:
            raise InputError("scores_listed_actions needs `legal_actions` in the observation")
        self._scores_listed = True

    def adapt_to(self, output: Any) -> None:
        """An actor that makes its own distribution needs no standard deviation from us."""
        if self.actions.continuous and not torch.is_tensor(output):
            self.head = None

    def forward(self, output: Any, observation: Tensors) -> Any:
        if isinstance(output, td.Distribution):
            inner = unwrapped(output)
            if not isinstance(inner, td.Categorical | td.OneHotCategorical):
                self._refuse_masks(inner, observation)
                return TorchDistribution(output, discrete=bool(self.actions.choices))
            output = inner.logits.flatten(1).clamp(min=ILLEGAL)
        if not torch.is_tensor(output):
            self._refuse_masks(output, observation)
            return output
        if self._has_candidates:
            scores = self._by_option(output, observation, 1)[..., 0]
            logits = torch.where(observation[CANDIDATE_PRESENT], scores, ILLEGAL)
            return Candidates(Categorical(logits[:, None]), observation[CANDIDATES])
        _check_width(output, self.actions.continuous + sum(self.actions.choices))
        if self.head is None:
            raise InputError(f"a Categorical can't act in {self.actions.space}")
        return self.head(output, observation)

    def quantiles(self, output: Tensor, observation: Tensors, count: int) -> Tensor:
        """For DQN: reshape an action-major output to [batch, options, count]."""
        flat = output.flatten(1) if output.shape[2:] == (count,) else output
        return self._by_option(flat, observation, count)

    def soft(self, output: Any, observation: Tensors, is_uniform: Tensor) -> SoftPolicy:
        """For SAC: a tensor or a Normal is squashed by tanh, and others must have bounds."""
        if type(output) is tuple:
            raise InputError("it gives a pair, as for PPO, but SAC needs the actor's output alone")
        numbers, options = 2 * self.actions.continuous, sum(self.actions.choices)
        if not numbers:
            if isinstance(inner := unwrapped(output), td.Categorical | td.OneHotCategorical):
                output = inner.logits.flatten(1)
            if not torch.is_tensor(output):
                raise InputError("for SAC's discrete actions, it must give logits or a Categorical")
            return SoftPolicy(None, self(_with_own_mask(output), observation), is_uniform)
        is_torchs = isinstance(output, td.Distribution)
        if is_torchs and not options and isinstance(normal := unwrapped(output), td.Normal):
            output = torch.cat([normal.loc, normal.scale.log()], 1)
        if not torch.is_tensor(output):
            if options:
                raise InputError(
                    "for SAC's Box and discrete actions together, it must give a tensor"
                )
            return SoftPolicy(self.bounded(output), None, is_uniform)
        _check_width(output, numbers + options)
        logits = _with_own_mask(output[:, numbers:])
        choices = self._choice_head(logits, observation) if options else None
        return SoftPolicy(squashed_gaussian(output[:, :numbers].float()), choices, is_uniform)

    def bounded(self, output: Any) -> Any:
        """A distribution on -1..1. A tensor is the action itself."""
        if torch.is_tensor(output):
            _check_width(output, self.actions.width)
            return Deterministic(output.float().clamp(-1, 1))
        if not isinstance(output, td.Distribution):
            return output
        distribution = TorchDistribution(output, discrete=False)
        if type(output).__name__.endswith("Delta"):  # TorchRL's form of a deterministic action
            return Deterministic(distribution.mode().clamp(-1, 1))
        if not distribution.is_bounded:
            raise InputError(f"a {type(output).__name__} has no bounds. Squash it with tanh.")
        return distribution

    def check(self, distribution: Any, actions: ActionCodec) -> None:
        """Try a distribution made from the example observations."""
        shape = [EXAMPLES, actions.width]
        action = distribution.sample()
        expected = {"sample": (action, shape), "mode": (distribution.mode(), shape)}
        if hasattr(distribution, "log_prob"):
            expected["log_prob"] = distribution.log_prob(action.detach()), shape[:1]
            expected["entropy"] = distribution.entropy(), shape[:1]
        for method, (result, wanted) in expected.items():
            if list(result.shape) != wanted:
                raise InputError(
                    f"for a batch of {EXAMPLES}, its distribution's {method} must give {wanted}, "
                    f"but gave {list(result.shape)}"
                )
        if not expected["mode"][0].isfinite().all():
            raise InputError(
                "its greedy action is not finite. Give the distribution a finite mean."
            )
        choices = action[:, actions.continuous :]
        if not choices.eq(choices.round()).all() or (choices < 0).any():
            raise InputError(f"its distribution draws real numbers, not {actions.space}")

    def tensors_of(self, output: Any) -> list[Tensor]:
        """Tensors that together depend on every parameter of the actor's output distribution."""
        if torch.is_tensor(output):
            return [output]
        if isinstance(output, td.Distribution):
            return [output.log_prob(output.sample())]
        if hasattr(output, "log_prob"):
            return [output.log_prob(output.sample().detach())]
        return list(output.sample_with_log_prob())

    def _by_option(self, output: Tensor, observation: Tensors, count: int) -> Tensor:
        """[batch, options, count], where the options are the listed actions, or else all."""
        width = self.actions.choices[0] * count
        if not self._has_candidates:
            _check_width(output, width)
            return output.float().unflatten(1, (-1, count))
        listed = observation[CANDIDATES]
        listed_width = listed.shape[1] * count
        if self._scores_listed:
            _check_width(output, listed_width, "listed actions" + " x quantiles" * (count > 1))
            return output.float().unflatten(1, (-1, count))
        if output.shape[1:] != (width,) and output.shape[1:] == (listed_width,):
            raise InputError("to score only the listed actions, set scores_listed_actions = True")
        _check_width(output, width)
        by_id = output.float().unflatten(1, (-1, count))
        return by_id.gather(1, listed[:, :, None].expand(-1, -1, count))

    def _refuse_masks(self, distribution: Any, observation: Tensors) -> None:
        if MASK in observation or self._has_candidates:
            raise InputError(
                f"A {type(distribution).__name__} can't leave out illegal actions. "
                "Return logits or a Categorical from the actor."
            )


class Deterministic(NamedTuple):
    action: Tensor

    def sample(self) -> Tensor:
        return self.action

    def mode(self) -> Tensor:
        return self.action


class Exploring(NamedTuple):
    """Box actions that are uniformly random with chance `epsilon`.

    Otherwise a deterministic action gets Gaussian noise of standard deviation `noise`.
    """

    inner: Any
    epsilon: Tensor
    noise: Tensor

    def sample(self) -> Tensor:
        action = self.inner.sample()
        if isinstance(self.inner, Deterministic):
            action = (action + self.noise * torch.randn_like(action)).clamp(-1, 1)
        explores = torch.rand_like(action[:, :1]) < self.epsilon
        return torch.where(explores, 2 * torch.rand_like(action) - 1, action)

    def mode(self) -> Tensor:
        return self.inner.mode()


def _with_own_mask(logits: Tensor) -> Tensor:
    """An actor may rule options out itself. They must not count toward the target entropy."""
    return torch.where(logits < -1e7, ILLEGAL, logits.float())


def _check_width(output: Tensor, width: int, meaning: str = "spec.outputs") -> None:
    if output.ndim != 2 or output.shape[1] != width:
        raise InputError(
            f"its output must be [batch, {meaning}], here [{output.shape[0]}, {width}], "
            f"not {list(output.shape)}"
        )
