"""Limits on an episode's expected costs, by Lagrange multipliers (Stooke et al., 2020).

A cost is a number in each step's `info`. PPO learns it as a `RewardStream`, and SAC with a further
pair of critics. Both then maximise the reward less each multiplier times its cost.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from lit_rl.algorithms.returns import episode_sums
from lit_rl.algorithms.rewards import RewardStream
from lit_rl.algorithms.rollout import Rollout, episode_ends
from lit_rl.envs.info import STEP_NUMBERS, last_values
from lit_rl.envs.spaces.batches import IS_REAL
from lit_rl.envs.spaces.observations import MEMORY
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.memory import reading_memory
from lit_rl.networks.readers import Tensors
from lit_rl.networks.soft_actor_critic import TwinCritics
from lit_rl.utils.errors import InputError, suggestion
from lit_rl.utils.processes import ranks
from lit_rl.utils.transfers import CPU

# The controller works on the multiplier's logarithm, since its right size is not known.
_PROPORTIONAL_GAIN, _INTEGRAL_GAIN = 1.0, 0.05
_FIRST, _LEAST, _MOST = map(math.log, (0.3, 0.003, 30))
_FEWEST_EPISODES = 8  # over which a mean is taken
_MARGIN = 0.5  # standard deviations of an episode's cost
_TOLERANCE = 0.02
_MULTIPLIER_OF_HALF_VARIANCE = 0.02


def checked_limits(limits: Any, where: str = "model.constraints") -> dict[str, float]:
    if not isinstance(limits := limits or {}, Mapping):
        raise InputError(f"{where} must give a limit for each key of info, as in {{cost: 25}}")
    for key, limit in limits.items():
        if not (isinstance(limit, Real) and math.isfinite(limit)):
            raise InputError(f"{where}.{key} must be a finite number, not {limit!r:.40}")
    return {str(key): float(limits[key]) for key in sorted(limits, key=str)}


@dataclass
class Controller:
    """Sets a multiplier from the costs of each batch, by a proportional and an integral term.

    Long episodes end too seldom to steer by. So an episode's expected cost is estimated as the
    recent cost of a step times the length of recent episodes.
    """

    integral: float = _FIRST
    multiplier: float = math.exp(_FIRST)
    recent_cost: float = 0.0  # sums over steps, in which older ones fade
    recent_steps: float = 0.0
    length: float = 0.0  # means over recent episodes
    episode_cost: float = 0.0
    episode_variance: float = 0.0
    costly_steps: float = 0.0  # over the whole run
    squared_costs: float = 0.0
    has_seen_key: bool = False

    @property
    def unit(self) -> float:
        """The root mean square of the nonzero costs."""
        return math.sqrt(self.squared_costs / self.costly_steps) if self.costly_steps else 1.0

    def see_episodes(self, count: float, steps: float, cost: float, squares: float) -> None:
        """Each argument is a sum over the episodes that have just ended."""
        share = min(1, count / (2 * _FEWEST_EPISODES)) if self.length else 1
        mean = cost / count
        variance = squares / count - mean**2 + (1 - share) * (mean - self.episode_cost) ** 2
        self.length += share * (steps / count - self.length)
        self.episode_cost += share * (mean - self.episode_cost)
        self.episode_variance += share * (max(0, variance) - self.episode_variance)

    def see_steps(self, steps: float, cost: float, envs: int, length: float) -> float:
        """Return the estimate of an episode's cost."""
        kept = math.exp(-steps / (length * max(envs, _FEWEST_EPISODES)))
        self.recent_cost = kept * self.recent_cost + cost
        self.recent_steps = kept * self.recent_steps + steps
        return length * self.recent_cost / self.recent_steps

    def steer(self, estimate: float, limit: float) -> None:
        spread = math.sqrt(self.episode_variance)
        # A cost that settled at the limit itself would be above it half of the time.
        margin = min(abs(limit) / 4, max(_MARGIN * spread, _TOLERANCE * abs(limit)))
        # Nothing is below a limit of 0, so the multiplier could then only grow.
        aim = limit - margin if limit else _TOLERANCE * self.unit
        error = math.tanh((estimate - aim) / max(spread, abs(aim) / 10))
        self.integral = min(_MOST, max(_LEAST, self.integral + _INTEGRAL_GAIN * error))
        self.multiplier = math.exp(self.integral + _PROPORTIONAL_GAIN * error)


