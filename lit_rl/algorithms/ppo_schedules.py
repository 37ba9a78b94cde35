"""What changes in the course of a PPO run: the objective, the critic's warm-up and the rate."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lit_rl.algorithms.agent_groups import idle_parameter_groups
from lit_rl.algorithms.diagnostics import mean_over_updates
from lit_rl.networks.layers import frozen_weights
from lit_rl.optim.layout import param_groups
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import CRITIC_WARMUP_BATCHES
from lit_rl.utils.schedules import kl_adapted


@contextmanager
def scheduled_objective(model: Any) -> Iterator[dict[str, float]]:
    """Within this context, `objective` holds the scheduled `clip` and `entropy_coef`."""
    configured, present = model.objective, {}
    for name in ("clip", "entropy_coef"):
        start, end = getattr(configured, name), getattr(configured, f"final_{name}")
        if end is not None:
            present[name] = model.optimizer.decayed(start, end, model.run_clock)

    def set_keys(values: dict[str, float]) -> None:
        if values:  # not by `replace`, which would refuse a clip range that has reached 0
            vars(model)["objective"] = copy.copy(model.objective)
            vars(model.objective).update(values)

    set_keys(present)
    try:
        yield present
    finally:  # a hook may have changed a key meanwhile
        kept = (name for name, x in present.items() if getattr(model.objective, name) == x)
        set_keys({name: getattr(configured, name) for name in kept})


def critic_warmup(model: Any) -> AbstractContextManager[None]:
    """Freeze the actor during critic warm-up, as noisy advantages would undo a good policy."""
    if not _is_warming_up(model):
        model.run_clock.has_new_critic = False  # or a longer batch could restart the warm-up
        return nullcontext()
    network = model.policy.network
    critic = set(network.critic_weights())
    return frozen_weights([x for x in network.parameters() if x not in critic])


def react_to_kl(model: Any, terms: Mapping[str, Any]) -> bool:
    """Adapt the learning rate to an epoch's KL, and return whether to skip the other epochs."""
    desired = model.optimizer.desired_kl
    if not (desired or model.target_kl) or _is_warming_up(model):
        return False
    if "approx_kl" not in terms:
        raise InputError("target_kl and desired_kl need the loss to give a term approx_kl")
    kl = mean_over_updates(dict(terms))["approx_kl"]
    if desired and math.isfinite(kl):
        idle = idle_parameter_groups(model.policy)
        for group in param_groups(model.trainer.optimizers):
            # Adapt the rate before its schedule, or the lower bound would undo a decay.
            if group.get("name") not in idle and (factor := group.get("lr_factor", 1.0)):
                group["lr"] = factor * kl_adapted(group["lr"] / factor, kl, desired)
    return kl > (model.target_kl or math.inf)


def _is_warming_up(model: Any) -> bool:
    clock, steps = model.run_clock, model.critic_warmup_steps
    if steps is None:
        batch_size = clock.env_steps - clock.steps_before_batch
        steps = CRITIC_WARMUP_BATCHES * batch_size * clock.has_new_critic
    return clock.steps_before_batch < steps
