"""Lightning's Trainer, with a budget in env steps and a run folder."""

import atexit
import gc
import os
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_rl.algorithms.base import Algorithm
from lit_rl.data.base import BatchSource
from lit_rl.policy.playing import MAX_EPISODES
from lit_rl.policy.run_folder import Run
from lit_rl.trainer.callbacks.background_evaluation import BackgroundEvaluation
from lit_rl.trainer.callbacks.base import LateScore, RunCallback
from lit_rl.trainer.callbacks.cpu_setup import CpuSetup
from lit_rl.trainer.callbacks.evaluation import Evaluation
from lit_rl.trainer.callbacks.health import HealthChecks
from lit_rl.trainer.callbacks.logs import Logs
from lit_rl.trainer.callbacks.progress import Progress
from lit_rl.trainer.callbacks.run_logger import RunLogger
from lit_rl.trainer.callbacks.summary import Summary
from lit_rl.trainer.checkpoint_io import SafeCheckpointIO
from lit_rl.trainer.checkpoints import Checkpoints
from lit_rl.trainer.elastic import Attempt
from lit_rl.trainer.forked_ranks import fit_in_forks
from lit_rl.trainer.lightning_setup import lightning_arguments, quiet_lightning
from lit_rl.trainer.refusals import PRECISIONS
from lit_rl.trainer.run_folder import RunFolder
from lit_rl.trainer.session import Session
from lit_rl.trainer.time_budget import TimeBudget
from lit_rl.utils import internals
from lit_rl.utils.config_values import as_data, whole
from lit_rl.utils.errors import InputError, RunError, check_choice, check_range, first_line
from lit_rl.utils.process_state import torch_flags_kept
from lit_rl.utils.processes import ranks
from lit_rl.utils.processes.cores import torch_threads
from lit_rl.utils.processes.launcher import end_with_launcher, reap_ranks, torchrun_hosts_the_store
from lit_rl.utils.processes.loopback import loopback_interface
from lit_rl.utils.processes.output import optional_output
from lit_rl.utils.processes.signals import Stopped
from lit_rl.utils.secrets import without_secrets

# The run of each model whose fit was stopped, so that a new Trainer resumes it, as when a notebook
# cell is run again.
_UNFINISHED: WeakKeyDictionary[Algorithm, Run] = WeakKeyDictionary()
DEFAULT_STEPS = 1_000_000
_TORCH_FLAGS = "deterministic", "benchmark"


