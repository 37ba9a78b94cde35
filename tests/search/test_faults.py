"""Faults of the machine cost a search or a sweep nothing, and secrets reach none of their files."""

import json
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import lit_rl
from lit_rl.experiments.cli.main import main
from lit_rl.experiments.search.space import parse_space
from lit_rl.experiments.search.study import Outcome, Study
from tests.search.test_tune import SPACE, config, summary

pytestmark = pytest.mark.usefixtures("warm_workers")


def tune(env, trials=1, env_kwargs=None, **keys):
    space, keys = {"model.lr": {"choices": [0.01]}}, {"data.env": f"tests.search.envs:{env}"} | keys
    brief = {"space": space, "finalists": 1, "test_seeds": 2, "jobs": 1, "overrides": keys}
    return lit_rl.tune(config(**env_kwargs or {}), "study", trials, **brief)


def states():
    return [x["state"] for x in summary()["trials"]]


@pytest.mark.parametrize("was_appended_to", [False, True])
def test_a_torn_line_of_the_journal_is_dropped(was_appended_to):
    def opened():
        return Study(Path(), None, parse_space(SPACE, {}), "maximize")

    live, journal = opened(), Path("study.log")
    live.tell(live.ask(), Outcome(5.0), is_pruned=False)
    whole = journal.read_bytes()
    opened().tell(live.ask(), Outcome(7.0), is_pruned=False)
    journal.write_bytes(journal.read_bytes()[:-20])
    if was_appended_to:  # as Optuna itself does
        entry = json.loads(whole.splitlines()[0]) | {"worker_id": "another"}
        JournalFileBackend(str(journal)).append_logs([entry] * 2)
    assert [x.values for x in opened().trials()] == [[5.0], None]
    with journal.open("ab") as file:  # another worker dies as it writes
        file.write(b'{"op_code":4,"wor')
    live.tell(1, Outcome(8.0), is_pruned=False)
    storage = JournalStorage(JournalFileBackend(str(journal)))
    assert [x.value for x in optuna.load_study(study_name="tune", storage=storage).trials] == [5, 8]


def test_a_full_disk_leaves_the_trial_open():
    Path("faults").write_text("disk")
    with pytest.raises(lit_rl.RunError, match=r"Trial 0.*File too large"):
        tune("Unlucky")
    assert [x["score"] for x in tune("Unlucky")["trials"]] == [-9]


def test_kills_and_a_lack_of_memory_leave_a_trial_open_while_the_others_go_on():
    Path("faults").write_text("kill\nmemory")
    with pytest.raises(lit_rl.RunError, match=r"Trial 0.*MemoryError"):
        tune("Unlucky", 2)
    assert states() == ["running", "complete"]
    assert [x["score"] for x in tune("Unlucky", 2)["trials"]] == [-9, -9]


@pytest.mark.slow
def test_settings_that_never_fit_in_memory_fail_in_the_end():
    for _ in range(2):
        Path("faults").write_text("memory\nkill")
        with pytest.raises(lit_rl.RunError, match=r"Trial 0.*-9"):
            tune("Unlucky", 2)
    Path("faults").write_text("memory\nmemory")
    assert tune("Unlucky", 2)["best"] in (0, 1)
    assert states() == ["failed", "complete"]


def test_an_earlier_evaluation_is_no_final_score():
    keys = {"data.env": "tests.search.envs:FailsAtTheEnd", "data.eval_env_kwargs.is_scored": True}
    keys["eval_every"] = 8
    Path("broken").touch()
    with pytest.raises(lit_rl.RunError, match="the judge has gone"):
        lit_rl.sweep(config(), "sweep", [1], overrides=keys)
    assert lit_rl.report("sweep")["unfinished"].tolist() == [1]
    Path("scored").unlink()
    with pytest.raises(lit_rl.RunError, match=r"the judge has gone"):
        tune("FailsAtTheEnd", **keys)
    Path("broken").unlink()
    (run,) = lit_rl.sweep(config(), "sweep", [1], overrides=keys)
    assert (run.metrics()[-1]["env_steps"], run.metrics()[-1]["eval_return_mean"]) == (16, -9)
    assert lit_rl.report("sweep")["unfinished"].tolist() == [0]


def files_with_secrets():
    paths = [x for x in Path().rglob("*") if x.is_file() and x != Path("config.yaml")]
    return [x for x in paths if b"SECRET" in x.read_bytes() or "SECRET" in str(x)]


def test_a_search_gives_its_envs_their_secrets_and_stores_none():
    for trials, key in enumerate(["old-SECRET", "renewed-SECRET"], 1):
        url = {"data.env_kwargs.url": f"https://me:{key}@db.invalid"}
        result = tune("Guarded", trials, {"api_key": key}, **url)
    assert [x["score"] for x in result["trials"]] == [-9, -9]
    lit_rl.report("study", "report.html")
    assert not files_with_secrets()
    with pytest.raises(lit_rl.InputError, match=r"data\.env_kwargs\.api_key"):
        lit_rl.train("study/best.yaml")


def test_a_sweep_gives_its_envs_their_secrets_and_stores_none():
    urls = [f"https://me:a-SECRET@{host}.invalid" for host in "ab"]
    command = ["sweep", f"--config={config(api_key='a-SECRET')}", "--run_dir=sweep", "--seeds=1"]
    command += ["--data.env=tests.search.envs:Guarded", "--grid", "data.env_kwargs.url", *urls]
    command += ['--data.eval_env_kwargs={"url":"db://me:a-SECRET@c.invalid"}']
    for steps in (16, 32):
        main([*command, f"--total_steps={steps}"])
    runs = [lit_rl.Run(x) for x in Path("sweep").glob("*/seed-1")]
    assert [run.metrics()[-1]["env_steps"] for run in runs] == [32, 32]
    assert len(lit_rl.report("sweep", "report.html")) == 2
    assert not files_with_secrets()
