"""An endless side-scroller, seen as an image, a vector and a set of entities."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lit_rl.tasks.leaf_world import HEIGHT, TICK, VANISH_SECONDS, WIDTH, Leaf, Stem, World

# Each action's direction, and whether it jumps or grabs.
ACTIONS = [(x, jump, grab) for x in (0, -1, 1) for jump, grab in ((0, 0), (1, 0), (0, 1))]
MAX_ENTITIES = 16
LEAF, VANISHING_LEAF, STEM = 0.0, 1.0, -1.0  # an entity's kind

_PIXELS_A_TILE, _RENDERED_PIXELS_A_TILE = 3, 30
# Sky, leaf, vanishing leaf, stem and player.
_GREYS = np.array([0, 170, 110, 60, 255], np.uint8)
_COLOURS = np.array(
    [(205, 230, 245), (45, 140, 65), (225, 160, 45), (120, 90, 55), (200, 45, 60)], np.uint8
)
_LIMIT = 100.0  # no feature comes near it


class LeafHop(gym.Env):
    """The reward is the seconds survived. With `real_time`, steps are paced to the wall clock."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / TICK)}  # noqa: RUF012

    def __init__(self, real_time: bool = False, render_mode: str | None = None) -> None:
        if not isinstance(real_time, bool):
            raise ValueError(f"real_time must be true or false, not {real_time!r}")
        self.real_time, self.render_mode = real_time, render_mode
        self.action_space = spaces.Discrete(len(ACTIONS))
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (HEIGHT * _PIXELS_A_TILE, WIDTH * _PIXELS_A_TILE), np.uint8),
            vector=spaces.Box(-_LIMIT, _LIMIT, (21,)),
            entities=spaces.Sequence(spaces.Box(-_LIMIT, _LIMIT, (6,)), stack=True),
            action_mask=spaces.MultiBinary(len(ACTIONS)),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.world, self._ticked_at = World(self.np_random), time.monotonic()
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self.real_time:
            self._ticked_at = max(self._ticked_at + TICK, time.monotonic())
            time.sleep(max(0.0, self._ticked_at - time.monotonic()))
        direction, jump, grab = ACTIONS[action]
        self.world.tick(direction, bool(jump), bool(grab))
        return self._observe(), TICK, self.world.is_over, False, {"fell": self.world.y < 0}

    def render(self) -> Any:
        return _COLOURS[self._draw(_RENDERED_PIXELS_A_TILE)]

    def action_mask(self) -> np.ndarray:
        world = self.world
        legal = [
            world.can_jump if jump else not (grab and world.ground) for _, jump, grab in ACTIONS
        ]
        return np.array(legal, np.int8)

    def _observe(self) -> dict[str, Any]:
        return {
            "image": _GREYS[self._draw(_PIXELS_A_TILE)],
            "vector": np.array(self._vector(), np.float32),
            "entities": np.array(self._entities(), np.float32).reshape(-1, 6),
            "action_mask": self.action_mask(),
        }

    def _vector(self) -> list[float]:
        """The player, the leaf underfoot, the two leaves ahead and the next stem."""
        world, x, y, ground = self.world, self.world.x, self.world.y, self.world.ground
        near, far = [
            leaf for leaf in world.leaves if leaf is not ground and leaf.x + leaf.half_width > x
        ][:2]
        stem = next((stem for stem in world.stems if stem.x > x - 1), None)
        underfoot = [0.0, 0.0, 0.0]
        if ground is not None:
            seconds_left = min(VANISH_SECONDS, ground.gone_at - world.time)
            underfoot = [ground.x - x, ground.x + ground.half_width - x, seconds_left]
        return [
            *(x - world.left, y, world.vx, world.vy, world.scroll_speed),
            *(ground is not None, world.holding, world.stem_in_reach()),
            *underfoot,
            *(near.x - near.half_width - x, near.x + near.half_width - x, near.y - y),
            *(near.vx, near.vy, near.vanishes),
            *(far.x - far.half_width - x, far.y - y),
            *((min(8.0, stem.x - x), stem.bottom - y) if stem else (8.0, 0.0)),
        ]

    def _entities(self) -> list[tuple[float, ...]]:
        """Position relative to the player, velocity, half width and kind."""
        x, y = self.world.x, self.world.y
        leaves, stems = self._on_screen()
        entities: list[tuple[float, ...]] = [
            (e.x - x, e.y - y, e.vx, e.vy, e.half_width, VANISHING_LEAF if e.vanishes else LEAF)
            for e in leaves
        ]
        entities += [(stem.x - x, stem.bottom - y, 0, 0, 0, STEM) for stem in stems]
        return entities[:MAX_ENTITIES]

    def _on_screen(self) -> tuple[list[Leaf], list[Stem]]:
        world, middle = self.world, self.world.left + WIDTH / 2
        leaves = [x for x in world.leaves if abs(x.x - middle) < WIDTH / 2 + x.half_width]
        return leaves, [stem for stem in world.stems if abs(stem.x - middle) < WIDTH / 2]

    def _draw(self, scale: int) -> np.ndarray:
        """Each pixel's index into the palettes."""
        world, screen = self.world, np.zeros((HEIGHT * scale, WIDTH * scale), np.intp)

        def box(x: float, half_width: float, bottom: float, top: float, paint: int) -> None:
            edges = (
                HEIGHT - top,
                HEIGHT - bottom,
                x - half_width - world.left,
                x + half_width - world.left,
            )
            first_row, end_row, first, end = (max(0, round(edge * scale)) for edge in edges)
            screen[first_row:end_row, first:end] = paint

        leaves, stems = self._on_screen()
        for stem in stems:
            box(stem.x, 0.17, stem.bottom, HEIGHT, 3)
        for leaf in leaves:
            box(leaf.x, leaf.half_width, leaf.y - 0.4, leaf.y, 1 + leaf.vanishes)
        box(world.x, 0.35, world.y, world.y + 1, 4)
        return screen
