"""Learning from replay: store each batch, then take the updates that it has earned."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from lit_rl.algorithms.base import Algorithm
from lit_rl.algorithms.compiler import Compile
from lit_rl.algorithms.diagnostics import Tally
from lit_rl.algorithms.experience import Experience, check_buffer_fits
from lit_rl.algorithms.replay_settings import Replay, Target
from lit_rl.algorithms.rollout import raw_observations
from lit_rl.algorithms.settings import ramp
from lit_rl.config_values import whole
from lit_rl.errors import InputError, check_range
from lit_rl.networks.readers import Tensors
from lit_rl.notices import log
from lit_rl.processes import ranks
from lit_rl.replay.sampler import importance_weights

_STEPS_A_ROW = 1000
_MINIBATCHES_A_DRAW = 8  # a draw has a fixed cost, but its later minibatches see older priorities


class Transitions(NamedTuple):
    """What the loss sees. Each tensor has one row a transition, of up to `n_step` steps."""

    observation: Tensors  # normalised
    action: Tensor
    reward: Tensor  # discounted and summed over the steps
    discount: Tensor  # of the value of `next_observation`; 0 after a terminal
    next_observation: Tensors
    weight: Tensor  # makes up for prioritised sampling


class OffPolicy(Algorithm):
    """A subclass gives `loss`, with each transition's `priority`, and the three methods below."""

    reuses_data = True
    loss_methods = ("loss", "target_value")
    replay: Replay
    target: Target
    target_network: Any
    experience: Experience

    def __init__(
        self,
        lr: float,
        gamma: float,
        hidden_sizes: Sequence[int],
        rollout_steps: int,
        compile: Compile,
        buffer_size: int,
        batch_size: int,
        learning_starts: int,
        updates_per_step: float,
    ) -> None:
        super().__init__(lr, gamma, hidden_sizes, rollout_steps, compile)
        check_range("model.buffer_size", buffer_size, at_least=1)
        check_range("model.batch_size", batch_size, at_least=1)
        check_range("model.learning_starts", learning_starts, at_least=0)
        check_range("model.updates_per_step", updates_per_step, above=0, at_most=1000)
        self.buffer_size, self.learning_starts = whole(buffer_size), whole(learning_starts)
        self.batch_size = self.minibatch_size = batch_size
        self.updates_per_step = updates_per_step
        self.filling_since = 0  # the env step at which the buffers were last empty
        self._tally = Tally()

    def followed(self) -> nn.Module:
        """The network of which `target_network` is a lagging copy."""
        raise NotImplementedError

    def target_value(self, minibatch: Transitions) -> Tensor:
        raise NotImplementedError

    def set_exploration(self) -> dict[str, float]:
        """Ready the policy to act at `env_steps`, and return what to log about that."""
        raise NotImplementedError

    @property
    def plays_at_random(self) -> bool:
        """A new policy does, while the buffer first fills. One from `init_from` knows better."""
        return self.env_steps < self.learning_starts and not self.trainer.init_from

    def training_step(self, batch: TensorDictBase, batch_idx: int) -> dict[str, Any]:
        self.experience.store(batch)
        self.policy.normalizers.update(raw_observations(batch))
        beta = ramp(
            self.replay.beta_start, self.replay.beta_end, self.env_steps, self.trainer.total_steps
        )
        due = self._earned(self.env_steps) - self._earned(self.steps_before_batch)
        for taken in range(0, due, self._draw_size):
            self.learn(min(self._draw_size, due - taken), beta)
        row = self.set_exploration()
        if not self.row_is_due(_STEPS_A_ROW):
            return {"metrics": {}}
        row["buffer_size"] = sum(ranks.gather(self.experience.buffer.transitions))
        row |= {"beta": beta} if self.replay.prioritized else {}
        return {"metrics": self._tally.take() | row}

    def learn(self, updates: int, beta: float) -> None:
        """Draw minibatches in one go, and take a gradient step on each of the first `updates`."""
        buffer, shape = self.experience.buffer, self._minibatches.shape
        drawn, info = buffer.sample(shape.numel(), return_info=True)
        drawn["weight"] = importance_weights(info["odds"].reshape(shape), beta).ravel()
        samples = Transitions(**{name: self._prepared(item) for name, item in drawn.items()})
        every, first = self.target.every_updates, self.updates + self.skipped_updates + 1
        taus = [self.target.tau * (count % every == 0) for count in range(first, first + updates)]
        terms = self.update.steps(samples, self._minibatches[:updates], taus)
        priority = terms.pop("priority", None)
        if self.replay.prioritized:
            if priority is None or priority.size != updates * self.batch_size:
                raise InputError("Prioritised replay needs `loss` to give each sample a `priority`")
            buffer.update_priority(info["index"][: priority.size], priority.ravel())
        self._tally.add(terms)

    def target_weights(self) -> dict[nn.Parameter, nn.Parameter]:
        weights = self.followed().parameters(), self.target_network.parameters()
        return dict(zip(*weights, strict=True))

    def planned_updates(self) -> float:
        return self._earned(self.trainer.total_steps)

    def check_memory(self, envs: Any, num_envs: int, copies: int = 1) -> int:
        needed = super().check_memory(envs, num_envs, copies)
        return needed + check_buffer_fits(self, envs, num_envs, copies, beside=needed)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if not hasattr(self, "target_network"):
            self.target_network = copy.deepcopy(self.followed()).requires_grad_(False)
            self.experience = Experience(self)
        self.experience.check_room_to_save()
        steps = self.trainer.data.num_envs * self.rollout_steps
        self._draw_size = min(_MINIBATCHES_A_DRAW, math.ceil(steps * self.updates_per_step))

    def on_train_start(self) -> None:
        places = torch.arange(self._draw_size * self.batch_size, device=self.device)
        self._minibatches = places.view(self._draw_size, -1)
        if self.env_steps == 0:  # `init_from` has loaded its weights by now
            self.target_network.load_state_dict(self.followed().state_dict())
        if self.learning_starts >= self.trainer.total_steps:
            log.warning("Nothing will be learnt: total_steps ends before model.learning_starts.")
        self.set_exploration()

    def progress(self) -> dict[str, Any]:
        return super().progress() | {"filling_since": self.filling_since}

    def rank_state(self) -> dict[str, Any]:
        return {"replay": self.experience.checkpoint(), "tally": self._tally.state_dict()}

    def load_rank_state(self, saved: dict[str, Any] | None) -> None:
        self._tally = Tally(**saved["tally"]) if saved else Tally()
        loss = ranks.first_of(self.experience.restore(saved["replay"] if saved else None))
        if loss is None:
            return
        effect = "has lost its oldest steps"
        fewest = min(ranks.gather(self.experience.buffer.transitions))
        if fewest * self.trainer.world_size <= self.learning_starts:
            self.filling_since = self.env_steps
            effect = f"refills for {self.learning_starts:,} steps before updates go on"
        log.warning(f"This resume is not exact: the replay buffer {effect}, because {loss}.")

    def after_last_checkpoint(self) -> None:
        self.experience.remove_unused_files()

    def close(self) -> None:
        if hasattr(self, "experience"):
            self.experience.buffer.save_to(None)

    def _earned(self, env_steps: int) -> int:
        """The updates that the steps since the buffers were filled have paid for."""
        steps = max(0, env_steps - self.filling_since - self.learning_starts)
        return math.floor(round(steps * self.updates_per_step / self.trainer.world_size, 6))

    def _prepared(self, drawn: Any) -> Any:
        """Observations are stored raw, and scaled by the statistics of the moment."""
        if isinstance(drawn, dict):
            return self.policy.prepare({key: torch.from_numpy(x) for key, x in drawn.items()})
        return torch.from_numpy(drawn).to(self.device)
