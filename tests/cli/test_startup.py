"""What a command imports, which is most of the wait for it."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ENVIRONMENT, fit

TRAINING = {"lightning", "torchmetrics", "torchrl", "tensordict", "jsonargparse", "tensorboard"}
COMPILING = {"torch._dynamo", "torch._inductor", "sympy"}
PLOTTING = {"matplotlib", "pandas", "scipy"}


def after(script, expression="list(sys.modules)"):
    """The value of an expression, in a fresh interpreter that has run the script."""
    script = f"import gc, json, sys\n{script}\nprint(json.dumps({expression}))"
    printed = subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT, text=True)
    return json.loads(printed.splitlines()[-1])


def running(command):
    return f"from lit_rl.experiments.cli.main import main; main({command.split()})"


@pytest.fixture
def run():
    return fit(run_dir="run")[0]


def test_help_imports_no_large_package():
    script = "import contextlib\nwith contextlib.suppress(SystemExit): " + running("--help")
    assert not {"torch", "numpy", "gymnasium"} & set(after(script))


def test_evaluate_imports_only_what_acting_needs_and_spares_the_exit_a_scan_of_it(run):
    counts = "[list(sys.modules), len(gc.get_objects()), gc.get_freeze_count()]"
    modules, to_scan, frozen = after(running("evaluate run --episodes 1"), counts)
    assert not (TRAINING | COMPILING | PLOTTING | {"PIL", "mujoco"}) & set(modules)
    assert to_scan < frozen / 10


@pytest.mark.parametrize("network", [{}, {"class_path": "own.Linear"}], ids=["ours", "own"])
def test_a_loaded_policy_acts_without_the_trainers_packages(network, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "import lit_rl, torch\n"
        "class Linear(lit_rl.Network):\n"
        "    def __init__(self, spec):\n"
        "        super().__init__()\n"
        "        self.actor = torch.nn.Sequential(spec.encoder(), torch.nn.Linear(4, 2))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own", raising=False)
    fit(run_dir="run", model={"network": network})
    modules = after("import lit_rl\nlit_rl.load('run').act([0, 0, 0, 0])")
    assert not (TRAINING | COMPILING | PLOTTING) & set(modules)


def test_export_imports_nothing_for_training(run):
    assert not TRAINING & set(after(running("export run --output policy.pt2")))


def test_a_report_needs_no_torch(run):
    assert "torch" not in after(running("report run"))
