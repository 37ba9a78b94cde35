import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT


def test_the_folders_keep_the_import_rules_in_pyproject():
    linter = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(linter, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "4 kept, 0 broken" in result.stdout


def test_torchs_private_tree_functions_are_imported_in_one_place():
    users = [x.name for x in ROOT.glob("lit_rl/**/*.py") if "utils._pytree" in x.read_text()]
    assert users == ["trees.py"]
