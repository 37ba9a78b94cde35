import itertools
import os
import shutil
import statistics
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml

import lit_rl
from lit_rl.experiments.cli.main import main
from lit_rl.experiments.groups import groups_by_env
from lit_rl.experiments.plots import curves_over_seeds
from lit_rl.experiments.statistics import bootstrap_interval, interquartile_mean
from tests.helpers import fit

MARKUP = "<img src=x onerror=alert(1)>$\\frac{$ {{7*7}} é"


def middle_mean(scores):
    ordered, quarter = sorted(scores), len(scores) // 4
    return statistics.fmean(ordered[quarter : len(ordered) - quarter])


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6])
def test_iqm_and_its_interval_agree_with_counting_every_resample(count):
    scores = np.random.default_rng(count).normal(size=count).tolist()
    assert interquartile_mean(scores) == pytest.approx(middle_mean(scores))
    exact = sorted(map(middle_mean, itertools.product(scores, repeat=count)))
    for found, share in zip(bootstrap_interval(scores), (0.025, 0.975), strict=True):
        low, high = (exact[int((share + slack) * len(exact))] for slack in (-0.004, 0.004))
        assert low - 1e-9 <= found <= high + 1e-9


def test_iqm_by_hand():
    assert interquartile_mean([1000, 1, 2, 3, 4, 5, 6, -1000]) == 3.5


def written_run(folder, seed, returns, env="A", total_steps=20, **model):
    Path(folder).mkdir(parents=True)
    config = {"seed_everything": seed, "total_steps": total_steps, "run_dir": folder}
    Path(folder, "config.yaml").write_text(
        yaml.safe_dump(config | {"model": model, "data": {"env": env}})
    )
    rows = [f"{10 * i},{i},{x}\n" for i, x in enumerate(returns, 1)]
    Path(folder, "metrics.csv").write_text(
        "env_steps,elapsed_s,return_mean\n" + "".join(rows) + "9"
    )


def test_runs_are_grouped_by_env_and_setting_and_live_ones_count():
    for seed in range(5):
        written_run(f"sweep/a/{seed}", seed, [0, seed**2], lr=1)
    written_run("sweep/b/0", 0, [2, 4], lr=2)
    written_run("sweep/b/again", 0, [2, 4], lr=2)
    written_run("sweep/b/1", 1, [8], lr=2)
    written_run("sweep/b/2", 2, [], lr=2)
    written_run("other", 0, [""], env="B")
    table = lit_rl.report(["sweep", "sweep/a", "other"], "report.html")
    columns = ["env", "setting", "seeds", "unfinished", "enough_seeds"]
    assert table[columns].to_numpy().tolist() == [
        ["A", "model.lr=1", 5, 0, True],
        ["A", "model.lr=2", 2, 2, False],
        ["B", "other", 0, 1, False],
    ]
    assert table["iqm"][:2].tolist() == pytest.approx([14 / 3, 6])
    places, values = curves_over_seeds(groups_by_env(["sweep"])["A"][1], "return_mean", "env_steps")
    np.testing.assert_equal((places, values), ([10, 20], [[2, 4], [8, np.nan], [2, 4]]))
    lit_rl.report("sweep/a", "enough.html")
    assert "Too few seeds" not in Path("enough.html").read_text()


def test_runs_that_only_look_alike_stay_apart():
    for name in ("CartPole-v1", "Pendulum-v1"):
        fit(lambda name=name: gym.make(name), 1, run_dir=f"functions/{name}")
    assert len(set(lit_rl.report("functions")["env"])) == 2
    fit(steps=128, model={"lr": 0.1}, run_dir="rates/changed")
    for name in ("changed", "steady"):
        fit(run_dir=f"rates/{name}")
    assert lit_rl.report("rates")["setting"][0] == "until step 128=model.lr=0.1"


def test_scores_at_two_levels_of_a_curriculum_are_not_averaged():
    arguments = {"name": "wind", "levels": [0, 5], "threshold": 1}
    trainer = {"callbacks": [{"class_path": "lit_rl.Curriculum", "init_args": arguments}]}
    for seed, (wind, score) in enumerate([(0, 90), (5, 40), (5, 50)]):
        written_run(f"runs/{seed}", seed, [])
        run = lit_rl.Run(f"runs/{seed}")
        run.config_file.write_text(yaml.safe_dump(run.config() | {"trainer": trainer}))
        run.metrics_file.write_text(f"env_steps,return_mean,curriculum/wind\n20,{score},{wind}\n")
    table = lit_rl.report("runs")[["env", "iqm"]].to_numpy().tolist()
    assert table == [["A, curriculum/wind=0", 90], ["A, curriculum/wind=5", 45]]


def test_a_folder_without_runs_is_named():
    with pytest.raises(lit_rl.InputError, match="nowhere"):
        lit_rl.report("nowhere")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_a_browser_finds_the_plots_the_users_text_and_no_error(tmp_path):
    def noted(note):
        return gym.make("CartPole-v1")

    for name, seed in itertools.product([MARKUP, "plain"], [1, 2]):
        data, folder = {"env_kwargs": {"note": name}}, f"runs/{name}-{seed}"
        run, _ = fit(noted, seed_everything=seed, run_dir=folder, data=data, eval_every=128)
    assert run.dataframe().to_dict("records") == run.metrics()
    main(["report", "runs", "--output=report.html"])
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync enable-logging=stderr dump-dom"
    flags += f" user-data-dir={tmp_path / 'profile'}" + " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        (tmp_path / "report.html").as_uri(),
    ]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "CONSOLE" not in browser.stderr
    page = Page(browser.stdout)
    assert page.tags.count("svg") == page.tags.count("figure") >= 12
    assert not {"img", "script", "link"} & set(page.tags)
    for expected in (f"note={MARKUP}", f"{MARKUP}-1", "Too few seeds", "minutes", "approx_kl"):
        assert expected in page.text
