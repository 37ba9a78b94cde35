"""Stops `record` at random moments, and checks that no finished episode is lost.

    python -m benchmarks.record_stops [--stops 100] [--seed 0]

Each recorder is forked from this process, and gets SIGINT, SIGTERM or SIGKILL. An episode counts as
finished once the env is reset for the next. After each stop, plain Minari must read every such
episode, as an unbroken recording has it. The same call then goes on, until the dataset is whole.
"""

import argparse
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import gymnasium as gym
import minari
from gymnasium.utils.env_checker import data_equivalence

import lit_rl
from lit_rl.utils.notices import log

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGKILL
FORK = multiprocessing.get_context("fork")


class Counted(gym.Wrapper):
    """Counts this process's resets and ends, in memory that its parent shares."""

    resets, ends = FORK.RawValue("i"), FORK.RawValue("i")

    def reset(self, **arguments: Any) -> Any:
        self.resets.value += 1
        return super().reset(**arguments)

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.ends.value += bool(result[2] or result[3])
        return result


def record(name: str, episodes: int) -> None:
    lit_rl.record("random", name, episodes, env="CartPole-v1", wrappers=[Counted])


def record_quietly(name: str, episodes: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    log.setLevel(logging.ERROR)
    with suppress(KeyboardInterrupt):
        record(name, episodes)


def read(name: str) -> list[Any]:
    if not minari.storage.get_dataset_path(name).exists():
        return []
    dataset = minari.load_dataset(name)
    episodes = [vars(episode) for episode in dataset]
    assert dataset.total_steps == sum(len(x["rewards"]) for x in episodes)
    return episodes


def stop_often(stops: int, seed: int, episodes: int = 40) -> Counter[str]:
    """Count the stops, the whole datasets, and the episodes that were lost or wrong."""
    record("warm-v0", 1)
    started = time.monotonic()
    record("unbroken-v0", episodes)
    seconds, expected = time.monotonic() - started, read("unbroken-v0")
    rng, counts, before = random.Random(seed), Counter[str](), 0
    while counts["stops"] < stops:
        name, number = f"stopped/poles-v{counts['datasets']}", SIGNALS[counts["stops"] % 3]
        Counted.resets.value = Counted.ends.value = 0
        (recorder := FORK.Process(target=record_quietly, args=(name, episodes))).start()
        recorder.join(rng.uniform(0.02, 0.02 + seconds / 2))
        if recorder.is_alive() and recorder.pid:
            os.kill(recorder.pid, number)
            counts["stops"] += 1
        recorder.join()
        assert recorder.exitcode in (0, -number), recorder.exitcode
        found = read(name)
        counts["lost"] += max(0, before + max(0, Counted.resets.value - 1) - len(found))
        counts["wrong"] += sum(not data_equivalence(x, y, True) for x, y in zip(found, expected))  # noqa: B905
        if before + Counted.ends.value > len(found):
            counts[f"{number.name} between an episode's last step and its saving"] += 1
        before = len(found)
        unfinished = minari.storage.get_dataset_path(name) / "data/episodes"
        if found and not unfinished.exists():
            counts["lost"] += episodes - len(found)
            counts["datasets"], before = counts["datasets"] + 1, 0
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        result = stop_often(options.stops, options.seed)
    for key, count in result.items():
        print(f"{key}: {count}")
    sys.exit(bool(result["lost"] or result["wrong"]))
