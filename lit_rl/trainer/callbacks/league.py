"""A pool of opponents with ratings, from which the hard ones are drawn most."""

from dataclasses import dataclass, field
from statistics import fmean

_ELO_SCALE = 400
_ELO_STEP = 8  # rating points for a wholly unexpected result
_MOST_GAMES_AT_ONCE = 40  # more games in one update would make the rating overshoot
_MEMORY_IN_GAMES = 100  # the horizon of a win rate's moving average
_LEAST_WEIGHT = 0.02  # so that the policy finds out when it forgets how to beat an opponent


@dataclass
class League:
    """Opponents keep their indices, so that a game in progress still refers to the right one.

    The first snapshot has the rating 0. Each later one keeps the rating that the policy then had.
    """

    rating: float = 0.0
    joined: int = 0
    ratings: list[float] = field(default_factory=list)
    win_rates: list[float] = field(default_factory=list)  # of the policy, against each

    def join(self, size: int) -> int:
        """Add a snapshot, replacing the oldest if there are `size` already. Return its index."""
        place = len(self.ratings) if len(self.ratings) < size else self.joined % size
        self.joined += 1
        self.ratings[place : place + 1], self.win_rates[place : place + 1] = [self.rating], [0.5]
        return place

    def record(self, games: list[tuple[int, float]]) -> None:
        """Each game is an opponent's index, and 1 for a win, 0.5 for a draw or 0 for a loss."""
        if not games:
            return
        surprise = fmean(score - self._expected(self.ratings[place]) for place, score in games)
        self.rating += _ELO_STEP * min(len(games), _MOST_GAMES_AT_ONCE) * surprise
        for place, score in games:
            self.win_rates[place] += (score - self.win_rates[place]) / _MEMORY_IN_GAMES

    def odds(self) -> list[float]:
        """Sampling probabilities, by the squared chance of losing (Vinyals et al., 2019)."""
        weights = [max((1 - rate) ** 2, _LEAST_WEIGHT) for rate in self.win_rates]
        return [weight / sum(weights) for weight in weights]

    def _expected(self, theirs: float) -> float:
        return 1 / (1 + 10 ** ((theirs - self.rating) / _ELO_SCALE))
