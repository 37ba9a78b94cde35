"""Scoring a policy by playing whole episodes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean, pstdev
from typing import Any, NamedTuple

import numpy as np

from lit_rl.envs.batch import EnvBatch, check_finite
from lit_rl.envs.info import last_values, sums, with_sums
from lit_rl.policy.multi_agent_actor import MultiAgentActor, as_player
from lit_rl.policy.policies import AnyPolicy
from lit_rl.utils.errors import RunError
from lit_rl.utils.notices import log
from lit_rl.utils.seeding import Stream, seed_globals, spawn_seed
from lit_rl.utils.totals import by_key

MAX_EPISODE_STEPS = 30_000
MAX_EPISODES = 1_000_000
_MAX_ENVS = 16
_MOST_ATTEMPTS = 10


class Episode(NamedTuple):
    total_reward: float
    length: int
    info: dict[str, float]  # the numbers in its last `info`, and their sums
    capped: bool = False
    non_finite: frozenset[str] = frozenset()  # the keys of `info` that were so in some step


class _InfoSoFar:
    """A back end gives an episode's numbers only at its end, which a cap keeps it from reaching."""

    def __init__(self) -> None:
        self._last: dict[str, float] = {}
        self._sums: Counter[str] = Counter()
        self.non_finite: frozenset[str] = frozenset()

    def add(self, numbers: dict[str, float]) -> None:
        self._last = {key: x for key, x in numbers.items() if math.isfinite(x)}
        self._sums.update(self._last)
        if len(self._last) < len(numbers):
            self.non_finite |= numbers.keys() - self._last.keys()

    def capped(self, total_reward: float, length: int) -> Episode:
        numbers = with_sums(self._last, self._sums)
        return Episode(total_reward, length, numbers, True, self.non_finite)


def play(
    policy: AnyPolicy | MultiAgentActor,
    envs: EnvBatch,
    seeds: Sequence[int],
    max_steps: int,
    interrupted: Callable[[], bool] = lambda: False,
    *,
    greedy: bool = True,
    keeps_seeds: bool = False,
    global_seeds: Sequence[int] = (),
    tracer: Any = None,
) -> list[Episode]:
    """One episode for each seed, or fewer if interrupted.

    Each round plays one episode per env, because counting the first ones to end would favour
    short episodes. An episode whose env failed and was restarted is played again.

    Args:
        keeps_seeds: Such an episode never gets another seed.
        global_seeds: For the global generators at each episode, since an env may draw from them.
        tracer: A `Tracer`, to note each step.
    """
    choose, waiting = partial(as_player(policy).choose, greedy=greedy), list(enumerate(seeds))
    episodes: dict[int, Episode] = {}
    attempts: Counter[int] = Counter()
    while waiting:
        wanted, waiting = waiting[: envs.num_envs], waiting[envs.num_envs :]
        if global_seeds:
            seed_globals(spawn_seed(global_seeds[wanted[0][0]], Stream.ENV_GLOBALS))
        outcomes = _round(choose, envs, wanted, max_steps, interrupted, tracer)
        if outcomes is None:
            break
        for (position, seed), (episode, failed) in zip(wanted, outcomes, strict=True):
            attempts[position] += 1
            if tracer is not None:
                tracer.end(position)
            if failed and attempts[position] < _MOST_ATTEMPTS:
                # The fault may lie with the seed, as when a solver diverges.
                other = seed if keeps_seeds else spawn_seed(seed, Stream.EVALUATION)
                waiting.append((position, seed if attempts[position] == 1 else other))
                continue
            if failed:
                raise RunError(
                    f"An env failed in {_MOST_ATTEMPTS} tries of an episode, so there is no score"
                )
            episodes[position] = episode
    return [episodes[position] for position in sorted(episodes)]


def step_cap(given: int | None, time_limit: int, longest_episode: int = 0) -> int:
    """By default, only an episode that is longer than any known to end is cut short."""
    return given or max(MAX_EPISODE_STEPS, time_limit, 2 * longest_episode)


def _round(
    choose: Callable[..., tuple[np.ndarray, Any]],
    envs: EnvBatch,
    wanted: Sequence[tuple[int, int]],
    max_steps: int,
    interrupted: Callable[[], bool],
    tracer: Any,
) -> list[tuple[Episode, bool]] | None:
    """For each position and seed, the episode and whether the failure of its env ended it."""
    seeds = [seed for _, seed in wanted]
    # A batch's copies may differ, as in their terrain, so each seed has one from its own share.
    shares = np.array_split(range(envs.num_envs), len(seeds))
    places = {
        int(share[seed % len(share)]): position
        for share, (position, seed) in zip(shares, wanted, strict=True)
    }
    observation = envs.reset([x for x, share in zip(seeds, shares, strict=True) for _ in share])
    totals, state, is_first = np.zeros(envs.num_envs), None, None
    ended: dict[int, tuple[Episode, bool]] = {}
    so_far = {index: _InfoSoFar() for index in places}
    for length in range(1, max_steps + 1):
        if interrupted():
            return None
        check_finite(observation, f"step {length - 1} of an evaluation")
        action, next_state = choose(observation, state, is_first)
        step = envs.step(action)
        check_finite({"reward": step.reward}, f"step {length} of an evaluation")
        going = {index: x for index, x in places.items() if index not in ended}
        for index in going if step.info else ():
            so_far[index].add(step.info[index])
        if tracer is not None:
            tracer.note(going, observation, state, action, step)
        observation, state, is_first = step.observation, next_state, step.done
        totals += step.reward
        for index, end in step.ends.items():
            if index in places:
                failed = step.failed is not None and bool(step.failed[index])
                episode = Episode(
                    float(totals[index]), length, end.info, False, so_far[index].non_finite
                )
                ended.setdefault(index, (episode, failed))
        if len(ended) == len(seeds):
            break
    return [
        ended.get(index) or (so_far[index].capped(float(totals[index]), max_steps), False)
        for index in places
    ]


def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
    if capped := [episode for episode in episodes if episode.capped]:
        log.warning(
            f"Evaluation cut {len(capped)} of {len(episodes)} episodes short "
            f"at its cap of {capped[0].length:,} steps."
        )
    returns = [episode.total_reward for episode in episodes]
    return {
        "return_mean": fmean(returns),
        "return_std": pstdev(returns),
        "returns": returns,
        "lengths": [episode.length for episode in episodes],
        "info": mean_info(last_values(episode.info) for episode in episodes),
        "info_sum": {
            key: math.fsum(totals) / len(episodes)
            for key, totals in by_key(sums(episode.info) for episode in episodes).items()
        },
    }


def mean_info(infos: Iterable[dict[str, float]]) -> dict[str, float]:
    """Each key's mean over the episodes that have it."""
    return {key: fmean(numbers) for key, numbers in by_key(infos).items()}


def envs_to_play(episodes: int, training_envs: int, is_batched: bool) -> int:
    """Use no more envs than training does, since an env may allow only so many copies."""
    most = max(1, min(episodes, training_envs, episodes if is_batched else _MAX_ENVS))
    # Rounds of one size, since each round steps every env whether or not it has an episode.
    return most if is_batched or most == 1 else math.ceil(episodes / math.ceil(episodes / most))
