"""Noticing a batched env whose copies stay at the end of their episodes."""

import torch
from torch import Tensor

from lit_rl.envs.spaces.batches import Faults, Tensors

_LONGEST_STREAK = 16  # of one-step episodes, in an env whose first steps seldom end one
_STREAKS_TO_TRUST = 16  # for each copy of such an env; otherwise one will do
_CAUSE = (
    "its episode ends again at every step, so it is not being reset. Restart a copy, and clear "
    "its flags, in the step that ends it; or set metadata['autoreset_mode'] to 'Disabled', and "
    "restart the copies in options['reset_mask'] in reset. A TorchRL env does so in _reset."
)


class EndWatch:
    """Such a copy gives a streak of one-step episodes, which a bandit or a card game may give too.

    So a streak may be the longer, the more copies ended in the first step after a real reset. An
    env is trusted once its copies have come out of many streaks.
    """

    def __init__(self, zeros: Tensor, faults: Faults) -> None:
        self._faults, self._is_first_step = faults, False
        self.state: Tensors = {"streak": zeros, "recoveries": zeros.sum(), "longest": zeros.sum()}
        self.state["longest"] += _LONGEST_STREAK

    def note_reset(self) -> None:
        self._is_first_step = True
        self.state = self.state | {"streak": torch.zeros_like(self.state["streak"])}

    def note_step(self, done: Tensor, length: Tensor) -> None:
        """`length` is that of each copy's episode, with this step."""
        streak, recoveries, longest = self.state.values()
        if self._is_first_step:
            self._is_first_step = False
            longest = _LONGEST_STREAK / (1 - done.to(streak.dtype).mean()) ** 2
        elif done.is_cpu and not (done.any() or streak.any()):
            return
        goes_on = length > 1
        recoveries = recoveries + (streak * goes_on).count_nonzero()
        streak = (streak + done).masked_fill_(goes_on, 0)
        self.state = {"streak": streak, "recoveries": recoveries, "longest": longest}
        if done.is_cpu and streak.max() <= _LONGEST_STREAK:
            return
        needed = torch.where(longest > 1.25 * _LONGEST_STREAK, 1, _STREAKS_TO_TRUST)
        is_trusted = recoveries > needed * len(done)
        self._faults.check((streak > longest) & ~is_trusted, _CAUSE)

    def restore(self, state: Tensors) -> None:
        self.state, self._is_first_step = self.state | state, False
