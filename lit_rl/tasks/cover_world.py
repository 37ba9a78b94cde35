"""A robot covers an unknown region of a lattice, which it sees as a graph."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

REGION_SHARE = 0.6
STRIDE = 1.42
REACH = 1.8  # points this near become covered
SIGHT = 6.0
MAX_STEPS = 200
STEP_COST = 0.1
INCOMPLETE_COST = 1.0
COVERED, ROBOT, UNCOVERED = -1.0, 0.0, 1.0  # a node's status

_NEIGHBOURS = ((1, 0), (-1, 0), (0, 1), (0, -1))
_PICTURE_SIDE = 400


class CoverWorld(gym.Env):
    """The action is a heading in radians.

    The graph's first node is the robot, and the others are the region's points in sight. A node
    has x and y relative to the robot, its status, and the cosine and sine of the last heading. An
    edge has its length.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 6}  # noqa: RUF012

    def __init__(self, width: int = 10, height: int = 10, render_mode: str | None = None) -> None:
        if not all(isinstance(side, int) and 6 <= side <= 100 for side in (width, height)):
            raise ValueError(f"Sides must be whole numbers from 6 to 100, not {width} and {height}")
        self.size, self.render_mode = np.array([width, height]), render_mode
        bound = np.array([SIGHT, SIGHT, 1, 1, 1], np.float32)
        self.observation_space = spaces.Graph(spaces.Box(-bound, bound), spaces.Box(0, REACH, (1,)))
        self.action_space = spaces.Box(-np.pi, np.pi, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.region = self._grow_region()
        self.points = np.array(list(self.region), dtype=float)
        self._links = np.array(
            [
                (index, self.region[x + dx, y + dy])
                for (x, y), index in self.region.items()
                for dx, dy in _NEIGHBOURS
                if (x + dx, y + dy) in self.region
            ]
        )
        self.path, self.heading = [self.size // 2 + 0.5], 0.0
        self.covered = self._distances() <= REACH
        return self._observe(), {"coverage": self.covered.mean()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.heading, before = float(action[0]), self.covered.sum()
        steps, target = len(self.path), self.target(self.heading)
        collided = self.collides(target)
        if not collided:
            self.path.append(target)
            self.covered |= self._distances() <= REACH
        complete = bool(self.covered.all())
        terminated, truncated = collided or complete, steps >= MAX_STEPS
        reward = float(self.covered.sum() - before) - STEP_COST
        if (terminated or truncated) and not complete:
            # A crash also pays for the steps that it skips, so it never beats carrying on.
            reward -= INCOMPLETE_COST + STEP_COST * (MAX_STEPS - steps)
        info = {"coverage": self.covered.mean(), "collided": collided}
        return self._observe(), reward, terminated, truncated and not terminated, info

    def target(self, heading: float) -> np.ndarray:
        return self.path[-1] + (STRIDE * math.cos(heading), STRIDE * math.sin(heading))

    def collides(self, target: np.ndarray) -> bool:
        if (target < 0).any() or (target > self.size - 1).any():
            return True
        x, y = map(math.floor, target)
        return not any((x + dx, y + dy) in self.region for dx in (0, 1) for dy in (0, 1))

    def render(self) -> Any:
        scale = _PICTURE_SIDE / (self.size.max() + 1)
        picture = Image.new("RGB", (_PICTURE_SIDE, _PICTURE_SIDE), "white")
        pen = ImageDraw.Draw(picture)

        def pixel(point: Any) -> tuple[float, float]:
            return scale * (point[0] + 1), _PICTURE_SIDE - scale * (point[1] + 1)

        for point in np.ndindex(*self.size):
            pen.circle(pixel(point), 0.05 * scale, "lightgray")
        for point, covered in zip(self.points, self.covered, strict=True):
            pen.circle(pixel(point), 0.25 * scale, "mediumseagreen" if covered else "darkorange")
        pen.line([pixel(point) for point in self.path], "navy", width=3, joint="curve")
        pen.circle(pixel(self.path[-1]), 0.2 * scale, "navy")
        pen.circle(pixel(self.path[-1]), REACH * scale, outline="navy")
        return np.array(picture)

    def _grow_region(self) -> dict[tuple[int, int], int]:
        """Each point with its index. The next point is drawn from those that border the region."""
        width, height = self.size.tolist()
        region: dict[tuple[int, int], int] = {}
        frontier = [(width // 2, height // 2)]
        seen = set(frontier)
        for share in self.np_random.random(round(REGION_SHARE * width * height)):
            x, y = frontier.pop(int(share * len(frontier)))
            region[x, y] = len(region)
            for dx, dy in _NEIGHBOURS:
                if 0 <= x + dx < width and 0 <= y + dy < height and (x + dx, y + dy) not in seen:
                    seen.add((x + dx, y + dy))
                    frontier.append((x + dx, y + dy))
        return region

    def _distances(self) -> np.ndarray:
        return np.hypot(*(self.points - self.path[-1]).T)

    def _observe(self) -> spaces.GraphInstance:
        distances = self._distances()
        visible, near = distances <= SIGHT, distances <= REACH
        nodes = np.empty((1 + visible.sum(), 5), np.float32)
        nodes[0, :3] = 0, 0, ROBOT
        nodes[1:, :2] = self.points[visible] - self.path[-1]
        nodes[1:, 2] = np.where(self.covered[visible], COVERED, UNCOVERED)
        nodes[:, 3:] = math.cos(self.heading), math.sin(self.heading)
        node_of = visible.cumsum()
        lattice = node_of[self._links[visible[self._links].all(1)]]
        spokes = node_of[near, None] * (0, 1)
        links = np.concatenate([lattice, spokes, spokes[:, ::-1]])
        lengths = np.concatenate([np.ones(len(lattice)), distances[near], distances[near]])
        return spaces.GraphInstance(nodes, lengths[:, None].astype(np.float32), links)


class DirectionToHeading(gym.ActionWrapper):
    """Takes a direction as x and y, which unlike an angle has no seam for a policy to cross."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = spaces.Box(-np.inf, np.inf, (2,))

    def action(self, action: Any) -> np.ndarray:
        return np.array([math.atan2(action[1], action[0])], np.float32)


class DiscreteHeadings(gym.ActionWrapper):
    """Takes one of evenly spaced headings. Unlike a Gaussian, a choice can favour two far apart."""

    def __init__(self, env: gym.Env, headings: int = 16) -> None:
        super().__init__(env)
        if not isinstance(headings, int) or not 3 <= headings <= 360:
            raise ValueError(f"headings must be a whole number from 3 to 360, not {headings}")
        self.action_space = spaces.Discrete(headings)
        self._angle = math.tau / headings

    def action(self, action: Any) -> np.ndarray:
        return np.array([math.remainder(action * self._angle, math.tau)], np.float32)
