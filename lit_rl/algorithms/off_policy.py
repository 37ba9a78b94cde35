"""The base of off-policy algorithms: store each batch for replay, then take the updates due."""

import copy
import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from lit_rl.algorithms.base import Algorithm, Past
from lit_rl.algorithms.diagnostics import OBSERVATIONS_A_ROW, step_statistics
from lit_rl.algorithms.replay_settings import (
    ActionNoise,
    Exploration,
    SoftOptimizer,
    SoftTarget,
    Target,
)
from lit_rl.algorithms.replay_setup import (
    device_of_replay,
    load_demonstrations,
    new_buffer,
    restore_buffer,
)
from lit_rl.algorithms.settings import NormalizeObservations
from lit_rl.data.base import BatchSource
from lit_rl.data.replay.buffer import ReplayBuffer
from lit_rl.data.replay.records import NO_RECORD
from lit_rl.data.replay.settings import Replay
from lit_rl.networks.layers import frozen
from lit_rl.networks.readers import Tensors
from lit_rl.networks.settings import NetworkSettings
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.optim.settings import Optimizer
from lit_rl.utils.config_values import as_count, as_group
from lit_rl.utils.errors import InputError, check_range
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.schedules import ramp
from lit_rl.utils.transfers import upload, upload_together

M = TypeVar("M", bound=nn.Module)

# With this many env steps or updates in a batch, Lightning's cost for each batch hardly counts.
_BATCH_STEPS = 256
_LEAST_BATCHES_IN_BUFFER = 20
# A key of the episode state, so that restarted episodes don't link to older records.
_LATEST = "latest_records"
# Measuring the rewards reads them all, so a larger buffer is measured less often.
_LEAST_UPDATES_PER_MEASUREMENT = 50
_RECORDS_READ_PER_UPDATE = 2000
_LEAST_UNIT = 1e-18  # float32 must hold its reciprocal, even for exp(-distance**2) far away


class Transitions(NamedTuple):
    """A minibatch for the loss. Each row is a transition of up to `n_step` steps.

    With memory, or if the algorithm `needs_sequences`, the rows form whole sequences.
    """

    observation: Tensors  # normalised
    action: Tensor
    reward: Tensor  # discounted and summed over the steps
    discount: Tensor  # multiplies the value of `next_observation`; 0 after termination
    next_observation: Tensors
    weight: Tensor  # the importance-sampling weight of prioritised replay
    info: Tensors  # by each of the algorithm's `info_keys`, that number, summed as `reward` is


