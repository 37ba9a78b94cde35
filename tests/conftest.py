import pytest
import torch

from lit_rl.notices import log

pytest.register_assert_rewrite("tests.helpers")
import tests.envs  # noqa: E402, F401  (registers them)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def notices(caplog):
    """What lit_rl has told the user so far, as `notices.text`."""
    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)
