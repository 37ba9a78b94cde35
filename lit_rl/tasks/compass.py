"""A network for CoverWorld, as an example of using a task's rotational symmetry."""

import math

import torch
from gymnasium.spaces import Discrete, Graph
from torch import Tensor, nn

import lit_rl
from lit_rl.tasks.cover_world import COVERED, REACH, ROBOT, SIGHT, STRIDE, UNCOVERED

_RINGS = 12


class Compass(lit_rl.Network):
    """Scores each of `DiscreteHeadings` with the same weights, on a map turned to face it."""

    needs_raw_observations = True
    turns: Tensor  # [headings, headings]: for each heading, the sectors in order from it

    def __init__(self, spec: lit_rl.NetworkSpec, width: int = 64) -> None:
        super().__init__()
        if not (
            isinstance(spec.observation_space, Graph) and isinstance(spec.action_space, Discrete)
        ):
            raise lit_rl.InputError("it is made for CoverWorld, with the wrapper DiscreteHeadings")
        sectors = torch.arange(spec.outputs)
        self.register_buffer("turns", (sectors[:, None] + sectors) % spec.outputs, persistent=False)
        self.view = nn.Linear(spec.outputs * (2 * _RINGS + 1), width)
        self.step = nn.Linear(3, width, bias=False)
        self.own, self.others = nn.Linear(width, width), nn.Linear(width, width)
        self.logit, self.value = nn.Linear(width, 1), nn.Linear(2 * width, 1)
        self.logit.weight.data *= 0.01  # so that it starts by exploring evenly

    def forward(self, observation: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        polar = self.polar_map(observation)
        views = self.view(polar[:, self.turns].flatten(2))
        views = (views + self.step(self.step_ends(observation))).relu()
        views = (self.own(views) + self.others(views.amax(1, keepdim=True))).relu()
        return self.logit(views)[..., 0], self.value(torch.cat([views.mean(1), views.amax(1)], 1))

    def polar_map(self, observation: dict[str, Tensor]) -> Tensor:
        """[batch, sectors, features]: covered and uncovered points by ring, and the last heading.

        Each point is shared between its nearest rings and sectors, so the map keeps its position.
        """
        x, y, status, cos, sin = observation["observation:nodes"].float().unbind(2)
        status = (status * observation["observation:nodes:present"])[..., None]
        ring = (x * x + y * y).sqrt()[..., None] * ((_RINGS - 1) / SIGHT)
        rings = (1 - (ring - torch.arange(_RINGS, device=x.device)).abs()).relu()
        points = torch.cat([rings * (status == COVERED), rings * (status == UNCOVERED)], 2)
        heading = self._sectors(cos[:, :1], sin[:, :1])
        return torch.cat([self._sectors(x, y).mT @ points, heading.mT], 2)

    def step_ends(self, observation: dict[str, Tensor]) -> Tensor:
        """[batch, headings, 3]: what lies where each step would end, which the map blurs.

        These are whether a point is next to it, whether there are points beyond it on all four
        sides, and how many uncovered points are in reach.
        """
        x, y, status = observation["observation:nodes"].float()[:, None, :, :3].unbind(3)
        status = status * observation["observation:nodes:present"][:, None]
        angles = self.turns[0, :, None] * (math.tau / self.turns.shape[0])
        x, y, is_point = x - STRIDE * angles.cos(), y - STRIDE * angles.sin(), status != ROBOT
        is_near = (is_point & (x.abs() < 1) & (y.abs() < 1)).any(2)
        sides = [(is_point & (offset >= 0)).any(2) for offset in (x, -x, y, -y)]
        reached = ((status == UNCOVERED) & (x * x + y * y <= REACH**2)).sum(2)
        return torch.stack([is_near.float(), torch.stack(sides).all(0).float(), reached / 4], 2)

    def _sectors(self, x: Tensor, y: Tensor) -> Tensor:
        """Each direction's share of each sector."""
        count = self.turns.shape[0]
        offset = (torch.atan2(y, x)[..., None] * (count / math.tau) - self.turns[0]) % count
        return (1 - torch.minimum(offset, count - offset)).relu()
