"""Optimisers and schedulers in a checkpoint.

Optimiser state is matched to weights by name, because torch's indices change with the groups. A
setting that changed during the run is restored, unless the new config differs from the old on it.
"""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

from lightning import LightningModule
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_rl.optim.rates import RATE_KEYS, scaled
from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import log


class OptimizerSaver:
    """Create this while the optimisers are as configured, before any state is restored."""

    def __init__(self, module: LightningModule) -> None:
        self._module, self._trainer = module, module.trainer
        self._configured = {
            "optimizers": [self._groups(optimizer) for optimizer in self._trainer.optimizers],
            "schedulers": [copy.deepcopy(x.state_dict()) for x in self._schedulers],
            "frozen": self._frozen(),
        }

    def describe(self) -> dict[str, Any]:
        """What `restore` needs, beside Lightning's `optimizer_states` and `lr_schedulers`."""
        return {
            "classes": [type(x).__name__ for x in self._trainer.optimizers],
            "scheduler_classes": [type(x).__name__ for x in self._schedulers],
            "names": [[x["params"] for x in self._groups(y)] for y in self._trainer.optimizers],
            "frozen": self._frozen(),
            "configured": self._configured,
        }

    def restore(self, checkpoint: Mapping[str, Any]) -> bool:
        """Restore the saved state. Return whether the schedulers are of the saved classes."""
        saved, optimizers = checkpoint["training"]["optimizers"], self._trainer.optimizers
        classes = [type(optimizer).__name__ for optimizer in optimizers]
        if len(saved["names"]) != len(classes) or saved["classes"] not in (None, classes):
            raise InputError(
                f"The run's optimisers were {saved['classes'] or len(saved['names'])}, which "
                f"can't change to {classes}. Start a new run with init_from."
            )
        is_same = saved["scheduler_classes"] == [type(x).__name__ for x in self._schedulers]
        then, today = saved["configured"]["schedulers"], self._configured["schedulers"]
        # Many schedulers multiply the last rate, so a reconfigured one is replayed from step 0.
        reruns = is_same and any(
            _follows_a_count(scheduler) and repr(_merged(new, old, old)) != repr(old)
            for scheduler, new, old in zip(self._schedulers, today, then, strict=True)
        )
        for index, state in enumerate(checkpoint["optimizer_states"]):
            self._restore_optimizer(index, state, saved, keeps_rates=is_same and not reruns)
        for name, weight in self._module.named_parameters():
            if (name in saved["frozen"]) != (name in saved["configured"]["frozen"]):
                weight.requires_grad_(name not in saved["frozen"])
        if not is_same:
            log.warning("The run had other learning-rate schedulers, so the rate starts afresh.")
            return False
        states = zip(self._schedulers, today, then, checkpoint["lr_schedulers"], strict=True)
        for scheduler, new, old, last in states:
            if reruns and _follows_a_count(scheduler):
                for _ in range(last["last_epoch"] - scheduler.last_epoch):
                    scheduler.step()
            else:
                scheduler.load_state_dict(_merged(new, old, last))
        return True

    def _restore_optimizer(
        self, index: int, state: Mapping[str, Any], saved: Mapping[str, Any], keeps_rates: bool
    ) -> None:
        def by_names(groups: list[dict[str, Any]]) -> dict[frozenset[str], dict[str, Any]]:
            return {frozenset(group["params"]): group for group in groups}

        optimizer, names = self._trainer.optimizers[index], saved["names"][index]
        last = by_names(
            [x | {"params": y} for x, y in zip(state["param_groups"], names, strict=True)]
        )
        then = by_names(saved["configured"]["optimizers"][index])
        today = by_names(self._configured["optimizers"][index])
        weights = dict(self._module.named_parameters())
        held = {name for group in self._groups(optimizer) for name in group["params"]}
        for members, group in last.items():  # in their saved order, which all ranks share
            if members not in then and members <= weights.keys() - held:
                optimizer.add_param_group({"params": [weights[x] for x in group["params"]]})

        fresh = optimizer.state_dict()
        named = self._groups(optimizer)
        for group, members in zip(fresh["param_groups"], by_names(named), strict=True):
            settings = {k: x for k, x in last.get(members, {}).items() if k != "params"}
            if members in then and members in today:
                new, old = today[members], then[members]
                settings = _merged(new, old, settings)
                if not keeps_rates:
                    settings = {k: x for k, x in settings.items() if k not in RATE_KEYS}
                elif new["lr"] != old["lr"] and old["lr"]:
                    settings |= scaled(last[members], new["lr"], old["lr"])
            group.update({key: x for key, x in settings.items() if key != "params"})
        old_places = {name: place for place, name in enumerate(chain(*names))}
        order = [name for group in named for name in group["params"]]
        kept = {key: x for key, x in state["state"].items() if not isinstance(key, int)}
        for place, name in enumerate(order):
            if old_places.get(name) in state["state"]:
                kept[place] = state["state"][old_places[name]]
        optimizer.load_state_dict({**state, "state": kept, "param_groups": fresh["param_groups"]})

    @property
    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def _frozen(self) -> list[str]:
        return [name for name, x in self._module.named_parameters() if not x.requires_grad]

    def _groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """Each group's settings, with its weights' names as `params`."""
        names = {weight: name for name, weight in self._module.named_parameters()}
        try:
            return [
                copy.deepcopy(group | {"params": [names[weight] for weight in group["params"]]})
                for group in optimizer.param_groups
            ]
        except KeyError:
            raise InputError(
                f"{type(optimizer).__name__} has a weight that the model does not, so it would not "
                "be saved. Keep each layer in an attribute of the model."
            ) from None


def _follows_a_count(scheduler: Any) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def _merged(today: Any, then: Any, last: Any) -> Any:
    """Return the saved state `last`, taking from `today` whatever differs from `then`.

    `today` and `then` are the initial states under the new config and the old one.
    """
    if all(isinstance(x, Mapping) for x in (today, then, last)):
        kept = {
            k: _merged(today[k], then[k], x) if k in today and k in then else x
            for k, x in last.items()
        }
        changed = today.keys() ^ then.keys()
        return {k: x for k, x in kept.items() if k not in changed} | {
            k: today[k] for k in changed & today.keys()
        }
    if all(isinstance(x, list) for x in (today, then, last)) and len(today) == len(then) == len(
        last
    ):
        return list(map(_merged, today, then, last))
    return last if repr(today) == repr(then) else today