class Trainer(lightning.Trainer):
    """Trains an algorithm for a number of env steps, and keeps the run in a folder.

    Further keyword arguments are Lightning's own, such as `devices`, `logger` and `callbacks`.

    Args:
        total_steps: The budget in env steps, summed over ranks. The last batch may pass it. By
            default a million, or no limit with `minutes`.
        minutes: A budget of wall time, from start-up to the last evaluation, over all launches.
            Schedules end with it. With both budgets, the first to be spent ends the run.
        probe_steps: Env steps that `auto` took to choose the config. They count as spent.
        seed_everything: The one seed, from which every random stream is spawned.
        run_dir: The run's folder; by default a new `runs/<config>-<time>`. A folder that holds a
            run is resumed.
        init_from: A run or checkpoint whose weights and normalisers start this run.
        eval_every: Evaluate at this interval in env steps, and at the end; 0 for never.
        eval_episodes: Episodes in each evaluation.
        eval_max_steps: An evaluation episode is cut short at this length, with a notice; by default
            only one that seems to have no end.
        eval_scenarios: The cases that each evaluation plays, in place of `eval_episodes`: a list,
            or a file with one.
        eval_process: Evaluate snapshots in a process of their own, while training goes on.
        checkpoint_every: Save `last.ckpt` at this interval in env steps; 0 to save by time only.
        checkpoint_seconds: Also save it when it is this old.
        keep_every: Keep a numbered checkpoint at this interval in env steps; 0 for none.
        threads: The most threads that each rank uses; by default its share of the cores.
        best_monitor: The column by which `best.ckpt` is chosen; by default the evaluation return.
        best_mode: Whether its highest or its lowest value is the best; by default the lowest
            of a loss, an error or a cost, and otherwise the highest.
    """

    callbacks: list[lightning.Callback]
    profiler: Any

    def __init__(
        self,
        total_steps: int | None = None,
        *,
        minutes: float | None = None,
        probe_steps: int = 0,
        seed_everything: int = 0,
        run_dir: str | os.PathLike | None = None,
        init_from: str | os.PathLike | None = None,
        eval_every: int = 100_000,
        eval_episodes: int = 10,
        eval_max_steps: int | None = None,
        eval_scenarios: str | os.PathLike | list[Any] | None = None,
        eval_process: bool = False,
        checkpoint_every: int = 100_000,
        checkpoint_seconds: float = 60.0,
        keep_every: int = 0,
        threads: int | None = None,
        best_monitor: str | None = None,
        best_mode: Literal["max", "min"] | None = None,
        **lightning_args: Any,
    ) -> None:
        check_range("minutes", minutes, above=0)
        check_range("probe_steps", probe_steps, at_least=0)
        check_range("total_steps", total_steps, at_least=1 + probe_steps)
        if total_steps is None and minutes is None:
            total_steps = DEFAULT_STEPS
        check_range("seed_everything", seed_everything, at_least=0)
        check_range("eval_every", eval_every, at_least=0)
        check_range("eval_episodes", eval_episodes, at_least=1, at_most=MAX_EPISODES)
        check_range("eval_max_steps", eval_max_steps, at_least=1)
        check_range("checkpoint_every", checkpoint_every, at_least=0)
        check_range("checkpoint_seconds", checkpoint_seconds, at_least=0)
        check_range("keep_every", keep_every, at_least=0)
        check_range("threads", threads, at_least=1, at_most=1024)
        check_choice("best_mode", best_mode, ("max", "min", None))
        counts = total_steps, eval_every, eval_max_steps, checkpoint_every, keep_every
        total_steps, eval_every, eval_max_steps, checkpoint_every, keep_every = map(whole, counts)
        self.total_steps, self.minutes, self.seed = total_steps, minutes, seed_everything
        self._names_its_run = run_dir is not None
        self.parsed: dict[str, Any] = {}  # config sections from a parser, which override ours
        self._settings = {
            "seed_everything": seed_everything,
            "total_steps": total_steps,
            "minutes": minutes,
            "probe_steps": probe_steps,
            "run_dir": None,
            "init_from": init_from,
            "eval_every": eval_every,
            "eval_episodes": eval_episodes,
            "eval_max_steps": eval_max_steps,
            "eval_scenarios": None,
            "eval_process": eval_process,
            "checkpoint_every": checkpoint_every,
            "checkpoint_seconds": checkpoint_seconds,
            "keep_every": keep_every,
            "threads": threads,
            "best_monitor": best_monitor,
            "best_mode": best_mode,
            "trainer": lightning_args,
        }
        arguments = lightning_arguments(lightning_args, self._settings)
        kind = BackgroundEvaluation if eval_process else Evaluation
        cases = eval_episodes, eval_max_steps, eval_scenarios
        evaluation = kind(eval_every, *cases) if eval_every else None
        self._settings["eval_scenarios"] = evaluation and evaluation.scenarios
        scores = evaluation.scores if evaluation else []
        has_logger = lightning_args.get("logger") is not False
        logger = RunLogger(tensorboard=has_logger)
        self.place = place = RunFolder(run_dir, logger, TimeBudget(minutes, evaluation))
        self.session = session = Session(place, evaluation)
        self.signals = session.signals
        choices = (lightning_args.get(key, "auto") for key in ("accelerator", "strategy"))
        place.chooses_device = all(choice == "auto" for choice in choices)
        intervals = checkpoint_every, checkpoint_seconds, keep_every
        checkpoints = Checkpoints(place, scores, intervals, best_monitor, best_mode)
        shown = [Progress(scores), Summary(place, evaluation, checkpoints)]
        arguments["callbacks"] = [
            *session.around(arguments["callbacks"]),
            CpuSetup(),
            Logs(lambda: place.config, logger, scores),
            HealthChecks(lambda: place.config),
            *([] if lightning_args.get("enable_progress_bar") is False else shown),
            place.time,
            checkpoints,
        ]
        arguments["logger"] = has_logger and [*arguments["logger"], logger]
        try:
            with quiet_lightning(), torch_flags_kept():  # they are set for each fit
                super().__init__(**arguments)
        except (MisconfigurationException, ValueError) as error:
            raise InputError(f"trainer: {first_line(error)}") from None
        # Lightning's SIGTERM handler exits with 0 and saves nothing, and under DDP it can hang.
        internals.leave_signals_alone(self)
        internals.set_default_checkpoint_io(self, SafeCheckpointIO())
        if internals.spawns(self):
            raise InputError("trainer.strategy can't spawn. Use ddp, which a notebook takes too.")
        check_choice("trainer.precision", self.precision, PRECISIONS)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_settings", ()) and name != "trainer":
            raise InputError(
                f"{name} can't be set on a Trainer. Give it to a new one with the same run_dir, "
                "which resumes the run. A callback can end a run with trainer.should_stop."
            )
        super().__setattr__(name, value)

    @property
    def run(self) -> Run:
        if self.place.run is None:
            raise AttributeError("There is no run folder until training starts")
        return self.place.run

    @property
    def late_scores(self) -> list[LateScore]:
        """With `eval_process`, the evaluations of earlier rows that came in during this batch."""
        return getattr(self.session.evaluation, "late_scores", [])

    def fit(self, model: Algorithm, datamodule: BatchSource, ckpt_path: Any = None) -> Run:  # type: ignore[override]
        """Train until the budget is spent, and return the run.

        After a signal it saves, and then raises KeyboardInterrupt for SIGINT or SystemExit(143)
        for SIGTERM, SIGUSR1 and SIGHUP. Calling it again goes on from there.
        """
        if not isinstance(model, Algorithm) or not isinstance(datamodule, BatchSource):
            raise InputError("fit takes an algorithm and envs: fit(PPO(), EnvDataModule(env))")
        if ckpt_path is not None:
            raise InputError("Give the Trainer run_dir to resume a run, or init_from to fine-tune")
        if not self._names_its_run and self.lightning_module not in (None, model):
            raise InputError("This Trainer has trained another model. Make a new one for this.")
        self.place.time.launched_at = self.place.time.launched_at or time.monotonic()
        gc.collect()  # a model and its Trainer form a cycle, which holds an earlier fit's buffers
        place = self.place
        place.config = self.config_for(model, datamodule)
        place.config["trainer"]["precision"] = self.precision
        self.place.folder = self.place.folder or _UNFINISHED.get(model)
        try:
            fit = partial(self._fit_as_rank, model, datamodule)
            with internals.cuda_left_alone(self):
                if getattr(self.strategy.launcher, "is_interactive_compatible", False):
                    fit_in_forks(self, place, model, fit)
                else:
                    fit()
        finally:
            place.time.launched_at = None
            _UNFINISHED.pop(model, None)
            if place.run is not None and not model.run_clock.finished:
                _UNFINISHED[model] = place.run
        if place.run is None:
            raise RunError("A callback or trainer.max_time stopped the run before it had started")
        return self.run

    def config_for(self, model: Algorithm, datamodule: BatchSource) -> dict[str, Any]:
        """Every key with its value, as plain data."""
        sections = {"model": model.settings(), "data": datamodule.settings()}
        config = as_data(self._settings | sections | self.parsed)
        return config | {"trainer": without_secrets(config["trainer"])}  # a logger's API key, say

    def save_checkpoint(
        self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Write all that a resume needs. Every rank must call this, between batches."""
        if self.model is None:
            raise InputError("There is nothing to save before fit")
        with self.profiler.profile("save_checkpoint"):
            self.place.save(filepath, weights_only, storage_options)

    def _fit_as_rank(self, model: Algorithm, datamodule: BatchSource) -> None:
        end_with_launcher()
        if self.world_size > 1:
            atexit.register(ranks.disband)
        with self.signals, ExitStack() as stack:
            if torchrun_hosts_the_store():
                self._join_attempt()
            stack.enter_context(optional_output())
            stack.push(self._reap_ranks)
            stack.enter_context(quiet_lightning())
            stack.enter_context(torch_threads(torch.get_num_threads()))  # put back afterwards
            stack.enter_context(torch_flags_kept())
            internals.set_torch_flags(*map(self._settings["trainer"].get, _TORCH_FLAGS))
            stack.callback(self.place.release)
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
            if self.session.stop_signal and not model.run_clock.finished:
                raise Stopped(self.session.stop_signal)

    def _join_attempt(self) -> None:
        """Let ranks that torchrun has restarted find each other and their run folder."""
        backend, timeout = internals.process_group_settings(self)
        self.place.attempt = attempt = Attempt(timeout)
        if backend is not None:
            with loopback_interface() if self.num_nodes == 1 else nullcontext():
                attempt.connect_ranks(backend, self.strategy.root_device)
        self.place.folder = self.place.folder or attempt.earlier_folder()

    def _reap_ranks(self, error_kind: type | None, *_: Any) -> None:
        reap_ranks(self.strategy.launcher, now=error_kind is not None)
