"""Uniformly random legal actions, for `check`, the probe of `auto` and a run's summary."""

from typing import Any

import numpy as np

from lit_rl.envs.spaces.observations import CANDIDATE_PRESENT, CANDIDATES, MASK, ObservationCodec
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.policy.multi_agent_actor import MultiAgentActor
from lit_rl.policy.policies import AnyPolicy, Policies


class RandomPlayer:
    """Has the `choose` of a `Policy` without a state."""

    memory_width = 0

    def __init__(self, observations: ObservationCodec, rng: np.random.Generator) -> None:
        self.actions, self._observations, self._rng = observations.actions, observations, rng

    def choose(self, observation: Arrays, *_: Any, **__: Any) -> tuple[np.ndarray, None]:
        samples = []
        for row in range(len(next(iter(observation.values())))):
            legal = {MASK: observation[MASK][row]} if MASK in observation else {}
            if CANDIDATES in observation:
                legal[CANDIDATES] = observation[CANDIDATES][
                    row, observation[CANDIDATE_PRESENT][row]
                ]
            samples.append(self._observations.random_sample(legal, self._rng))
        return np.array(samples, np.float32), None


def at_random(policy: AnyPolicy, rng: np.random.Generator) -> Any:
    """What plays at random in this policy's place. Frozen groups of agents play as before."""
    if not isinstance(policy, Policies):
        return RandomPlayer(policy.observations, rng)
    actor: Any = MultiAgentActor(policy)
    actor.roles = [
        role._replace(policy=RandomPlayer(role.policy.observations, rng))
        if role.group in actor.space.learning
        else role
        for role in actor.roles
    ]
    return actor
