"""Lightning's Trainer, with a budget in env steps and a run folder."""

import os
from contextlib import ExitStack
from functools import cached_property
from typing import Any, cast

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lit_rl.algorithms.base import Algorithm
from lit_rl.callbacks.base import RunCallback
from lit_rl.callbacks.checkpoints import Checkpoints
from lit_rl.callbacks.counters import Counters
from lit_rl.callbacks.evaluation import Evaluation
from lit_rl.callbacks.logs import Logs
from lit_rl.callbacks.progress import Progress
from lit_rl.callbacks.start import Start
from lit_rl.callbacks.stop import Stop
from lit_rl.cores import own_cores, torch_threads
from lit_rl.data.datamodule import EnvDataModule
from lit_rl.errors import InputError, check_range, first_line
from lit_rl.lightning_setup import lightning_arguments, quiet_lightning
from lit_rl.policy.evaluation import MAX_EPISODE_STEPS, MAX_EPISODES
from lit_rl.runs.folder import Run
from lit_rl.settings import as_data


class Trainer(lightning.Trainer):
    """Trains an algorithm for a number of env steps, and keeps the run in a folder.

    Further keyword arguments are Lightning's own, such as `devices`, `logger` and `callbacks`.

    Args:
        total_steps: The budget in env steps, summed over ranks. The last batch may pass it.
        seed_everything: The one seed, from which every random stream is spawned.
        run_dir: The run's folder; by default a new `runs/<config>-<time>`.
        eval_every: Evaluate at this cadence in env steps, and at the end; 0 for never.
        eval_episodes: Episodes in each evaluation.
        eval_max_steps: An evaluation episode is cut short at this length, with a notice.
        threads: The most threads that each rank uses; by default its share of the cores.
    """

    run: Run
    callbacks: list[lightning.Callback]

    def __init__(
        self,
        total_steps: int = 1_000_000,
        *,
        seed_everything: int = 0,
        run_dir: str | os.PathLike | None = None,
        eval_every: int = 100_000,
        eval_episodes: int = 10,
        eval_max_steps: int = MAX_EPISODE_STEPS,
        threads: int | None = None,
        **lightning_args: Any,
    ) -> None:
        check_range("total_steps", total_steps, at_least=1)
        check_range("seed_everything", seed_everything, at_least=0)
        check_range("eval_every", eval_every, at_least=0)
        check_range("eval_episodes", eval_episodes, at_least=1, at_most=MAX_EPISODES)
        check_range("eval_max_steps", eval_max_steps, at_least=1)
        check_range("threads", threads, at_least=1, at_most=1024)
        self.total_steps, self.seed, self._threads = total_steps, seed_everything, threads
        self.run_dir = run_dir
        self.run_name = "run"  # the stem of a default `run_dir`
        self.config: dict[str, Any] = {}
        self.parsed: dict[str, Any] = {}  # sections of the config that a parser knows better
        self._settings = {
            "seed_everything": seed_everything,
            "total_steps": total_steps,
            "run_dir": None,
            "eval_every": eval_every,
            "eval_episodes": eval_episodes,
            "eval_max_steps": eval_max_steps,
            "threads": threads,
            "trainer": lightning_args,
        }
        arguments = lightning_arguments(lightning_args)
        # The order matters: each callback sees what the earlier ones added to the row.
        arguments["callbacks"] = [
            Counters(),
            *([Evaluation(eval_every, eval_episodes, eval_max_steps)] if eval_every else []),
            Start(),
            *arguments["callbacks"],
            Logs(tensorboard=lightning_args.get("logger") is not False),
            *([] if lightning_args.get("enable_progress_bar") is False else [Progress()]),
            Stop(),
            Checkpoints(60, "eval_return_mean" if eval_every else "return_mean"),
        ]
        try:
            with quiet_lightning():
                super().__init__(**arguments)
        except (MisconfigurationException, ValueError) as error:
            raise InputError(f"trainer: {first_line(error)}") from None

    @property
    def algorithm(self) -> Algorithm:
        return cast(Algorithm, self.lightning_module)

    @property
    def data(self) -> EnvDataModule:
        return self.datamodule  # type: ignore[attr-defined]

    @property
    def finished(self) -> bool:
        return self.algorithm.env_steps >= self.total_steps

    @cached_property
    def cores(self) -> int:
        return self._threads or own_cores()

    def fit(self, model: Algorithm, datamodule: EnvDataModule) -> Run:  # type: ignore[override]
        """Train until the budget is spent, and return the run."""
        sections = {"model": model.settings(), "data": datamodule.settings()}
        self.config = as_data(self._settings | sections | self.parsed)
        self.should_stop = False
        with ExitStack() as stack:
            stack.enter_context(quiet_lightning())
            stack.enter_context(torch_threads(torch.get_num_threads()))  # put back afterwards
            stack.callback(datamodule.close)
            for callback in self.callbacks:
                if isinstance(callback, RunCallback):
                    stack.callback(callback.close)
            super().fit(model, datamodule=datamodule)
        return self.run
