"""Playing against earlier snapshots of the policy."""

from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import torch

from lit_rl.policy.loading import policy_from
from lit_rl.policy.policies import Policies
from lit_rl.trainer.callbacks.base import Row, RunCallback
from lit_rl.utils.config_values import whole
from lit_rl.utils.errors import InputError, check_range
from lit_rl.utils.processes import ranks

_ELO_SCALE = 400
_ELO_STEP = 8  # rating points for a wholly unexpected result
_MOST_GAMES_AT_ONCE = 40  # more games in one update would make the rating overshoot
_MEMORY_IN_GAMES = 100  # the horizon of a win rate's moving average
_LEAST_WEIGHT = 0.02  # so that the policy finds out when it forgets how to beat an opponent


class SelfPlay(RunCallback):
    """Keeps a pool of snapshots to play against.

    With many agents, the policy takes one side and a snapshot the others, and the snapshots that
    it loses to are drawn most. An env with one agent gets the pool through `set_opponents`, as
    functions from an observation to a greedy action, with None for its own opponent.

    Args:
        every: Env steps between snapshots. With `set_opponents`, the games in progress then
            restart, so that a resume can replay them against the saved pool.
        pool_size: The latest snapshots that are kept.
        keep_default: Whether the env's own opponent stays in the pool, beside them. With many
            agents, whether the policy still plays half of its games on all sides.
    """

    def __init__(
        self, every: int | float = 100_000, pool_size: int = 5, keep_default: bool = True
    ) -> None:
        check_range("SelfPlay's every", every, at_least=1)
        check_range("SelfPlay's pool_size", pool_size, at_least=1, at_most=100)
        self.every, self.pool_size, self.keep_default = whole(every), pool_size, keep_default
        self.pool: list[dict[str, Any]] = []
        self._league = League()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self.clock.env_steps == 0:  # the callback may be reused from another run
            self.pool, self._league = [], League()
        self._has_agents = isinstance(pl_module.policy, Policies)
        if self._has_agents:
            if len(pl_module.policy.observation_space.sides) < 2:
                raise InputError("SelfPlay needs two agents, or two groups, that learn")
            return
        if pl_module.policy.memory_width:
            raise InputError("SelfPlay's opponents share a policy, so it can't have memory")
        try:
            self._hand_over(self.pool)
        except InputError as error:
            raise InputError(f"SelfPlay can't hand over its opponents. {error}") from None

    def state_dict(self) -> dict[str, Any]:
        return {"pool": self.pool} | ({"league": asdict(self._league)} if self._has_agents else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._has_agents:
            self._hand_over(state_dict["pool"])
            return
        self.pool, self._league = state_dict["pool"], League(**state_dict["league"])
        if len(self.pool) > self.pool_size:
            raise InputError(f"SelfPlay's pool has {len(self.pool)}, so pool_size can't be less")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._has_agents:
            if not self.pool:
                self._add_snapshot(pl_module.policy)
            self._line_up()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_due = self.clock.crossed(self.every)
        if self._has_agents:
            self._league.record(
                [x for rank in ranks.gather(trainer.datamodule.collector.games) for x in rank]
            )
            if is_due:
                self._add_snapshot(pl_module.policy)
                self._line_up()
            self._set_odds()
        elif is_due:
            self._hand_over([*self.pool, pl_module.policy.to_checkpoint()])
            trainer.datamodule.start_episodes(self.clock.env_steps)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_log(self, row: Row) -> None:
        row["self_play_pool"] = len(self.pool)
        if self._has_agents:
            row["self_play_rating"] = self._league.rating
            row["self_play_win_rate"] = fmean(self._league.win_rates)

    def _add_snapshot(self, policies: Policies) -> None:
        place = self._league.join(self.pool_size)
        self.pool = [*self.pool[:place], policies.to_checkpoint(), *self.pool[place + 1 :]]

    def _line_up(self) -> None:
        actor = self.trainer.datamodule.collector.agents
        actor.set_opponents([policy_from(saved).to(actor.own.device) for saved in self.pool])
        self._set_odds()

    def _set_odds(self) -> None:
        odds = [float(self.keep_default), *self._league.odds()]
        self.trainer.datamodule.collector.agents.odds = torch.tensor(odds)

    def _hand_over(self, pool: list[dict[str, Any]]) -> None:
        self.pool = pool[-self.pool_size :]
        opponents: list[Any] = [policy_from(saved).act for saved in self.pool]
        default = [None] if self.keep_default or not opponents else []
        self.trainer.datamodule.call_envs("set_opponents", default + opponents)


@dataclass
class League:
    """A pool of opponents with ratings, from which the hard ones are drawn most.

    Opponents keep their indices, so that a game in progress still refers to the right one.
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
