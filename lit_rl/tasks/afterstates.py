"""Networks for two OpenSpiel games, as examples of scoring a list of legal actions.

The built-in head learns an embedding of each action id. These describe an action by the position
that it leads to, so what is learnt about one action holds for similar ones.
"""

import math
from itertools import pairwise

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn.functional import one_hot

import lit_rl
from lit_rl.tasks.open_spiel import load_game

_FIRST_PLAY = 4  # in dou dizhu, the ids before it are the pass and the three bids


class Afterstates(lit_rl.Network):
    """One MLP gives each listed action a logit and a value, from the subclass's `describe`."""

    scores_listed_actions = needs_raw_observations = True

    def __init__(self, spec: lit_rl.NetworkSpec, game: str, features: int) -> None:
        super().__init__()
        if spec.action_space != Discrete(load_game(game).num_distinct_actions()):
            raise lit_rl.InputError(f"it is made for OpenSpiel's {game}")
        self.hidden = nn.Sequential()
        for inputs, width in pairwise([features, *spec.hidden_sizes]):
            self.hidden.extend([layer := nn.Linear(inputs, width), spec.activation()])
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.bias)
        self.outputs = nn.Linear(spec.hidden_sizes[-1], 2)
        self.outputs.weight.data *= 0.01  # so that it starts by exploring evenly

    def describe(self, state: Tensor, action: Tensor) -> Tensor:
        """Features [pairs, features] of states [pairs, size] and their actions [pairs]."""
        raise NotImplementedError

    def forward(self, observation: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        actions, present = observation["legal_actions"], observation["legal_actions:present"]
        rows, places = present.nonzero(as_tuple=True)  # most of a batch of lists is padding
        features = self.describe(observation["observation/state"][rows], actions[rows, places])
        outputs = self.outputs(self.hidden(features)).float()
        logits, values = (
            outputs.new_zeros(*actions.shape, 2).index_put((rows, places), outputs).unbind(2)
        )
        chances = torch.where(present, logits.detach(), -1e30).softmax(1)
        return logits, (chances * values).sum(1)


class Backgammon(Afterstates):
    """Sees the board after a move, from the mover's side.

    A checker travels along a track: 0 is the bar, 1 to 24 are the points, and 25 is off the board.
    """

    def __init__(self, spec: lit_rl.NetworkSpec) -> None:
        super().__init__(spec, "backgammon", features=6 * 26)

    def describe(self, state: Tensor, action: Tensor) -> Tensor:
        counts = torch.stack(self.checkers_after(state, action), 1)
        return torch.cat([counts == 1, counts >= 2, (counts - 2).relu() / 2], 1).flatten(1)

    def checkers_after(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The mover's and the opponent's checkers [pairs, 26], each along its own track."""
        # OpenSpiel gives a point as flags for one, two and three checkers, and the number beyond.
        one, two, three, more = state[:, :192].unflatten(1, (2, 24, 4)).unbind(3)
        points = one + 2 * two + 3 * three + more + 3 * (more > 0)
        moves_up = state[:, 200:201] > 0  # the first seat does
        own, other = torch.where(moves_up[..., None], points, points.flip(2)).unbind(1)
        own = torch.cat([state[:, 192:193], own, state[:, 193:194]], 1)

        # An action has two digits in base 26: a point, 24 for the bar, or 25 for no move.
        digits = torch.stack([action % 26, action // 26 % 26], 1)
        dice = state[:, 198:200].long()
        high_first = torch.stack([dice.amax(1), dice.amin(1)], 1)
        pips = torch.where(action[:, None] < 26 * 26, high_first, high_first.flip(1))
        start = torch.where(digits < 24, torch.where(moves_up, digits + 1, 24 - digits), 0)
        end = (start + pips).clamp(0, 25)
        is_move = (digits < 25)[..., None]
        left, reached = ((one_hot(x, 26) * is_move).sum(1) for x in (start, end))

        hit = ((other == 1) & (reached[:, 1:25] > 0)).float()
        on_bar = state[:, 195:196] + hit.sum(1, keepdim=True)
        other = torch.cat([on_bar, (other - hit).flip(1), state[:, 196:197]], 1)
        return own - left + reached, other


class DouDizhu(Afterstates):
    """Sees the cards that an action plays, those left in the hand, and those not yet seen."""

    cards: Tensor  # [actions, 15]: how many of each rank an action plays

    def __init__(self, spec: lit_rl.NetworkSpec) -> None:
        super().__init__(spec, "dou_dizhu", features=4 * (15 + 14 + 13) + 2 + 5 + 11)
        state = load_game("dou_dizhu").new_initial_state()
        names = [state.action_to_string(0, x) for x in range(_FIRST_PLAY, spec.outputs)]
        ranks = [*"3456789TJQKA2", "j", "c"]
        names = [x.replace("(BWJ)", "j").replace("(CJ)", "c") for x in names]
        cards = [[0] * 15] * _FIRST_PLAY + [[x.count(rank) for rank in ranks] for x in names]
        self.register_buffer("cards", torch.tensor(cards, dtype=torch.float32), persistent=False)

    def describe(self, state: Tensor, action: Tensor) -> Tensor:
        # OpenSpiel writes the red joker's flags over those of the played threes and of the seat.
        # Neither can be counted, so those flags are passed on as they are.
        hand, played, cards = _counts(state[:, :69]), _counts(state[:, 69:138]), self.cards[action]
        left, deck = hand - cards[:, :14], torch.tensor([4] * 13 + [1], device=state.device)
        counts = torch.cat([cards, left, (deck - hand - played)[:, 1:]], 1)
        at_least = counts[..., None] > torch.arange(4, device=state.device)
        totals = torch.stack([left.sum(1), played[:, 1:].sum(1)], 1) / 10
        kind = one_hot(action.clamp(max=_FIRST_PLAY), _FIRST_PLAY + 1)
        flags = state[:, 69:74], state[:, 138:144]
        return torch.cat([at_least.flatten(1), totals, kind, *flags], 1)


def _counts(flags: Tensor) -> Tensor:
    """Cards [pairs, 14] of each rank up to the black joker, from their one-hot counts."""
    counts = flags[:, :65].unflatten(1, (13, 5)) * torch.arange(5, device=flags.device)
    return torch.cat([counts.sum(2), flags[:, 66:67]], 1)
