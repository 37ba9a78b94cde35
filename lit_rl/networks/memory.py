"""A recurrent layer, run one step at a time in rollouts and over sequences in updates."""

import torch
from torch import Tensor, nn

CONTINUES = "continues"  # in a batch of sequences, False at the first step of an episode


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
        """Each row's output and next state. `stored` is its previous state, from the rollout.

        With `continues`, the rows are whole sequences, end to end. A stored state is then used
        only where a sequence or an episode starts, and gradients flow along the rest.
        """
        if continues is None:
            states = self._step(features, stored)
        else:
            steps = (
                x.unflatten(0, (-1, self.sequence_length)).unbind(1)
                for x in (features, stored, continues)
            )
            found: list[Tensor] = []
            for x, state, goes_on in zip(*steps, strict=True):
                state = torch.where(goes_on[:, None], found[-1], state) if found else state
                found.append(self._step(x, state))
            states = torch.stack(found, 1).flatten(0, 1)
        return torch.cat([features, states[:, : self.size]], dim=1), states

    def _step(self, features: Tensor, state: Tensor) -> Tensor:
        # In half precision, rounding would build up along a sequence.
        with torch.autocast(features.device.type, enabled=False):
            if isinstance(self.cell, nn.GRUCell):
                return self.cell(features.float(), state)
            return torch.cat(self.cell(features.float(), state.chunk(2, dim=1)), dim=1)
