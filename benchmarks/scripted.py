"""Simple players for the shipped tasks, to set a trained policy's score against.

Each takes the unwrapped env, whose whole state it may read, and a generator.
"""

import math
from typing import Any

import numpy as np

from lit_rl.tasks import leaf_world
from lit_rl.tasks.leaf_hop import ACTIONS

_HEADINGS = np.linspace(-math.pi, math.pi, 32, endpoint=False)


def act_at_random(env: Any, rng: np.random.Generator) -> Any:
    return rng.integers(env.action_space.n)


def cover_at_random(env: Any, rng: np.random.Generator) -> Any:
    return rng.uniform(-math.pi, math.pi, 1)


def cover_by_safe_walk(env: Any, rng: np.random.Generator) -> Any:
    return [rng.choice([x for x in _HEADINGS if not env.collides(env.target(x))])]


def cover_nearest_first(env: Any, rng: np.random.Generator) -> Any:
    """The safe step that ends nearest to the nearest uncovered point."""
    left = env.points[~env.covered]
    goal = left[np.hypot(*(left - env.path[-1]).T).argmin()]
    safe = [heading for heading in _HEADINGS if not env.collides(env.target(heading))]
    return [min(safe, key=lambda heading: math.dist(env.target(heading), goal))]


def play_at_random(env: Any, rng: np.random.Generator) -> Any:
    return rng.choice(env.state.legal_actions())


def never_bid(env: Any, rng: np.random.Generator) -> Any:
    """Dou dizhu: passes in the auction, and plays at random after it."""
    bidding = env.state.action_to_string(env.state.legal_actions()[-1]).startswith("Bid")
    return 0 if bidding else play_at_random(env, rng)


def shed_most_cards(env: Any, rng: np.random.Generator) -> Any:
    """Dou dizhu: always bids, then plays the lowest of its longest combinations."""
    legal = env.state.legal_actions()
    names = [env.state.action_to_string(action) for action in legal]
    cards = [
        0 if name == "Pass" else len(name.replace("(BWJ)", "j").replace("(CJ)", "J"))
        for name in names
    ]
    return legal[int(np.argmax(cards))]


def leave_fewest_blots(env: Any, rng: np.random.Generator) -> Any:
    """Backgammon: the move that leaves the fewest lone checkers, and hits if it can."""

    seat = env.state.current_player()

    def worth(action: int) -> float:
        after = env.state.child(action)
        blots = sum(after.board(seat, point) == 1 for point in range(24))
        return env.state.action_to_string(action).count("*") - blots + rng.random() / 2

    return max(env.state.legal_actions(), key=worth)


def hop_at_random(env: Any, rng: np.random.Generator) -> Any:
    return rng.choice(env.action_mask().nonzero()[0])


def hop_by_rule(env: Any, rng: np.random.Generator) -> Any:
    """Runs to the edge, jumps, steers for the next leaf or stem, and waits for the screen."""
    world = env.world
    x, ground = world.x, world.ground
    leaf = next(e for e in world.leaves if e is not ground and e.x + e.half_width > x)
    stem = next((e for e in world.stems if x - leaf_world.GRAB_REACH < e.x < leaf.x), None)
    if stem and world.vy > 5 and x > stem.x - leaf_world.GRAB_REACH:  # it has jumped off the stem
        stem = None
    landing = leaf.x + leaf.half_width * min(
        0.6, world.time / 100
    )  # further on, as time runs short
    goal = stem.x if stem and not world.holding else landing
    in_view = goal < world.left + leaf_world.WIDTH - 4 + world.scroll_speed / 2
    if world.holding:
        return ACTIONS.index((1, 1, 0) if in_view else (0, 0, 1))
    if ground is not None:
        hurried = ground.gone_at - world.time < 2 * leaf_world.TICK
        at_edge = x > ground.x + ground.half_width - 0.5
        if not (in_view or ground.vanishes):
            return ACTIONS.index((int(x < ground.x), 0, 0))
        return ACTIONS.index((1, int(at_edge or hurried), 0))
    if stem and world.vy < 5 and world.stem_in_reach():
        return ACTIONS.index((0, 0, 1))
    if leaf.is_under(x) and world.vy > 0 and x > leaf.x:  # it has just jumped off this one
        return ACTIONS.index((1, 0, 0))
    return ACTIONS.index((int(np.sign(goal - x)) * (abs(goal - x) > 0.3), 0, 0))
