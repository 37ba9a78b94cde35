"""Fill replay buffers with real Atari play; print their memory, and the time to sample and save."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from lit_rl.data.collector import FastCollector
from lit_rl.data.replay.buffer import ReplayBuffer
from lit_rl.data.replay.records import NO_RECORD
from lit_rl.data.replay.settings import Replay
from lit_rl.envs.backends import Backend
from lit_rl.envs.recipe import EnvRecipe
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.utils.process_state import EnvGlobals

_ENVS, _STEPS = 8, 800


def draw_milliseconds(buffer: ReplayBuffer) -> float:
    """For a minibatch of 64, and the update of its priorities."""
    started = time.perf_counter()
    for _ in range(100):
        buffer.update_priorities(buffer.sample(64)[1], np.random.random(64))
    return 10 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[100_000, 1_000_000])
    sizes = parser.parse_args().sizes
    envs = Backend().open(EnvRecipe("ALE/SpaceInvaders-v5"), _ENVS, cores=2)
    codec = ObservationCodec(envs.observation_space, ActionCodec(envs.action_space))

    def at_random(*_: object) -> tuple[np.ndarray, None]:
        return np.random.randint(6, size=(_ENVS, 1)).astype(np.float32), None

    collector = FastCollector(envs, lambda *_: at_random, (0, 0), _STEPS, EnvGlobals())
    collector.set_seed(0)
    batch, process = next(iter(collector)), psutil.Process()  # stored again and again
    buffers, rows = [], []
    with tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            before, latest = process.memory_info().rss, np.full(_ENVS, NO_RECORD)
            capacity = size + size // 50  # an episode's first frames take places too
            buffer = ReplayBuffer(
                Replay(prioritized=True), capacity, 0.99, codec, envs.stacked_frames
            )
            buffers.append(buffer)
            buffer.save_to(Path(folder, str(size)))
            while buffer.storage.written < capacity:
                buffer.store(batch, latest)
            started = time.perf_counter()
            buffer.state_dict()
            seconds, gigabytes = (
                time.perf_counter() - started,
                (process.memory_info().rss - before) / 1e9,
            )
            rows.append(f"| {buffer.transitions:,} | {gigabytes:.2f} | {seconds:.2f} ")
    print("| Transitions | Resident GB | Save, s | Draw, ms |\n|---|---|---|---|")
    turns = [[draw_milliseconds(buffer) for buffer in buffers] for _ in range(9)]
    for row, times in zip(rows, zip(*turns, strict=True), strict=True):
        print(f"{row}| {median(times):.2f} |")


if __name__ == "__main__":
    main()