class Constraint(nn.Module):
    """One key's controller, and what feeds it."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key, self.controller = key, Controller()

    def follow(self, model: Any, batch: TensorDictBase, is_learning: bool = True) -> None:
        """Update the multiplier from a batch. All ranks call this together."""
        controller, given = self.controller, batch["next", STEP_NUMBERS, self.key].to(CPU)
        done = episode_ends(batch).to(CPU)[..., 0]
        is_real = batch.get(IS_REAL, torch.ones_like(done)).to(CPU).double()
        cost = given.double().nan_to_num() * is_real
        sums, lengths = (
            self._so_far(model.episode_state, name, x, done)
            for name, x in (("cost", cost), ("length", is_real))
        )
        of_steps = is_real, cost, cost != 0, cost.square(), given.isfinite(), lengths[:, -1]
        # An episode that a failure cut short would make the others seem cheaper.
        whole = done & ~batch["next"].get("failed", torch.zeros(1, dtype=torch.bool))[..., 0]
        of_episodes = whole, lengths[whole], sums[whole], sums[whole].square()
        totals = ranks.gather_numbers(*(float(x.sum()) for x in (*of_steps, *of_episodes)))
        steps, total, costly, squares, seen, running, *episodes = map(sum, totals)
        controller.has_seen_key |= seen > 0
        controller.costly_steps += costly
        controller.squared_costs += squares
        if episodes[0]:
            self._check_key(batch)
            controller.see_episodes(*episodes)
        envs = len(batch) * ranks.world_size()
        estimate = controller.see_steps(steps, total, envs, controller.length or running / envs)
        if is_learning:
            controller.steer(estimate, model.constraints[self.key])

    def _so_far(self, state: dict[str, Any], name: str, values: Tensor, done: Tensor) -> Tensor:
        key = f"constraint/{name}/{self.key}"
        carried = state.get(key, values.new_zeros(len(values)))
        sums, state[key] = episode_sums(values, done, carried, 1.0)
        return sums

    def _check_key(self, batch: TensorDictBase) -> None:
        if not self.controller.has_seen_key:
            known = list(last_values(dict.fromkeys(batch["next", "info"].keys(), 0.0)))
            hint = suggestion(self.key, known) or " Give it in each step, as 0 if there is no cost."
            raise InputError(
                f"model.constraints: a whole episode had no number {self.key} in its info.{hint}"
            )

    def get_extra_state(self) -> dict[str, Any]:
        return {"key": self.key, "controller": asdict(self.controller)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["key"] == self.key:  # `init_from` may have had other constraints
            self.controller = Controller(**state["controller"])


def multipliers(model: Any) -> dict[str, float]:
    """As columns for a row of metrics."""
    found = (x for x in model.cost_critics.modules() if isinstance(x, Constraint))
    return {f"multiplier/{x.key}": x.controller.multiplier for x in found}


def log_noise_factor(cost_critics: Any) -> Tensor:
    """SAC's noise has costs too, and at a fixed entropy no multiplier could lower those.

    So the larger the multipliers, the less noise it aims for.
    """
    total = torch.stack([x.multiplier for x in cost_critics]).sum()
    return -0.5 * torch.log1p(total / _MULTIPLIER_OF_HALF_VARIANCE)


class CostStream(RewardStream):
    """PPO's critic for one cost. Its advantage counts against that of the reward."""

    def __init__(self, model: Any, key: str) -> None:
        super().__init__(self._cost, _CostValue(model), gamma=model.gamma)
        self.constraint = Constraint(key)

    def estimate(self, name: str, rollout: Rollout, model: Any) -> tuple[Tensor, Tensor, float]:
        self.weight, self.gamma = -self.constraint.controller.multiplier, model.gamma
        return super().estimate(name, rollout, model)

    def _cost(self, rollout: Rollout) -> Tensor:
        return rollout.info[self.constraint.key]


class _CostValue(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self._has_memory = model.make_encoder(), model.policy.memory_width > 0
        sizes = [self.encoder.width + model.policy.memory_width, 64, 64]
        self.layers = nn.Sequential(mlp(sizes, nn.ReLU, layer_norm=True), linear(64, 1, 0.1))

    def forward(self, observation: Tensors) -> Tensor:
        features = self.encoder(observation)
        if self._has_memory:
            features = torch.cat([features, observation[MEMORY]], 1)
        return self.layers(features)


class CostCritics(Constraint):
    """SAC's critics for one cost. Their values are in multiples of a typical cost."""

    multiplier: Tensor
    unit: Tensor

    def __init__(self, model: Any, key: str) -> None:
        super().__init__(key)
        policy = model.policy
        encoder = reading_memory(model.make_encoder(), policy.memory_width)
        self.critics = TwinCritics(encoder, policy.actions, model.hidden_sizes, model.network)
        self.target = model.make_target(self.critics)
        # Tensors, so that a compiled update reads their present values.
        self.register_buffer("multiplier", torch.zeros(()), persistent=False)
        self.register_buffer("unit", torch.ones(()), persistent=False)

    def follow(self, model: Any, batch: TensorDictBase, is_learning: bool = True) -> None:
        super().follow(model, batch, is_learning)
        self.multiplier.fill_(self.controller.multiplier)
        self.unit.fill_(self.controller.unit)

    def loss(self, minibatch: Any, observation: Tensors, network: Any) -> Tensor:
        """The squared TD error. The twins' mean is the target, as neither bias is safe here."""
        with torch.no_grad():
            following = network.with_memory(minibatch.next_observation)
            action, _ = network.distribution(following).sample_with_entropy()
            future = self.target(self.target.encoder(following), action).mean(0)
            target = minibatch.info[self.key] / self.unit + minibatch.discount * future
        value = self.critics(self.critics.encoder(observation), minibatch.action)
        return (minibatch.weight * (value - target).square().sum(0)).mean()

    def penalty(self, model: Any, observation: Tensors, actions: Tensor) -> Tensor:
        """The multiplier times the value [count, batch] of actions [count, batch, width]."""
        with model.frozen(self.critics):
            features = self.critics.encoder(observation).repeat(len(actions), 1)
            values = self.critics(features, actions.flatten(0, 1))
        return self.multiplier * values.mean(0).view(len(actions), -1)
