"""What PPO does with rewards before it learns from them: scaling, and further streams."""

from collections.abc import Callable, Iterator, Sequence, ValuesView
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.algorithms.returns import episode_sums, generalized_advantages
from lit_rl.algorithms.rollout import Rollout, select_valid
from lit_rl.networks.normalizer import Scale
from lit_rl.networks.readers import Tensors
from lit_rl.utils.errors import InputError, check_range
from lit_rl.utils.moments import Moments
from lit_rl.utils.processes import ranks
from lit_rl.utils.transfers import upload, widest_float

REWARD_SUMS = "reward_sums"  # in the episode state; a stream's key has its name in front


class RewardStream(nn.Module):
    """A further reward for PPO, with a value head and a discount of its own.

    Keep it in an attribute of the algorithm, whose name then starts the stream's columns. Its
    rewards are divided by the running standard deviation of their discounted sums.

    Args:
        reward: From a `Rollout` to a reward for each sample. It runs once a batch.
        critic: A module from normalised observations to one value each.
        gamma: The discount.
        weight: Of its advantage, where that of the env's rewards has 1. It may change at any time.
        episodic: If false, its returns run on from one episode into the next.
    """

    def __init__(
        self,
        reward: Callable[[Rollout], Tensor],
        critic: nn.Module,
        *,
        gamma: float = 0.99,
        weight: float = 1.0,
        episodic: bool = True,
    ) -> None:
        super().__init__()
        check_range("A RewardStream's gamma", gamma, at_least=0, at_most=1 if episodic else 0.9999)
        self.reward, self.critic, self.scale = reward, critic, Scale()
        self.gamma, self.weight, self.episodic = gamma, weight, episodic
        self._first_weight = float(weight)

    def get_extra_state(self) -> list[float]:
        return [self._first_weight, float(self.weight)]

    def set_extra_state(self, state: list[float]) -> None:
        """A resume keeps a change of `weight`, unless the stream is now made with another."""
        if state[0] == self._first_weight:
            self.weight = state[1]

    def value(self, observation: Tensors) -> Tensor:
        value = self.critic(observation).float()
        if value.shape[1:] not in ((), (1,)):
            raise InputError(f"A RewardStream's critic must give [batch, 1], not {[*value.shape]}")
        return value.flatten()

    @torch.no_grad()
    def estimate(self, name: str, rollout: Rollout, model: Any) -> tuple[Tensor, Tensor, float]:
        """Each sample's weighted advantage and its target for the critic, and the mean reward."""
        if not self.episodic and rollout.real is not None:
            raise InputError(
                f"{name} is not episodic, so it needs one agent, and envs that reset within a step"
            )
        learnt, rollout.reward = rollout.reward, rollout.given_reward
        raw = as_rewards(self.reward(rollout), rollout, f"The reward of {name}")
        rollout.reward = learnt
        terminated, done = (x & self.episodic for x in (rollout.terminated, rollout.done))
        sums = model.episode_state, f"{name}/{REWARD_SUMS}"
        reward = _scaled_by_sums(raw, done, rollout.real, self.scale, self.gamma, *sums)
        value = rollout.values(self.value)
        next_value = rollout.next_values(value, self.value)
        if not self.episodic:  # what follows an episode's last step is the next one's first
            next_value[:, :-1] = value[:, 1:]
        advantage = generalized_advantages(
            reward, value, next_value, terminated, done, self.gamma, model.advantages.gae_lambda
        )
        mean = ranks.average({name: select_valid(rollout.real, raw.flatten()).mean().item()})[name]
        return self.weight * advantage.flatten(), (value + advantage).flatten(), mean


