"""A network for PettingZoo's connect four, as an example of using a board's symmetry."""

import torch
from torch import Tensor, nn

import lit_rl


class Columns(lit_rl.Network):
    """Scores every column with the same weights, so a tactic learnt in one holds in all."""

    needs_raw_observations = True

    def __init__(self, spec: lit_rl.NetworkSpec, width: int = 48) -> None:
        super().__init__()
        if "observation" not in getattr(spec.observation_space, "spaces", ()):
            raise lit_rl.InputError("it is made for PettingZoo's connect four")
        # A window of 7 x 7 holds every line of four through its centre.
        self.cells = nn.Sequential(nn.Conv2d(3, width, 7, padding=3), nn.ReLU())
        self.column = nn.Sequential(nn.Linear(3 * width, 2 * width), nn.ReLU())
        self.logit, self.value = nn.Linear(2 * width, 1), nn.Linear(4 * width, 1)
        self.logit.weight.data *= 0.01  # so that it starts by exploring evenly

    def forward(self, observation: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        pieces = observation["observation/observation"].float().movedim(-1, 1)
        empty = 1 - pieces.sum(1, keepdim=True)
        cells = self.cells(torch.cat([pieces, empty], 1))
        # A column is described by the cell where a piece would land, the next one, and the rest.
        lands = empty - nn.functional.pad(empty[:, :, 1:], (0, 0, 0, 1))
        above = nn.functional.pad(lands[:, :, 1:], (0, 0, 0, 1))
        pooled = [(cells * lands).sum(2), (cells * above).sum(2), (cells * empty).mean(2)]
        columns = self.column(torch.cat(pooled, 1).mT)
        board = torch.cat([columns.mean(1), columns.amax(1)], 1)
        return self.logit(columns)[..., 0], self.value(board)
