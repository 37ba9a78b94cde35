"""The arguments of `tune` that may change when it is run again."""

from dataclasses import dataclass

MAX_TRIALS = 10_000


@dataclass(frozen=True)
class Options:
    trials: int
    minutes: float | None
    jobs: int  # 0 until it is known how many fit on the cores
    sampler: str
    prune: bool
    finalists: int
    test_seeds: int
