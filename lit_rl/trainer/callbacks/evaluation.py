"""Evaluation during training, on envs of its own, as Lightning's validation loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lit_rl.envs.backends import Backend
from lit_rl.envs.info import KnownKeys
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.scenarios import Scenarios, read_scenarios, seeded
from lit_rl.networks.cost import multiply_adds
from lit_rl.policy.compatibility import check_spaces
from lit_rl.policy.playing import MAX_EPISODES, Episode, envs_to_play
from lit_rl.policy.policies import Policies
from lit_rl.policy.random_play import at_random
from lit_rl.policy.scorer import Scorer, eval_columns, is_eval_column
from lit_rl.trainer.callbacks.base import EPISODES, LateScore, Row, RunCallback, publish
from lit_rl.utils import internals
from lit_rl.utils.clock import crossed
from lit_rl.utils.config_values import whole
from lit_rl.utils.errors import InputError, RunError, check_range
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.cores import torch_threads, useful_threads
from lit_rl.utils.processes.failures import ENV_ERRORS, for_others
from lit_rl.utils.processes.signals import StopSignals
from lit_rl.utils.random_state import globals_kept
from lit_rl.utils.secrets import without_secrets
from lit_rl.utils.seeding import Stream, spawn_seed
from lit_rl.utils.trees import tree_leaves

_SECONDS_AFTER_SIGNAL = 10
_LEAST_SECONDS = 2  # that an evaluation or random play gets
_OVERTIME = 0.08  # of a budget in minutes, after which an evaluation is given up


@contextmanager
def beside_the_training_envs() -> Iterator[None]:
    """Add a hint to errors from opening the evaluation envs: the env may allow no more copies."""
    remedy = (
        "If the env allows no more copies than training has, "
        "set data.eval_on_training_envs, or set eval_every to 0."
    )
    try:
        yield
    except (InputError, RunError) as error:
        cause = str(error).strip().removesuffix(".")
        raise type(error)(
            f"For evaluation: {cause}. {remedy * ('eval_on_training_envs' not in cause)}"
        ) from error
    except Exception as error:
        error.add_note(f"This came from making the envs for evaluation. {remedy}")
        raise


class Evaluation(RunCallback):
    """Plays the same seeds each time, shared out among the ranks, and adds `eval_` columns.

    Pass one to Lightning's own Trainer to configure evaluation. `lit_rl.Trainer` has `eval_*` keys.

    Args:
        every: Env steps between evaluations, which is also the length of an epoch.
        episodes: Episodes in each evaluation.
        max_steps: An episode is cut short at this length, with a notice; by default only one
            that seems to have no end.
        scenarios: The cases to play in place of `episodes`: a list, or a file with one.
    """

    def __init__(
        self,
        every: int = 100_000,
        episodes: int = 10,
        max_steps: int | None = None,
        scenarios: Scenarios | None = None,
    ) -> None:
        check_range("Evaluation's every", every, at_least=1)
        check_range("Evaluation's episodes", episodes, at_least=1, at_most=MAX_EPISODES)
        check_range("Evaluation's max_steps", max_steps, at_least=1)
        self.every, self.max_steps = whole(every), whole(max_steps)
        self._scenarios = [] if scenarios is None else read_scenarios(scenarios, "eval_scenarios")
        self.scenarios = [x.as_entry() for x in self._scenarios] or None  # as a config has them
        self.episodes = len(self._scenarios) or episodes
        leaves = tree_leaves(self.scenarios)
        if not all(isinstance(x, str | int | float | None) for x in leaves):
            raise InputError("eval_scenarios are saved with the run, so give only numbers and text")
        if without_secrets(self.scenarios) != self.scenarios:
            raise InputError(
                "eval_scenarios are saved with the run. Give secrets in data.env_kwargs."
            )
        self.scores: list[LateScore] = []  # those that arrived during this batch; on rank 0 only
        self._scorer: Scorer | None = None
        self._began = self.seconds = 0.0  # of the latest evaluation

    @property
    def late_scores(self) -> list[LateScore]:
        return [score for score in self.scores if score.env_steps != self.clock.env_steps]

    def connect(self, snapshot: Callable[[], dict[str, Any]], signals: StopSignals) -> None:
        self._snapshot, self._signals = snapshot, signals

    def wait_for_results(self, column: str) -> None:
        """A callback monitors this column, so training must wait for each evaluation."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._checked_at: int | None = None
        self._restarted_at = 0  # when an evaluation last reset the training envs
        self.failure: BaseException | None = None  # for the session to raise, once it has saved
        self._evaluated_at, self._info_keys = -1, KnownKeys([])
        self.scores.clear()
        self._may_warn = True
        if stage == "validate":
            if not trainer.datamodule.has_envs:
                raise InputError("There are no envs to evaluate on")
            self._open()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Open the envs now, so that bad `eval_env_kwargs` stop the run before it starts."""
        if self._checked_at is None:
            self._checked_at = self.clock.env_steps
        if self._is_on:
            self._open()

    def state_dict(self) -> dict[str, Any]:
        steps = {"checked_at": self._checked_at, "restarted_at": self._restarted_at}
        return steps | {"info_keys": list(self._info_keys.known)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._checked_at, self._restarted_at = state_dict["checked_at"], state_dict["restarted_at"]
        self._info_keys = KnownKeys(state_dict["info_keys"])

    def on_log(self, row: Row) -> None:
        clock = self.clock
        due = clock.finished or crossed(clock.eval_every, self._checked_at or 0, clock.env_steps)
        # A clone is scored before it changes, so that `best.ckpt` is never clearly below it.
        due |= clock.has_new_critic and not self._checked_at
        if not (due and self._is_on):
            self._checked_at = clock.env_steps
        elif not clock.finished and self._would_hide_the_ends():
            self._checked_at = clock.env_steps
            self._forget_scores()
        elif self._evaluated_at != clock.env_steps:
            self._row, self._evaluated_at = row, clock.env_steps
            internals.validate(self.trainer)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Evaluate inside the validation loop, to use the weights that WeightAveraging swaps in."""
        self._forget_scores()
        self._began = time.monotonic()
        mine, columns = self._evaluate()
        self.seconds = time.monotonic() - self._began
        batch["returns"] = torch.tensor([episode.total_reward for episode in mine])
        batch["lengths"] = torch.tensor([episode.length for episode in mine])
        if trainer.state.fn == "validate":  # `validate` returns what was logged
            pl_module.log_dict(columns, batch_size=1, sync_dist=True)
        else:
            self._row.update(columns)
            publish(trainer, columns)

    def on_train_batch_start(self, *_: Any) -> None:
        self.scores.clear()

    def score_saved(self, snapshot: dict[str, Any]) -> LateScore:
        """Evaluate a snapshot outside training. All ranks call this together."""
        _, columns = self._evaluate(snapshot)
        if self.failure is not None:
            raise self.failure
        return self.scores[-1] if self.scores else LateScore(self.clock.env_steps, columns, {})

    def play_at_random(self) -> list[Episode]:
        """Episodes on this rank's seeds; none if they take long, or if the envs may be real."""
        data, policy = self.trainer.datamodule, self.trainer.lightning_module.policy
        if self._scorer is None or data.eval_on_training_envs or not data.restore_episodes:
            return []
        patience = max(_LEAST_SECONDS, 3 * self.seconds)
        end = min(time.monotonic() + patience, self.clock.deadline + _LEAST_SECONDS / 4)
        player = at_random(policy, np.random.default_rng(spawn_seed(data.seed, Stream.RECORDING)))
        with suppress(Exception), data.env_globals, globals_kept(policy.device):  # the run is done
            episodes = self._scorer.play(player, lambda: time.monotonic() > end)
            return episodes * (len(episodes) == len(self._scorer.episodes))
        return []

    def close(self) -> None:
        if self._scorer is not None:
            self._scorer.close()
            self._scorer = None

    @property
    def _is_on(self) -> bool:
        return self.clock.eval_every > 0 and self.trainer.datamodule.has_envs

    def _forget_scores(self) -> None:
        """So that no monitor takes an earlier evaluation for this row's."""
        for name in list(filter(is_eval_column, self.trainer.callback_metrics)):
            del self.trainer.callback_metrics[name]

    def _would_hide_the_ends(self) -> bool:
        """Whether it would reset a training env that has ended no episode since the last time."""
        data = self.trainer.datamodule
        if not data.eval_on_training_envs or self._scorer is None:
            return False
        steps = (self.clock.env_steps - self._restarted_at) // data.num_envs
        steps //= self.trainer.world_size
        return any(ranks.gather(data.summary.running >= steps and steps < self._scorer.step_cap))

    def _own_envs(self) -> tuple[Backend, EnvRecipe]:
        data = self.trainer.datamodule
        backend, recipe = data.eval_envs(self.trainer.world_size)
        return backend, replace(
            recipe, scenarios=seeded(self._scenarios, data.seed, Stream.EVALUATION)
        )

    def _open(self) -> None:
        trainer, data = self.trainer, self.trainer.datamodule
        if self._scenarios and data.eval_on_training_envs:
            raise InputError(
                "eval_scenarios need envs of their own. Leave out data.eval_on_training_envs."
            )
        mine = range(trainer.global_rank, self.episodes, trainer.world_size)
        policy = trainer.lightning_module.policy
        num_envs = envs_to_play(len(mine), data.num_envs, data.is_batched)
        self._threads = useful_threads(multiply_adds(policy) * num_envs, data.cores)
        with data.env_globals, globals_kept(policy.device):
            with beside_the_training_envs():
                envs = data.envs if data.eval_on_training_envs else self._own_envs()
                self._scorer = Scorer(envs, num_envs, data.cores, data.seed, mine, self.max_steps)
            self._scorer.prepare(data.for_evaluation())
        check_spaces(policy, self._scorer.describe())

    def _evaluate(self, saved: dict[str, Any] | None = None) -> tuple[list[Episode], Row]:
        """This rank's episodes and all ranks' columns, for the live policy or a saved one."""
        assert self._scorer is not None
        policy, data = self.trainer.lightning_module.policy, self.trainer.datamodule
        mine, failure = [], None
        try:
            with data.env_globals, globals_kept(policy.device), torch_threads(self._threads):
                if saved is None:
                    self._scorer.prepare(data.for_evaluation(), data.take_evaluation_calls())
                    mine = self._scorer.play(policy, self._should_give_up)
                else:
                    mine = self._scorer.play_snapshot(saved, data.take_evaluation_calls())
        except ENV_ERRORS as error:
            if self.trainer.state.fn != "fit":
                raise
            failure = error
        if data.eval_on_training_envs and self.trainer.state.fn == "fit" and saved is None:
            self._restarted_at = self.clock.env_steps
            try:
                data.start_episodes(self.clock.env_steps)
            except ENV_ERRORS as error:
                failure = failure or error
        numbered = dict(zip(self._scorer.episodes, mine, strict=False))
        own = numbered, len(mine) == len(self._scorer.episodes), for_others(failure)
        played, are_whole, others = zip(*ranks.gather(own), strict=True)
        self.failure = failure or next(filter(None, others), None)
        episodes = [x for _, x in sorted(item for rank in played for item in rank.items())]
        if not all(are_whole):  # it stays due, for the first row after the resume
            return mine, {}
        self._checked_at = self.clock.env_steps
        return mine, self._add_score(saved, episodes)

    def _add_score(self, saved: dict[str, Any] | None, episodes: list[Episode]) -> Row:
        """Note the episodes of the live policy or a saved one, and return their columns."""
        columns = eval_columns(episodes, self._info_keys)
        is_flat = columns["eval_return_min"] == columns["eval_return_max"] == 0
        has_agents = isinstance(self.trainer.lightning_module.policy, Policies)
        if is_flat and has_agents and self._may_warn:
            self._may_warn = False
            log.warning(
                "Every evaluation returned 0. For a zero-sum game, set data.agents.eval_against."
            )
        if self.trainer.is_global_zero:
            snapshot: dict[str, Any] = (saved or self._snapshot()) | {EPISODES: episodes}
            self.scores.append(LateScore(snapshot["env_steps"], columns, snapshot))
        return columns

    def _should_give_up(self) -> bool:
        """After a signal, a slow evaluation must not use up the time that saving needs."""
        is_pressed = (
            not self.clock.finished and self._signals.seconds_pending() > _SECONDS_AFTER_SIGNAL
        )
        return is_pressed or self._is_overdue()

    def _is_overdue(self) -> bool:
        """Whether a budget in minutes is far exceeded. The last evaluation gets a moment anyway."""
        clock = self.clock
        end = max(clock.deadline + _OVERTIME * clock.seconds, self._began + _LEAST_SECONDS)
        if (is_overdue := time.monotonic() > end) and clock.finished:
            log.warning("The minutes are spent before the evaluation's end. Run it again for that.")
        return is_overdue
