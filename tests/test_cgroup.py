"""Limits from stand-in cgroup files, and from a real `ulimit -v`."""

import math
import subprocess
import sys

import pytest

from lit_rl.utils import cgroup
from tests.helpers import ENVIRONMENT

V2 = {
    "job/memory.max": "2000",
    "job/step/memory.max": "max",
    "job/cpu.max": "max 100000",
    "job/step/cpu.max": "150000 100000",
}
V1 = {
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/job/memory.limit_in_bytes": "2000",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/job/cpu.cfs_quota_us": "150000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/job/step", V2, (2000, 1.5)),
        ("5:memory:/job\n3:cpu,cpuacct:/job\n1:name=systemd:/", V1, (2000, 1.5)),
        ("0::/seen/from/the/host", {"memory.max": "2000"}, (2000, math.inf)),
        ("0::/other", V2, (math.inf, math.inf)),
    ],
)
def test_the_tightest_limit_on_the_process_counts(listing, files, expected, tmp_path):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (cgroup.memory_limit(tmp_path), cgroup.cpu_quota(tmp_path)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_limit_on_address_space_counts_and_is_given_in_a_unit_that_fits():
    program = (
        "import resource; from lit_rl.utils.limits import check_memory; "
        "resource.setrlimit(resource.RLIMIT_AS, (90_000_000, -1)); check_memory('It', 2e9, '')"
    )
    result = subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, capture_output=True)
    assert b"It would take about 2.0 GB, and this machine has 90.0 MB" in result.stderr
