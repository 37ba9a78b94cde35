"""Deciding, at the start of a fit, whether to compile."""

import math
from typing import Any

from tensordict.nn import TensorDictModuleBase

from lit_rl.algorithms.base import Algorithm
from lit_rl.data.base import BatchSource
from lit_rl.networks.cost import multiply_adds
from lit_rl.optim.compilation import kernels
from lit_rl.utils import internals
from lit_rl.utils.transfers import CPU

# Rough estimates: under a budget in steps, the choice must not depend on timing or on a cache.
_SECONDS_SAVED_PER_UPDATE = 6e-4
_SECONDS_SAVED_PER_MULTIPLY_ADD = 4e-11  # of a minibatch's forward pass
_MAX_SECONDS_SAVED = 3e-3
# A graph unrolls a recurrent layer, so compile time and gain both grow with the sequence length.
_LONGEST_SEQUENCE = 32
_SECONDS_WORTH_COMPILING = 5  # longer than loading cached graphs, shorter than building them
_MINUTES_WORTH_COMPILING = 1  # and three times as many with memory
# A first compile takes two or three times as long as the start-up, on a slow machine too.
_MOST_START_UP = 1 / 6  # of the minutes
_MINUTES_FOR_ANY_COMPILE = 5  # beyond this, a long start-up is more likely the simulator's


def fallback_reason(
    module: Algorithm, data: BatchSource, trainer: Any, updates: float, minibatch_size: int
) -> str | None:
    """Why a run of this many updates should be eager, or None."""
    clock, device = module.run_clock, module.policy.device
    if module.compile_mode is False:
        return "model.compile is false"
    is_tried = trainer.precision == "32-true" or (trainer.precision, device) == ("bf16-mixed", CPU)
    if not is_tried and module.compile_mode != "cuda_graphs":
        return f"the precision is {trainer.precision}"
    if internals.detects_anomalies(trainer):
        return "detect_anomaly can't see into a graph"
    is_fixed = all(policy.observations.fixed_size for policy in module.policy.learners)
    if not (data.has_fixed_batches and (is_fixed or kernels.suit(device))):
        return "its batches vary in shape"
    if clock.traces and clock.eager_because:  # it began compiled, and fell back
        return clock.eager_because
    if module.compile_mode in (True, "cuda_graphs"):
        return None
    for layer in module.modules():
        # TorchRL's modules read process-wide modes, and keep tensors outside their attributes.
        if isinstance(layer, TensorDictModuleBase):
            return f"the model has a {type(layer).__name__} (see model.compile)"
    if (span := module.policy.learners[0].sequence_length) > _LONGEST_SEQUENCE:
        return f"sequences of {span} steps would take long to compile (see model.compile)"
    minutes = getattr(trainer, "minutes", None) or math.inf
    work = multiply_adds(module.policy) * minibatch_size
    saved = _SECONDS_SAVED_PER_UPDATE + _SECONDS_SAVED_PER_MULTIPLY_ADD * work
    if clock.env_steps == 0 and updates * min(saved, _MAX_SECONDS_SAVED) < _SECONDS_WORTH_COMPILING:
        return "the starting budget is too small to repay a compile (see model.compile)"
    if clock.env_steps == 0 and minutes < _MINUTES_WORTH_COMPILING * (1 + 2 * (span > 1)):
        return "the run is too short to repay a compile (see model.compile)"
    is_short = minutes < _MINUTES_FOR_ANY_COMPILE
    if clock.env_steps == 0 and is_short and trainer.place.time.spent() > _MOST_START_UP:
        return "starting took too much of the minutes to add a compile (see model.compile)"
    if clock.env_steps > 0 and clock.eager_because:
        return f"a resume keeps its first choice: {clock.eager_because}"
    return None
