"""The rules of LeafHop. Lengths are in tiles, times in seconds, and y points up."""

import math
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 16, 12  # of the screen
TICK = 1 / 13
RUN_SPEED, JUMP_SPEED, GRAVITY = 6.0, 11.0, 22.0
FOOT = 0.3  # how far the player may overhang a leaf
GRAB_REACH = 0.6
VANISH_SECONDS = 0.7
_SCROLL_SPEED, _SCROLL_GAIN = 1.5, 0.05


@dataclass
class Leaf:
    """A platform that drifts and bobs around its anchor."""

    anchor: tuple[float, float]
    half_width: float
    sway: tuple[float, float] = (0.0, 0.0)
    pace: float = 1.0
    phase: float = 0.0
    vanishes: bool = False
    gone_at: float = math.inf
    x: float = 0.0
    y: float = 0.0
    vx: float = 0.0
    vy: float = 0.0

    def move(self, time: float) -> None:
        angle, (across, up) = self.phase + self.pace * time, self.sway
        self.x = self.anchor[0] + across * math.sin(angle)
        self.y = self.anchor[1] + up * math.sin(2 * angle)
        self.vx = across * self.pace * math.cos(angle)
        self.vy = 2 * up * self.pace * math.cos(2 * angle)

    def is_under(self, x: float) -> bool:
        return abs(x - self.x) <= self.half_width + FOOT


@dataclass
class Stem:
    """Hangs from the top of the screen, over a wide gap."""

    x: float
    bottom: float


class World:
    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator
        self.time = self.left = 0.0  # `left` is the screen's edge
        self.leaves, self.stems = [Leaf((4.0, 4.0), 2.5)], list[Stem]()
        self._last = self.leaves[0]
        self._update_scenery()
        self.x, self.y, self.vx, self.vy = 4.0, 4.0, 0.0, 0.0
        self.ground: Leaf | None = self.leaves[0]
        self.holding = False

    @property
    def scroll_speed(self) -> float:
        return _SCROLL_SPEED + _SCROLL_GAIN * self.time

    @property
    def can_jump(self) -> bool:
        return self.ground is not None or self.holding

    @property
    def is_over(self) -> bool:
        return self.y < 0 or self.x < self.left

    def stem_in_reach(self) -> bool:
        return any(
            abs(x.x - self.x) <= GRAB_REACH and x.bottom <= self.y < HEIGHT for x in self.stems
        )

    def tick(self, direction: int, jump: bool, grab: bool) -> None:
        """A jump in the air, or a grab on the ground, does nothing."""
        if jump and self.can_jump:
            self.vy, self.ground = JUMP_SPEED, None
        self.holding = grab and self.ground is None and self.stem_in_reach()
        self.time += TICK
        self.left += self.scroll_speed * TICK
        self._update_scenery()
        if self.holding:
            self.vx = self.vy = 0.0
            return
        self.vx = direction * RUN_SPEED + (self.ground.vx if self.ground else 0.0)
        self.x = min(self.x + self.vx * TICK, self.left + WIDTH - FOOT)
        if self.ground and self.ground.is_under(self.x) and self.time < self.ground.gone_at:
            self.y = self.ground.y
        else:
            self._fall()

    def _fall(self) -> None:
        before, self.ground = self.y, None
        self.vy -= GRAVITY * TICK
        self.y += self.vy * TICK
        for leaf in self.leaves:
            was_above = before >= leaf.y - abs(leaf.vy) * TICK - 0.01
            if leaf.is_under(self.x) and was_above and self.y <= leaf.y and self.vy <= 0:
                self.ground, self.y, self.vy = leaf, leaf.y, 0.0
                if leaf.vanishes:
                    leaf.gone_at = min(leaf.gone_at, self.time + VANISH_SECONDS)

    def _update_scenery(self) -> None:
        while self._last.anchor[0] < self.left + 2 * WIDTH:
            self._add_leaf()
        self.leaves = [
            x for x in self.leaves if x.anchor[0] > self.left - 4 and self.time < x.gone_at
        ]
        self.stems = [stem for stem in self.stems if stem.x > self.left - 1]
        for leaf in self.leaves:
            leaf.move(self.time)

    def _add_leaf(self) -> None:
        uniform, last = self._generator.uniform, self._last
        edge, has_stem = last.anchor[0] + last.half_width, uniform() < 0.15
        gap = uniform(5.5, 6.5) if has_stem else uniform(1.5, 3.2)
        half_width, y = uniform(1.0, 1.7), min(7.0, max(2.0, last.anchor[1] + uniform(-1.2, 1.2)))
        if has_stem:
            self.stems.append(Stem(edge + gap / 2, min(y, last.anchor[1]) - 0.5))
        self._last = Leaf(
            anchor=(edge + gap + half_width, y),
            half_width=half_width,
            sway=(uniform(0, 0.6), uniform(0, 0.35)),
            pace=uniform(0.8, 1.6),
            phase=uniform(0, 2 * math.pi),
            vanishes=uniform() < 0.25,
        )
        self.leaves.append(self._last)
