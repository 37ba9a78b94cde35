"""One seat of a turn-based OpenSpiel game, as a Gymnasium env."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw, ImageFont

try:
    import pyspiel
    from open_spiel.python.observation import INFO_STATE_OBS_TYPE, make_observation
except ModuleNotFoundError:
    raise gym.error.DependencyNotInstalled(
        "OpenSpiel comes with lit_rl's `cards` extra. In the checkout: pip install '.[cards]'"
    ) from None

Opponent = Callable[[dict[str, Any]], int]  # from its own observation to an action

_MAX_DEALS = 1000
_SAMPLED = pyspiel.GameType.ChanceMode.SAMPLED_STOCHASTIC
_LETTER_WIDTH, _LINE_HEIGHT, _PICTURE_SIZE = 9, 16, (560, 400)


class OpenSpielGame(gym.Env):
    """The learner takes a seat drawn anew for each game, and sees only what that seat may know.

    Args:
        game: An OpenSpiel name, with any parameters: `go(board_size=5)`.
        opponents: For each game, one of these plays all the other seats. None plays at random.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self,
        game: str = "dou_dizhu",
        opponents: Sequence[Opponent | None] = (None,),
        render_mode: str | None = None,
    ) -> None:
        self.game, self.render_mode = load_game(str(game)), render_mode
        self.set_opponents(opponents)
        # The information state remembers the play so far. Not every game has one.
        remembers = self.game.get_type().provides_information_state_tensor
        self._view = make_observation(self.game, INFO_STATE_OBS_TYPE if remembers else None)
        self._seats = np.eye(self.game.num_players(), dtype=np.float32)
        together = self.game.get_type().utility == pyspiel.GameType.Utility.IDENTICAL
        self._has_winners = len(self._seats) > 1 and not together
        self.action_space = spaces.Discrete(self.game.num_distinct_actions())
        self.observation_space = spaces.Dict(
            state=spaces.Box(-np.inf, np.inf, (len(self._view.tensor) + len(self._seats),)),
            legal_actions=spaces.Sequence(spaces.Discrete(self.action_space.n), stack=True),
        )

    def set_opponents(self, opponents: Sequence[Opponent | None]) -> None:
        """They play from the next game on. `lit_rl.SelfPlay` calls this."""
        listed = list(opponents) if isinstance(opponents, list | tuple) else []
        if not listed or not all(
            x is None or (callable(x) and not hasattr(x, "act")) for x in listed
        ):
            raise TypeError("opponents must be a list of functions, such as [policy.act]")
        if any(getattr(getattr(x, "__self__", None), "memory_width", 0) for x in listed):
            raise ValueError("An opponent plays many seats and games, so it can't have memory")
        self._opponents = listed

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.seat = int(self.np_random.integers(len(self._seats)))
        self._opponent = self._opponents[self.np_random.integers(len(self._opponents))]
        self._paid = 0.0
        self._seed_the_game()
        for _ in range(_MAX_DEALS):  # a game may end before the learner's first turn
            self.state = self.game.new_initial_state()
            self._play_the_others()
            if not self.state.is_terminal():
                return self.observe(self.seat), {}
        raise RuntimeError(f"Seat {self.seat} had no turn in {_MAX_DEALS} games of {self.game}")

    def deal(self, seed: int | None) -> None:
        """Start a game in which no move has been made."""
        super().reset(seed=seed)
        self._seed_the_game()
        self.state = self.game.new_initial_state()

    def chance_action(self) -> int:
        return pyspiel.sample_action(self.state.chance_outcomes(), self.np_random.random())[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        over = self.state.is_terminal()
        if forfeits := over or action not in self.state.legal_actions():
            # OpenSpiel may crash on an illegal move, so it loses the game instead.
            total = self._paid if over else self.game.min_utility()
        else:
            self.state.apply_action(int(action))
            self._play_the_others()
            total = self.state.player_return(self.seat)
        reward, self._paid = total - self._paid, total
        terminated, info = forfeits or self.state.is_terminal(), {}
        if terminated and self._has_winners:
            returns = self.state.returns()
            info = {"win": not forfeits and total == max(returns) > min(returns)}
        return self.observe(self.seat), reward, terminated, False, info

    def observe(self, seat: int) -> dict[str, Any]:
        self._view.set_from(self.state, seat)
        return {
            "state": np.concatenate([self._view.tensor, self._seats[seat]]),
            "legal_actions": np.array(self.state.legal_actions(seat), dtype=np.int64),
        }

    def render(self) -> Any:
        return self.draw(f"The learner is player {self.seat}")

    def draw(self, heading: str) -> Any:
        """OpenSpiel's own text, for a spectator: it shows every hand."""
        text = f"{heading}\n{self.state}"
        if self.render_mode == "ansi":
            return text
        picture = Image.new("RGB", _PICTURE_SIZE, "darkgreen")
        pen, font = ImageDraw.Draw(picture), ImageFont.load_default(13)
        title, *lines = text.splitlines()
        rows = _PICTURE_SIZE[1] // _LINE_HEIGHT - 2
        for row, line in enumerate([title, *lines[-rows:]]):
            for column, letter in enumerate(line[: _PICTURE_SIZE[0] // _LETTER_WIDTH]):
                place = (column + 1.5) * _LETTER_WIDTH, (row + 1) * _LINE_HEIGHT
                pen.text(place, letter, "white", font, anchor="mm")
        return np.array(picture)

    def _seed_the_game(self) -> None:
        if name := _seed_parameter(self.game):
            parameters = self.game.get_parameters() | {name: int(self.np_random.integers(2**31))}
            self.game = pyspiel.load_game(self.game.get_type().short_name, parameters)

    def _play_the_others(self) -> None:
        state, draw = self.state, self.np_random.random
        while not state.is_terminal() and (player := state.current_player()) != self.seat:
            if state.is_chance_node():
                action = self.chance_action()
            elif len(legal := state.legal_actions()) == 1 or self._opponent is None:
                action = legal[int(draw() * len(legal))]
            else:
                action = int(self._opponent(self.observe(player)))
            state.apply_action(action)


def load_game(name: str) -> Any:
    short_name, known = name.split("(")[0], pyspiel.registered_names()
    if short_name not in known:
        near = "".join(
            f" Did you mean {x}?" for x in difflib.get_close_matches(short_name, known, 1)
        )
        raise ValueError(f"OpenSpiel has no game {short_name}.{near}")
    try:
        game = pyspiel.load_game(name)
    except pyspiel.SpielError as error:
        raise ValueError(str(error)) from None
    kind = game.get_type()
    if kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
        raise ValueError(f"{name} is not turn-based")
    if kind.dynamics != pyspiel.GameType.Dynamics.SEQUENTIAL:
        raise ValueError(
            f"{name} is not turn-based. Try turn_based_simultaneous_game(game={name}())"
        )
    if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
        raise ValueError(f"{name} gives its players no observation tensor")
    if kind.chance_mode == _SAMPLED and not _seed_parameter(game):
        raise ValueError(f"{name} draws its own chance events and takes no seed, so games repeat")
    return game


def _seed_parameter(game: Any) -> str | None:
    """The name of the seed parameter, if the game samples chance events with its own RNG."""
    names = [x for x in ("rng_seed", "seed") if x in game.get_type().parameter_specification]
    return names[0] if names and game.get_type().chance_mode == _SAMPLED else None
