import inspect
import re

import pytest
import yaml

import lit_rl
from lit_rl.utils.config_values import as_data
from tests.helpers import ROOT


def documented_defaults(kind):
    """An algorithm's own table is laid over the tables that apply to all."""
    sections = (ROOT / "docs/configuration.md").read_text().split("\n### ")
    text = sections[0] + "".join(x for x in sections if kind.__name__ in x.splitlines()[0])
    return dict(re.findall(r"^\| `([\w.]+)` \| (.+?) \|", text, re.M))


@pytest.mark.parametrize(
    "kind",
    [
        lit_rl.Trainer,
        lit_rl.PPO,
        lit_rl.DQN,
        lit_rl.SAC,
        lit_rl.TD7,
        lit_rl.BC,
        lit_rl.Distill,
        lit_rl.EnvDataModule,
    ],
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
