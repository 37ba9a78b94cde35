"""The notebooks, several to a real kernel, since each would spend most of its time importing."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from benchmarks.guides import write_examples
from tests.helpers import ROOT

SMALL = "%reset -f\nSTEPS, SEEDS = 1024, [1]"
# Stop interrupts the kernel alone, which has to pass that on to the ranks.
STOPPED_RANKS = """
import os, signal, time, lightning, lit_rl, pytest
from tests.helpers import SMALL, assert_same_weights, curve
kernel = os.getpid()

class PressStop(lightning.Callback):
    def on_train_batch_start(self, trainer, model, *_):
        if model.env_steps == 256 and trainer.is_global_zero:
            os.kill(kernel, signal.SIGINT)
            while not trainer.signals.received:
                time.sleep(0.01)

def cell(model, callbacks=(), env="CartPole-v1"):
    ranks = {"devices": 2, "strategy": "ddp", "accelerator": "cpu"}
    trainer = lit_rl.Trainer(1024, callbacks=callbacks, **ranks)
    return trainer.fit(model, lit_rl.EnvDataModule(env, 4))

model, unbroken = lit_rl.PPO(**SMALL["PPO"]), lit_rl.PPO(**SMALL["PPO"])
with pytest.raises(KeyboardInterrupt):
    cell(model, [PressStop()])
assert model.env_steps == 512 and model.policy.act([0, 0, 0, 0]) in (0, 1)
assert curve(run := cell(model)) == curve(cell(unbroken))
assert run.metrics()[-1]["world_size"] == 2 and "MASTER_PORT" not in os.environ
assert_same_weights(model.policy.state_dict(), unbroken.policy.state_dict())
with pytest.raises(lit_rl.InputError, match="Nowhere-v0"):
    cell(lit_rl.PPO(), env="Nowhere-v0")
"""


pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = ("quick_start", "your_own_env")


@pytest.fixture(autouse=True)
def _kernel_environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def kinds_shown(names, last_cell=""):
    """Run the notebooks on a small budget. Returns the MIME types of each one's outputs."""
    cells = {}
    for name in names:
        notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
        budget, *others = (x for x in notebook.cells if x.cell_type == "code")
        assert budget.source.startswith("STEPS")
        cells[name] = [new_code_cell(x) for x in (SMALL, *(cell.source for cell in others))]
    joined = new_notebook()
    joined.cells = [*(cell for own in cells.values() for cell in own), new_code_cell(last_cell)]
    NotebookClient(joined, timeout=200).execute()
    return {
        name: [kind for cell in own for x in cell.outputs for kind in x.get("data", {})]
        for name, own in cells.items()
    }


def test_the_first_notebooks_run_and_stopped_ranks_go_on():
    shown = kinds_shown(QUICK, STOPPED_RANKS)
    assert shown["quick_start"].count("image/png") == shown["quick_start"].count("image/gif") == 1
    assert "text/html" in shown["your_own_env"]


@pytest.mark.slow
def test_the_other_notebooks_run():
    shown = kinds_shown(sorted({x.stem for x in ROOT.glob("notebooks/*.ipynb")} - set(QUICK)))
    assert "text/html" in shown["compare_runs"]
    assert "image/png" in shown["change_ppo"]
    assert "text/html" in shown["from_a_log_to_a_decision"]
    assert shown["your_own_algorithm"].count("image/png") == 3
    written = {name: Path(name).read_text() for name in ("residual.py", "td3.py")}
    write_examples(Path())
    assert written == {name: Path(name).read_text().split("\n", 1)[1] for name in written}
