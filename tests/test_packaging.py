import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import lit_rl
from tests.helpers import ROOT, fit

EXTRAS = "ale_py av onnx onnxscript pandas pygame pyspiel torch_geometric"


def test_the_wheel_trains_and_evaluates_away_from_the_checkout_with_no_extra(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory="dist", versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    sources = [*ROOT.glob("lit_rl/**/*.*"), *ROOT.glob("configs/*")]
    for path in (x.relative_to(ROOT) for x in sources if x.suffix != ".pyc"):
        assert Path("site", path).exists() or Path("site/lit_rl", path).exists()
    script = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS.split()}))
from importlib.metadata import distributions
(wheel,) = distributions(path=["site"])
main = wheel.entry_points["lit-rl"].load()
assert sys.modules["lit_rl"].__file__.startswith({str(tmp_path)!r})
small = "--total_steps 1 --model.rollout_steps 8 --model.compile false --eval_every 0"
main(("fit --config ppo_mujoco --run_dir run " + small).split())
main("evaluate run --episodes 1 --json".split())
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert len(json.loads(output)["returns"]) == 1


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("onnxscript", "export", lambda: lit_rl.export(fit()[0], "a.onnx")),
        ("pandas", "report", lambda: lit_rl.report(fit()[0])),
        ("torch_geometric.nn", "graph", lambda: fit("lit_rl.tasks:CoverWorld-v0")),
        ("ale_py", "atari", lambda: fit("ALE/Unregistered-v5")),
        ("minigrid", "minigrid", lambda: fit("MiniGrid-Unregistered-v0")),
        ("pyspiel", "cards", lambda: fit("lit_rl.tasks:OpenSpiel-v0")),
    ],
)
def test_a_missing_extra_is_named(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "lit_rl.tasks.open_spiel", raising=False)
    with pytest.raises(lit_rl.InputError, match=f"`{extra}`"):
        use()
