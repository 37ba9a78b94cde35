import os
import shutil
import subprocess
from pathlib import Path

import pytest
from torch._inductor import cpp_builder
from torch._inductor.codecache import CppCodeCache

from lit_rl.optim.compilation.cache import only_whole_builds

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.getcwd())

    def load():
        CppCodeCache.cache_clear()
        with only_whole_builds():
            return CppCodeCache.load('extern "C" int answer() { return 42; }', needs_vec_isa=False)

    return load


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_library_that_was_cut_short_is_built_again(load, share):
    whole = (path := Path(load()._name)).read_bytes()
    path.unlink()  # this process has the old one mapped
    path.write_bytes(whole[: int(share * len(whole))])
    assert load().answer() == 42
    assert len(path.read_bytes()) == len(whole)
    inode = path.stat().st_ino
    assert Path(load()._name).stat().st_ino == inode


def test_a_linker_that_is_killed_leaves_nothing_under_the_final_name(load, monkeypatch):
    def killed(command, cwd):
        Path(command.split(" -o ")[1].split()[0]).touch()
        raise subprocess.CalledProcessError(-9, command)

    with monkeypatch.context() as patch, pytest.raises(subprocess.CalledProcessError):  # noqa: PT012
        patch.setattr(cpp_builder, "run_compile_cmd", killed)
        load()
    assert [path.name[:8] for path in Path().glob("*/*.so")] == ["partial-"]
    assert load().answer() == 42
