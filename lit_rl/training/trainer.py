"""Lightning's Trainer, with a budget in env steps and a run folder."""

import atexit
import os
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks.background_evaluation import BackgroundEvaluation
from lit_rl.callbacks.base import LateScore, RunCallback
from lit_rl.callbacks.checkpoints import Checkpoints
from lit_rl.callbacks.counters import Counters
from lit_rl.callbacks.divergence import Divergence
from lit_rl.callbacks.evaluation import Evaluation
from lit_rl.callbacks.logs import Logs
from lit_rl.callbacks.progress import Progress
from lit_rl.callbacks.start import Start
from lit_rl.callbacks.stop import Stop
from lit_rl.callbacks.tuning import Tuning
from lit_rl.config_values import as_data, whole
from lit_rl.data.base import BatchSource
from lit_rl.errors import InputError, RunError, check_choice, check_range, first_line
from lit_rl.policy.playing import MAX_EPISODE_STEPS, MAX_EPISODES
from lit_rl.processes import ranks
from lit_rl.processes.cores import own_cores, torch_threads
from lit_rl.processes.launcher import end_with_launcher, reap_ranks
from lit_rl.processes.signals import Stopped, StopSignals
from lit_rl.runs.checkpoint import write_checkpoint
from lit_rl.runs.folder import Run
from lit_rl.runs.state import full_checkpoint
from lit_rl.training.forked_ranks import fit_in_forks
from lit_rl.training.lightning_setup import lightning_arguments, quiet_lightning


