"""Every seat of a turn-based OpenSpiel game, as a PettingZoo env."""

from typing import Any

from gymnasium import Space
from pettingzoo import AECEnv

from lit_rl.tasks.open_spiel import OpenSpielGame


class OpenSpielAgents(AECEnv):
    """The agents are `player_0`, `player_1` and so on, and see what a seat of `OpenSpielGame` does.

    A move that is forced is made for its player.

    Args:
        game: An OpenSpiel name, with any parameters: `go(board_size=5)`.
    """

    metadata = OpenSpielGame.metadata

    def __init__(self, game: str = "dou_dizhu", render_mode: str | None = None) -> None:
        super().__init__()
        self.table, self.render_mode = OpenSpielGame(game, render_mode=render_mode), render_mode
        self.possible_agents = [f"player_{seat}" for seat in range(self.table.game.num_players())]

    def observation_space(self, agent: str) -> Space:
        return self.table.observation_space

    def action_space(self, agent: str) -> Space:
        return self.table.action_space

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.table.deal(seed)
        self.agents, self._paid = list(self.possible_agents), [0.0] * len(self.possible_agents)
        self.agent_selection = self.agents[0]
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self.infos: dict[str, dict] = {agent: {} for agent in self.agents}
        self.truncations = dict.fromkeys(self.agents, False)
        self._play_on()

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        state = self.table.state
        if action != int(action) or int(action) not in self._legal:  # on which OpenSpiel may crash
            raise ValueError(f"{action} is not a legal action of {self.agent_selection}")
        state.apply_action(int(action))
        self._cumulative_rewards[self.agent_selection] = 0.0
        self._play_on()
        before, self._paid = self._paid, state.returns()
        if before != self._paid or any(self.rewards.values()):  # most moves pay nothing
            self.rewards = {x: self._paid[i] - before[i] for i, x in enumerate(self.agents)}
            self._accumulate_rewards()

    def observe(self, agent: str) -> dict[str, Any]:
        return self.table.observe(self.possible_agents.index(agent))

    def render(self) -> Any:
        return self.table.draw(f"{self.agent_selection} is to move")

    def close(self) -> None:
        pass

    def _play_on(self) -> None:
        """Play chance events and forced moves until a player has a choice."""
        state = self.table.state
        while not (is_over := state.is_terminal()):
            if state.is_chance_node():
                state.apply_action(self.table.chance_action())
            elif len(legal := state.legal_actions()) == 1:
                state.apply_action(legal[0])
            else:
                self.agent_selection = self.possible_agents[state.current_player()]
                self._legal = legal
                break
        self.terminations = dict.fromkeys(self.agents, is_over)
