"""A run loads compiled code only from folders that no other user can write to."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from torch._inductor import codecache
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from lit_rl.optim.compilation.cache import use_private_cache
from lit_rl.optim.compilation.graph import compile_graph
from tests.helpers import fit

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def usual(monkeypatch):
    """torch's default folder, on a machine whose home and temporary folders are new."""
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    for name in ("_HEADER_DIR", "_HEADER_LOCK_DIR"):
        monkeypatch.setattr(codecache, name, getattr(codecache, name))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # as importing torch does
    monkeypatch.setenv("TRITON_CACHE_DIR", "")
    (folder := Path(default_cache_dir())).mkdir(0o755)
    return folder


def folders_in_use():
    use_private_cache()
    variables = map(os.environ.get, ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"))
    return [*map(Path, [*variables, codecache._HEADER_DIR])]


def test_the_usual_folder_is_closed_to_others(usual):
    assert all(x.is_relative_to(usual) for x in folders_in_use())
    assert usual.stat().st_mode & 0o777 == 0o700


def test_a_private_folder_of_the_users_choice_holds_everything(usual):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = "mine"
    assert all(x.is_relative_to(Path("mine").resolve()) for x in folders_in_use())


@pytest.mark.parametrize("fault", ["others", "group", "owner", "parent", "file"])
def test_a_folder_that_others_control_is_left_alone(usual, fault):
    if fault == "owner":
        if os.geteuid():
            pytest.skip("only root can give a folder away")
        os.chown(usual, 12345, 12345)
    elif fault == "parent":
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(usual / "inner")
    elif fault == "file":
        usual.rmdir()
        usual.touch()
    usual.chmod({"others": 0o757, "group": 0o775, "parent": 0o777}.get(fault, 0o755))
    os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"]
    private = Path("home/.cache/lit_rl").resolve()
    assert all(x.is_relative_to(private) for x in folders_in_use())
    assert private.stat().st_mode & 0o777 == 0o700


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_without_a_private_folder_the_run_is_eager(usual):
    usual.chmod(0o777)
    Path("home").touch()
    _, ppo = fit(steps=128, model={"compile": True})
    assert "TORCHINDUCTOR_CACHE_DIR" in ppo.compiler.fallback_reason
    assert not list(usual.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_build_writes_nothing_to_a_shared_folder(usual):
    usual.chmod(0o777)
    x = torch.arange(3.0)
    assert compile_graph(lambda x: [x * x + 17], [x])(x)[0].tolist() == [17, 18, 21]
    assert list(Path("home").rglob("*.so"))
    assert not list(usual.iterdir())
