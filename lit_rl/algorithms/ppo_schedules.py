"""What changes in the course of a PPO run: the actions' range, the objective and the rate."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from lit_rl.algorithms.agent_groups import idle_parameter_groups
from lit_rl.algorithms.diagnostics import mean_over_updates
from lit_rl.algorithms.rollout import real_steps, select_valid
from lit_rl.networks.action_range import MOSTLY_SIZE, size_correlation
from lit_rl.networks.layers import frozen_weights
from lit_rl.optim.layout import param_groups
from lit_rl.utils.errors import InputError
from lit_rl.utils.limits import CRITIC_WARMUP_BATCHES
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks
from lit_rl.utils.schedules import kl_adapted


def narrows_actions(model: Any, batch: Any) -> bool:
    """Whether this batch only shows that the actions are far too large, and so is not learnt from.

    All ranks call this together. The range stays as it is from the first update on.
    """
    scale = model.policy.current.action_range
    if scale is None or scale.is_settled:
        return False
    action, reward = batch["action"].flatten(0, 1), batch["next", "reward"].flatten()
    action = action[:, scale.is_wide.value.to(action.device)].clamp(-1, 1)
    steps = (select_valid(real_steps(batch), x).cpu() for x in (action, reward))
    if model.is_pretrained or max(ranks.gather(size_correlation(*steps))) >= MOSTLY_SIZE:
        scale.is_settled.fill_(1)
        if scale.factor < 1:
            share = f"1/{1 / float(scale.factor):.0f}"
            log.info(
                f"Large actions only lost reward, so the policy starts in {share} of their range."
            )
        return False
    scale.is_settled.fill_(not scale.narrow())
    model.normalized_at = model.env_steps  # or what those actions led to would set the statistics
    return True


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
    if not is_warming_up(model):
        model.run_clock.has_new_critic = False  # or a longer batch could restart the warm-up
        return nullcontext()
    network = model.policy.network
    critic = set(network.critic_weights())
    return frozen_weights([x for x in network.parameters() if x not in critic])


def react_to_kl(model: Any, terms: Mapping[str, Any]) -> bool:
    """Adapt the learning rate to an epoch's KL, and return whether to skip the other epochs."""
    desired = model.optimizer.desired_kl
    if not (desired or model.target_kl) or is_warming_up(model):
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


def is_warming_up(model: Any) -> bool:
    clock, steps = model.run_clock, model.critic_warmup_steps
    if steps is None:
        batch_size = clock.env_steps - clock.steps_before_batch
        steps = CRITIC_WARMUP_BATCHES * batch_size * clock.has_new_critic
    return clock.steps_before_batch < steps
