"""The notebooks, in one real kernel, since each would spend most of its time importing."""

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
with pytest.raises(lit_rl.InputError, match="Unknown env"):
    cell(lit_rl.PPO(), env="Nowhere-v0")
"""


@pytest.mark.filterwarnings("ignore")
def test_the_notebooks_run_and_stopped_ranks_go_on(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    cells = {}
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        budget, *others = (x for x in nbformat.read(path, 4).cells if x.cell_type == "code")
        assert budget.source.startswith("STEPS")
        cells[path.stem] = [new_code_cell(x) for x in (SMALL, *(cell.source for cell in others))]
    joined = new_notebook()
    joined.cells = [*(cell for own in cells.values() for cell in own), new_code_cell(STOPPED_RANKS)]
    NotebookClient(joined, timeout=200).execute()

    def shown(name):
        return [kind for cell in cells[name] for x in cell.outputs for kind in x.get("data", {})]

    assert shown("quick_start").count("image/png") == shown("quick_start").count("image/gif") == 1
    assert all("text/html" in shown(name) for name in ("your_own_env", "compare_runs"))
    assert "image/png" in shown("change_ppo")
    assert shown("your_own_algorithm").count("image/png") == 3
    written = {name: Path(name).read_text() for name in ("residual.py", "td3.py")}
    write_examples(Path())
    assert written == {name: Path(name).read_text().split("\n", 1)[1] for name in written}