class OffPolicy(Algorithm):
    """An algorithm that learns from replay. A subclass writes `loss`, and names a network.

    Args:
        lr: The learning rate, before its schedule.
        gamma: The discount.
        hidden_sizes: Widths of the hidden layers, for a network that reads them.
        buffer_size: Observations in each rank's replay buffer.
        batch_size: Transitions in one gradient step, on each rank.
        learning_starts: Env steps of random play before the first update.
        rollout_steps: Steps that each env takes for one batch; null for 256 steps of them all.
        updates_per_step: Gradient steps for each env step of one rank.
        exploration: How actions are perturbed in training.
        replay: How transitions are kept and drawn.
        target: How target networks are updated, if there are any.
        normalize: What is scaled by running statistics.
        optimizer: The optimiser, and the schedule of its learning rate.
        network: Your network's class, unless the algorithm has a `default_network`.
        compile: `auto` compiles the update where that is safe and pays; true always tries.
    """

    has_all_keys = True
    is_off_policy = takes_datasets = True
    skips_reset_steps = True
    log_interval = 1000
    minibatch_size: int
    replay_buffer: ReplayBuffer = None  # type: ignore[assignment]  # until the first fit
    _fit_only = (*Algorithm._fit_only, "replay_buffer")

    def __init__(
        self,
        *,
        lr: float = 3e-4,
        gamma: float = 0.99,
        hidden_sizes: Sequence[int] = (256, 256),
        buffer_size: int = 1_000_000,
        batch_size: int = 256,
        learning_starts: int = 1000,
        rollout_steps: int | None = None,
        updates_per_step: float = 1.0,
        exploration: Exploration = Exploration(),
        replay: Replay = Replay(),
        target: SoftTarget = SoftTarget(),
        normalize: NormalizeObservations = NormalizeObservations(),
        optimizer: SoftOptimizer = SoftOptimizer(),
        network: NetworkSettings = NetworkSettings(),
        compile: Compile = "auto",
    ) -> None:
        super().__init__(
            lr=lr,
            gamma=gamma,
            hidden_sizes=hidden_sizes,
            rollout_steps=1 if rollout_steps is None else rollout_steps,
            normalize=normalize,
            optimizer=as_group("optimizer", SoftOptimizer, optimizer, Optimizer),
            network=as_group("network", NetworkSettings, network),  # type: ignore[arg-type]
            compile=compile,
        )
        check_range("model.updates_per_step", updates_per_step, above=0, at_most=1000)
        self.buffer_size = as_count("model.buffer_size", buffer_size)
        self.learning_starts = as_count("model.learning_starts", learning_starts, at_least=0)
        self.batch_size = self.minibatch_size = as_count("model.batch_size", batch_size)
        self.updates_per_step = updates_per_step
        self.rollout_steps: Any = rollout_steps and self.rollout_steps
        # Not a property, or a later change of `updates_per_step` would make a resume inexact.
        self._usual_batch_steps = _BATCH_STEPS / max(1, updates_per_step)
        self.exploration = as_group("exploration", Exploration, exploration, ActionNoise)
        self.replay = as_group("replay", Replay, replay)
        self.target = as_group("target", SoftTarget, target, Target)
        self._target_modules: list[tuple[nn.Module, nn.Module]] = []

    def make_target(self, source: M, into: M | None = None) -> M:
        """A frozen copy of `source`, updated as `model.target` says. Keep it in an attribute.

        `into` is a copy that exists already, such as one that the policy needs for acting.
        """
        try:
            target = (copy.deepcopy(source) if into is None else into).requires_grad_(False).eval()
        except RuntimeError:
            raise InputError(
                "The network keeps a computed tensor, so no target network can copy it. "
                "For spectral or weight norm, use those in torch.nn.utils.parametrizations."
            ) from None
        # A target of a target is updated first, and so stays one generation behind.
        self._target_modules.insert(0, (target, source))
        return target

    def frozen(self, module: nn.Module) -> AbstractContextManager[None]:
        """Within this, gradients pass through `module` to its inputs, but not to its weights."""
        return frozen(module)

    def groups_to_update(self, number: int) -> Collection[str] | None:
        """The parameter groups to step in update `number`, counted from 1; None for all."""
        return None

    @property
    def reward_unit(self) -> Tensor:
        """The root mean square of the nonzero rewards in replay, or 1 while there are none.

        A critic learns its values as multiples of this, so the env's own unit does not matter.
        """
        return self.policy.network.reward_unit

    @property
    def plays_at_random(self) -> bool:
        """True before `learning_starts`, unless the policy comes from `init_from`."""
        return self.env_steps < self.learning_starts and not self.is_pretrained

    def set_exploration(self) -> dict[str, float]:
        network = self.policy.network
        epsilon = self.exploration.epsilon if self.policy.actions.choices else 0.0
        network.epsilon.fill_(1.0 if self.plays_at_random else epsilon)
        network.noise.fill_(self.exploration.noise)
        return {}

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.replay.prioritized:
            unused["replay.recency"] = "with model.replay.prioritized"
        else:
            names = "alpha", "max_priority_every"
            unused |= {f"replay.{name}": "without model.replay.prioritized" for name in names}
        if self.is_offline:
            unused |= {f"exploration.{x}": "with data.dataset" for x in vars(self.exploration)}
        return unused

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        if _LATEST not in self.episode_state:
            self.episode_state[_LATEST] = torch.full((len(batch),), NO_RECORD)
        self.replay_buffer.store(batch, self.episode_state[_LATEST].numpy())
        self.update_normalizers(batch)
        clock, world_size = self.run_clock, self.trainer.world_size
        before, now = clock.steps_before_batch, clock.env_steps
        due = self._updates_due(now, world_size) - self._updates_due(before, world_size)
        # Each sample has one size, so that the update compiles only once.
        usual = math.ceil(
            len(batch) * self.steps_per_env_in_batch(len(batch)) * self.updates_per_step
        )
        calls = math.ceil(usual / self.replay_buffer.most_minibatches(self.batch_size))
        for taken in range(0, due, at_once := math.ceil(usual / calls)):
            self.learn(min(at_once, due - taken), at_once)
        return {"metrics": {}}

    def learn(self, updates: int, at_once: int) -> None:
        """Sample `at_once` minibatches, and take an update on each of the first `updates`."""
        buffer = self.replay_buffer
        buffer.set_returns(self.gamma, self._n_step())
        drawn, slots = buffer.sample(self.batch_size, at_once, self._beta())
        self._follow_rewards(drawn["reward"], updates)
        drawn["reward"] = buffer.reward_sizes.tamed(drawn["reward"])
        samples = self._prepared(drawn)
        minibatches = torch.arange(len(slots), device=samples.reward.device).view(at_once, -1)
        first, results = self.run_clock.attempted_updates + 1, []
        chosen = [self.groups_to_update(first + x) for x in range(updates)]
        for groups, run in groupby(range(updates), chosen.__getitem__):
            rows = list(run)
            results.append(
                self.optimize(samples, minibatches[rows[0] : rows[-1] + 1], groups=groups)
            )
        if self.replay.prioritized:
            self.count_updates()
            priority = np.concatenate([np.ravel(x.get("priority", [])) for x in results])
            if priority.size != updates * self.batch_size:
                raise InputError("Prioritised replay needs `loss` to give each sample a `priority`")
            buffer.update_priorities(slots[: priority.size], priority)
            every = self.replay.max_priority_every
            if every and (first - 1) % every + updates >= every:
                buffer.sampler.measure_highest()

    def steps_per_env_in_batch(self, num_envs: int) -> int:
        if self.rollout_steps is not None:
            return self.rollout_steps
        steps = min(self._usual_batch_steps, self.buffer_size // _LEAST_BATCHES_IN_BUFFER)
        return max(1, round(steps / num_envs))

    def begin_fit(self, data: BatchSource, seed: int, past: Past) -> None:
        super().begin_fit(data, seed, past)
        clock, device = self.run_clock, device_of_replay(self.replay, data.device, self.device)
        if device.type != "cpu":
            self._keep_normalizers_on(self.device)
        if past.saved is not None or not past.keeps_steps:
            self.replay_buffer = new_buffer(self, data, seed, device)
        load_demonstrations(self, data, is_new_run=past.saved is None and clock.env_steps == 0)
        if not past.keeps_steps:
            clock.filling_since = clock.env_steps
        elif past.saved is not None:
            restore_buffer(self, past.saved.get("replay"), past.folder)
        if len(self.replay_buffer.storage) == 0:
            self.episode_state.pop(_LATEST, None)
        if self.learning_starts >= clock.total_steps:
            log.warning("Nothing will be learnt: total_steps ends before model.learning_starts.")

    def collect_metrics(self) -> dict[str, float]:
        row = self._measure_latest() | super().collect_metrics() | self.set_exploration()
        row["buffer_size"] = sum(ranks.gather_numbers(self.replay_buffer.transitions)[0])
        return row | {"beta": self._beta()} if self.replay.prioritized else row

    def rank_state(self) -> dict[str, Any]:
        buffer = self.replay_buffer
        return super().rank_state() | {"replay": buffer and buffer.state_dict()}

    def end_fit(self) -> None:
        super().end_fit()
        if self.replay_buffer is not None:
            self.replay_buffer.save_to(None)

    def target_pairs(self) -> list[tuple[Tensor, Tensor]]:
        def tensors(module: nn.Module) -> list[Tensor]:
            return [*module.parameters(), *module.buffers()]

        modules = set(self.modules())
        # A module that was built again has left its first networks behind.
        self._target_modules = [x for x in self._target_modules if not modules.isdisjoint(x)]
        if not all(target in modules for target, _ in self._target_modules):
            raise InputError("Keep what make_target returns in an attribute, so that it is saved")
        pairs = (zip(*map(tensors, pair), strict=True) for pair in self._target_modules)
        return [pair for of_one_network in pairs for pair in of_one_network]

    def planned_updates(self, batches: int, batch_size: int, ranks: int) -> int:
        return self._updates_due(batches * batch_size * ranks, ranks)

    def _follow_rewards(self, drawn: np.ndarray, updates: int) -> None:
        """Measure `reward_unit` at intervals, and at once if a drawn reward is much larger."""
        buffer, sizes = self.replay_buffer, self.replay_buffer.reward_sizes
        records = len(buffer.storage)
        every = max(_LEAST_UPDATES_PER_MEASUREMENT, records // _RECORDS_READ_PER_UPDATE)
        is_due = self.run_clock.attempted_updates % every + updates >= every
        if not any(ranks.gather_numbers(is_due or np.abs(drawn).max() > 2 * sizes.largest)[0]):
            return
        envs = len(self.episode_state[_LATEST])
        count, squares = map(
            sum, ranks.gather_numbers(*sizes.measure(buffer.rewards(), drawn, envs))
        )
        if count and not self.policy.reward_scale.is_unit_fixed:
            self.reward_unit.fill_(max(_LEAST_UNIT, math.sqrt(squares / count)))
            for target, source in reversed(self._target_modules):
                if isinstance(source, type(self.policy.network)):
                    target.get_buffer("reward_unit").copy_(self.reward_unit)

    def _measure_latest(self) -> dict[str, float]:
        """Statistics of recent steps in the buffer, since the latest batch may be one step."""
        steps = self.log_interval + self.env_steps - self.run_clock.steps_before_batch
        rewards, recent = self.replay_buffer.latest(steps, OBSERVATIONS_A_ROW)
        observations = {key: torch.as_tensor(x) for key, x in recent["observation"].items()}
        action, reward = torch.as_tensor(recent["action"]), torch.as_tensor(rewards)
        return step_statistics(self.policy, observations, action, reward)

    def _shares_statistics(self) -> bool:
        """Merge once per row, but on every batch early on, while the statistics change quickly."""
        if self.trainer.world_size == 1 or self.policy.normalizers.is_new:
            return True
        return self.env_steps < self.log_interval or self.run_clock.crossed(self.log_interval)

    def _n_step(self) -> int:
        return self.replay.n_step

    def _taus(self, updates: int) -> list[float]:
        every, first = self.target.every_updates, self.run_clock.attempted_updates + 1
        return [self.target.tau * (count % every == 0) for count in range(first, first + updates)]

    def _beta(self) -> float:
        start, end = self.replay.beta_start, self.replay.beta_end
        if not self.replay.prioritized or start == end:
            return start
        budget = self.run_clock.budget("make model.replay.beta_start equal to beta_end")
        return ramp(start, end, self.env_steps, budget)

    def _updates_due(self, env_steps: int, world_size: int) -> int:
        """The total number of updates due by `env_steps`, after the buffers' warm-up."""
        steps = max(0, env_steps - self.run_clock.filling_since - self.learning_starts)
        return math.floor(round(steps * self.updates_per_step / world_size, 6))

    def _prepared(self, drawn: dict[str, Any]) -> Transitions:
        """Observations are stored raw, and normalised with the current statistics."""
        fields: dict[str, Any] = {
            name: self.policy.prepare({key: torch.as_tensor(x) for key, x in drawn[name].items()})
            for name in ("observation", "next_observation")
        }
        numbers = {name: drawn[name] for name in ("reward", "discount", "weight")}
        device = self.device
        fields["action"] = upload(torch.as_tensor(drawn["action"]), device)
        fields |= upload_together(numbers, device)
        return Transitions(**fields, info=upload_together(drawn["info"], device))
