"""The settings for `model: auto`: those of the run that is resumed, or else newly chosen ones."""

import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_rl.algorithms.distill import Distill
from lit_rl.data.datamodule import EnvDataModule
from lit_rl.experiments.auto.choices import choose
from lit_rl.experiments.auto.draft import Budget, Draft
from lit_rl.experiments.auto.probe import probe
from lit_rl.experiments.keys import ALGORITHMS, keys_of
from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.policy.migration import with_new_keys
from lit_rl.policy.run_folder import Run, find_checkpoint
from lit_rl.trainer.runs.changes import flat_settings
from lit_rl.trainer.trainer import Trainer
from lit_rl.utils.config_files import read_config
from lit_rl.utils.config_values import within
from lit_rl.utils.notices import log
from lit_rl.utils.processes.cores import own_cores
from lit_rl.utils.untrusted import check_classes_in

_ONLINE = [x for x in ALGORITHMS if x.trains_critic]
_MOST_PROBE_STEPS = 3000
_STEPS_A_MINUTE = 200  # of the budget, where the probe can't go by the clock
_PROBE_SHARE = 0.04  # of the budget
_IN_WEIGHTS = "model.hidden_sizes", "model.network", "model.normalize", "data.agents.ids"
# All that `choose` may set, and the budget.
_CHOSEN = (
    "model", "total_steps", "minutes", "probe_steps", "eval_every", "eval_episodes",
    "eval_max_steps", "checkpoint_every", "data.num_envs", "data.backend", "data.ignore_keys",
    "data.clip_rewards", "data.life_loss_terminals", "data.held_out", "data.agents.ids",
    "data.agents.eval_against",
)  # fmt: skip


def auto_settings(
    trainer: Trainer, data: EnvDataModule, given: Mapping[str, Any], named: type | None
) -> dict[str, Any]:
    """By dotted keys. `trainer` and `data` have the `given` keys, and `named` is their class."""
    run = Run(Path(trainer.place.folder or "").expanduser())
    if trainer.place.folder and run.config_file.is_file() and run.last_checkpoint.exists():
        config = flat_settings(with_new_keys(read_config(run.config_file)))
        return {key: x for key, x in config.items() if within(key, *_CHOSEN) and key not in given}
    if "probe_steps" in given:  # a config that `auto` has written
        return {}
    if "model.teacher" in given and named in (None, Distill):
        return _as_shipped(given, "distill_default", "there is a teacher")
    algorithms = _allowed(given, named)
    inherited: dict[str, Any] = {}
    if (source := given.get("init_from")) not in (None, "null") and not data.is_offline:
        name, inherited = _inherited(source)
        algorithms = [name] if name in algorithms else algorithms
        inherited = {
            key: x for key, x in inherited.items() if algorithms == [name] and key not in given
        }
    if data.is_offline and named is None:
        return _as_shipped(given, "bc_default", "there is a dataset to learn from")
    if data.is_offline or not algorithms:
        return {}  # a class of the user's own, or an unknown key, which the parser names
    steps, minutes = trainer.total_steps or math.inf, trainer.minutes or math.inf
    # Ranks choose apart, so they would disagree if they went by their clocks.
    is_timed = math.isfinite(minutes) and trainer.world_size == 1
    allowance = int(min(_MOST_PROBE_STEPS, _PROBE_SHARE * steps / trainer.world_size))
    allowance = allowance if is_timed else int(min(allowance, _STEPS_A_MINUTE * minutes))
    seconds = _PROBE_SHARE * 60 * minutes if is_timed else math.inf
    log.info(f"auto is trying the env, for up to {allowance:,} random steps.")
    found = probe(data, trainer.global_rank, allowance, seconds)
    found.step_seconds *= is_timed
    spent, cores = (
        (found.steps + found.timed_steps) * trainer.world_size,
        int(given.get("threads") or own_cores()),
    )
    draft = choose(found, Budget(steps, minutes, cores), {**inherited, **given}, algorithms)
    log.info(
        "\n  ".join([f"auto has spent {spent:,} steps on that, and has chosen:", *draft.reasons])
    )
    return draft.finished() | inherited | {"probe_steps": spent}


def _allowed(given: Mapping[str, Any], named: type | None) -> list[str]:
    """The names of our algorithms that have all of the user's keys, or that their class extends."""
    if named is not None:
        parameters = inspect.signature(named).parameters.values()
        is_open = any(x.kind is x.VAR_KEYWORD for x in parameters)
        takes_all = is_open or any(named.__init__ is x.__init__ for x in _ONLINE)  # type: ignore[misc]
        return [x.__name__ for x in _ONLINE if issubclass(named, x) and takes_all]
    keys = [key for key in given if within(key, "model")]
    return [
        kind.__name__
        for kind in _ONLINE
        if all(
            any(within(key, x) or within(x, key) for x in keys_of(kind, "model.")) for key in keys
        )
    ]


def _inherited(source: Any) -> tuple[str, dict[str, Any]]:
    """The algorithm that can take a run's weights, and the settings that they need."""
    saved = read_checkpoint(find_checkpoint(source))
    check_classes_in(saved["config"]["model"]["init_args"].get("network"))
    policy, config = saved["policy"], flat_settings(saved["config"])
    kind = next(iter(policy.get("members", {"": policy}).values()))["description"]["kind"]
    if hidden := policy["description"]["network"].get("critic_only"):  # a teacher may have set it
        config["model.network.critic_only"] = hidden
    name = {"actor-critic": "PPO", "soft actor-critic": "SAC", "Q": "DQN"}.get(kind, "TD7")
    return name, {key: x for key, x in config.items() if within(key, *_IN_WEIGHTS)}


def _as_shipped(given: Mapping[str, Any], config: str, reason: str) -> dict[str, Any]:
    draft = Draft(given)
    draft.start_from(config)
    name = draft.settings["model.class_path"].removeprefix("lit_rl.")
    log.info(f"auto has chosen {name}, from {config}: {reason}.")
    return draft.finished()