def estimate_streams(model: Any, rollout: Rollout) -> tuple[Any, Tensors, dict[str, float]]:
    """For all the model's streams: their summed advantages, each one's targets, and metrics."""
    total: Any = 0.0
    targets, metrics = {}, {}
    for name, value in vars(model).items():
        held = value.values() if isinstance(value, dict) and name != "_modules" else value
        is_plain = isinstance(held, list | tuple | ValuesView)
        if is_plain and any(isinstance(x, RewardStream) for x in held):
            raise InputError(
                f"Make {name} an nn.ModuleList or nn.ModuleDict, so that it is trained"
            )
    for name, stream in model.named_modules():
        if isinstance(stream, RewardStream):
            advantage, targets[name], mean = stream.estimate(name, rollout, model)
            total, metrics[f"{name}_reward_mean"] = total + advantage, mean
    return total, targets, metrics


def as_rewards(given: Any, rollout: Rollout, source: str) -> Tensor:
    """What a user's function has returned, as [envs, steps]."""
    steps, count = rollout.done.shape, len(rollout)
    if not torch.is_tensor(given) or given.shape not in (steps, (*steps, 1), (count,), (count, 1)):
        found = list(given.shape) if torch.is_tensor(given) else f"a {type(given).__name__}"
        raise InputError(f"{source} must be a tensor {list(steps)} or [{count}], not {found}")
    if given is not rollout.given_reward and not given.isfinite().all():
        raise InputError(f"{source} is NaN or infinite")
    return upload(given.detach().reshape(steps), rollout.done.device, torch.float32)


@contextmanager
def rewards_scaled(model: Any, rollout: Rollout) -> Iterator[None]:
    """Put the shaped and scaled rewards into the rollout.

    An outlier is learnt from as it is, but is then kept from setting the scale of later batches.
    """
    with torch.no_grad():
        rollout.reward = as_rewards(model.shaped_reward(rollout), rollout, "shaped_reward")
    if not (model.normalize.rewards or model.normalize.value_targets):
        yield
        return
    scales = model.policy.reward_scale, model.policy.value_scale
    has_outlier, had_outlier = scales[0].update_limit(rollout.reward)

    def forget(moments: Sequence[Moments | None]) -> None:
        model.episode_state.pop(REWARD_SUMS, None)
        for scale, back_to in zip(scales, moments, strict=True):
            scale.forget(back_to)

    rollout.has_outlier = has_outlier or had_outlier
    if had_outlier:
        forget([None, None])
    before = [scale.moments for scale in scales]
    if model.normalize.rewards:
        steps, sums = (rollout.done, rollout.real), (model.episode_state, REWARD_SUMS)
        rollout.reward = _scaled_by_sums(rollout.reward, *steps, scales[0], model.gamma, *sums)
    yield
    if has_outlier:
        forget(before)


@torch.no_grad()
def follow_returns(policy: Any, rollout: Rollout, returns: Tensor) -> float:
    """Update the critic's unit, and rescale its last layer so that its values stay as they were.

    Otherwise a larger unit would inflate the values, and those the next returns (van Hasselt et
    al., 2016). Returns the factor on the critic's output.
    """
    scale = policy.value_scale
    # An outlier's unit is soon forgotten, and the layer must then fit the usual one again.
    keeps_values, before = not (scale.is_unknown or rollout.has_outlier), scale.std.item()
    scale.update(select_valid(rollout.real, returns))
    head = getattr(policy.network, "value_head", None)
    if not (keeps_values and head is not None and head.weight.requires_grad):
        return 1.0
    for weight in head.parameters():
        weight *= before / scale.std.item()
    return before / scale.std.item()


def _scaled_by_sums(
    reward: Tensor,
    done: Tensor,
    real: Tensor | None,
    scale: Scale,
    gamma: float,
    episode_state: dict[str, Any],
    key: str,
) -> Tensor:
    """Update the standard deviation of the discounted sums of past rewards, and divide by it."""
    reward = reward.to(widest_float(reward.device))
    carried = episode_state.get(key, reward.new_zeros(len(reward)))
    carried = upload(carried, reward.device, reward.dtype)  # a resume leaves it on the CPU
    sums, episode_state[key] = episode_sums(reward, done, carried, gamma)
    scale.update(select_valid(real, sums.flatten()))
    return (reward / scale.std.item()).float()
