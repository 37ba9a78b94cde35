"""Recurrence: one step at a time in rollouts, and over whole sequences in updates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.utils.trees import tree_flatten, tree_unflatten

CONTINUES = "continues"  # in a batch of sequences, False where a row does not follow the last
# Not the stored state's key, so that an actor which is given that by mistake fails at once.
NEXT_MEMORY = "next_memory"


def unroll(
    step: Callable[[Any, Tensor], Tensor],
    inputs: Any,
    stored: Tensor,
    continues: Tensor | None,
    length: int,
) -> Tensor:
    """The state after each row. `stored` is the state before it, as it was in the rollout.

    With `continues`, the rows are sequences of this length, end to end. A stored state is then used
    only where a sequence or an episode starts, and gradients flow along the rest.
    """
    if continues is None:
        return step(inputs, stored)
    leaves, layout = tree_flatten(inputs)
    by_time = (x.unflatten(0, (-1, length)).unbind(1) for x in (stored, continues, *leaves))
    states: list[Tensor] = []
    for state, goes_on, *now in zip(*by_time, strict=True):
        state = torch.where(goes_on[:, None], states[-1], state) if states else state
        states.append(step(tree_unflatten(now, layout), state))
    return torch.stack(states, 1).flatten(0, 1)


def reading_memory(encoder: Any, width: int) -> Any:
    """The encoder, with this many of the memory's first numbers added to its features."""
    return _ReadsMemory(encoder, width) if width else encoder


class _ReadsMemory(nn.Module):
    def __init__(self, encoder: Any, width: int) -> None:
        super().__init__()
        self.encoder, self.recalled, self.width = encoder, width, encoder.width + width

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        recalled = observation[NEXT_MEMORY][:, : self.recalled]
        return torch.cat([self.encoder(observation), recalled], dim=1)


class Memory(nn.Module):
    """Returns its input concatenated with the cell's output. The state is one flat vector."""

    def __init__(self, kind: str, inputs: int, size: int, sequence_length: int) -> None:
        super().__init__()
        self.cell = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}[kind](inputs, size)
        self.size, self.sequence_length = size, sequence_length
        self.state_width = size * (2 if kind == "lstm" else 1)

    def forward(
        self, features: Tensor, stored: Tensor, continues: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's output and next state."""
        states = unroll(self._step, features, stored, continues, self.sequence_length)
        return torch.cat([features, states[:, : self.size]], dim=1), states

    def _step(self, features: Tensor, state: Tensor) -> Tensor:
        # In half precision, rounding would build up along a sequence.
        with torch.autocast(features.device.type, enabled=False):
            if isinstance(self.cell, nn.GRUCell):
                return self.cell(features.float(), state)
            return torch.cat(self.cell(features.float(), state.chunk(2, dim=1)), dim=1)