class Trainer(lightning.Trainer):
    """Trains an algorithm for a number of env steps, and keeps the run in a folder.

    Further keyword arguments are Lightning's own, such as `devices`, `logger` and `callbacks`.

    Args:
        total_steps: The budget in env steps, summed over ranks. The last batch may pass it.
        seed_everything: The one seed, from which every random stream is spawned.
        run_dir: The run's folder; by default a new `runs/<config>-<time>`. A folder that holds a
            run is resumed.
        init_from: A run or checkpoint whose weights and normalisers start this run.
        eval_every: Evaluate at this cadence in env steps, and at the end; 0 for never.
        eval_episodes: Episodes in each evaluation.
        eval_max_steps: An evaluation episode is cut short at this length, with a notice.
        eval_process: Evaluate snapshots in a process of their own, while training goes on.
        checkpoint_every: Save `last.ckpt` at this cadence in env steps; 0 for by time alone.
        checkpoint_seconds: Also save it when it is this old.
        keep_every: Keep a numbered checkpoint at this cadence in env steps; 0 for none.
        threads: The most threads that each rank uses; by default its share of the cores.
    """

    run: Run
    is_forked = False
    callbacks: list[lightning.Callback]

    def __init__(
        self,
        total_steps: int = 1_000_000,
        *,
        seed_everything: int = 0,
        run_dir: str | os.PathLike | None = None,
        init_from: str | os.PathLike | None = None,
        eval_every: int = 100_000,
        eval_episodes: int = 10,
        eval_max_steps: int = MAX_EPISODE_STEPS,
        eval_process: bool = False,
        checkpoint_every: int = 100_000,
        checkpoint_seconds: float = 60.0,
        keep_every: int = 0,
        threads: int | None = None,
        **lightning_args: Any,
    ) -> None:
        check_range("total_steps", total_steps, at_least=1)
        check_range("seed_everything", seed_everything, at_least=0)
        check_range("eval_every", eval_every, at_least=0)
        check_range("eval_episodes", eval_episodes, at_least=1, at_most=MAX_EPISODES)
        check_range("eval_max_steps", eval_max_steps, at_least=1)
        check_range("checkpoint_every", checkpoint_every, at_least=0)
        check_range("checkpoint_seconds", checkpoint_seconds, at_least=0)
        check_range("keep_every", keep_every, at_least=0)
        check_range("threads", threads, at_least=1, at_most=1024)
        counts = total_steps, eval_every, eval_max_steps, checkpoint_every, keep_every
        total_steps, eval_every, eval_max_steps, checkpoint_every, keep_every = map(whole, counts)
        self.total_steps, self.seed, self._threads = total_steps, seed_everything, threads
        self.run_dir, self.init_from, self.eval_every = run_dir, init_from, eval_every
        self._names_its_run = run_dir is not None
        self.diverging = False  # while it is, the last good checkpoint is not replaced
        self.late_scores: list[LateScore] = []  # those that came in during this batch
        self.unclaimed_state: dict[str, Any] = {}  # of callbacks that a resume left out
        self.signals = StopSignals()
        self.stop_signal: int | None = None  # the one that all ranks have agreed to stop for
        self.run_name = "run"  # the stem of a default `run_dir`
        self.config: dict[str, Any] = {}
        self.parsed: dict[str, Any] = {}  # sections of the config that a parser knows better
        self._settings = {
            "seed_everything": seed_everything,
            "total_steps": total_steps,
            "run_dir": None,
            "init_from": init_from,
            "eval_every": eval_every,
            "eval_episodes": eval_episodes,
            "eval_max_steps": eval_max_steps,
            "eval_process": eval_process,
            "checkpoint_every": checkpoint_every,
            "checkpoint_seconds": checkpoint_seconds,
            "keep_every": keep_every,
            "threads": threads,
            "trainer": lightning_args,
        }
        arguments = lightning_arguments(lightning_args, self._settings)
        evaluation = BackgroundEvaluation if eval_process else Evaluation
        # The order matters: each callback sees what the earlier ones added to the row.
        arguments["callbacks"] = [
            Tuning(),
            Counters(),
            Divergence(),
            *([evaluation(eval_every, eval_episodes, eval_max_steps)] if eval_every else []),
            Start(),
            *arguments["callbacks"],
            Logs(tensorboard=lightning_args.get("logger") is not False),
            *([] if lightning_args.get("enable_progress_bar") is False else [Progress()]),
            Stop(),
            Checkpoints(checkpoint_every, checkpoint_seconds, keep_every, evaluated=eval_every > 0),
        ]
        try:
            with quiet_lightning():
                super().__init__(**arguments)
        except (MisconfigurationException, ValueError) as error:
            raise InputError(f"trainer: {first_line(error)}") from None
        # Lightning's SIGTERM handler exits with 0 and saves nothing, and under DDP it can hang.
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        if getattr(self.strategy, "_start_method", None) == "spawn":
            raise InputError("trainer.strategy can't spawn. Use ddp, which a notebook takes too.")
        check_choice("trainer.precision", self.precision, ("32-true", "bf16-mixed", "16-mixed"))

    @property
    def algorithm(self) -> Algorithm:
        return cast(Algorithm, self.lightning_module)

    @property
    def data(self) -> BatchSource:
        return self.datamodule  # type: ignore[attr-defined]

    @property
    def finished(self) -> bool:
        return self.algorithm.env_steps >= self.total_steps

    @cached_property
    def cores(self) -> int:
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        return 1 if self.is_forked else self._threads or own_cores()

    def fit(self, model: Algorithm, datamodule: BatchSource) -> Run:  # type: ignore[override]
        """Train until the budget is spent, and return the run.

        After a signal it saves, and then raises KeyboardInterrupt for SIGINT or SystemExit(143)
        for SIGTERM and SIGUSR1. Calling it again goes on from there.
        """
        if not isinstance(model, Algorithm) or not isinstance(datamodule, BatchSource):
            raise InputError("fit takes an algorithm and envs: fit(PPO(), EnvDataModule(env))")
        if not self._names_its_run and self.lightning_module not in (None, model):
            raise InputError("This Trainer has trained another model. Make a new one for this.")
        sections = {"model": model.settings(), "data": datamodule.settings()}
        self.config = as_data(self._settings | sections | self.parsed)
        self.config["trainer"]["precision"] = self.precision
        self.should_stop, self.stop_signal = False, None
        if getattr(self.strategy.launcher, "is_interactive_compatible", False):
            fit_in_forks(self, model, lambda: self._fit_as_rank(model, datamodule))
        else:
            self._fit_as_rank(model, datamodule)
        return self.run

    def _fit_as_rank(self, model: Algorithm, datamodule: BatchSource) -> None:
        end_with_launcher()
        if self.world_size > 1:
            atexit.register(ranks.disband)
        with self.signals, ExitStack() as stack:
            stack.push(self._reap_ranks)
            stack.enter_context(quiet_lightning())
            stack.enter_context(torch_threads(torch.get_num_threads()))  # put back afterwards
            stack.callback(datamodule.close)
            stack.callback(model.close)
            for callback in self.callbacks:
                if isinstance(callback, RunCallback):
                    stack.callback(callback.close)
            try:
                super().fit(model, datamodule=datamodule)
            except RuntimeError as error:
                if not ranks.is_lost_peer(error):
                    raise
                if 2 in reap_ranks(self.strategy.launcher, now=True):
                    raise InputError("Another rank stopped on bad input, named above.") from None
                raise RunError("Another rank has died. The last checkpoint stands.") from None
            if self.stop_signal and not self.finished:
                raise Stopped(self.stop_signal)

    def _reap_ranks(self, error_kind: type | None, *_: Any) -> None:
        reap_ranks(self.strategy.launcher, now=error_kind is not None)

    def save_checkpoint(self, filepath: str | Path, *args: Any, **kwargs: Any) -> None:
        """Write all that a resume needs. Every rank must call this, between batches."""
        checkpoint = full_checkpoint(self)
        ranks.on_first(lambda: write_checkpoint(Path(filepath), checkpoint))
        if Path(filepath) == self.run.last_checkpoint:
            self.algorithm.after_last_checkpoint()
