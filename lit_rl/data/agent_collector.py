"""Collecting from envs with many agents."""

from collections.abc import Iterator
from typing import Any

from tensordict import TensorDict

from lit_rl.data.agent_batches import agent_batch, games_against_opponents, has_late_rewards
from lit_rl.data.collector import FastCollector
from lit_rl.envs.batch import EnvBatch
from lit_rl.policy.multi_agent_actor import MultiAgentActor
from lit_rl.utils.process_state import EnvGlobals

_WAITING, _PAYS_LATE = "unsettled actions", "pays late"  # keys of `episode_state`


class AgentCollector(FastCollector):
    """Yields batches in TorchRL's layout for groups.

    Args:
        episode_state: Holds the actions whose transitions a later batch completes.
    """

    games: list[tuple[int, float]]  # the games against opponents that ended in the latest batch

    def __init__(
        self,
        envs: EnvBatch,
        actor: MultiAgentActor,
        steps: int,
        env_globals: EnvGlobals,
        episode_state: dict[str, Any],
    ) -> None:
        choose = env_globals.torch_stream.swapped_for(actor.choose)
        widths = actor.memory_width, actor.memory_width
        super().__init__(envs, lambda *_: choose, widths, steps, env_globals)
        self.agents, self._episode_state = actor, episode_state

    def iterator(self) -> Iterator[TensorDict]:
        while True:
            collected = self._collect()
            self.games = games_against_opponents(collected)
            waiting = self._episode_state.get(_WAITING, {})
            # Waiting makes an action stale, so do it only in an env that has shown the need.
            pays_late = self._episode_state.get(_PAYS_LATE) or has_late_rewards(collected)
            batch, waiting = agent_batch(collected, self.agents, waiting, pays_late)
            self._after_batch = {_WAITING: waiting, _PAYS_LATE: pays_late}
            yield batch

    def keep_batch(self) -> None:
        """Store the pending actions only now, since a rewound batch needs the previous ones."""
        self._episode_state.update(self._after_batch)
