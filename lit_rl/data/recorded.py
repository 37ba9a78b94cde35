"""Training on episodes from the user's own game loop."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from tensordict import TensorDictBase

from lit_rl.data.base import BatchSource
from lit_rl.data.datasets.encoding import EncodedEpisode, Step, encode_steps, mask_of, with_mask
from lit_rl.data.datasets.streams import end_to_end
from lit_rl.data.resumable import Choose
from lit_rl.envs.spaces.observations import MASK
from lit_rl.envs.spaces.parts import Arrays
from lit_rl.policy.policy import Policy
from lit_rl.utils.config_values import as_data
from lit_rl.utils.errors import InputError


class RecordedEpisodes(BatchSource):
    """Batches of finished episodes, which need no log-probabilities and no env.

    Args:
        play: Called for each batch with the current policy. It returns a list of episodes, each a
            list of steps. A step is a dict of `observation`, `action`, `reward` and `done`, and
            may have an `action_mask`. An episode that was cut short ends on a step that is not
            `done` and has a `next_observation`.
        observation_space: With a `legal_actions` key, as an env's would have, for lists of ids.
        action_space: Any that an env may have.
    """

    num_envs = 1  # the episodes lie end to end, in one row

    def __init__(
        self,
        play: Callable[[Policy], Iterable[Iterable[Step]]],
        observation_space: Space,
        action_space: Space,
    ) -> None:
        super().__init__()
        self.play, self.observation_space, self.action_space = play, observation_space, action_space

    def settings(self) -> dict[str, Any]:
        return {"env": as_data(self.play), "recorded": True}

    def connect(
        self, policy: Policy, actor: Callable[..., Choose], steps: int, threads: int
    ) -> None:
        super().connect(policy, actor, steps, threads)
        if policy.memory_width:
            raise InputError("model.network.memory needs an env, and not recorded episodes")

    def restore(self, state: dict[str, Any]) -> str | None:
        return "your game loop's own state is not saved"

    def batches(self) -> Iterator[TensorDictBase]:
        policy = self.policy
        while True:
            policy.act_modes_used.clear()
            episodes = [self._encoded(*item) for item in enumerate(self._played()) if item[1]]
            if policy.act_modes_used == {"greedy"}:
                raise InputError("Learning needs sampled actions: play with act(..., greedy=False)")
            if not episodes:
                raise InputError("play returned no steps")
            if any(MASK in episode.observations for episode in episodes):
                episodes = [with_mask(episode, policy.actions) for episode in episodes]
                policy.sometimes_masked |= not all(x.observations[MASK].all() for x in episodes)
            yield end_to_end(episodes)

    def _played(self) -> list[list[Step]]:
        """Run the game loop on the envs' global RNGs, and the policy in it on the learner's."""
        policy, stream = self.policy, self.env_globals.torch_stream
        choose, codec = stream.swapped_for(policy.choose_one), policy.actions
        self._samples: dict[bytes, deque[np.ndarray]] = defaultdict(deque)

        def choose_and_note(arrays: Arrays, greedy: bool) -> np.ndarray:
            sample = choose(arrays, greedy)
            if codec.continuous:
                self._samples[_key(arrays, codec.encode(codec.decode(sample[None])[0]))].append(
                    sample
                )
            return sample

        vars(policy)["choose_one"] = choose_and_note
        try:
            with self.env_globals:
                return [list(episode) for episode in self.play(policy) or []]
        finally:
            del vars(policy)["choose_one"]

    def _encoded(self, number: int, steps: list[Step]) -> EncodedEpisode:
        codec = self.policy.observations
        try:
            episode = encode_steps(codec, steps)
        except InputError as error:
            raise InputError(f"Episode {number}, {error}") from None
        # The policy gradient needs the action as it was sampled, before clipping.
        for step, action in zip(steps, episode.actions, strict=True) if self._samples else ():
            seen = codec.for_actor.encode(step["observation"], mask_of(step))
            if samples := self._samples.get(_key(seen, action)):
                action[:] = samples.popleft()
        return episode


def _key(observation: Arrays, action: np.ndarray) -> bytes:
    return b"".join(x.tobytes() for x in (*observation.values(), action))
