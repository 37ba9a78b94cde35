"""Training on episodes from the user's own game loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from tensordict import TensorDictBase

from lit_rl.config_values import as_data
from lit_rl.data.base import BatchSource
from lit_rl.data.layout import tensordict
from lit_rl.data.resumable import Choose
from lit_rl.errors import InputError
from lit_rl.policy.policy import Policy
from lit_rl.spaces.observations import MASK, refuse_non_finite, stack
from lit_rl.spaces.parts import Arrays

RecordedStep = Mapping[str, Any]


class RecordedEpisodes(BatchSource):
    """Batches of finished episodes, which need no log-probabilities and no env.

    Args:
        play: Called for each batch with the current policy. It returns a list of episodes, each a
            list of steps. A step is a dict of `observation`, `action`, `reward` and `done`, and
            may have an `action_mask`. An episode that was cut short ends on a step that is not
            `done` and has a `next_observation`.
        observation_space: With a `legal_actions` key, as an env's would have, for lists of ids.
        action_space: Choices only: a recorded Box action may have been clipped.
    """

    num_envs = 1  # the episodes lie end to end, in one row

    def __init__(
        self,
        play: Callable[[Policy], Iterable[Iterable[RecordedStep]]],
        observation_space: Space,
        action_space: Space,
    ) -> None:
        super().__init__()
        self.play, self.observation_space, self.action_space = play, observation_space, action_space

    def settings(self) -> dict[str, Any]:
        return {"env": as_data(self.play), "recorded": True}

    def connect(
        self, policy: Policy, actor: Callable[[Arrays], Choose], steps: int, threads: int
    ) -> None:
        super().connect(policy, actor, steps, threads)
        if policy.actions.continuous:
            raise InputError("Recorded episodes can't have Box actions, which may be clipped")
        if policy.memory_width:
            raise InputError("model.network.memory needs an env, and not recorded episodes")

    def restore(self, state: dict[str, Any]) -> str | None:
        return "your game loop's own state is not saved"

    def batches(self) -> Iterator[TensorDictBase]:
        policy = self.policy
        while True:
            policy.ways_asked.clear()
            rows = [x for item in enumerate(self._played()) for x in _episode_rows(policy, *item)]
            if policy.ways_asked == {"greedy"}:
                raise InputError("Learning needs sampled actions: play with act(..., greedy=False)")
            if not rows:
                raise InputError("play returned no steps")
            current, following = (
                {key: column[None] for key, column in stack(side).items()}
                for side in zip(*rows, strict=True)
            )
            shape = (1, len(rows))
            yield tensordict(current, shape, next=tensordict(following, shape))

    def _played(self) -> list[list[RecordedStep]]:
        """The game loop has the envs' global generators, and the policy in it the learner's."""
        policy, stream = self.policy, self.env_globals.torch_stream
        vars(policy)["choose_one"] = stream.swapped_for(policy.choose_one)
        try:
            with self.env_globals:
                return [list(episode) for episode in self.play(policy) or []]
        finally:
            del vars(policy)["choose_one"]


def _episode_rows(policy: Policy, number: int, steps: list[Any]) -> list[tuple[Arrays, Arrays]]:
    """Each step's arrays, and those that belong under `next`."""
    seen, actions, outcomes = [], [], []
    for time, step in enumerate(steps):
        try:
            arrays, action = _observation_and_action(policy, step)
            seen.append(arrays)
            actions.append({"action": action})
            outcomes.append(_outcome(step, last=time == len(steps) - 1))
            if outcomes[-1]["done"]:
                cut_short = outcomes[-1]["truncated"]
                seen.append(
                    policy.observations.encode(step["next_observation"]) if cut_short else arrays
                )
            refuse_non_finite(arrays)
            refuse_non_finite(seen[-1] | outcomes[-1])
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"Episode {number}, step {time}: {cause}") from None
    return [(seen[t] | actions[t], seen[t + 1] | outcomes[t]) for t in range(len(steps))]


def _observation_and_action(policy: Policy, step: RecordedStep) -> tuple[Arrays, np.ndarray]:
    if not isinstance(step, Mapping):
        raise InputError("play must return a list of episodes, each a list of dicts")
    arrays = policy.observations.encode(step["observation"], step.get(MASK))
    action = policy.actions.encode(step["action"])
    if not policy.observations.allows(arrays, action):
        raise InputError(f"the action {step['action']} is not legal")
    return arrays, action


def _outcome(step: RecordedStep, last: bool) -> Arrays:
    done = bool(step["done"])
    if done and not last:
        raise InputError("it is done, but the episode goes on")
    if last and not done and "next_observation" not in step:
        raise InputError("the last step must be done, or have a next_observation")
    ends = {"terminated": done, "truncated": last and not done, "done": last}
    return {key: np.array([x]) for key, x in (ends | {"reward": float(step["reward"])}).items()}
