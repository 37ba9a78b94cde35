import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import lit_rl
from lit_rl.config_values import as_data
from tests.helpers import ROOT, curve, fit


def documented_defaults(kind):
    """An algorithm's own table is laid over the tables that apply to all."""
    sections = (ROOT / "docs/configuration.md").read_text().split("\n### ")
    text = sections[0] + "".join(x for x in sections if kind.__name__ in x.splitlines()[0])
    return dict(re.findall(r"^\| `([\w.]+)` \| (.+?) \|", text, re.M))


@pytest.mark.parametrize(
    "kind", [lit_rl.Trainer, lit_rl.PPO, lit_rl.DQN, lit_rl.SAC, lit_rl.EnvDataModule]
)
def test_the_reference_has_every_key_with_its_default(kind):
    documented = documented_defaults(kind)
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.default in (parameter.empty, None):
            assert name in documented or parameter.kind is parameter.VAR_KEYWORD
        elif isinstance(default := as_data(parameter.default), dict):
            for key, value in default.items():
                assert yaml.safe_load(documented[f"{name}.{key}"]) == value, key
        else:
            assert yaml.safe_load(documented[name]) == default, name


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
                assert anchor in anchors, (page.name, path, anchor)


def test_the_guides_algorithm_learns_and_resumes_exactly(monkeypatch):
    (code,) = re.findall(r"```python\n(.+?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    Path("a2c.py").write_text(code)
    monkeypatch.syspath_prepend(".")
    a2c = import_module("a2c").A2C
    unbroken, _ = fit(steps=8192, model=a2c())
    fit(steps=4096, model=a2c(), run_dir="run")
    assert curve(fit(steps=8192, model=a2c(), run_dir="run")[0]) == curve(unbroken)
    assert lit_rl.evaluate(unbroken.last_checkpoint)["return_mean"] > 60  # random play scores 22
