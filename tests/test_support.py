"""Each cell of the support table either works, or is refused before training.

The quick suite runs every refusal and a spread of the rest. `--all` runs them all.
"""

import sys

from tests.combinations import VARIANTS, cells
from tests.jobs import launch

CELLS = cells()
ON_TWO_RANKS = ["DQN-flat", "memory-multi-discrete", "TD7-stock", "SAC+memory-mixed"]


def pytest_generate_tests(metafunc):
    if "variant" not in metafunc.fixturenames:
        return
    cases = [(name, variant) for name in CELLS for variant in VARIANTS]
    if not metafunc.config.getoption("all"):
        # A step of 8 meets each of the 7 columns, and each of the 3 variants, in turn.
        cases = [
            (name, cell.variant)
            for index, (name, cell) in enumerate(CELLS.items())
            if index % 8 == 0 or not cell.is_supported
        ]
    metafunc.parametrize(("name", "variant"), cases)


def test_on_one_rank(name, variant):
    CELLS[name].check({variant})


def test_on_two_ranks(pytestconfig):
    names = list(CELLS) if pytestconfig.getoption("all") else ON_TWO_RANKS
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    with launch([sys.executable, *launcher.split(), "-m", "tests.combinations", *names]) as ranks:
        assert ranks.finish(1800) == 0, ranks.output[-5000:]
    assert ranks.output.count("Checking") == 2 * len(names)
