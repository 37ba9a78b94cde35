"""`metrics.csv` when other programs save or hold it, and when it is long."""

import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
from lightning import Callback

import lit_rl
from lit_rl.policy.metrics_file import MetricsFile, latest_env_steps, read_metrics
from lit_rl.utils import files
from tests.helpers import curve, fit, saved_steps, warnings_in

PATH = Path("metrics.csv")


def rows():
    return [tuple(row.values()) for row in read_metrics(PATH)[1]]


@pytest.mark.parametrize(
    "text",
    [
        "env_steps,x\n128.0,1\n256.0,2\n",
        "env_steps,x\r128,1\r256,2\r",
        "env_steps,x\n256,2\n,\n128,1",
        "env_steps,x\n128,1\n256,2\n3",
        "env_steps,x,y\n128,1,\n256,2",
        '\ufeff"env_steps","x",y\r\n"128",1\r\n256,2\r\n',
    ],
)
def test_no_row_is_lost_from_a_file_that_was_saved_again(text):
    PATH.write_bytes(text.encode())
    assert rows() == [(128, 1), (256, 2)]
    MetricsFile(PATH, 256).append({"env_steps": 384, "x": 5})
    assert rows() == [(128, 1), (256, 2), (384, 5)]
    MetricsFile(PATH, 128)
    assert rows() == [(128, 1)]


def test_files_that_cannot_be_read_are_named_and_each_set_aside(notices):
    texts = "env_steps;x\n128;1\n", "env_steps,note\n128,good\n", "env_steps,x\n64,-1\n128,-\n"
    for number, content in enumerate([*map(str.encode, texts), "env_steps".encode("utf-16")], 1):
        PATH.write_bytes(content)
        with pytest.raises(lit_rl.InputError, match=r"metrics\.csv"):
            rows()
        MetricsFile(PATH, 128).append({"env_steps": 256})
        assert rows() == [(256,)]
        assert Path(f"metrics-unreadable-{number}.csv").read_bytes() == content
        assert f"metrics-unreadable-{number}.csv" in notices.text


@pytest.mark.parametrize("text", ["env_steps,x\n128.0,1.0\n", "env_steps,x\r\n128,1"])
def test_a_file_may_be_saved_again_while_the_run_goes_on(text):
    (file := MetricsFile(PATH, 0)).append({"env_steps": 128, "x": 1})
    PATH.write_bytes(text.encode())
    file.append({"env_steps": 256, "y": 2})
    assert rows() == [(128, 1), (256, 2)]


def test_a_report_names_the_file():
    run, _ = fit()
    run.metrics_file.write_text(run.metrics_file.read_text().replace(",", ";"))
    with pytest.raises(lit_rl.InputError, match=str(run.metrics_file)):
        lit_rl.report(run)


def test_a_long_file_is_neither_held_in_memory_nor_rewritten_for_a_late_score():
    PATH.write_text("env_steps,x,score\n" + "".join(f"{x},0.25,\n" for x in range(30_000)))
    tracemalloc.start()
    file = MetricsFile(PATH, 29_990)
    file.append({"env_steps": 30_000, "new\nline": 1})
    assert tracemalloc.get_traced_memory()[1] < PATH.stat().st_size
    tracemalloc.stop()
    inode = PATH.stat().st_ino
    file.amend(29_989, {"score": 7})
    file.amend(29_995, {"score": 8})  # a row that a resume dropped
    assert PATH.stat().st_ino == inode
    assert rows()[-4:] == [(29_988, 0.25), (29_989, 0.25, 7), (29_990, 0.25), (30_000, 1)]
    assert latest_env_steps(PATH) == 30_000


@contextmanager
def held_as_on_windows(monkeypatch, name):
    """While a program has a file open there, others can neither replace it nor write to it."""
    replace, open_path = Path.replace, Path.open

    def refusing(method, is_refused):
        def call(*arguments, **keywords):
            if is_refused(*arguments):
                raise PermissionError(13, "Access is denied")
            return method(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(files, "SECONDS_TO_WAIT", 0.1)
        patch.setattr(Path, "replace", refusing(replace, lambda _, target: target.name == name))
        writes = lambda path, mode="r", *_: path.name == name and mode in ("ab", "r+b")  # noqa: E731
        patch.setattr(Path, "open", refusing(open_path, writes))
        yield


@pytest.mark.parametrize("name", ["metrics.csv", "last.ckpt", "best.ckpt"])
def test_the_run_goes_on_while_another_program_holds_a_file(name, monkeypatch, notices):
    holding = held_as_on_windows(monkeypatch, name)

    class Reader(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 0:
                holding.__enter__()
            elif index == 3:
                holding.__exit__(None, None, None)

    run, _ = fit(steps=512, callbacks=[Reader()], checkpoint_every=1)
    assert warnings_in(notices, name)
    assert curve(run) == curve(fit(steps=512)[0])
    assert saved_steps(run) == 512
    assert run.best_checkpoint.exists()


def test_rows_that_wait_to_the_end_are_written_beside_the_file(monkeypatch, notices):
    (file := MetricsFile(PATH, 0)).append({"env_steps": 128})
    with held_as_on_windows(monkeypatch, PATH.name):
        file.append({"env_steps": 256})
        file.close()
    assert read_metrics(Path("metrics-whole-1.csv"))[1] == [{"env_steps": 128}, {"env_steps": 256}]
    assert "metrics-whole-1.csv" in notices.text
