"""docs/public.md is a promise. A change that takes from it needs an upgrade step."""

import copy
import inspect
import re
import tomllib
from fnmatch import fnmatch
from functools import reduce
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import lit_rl
import lit_rl.tasks
from lit_rl.algorithms.off_policy import Transitions
from lit_rl.algorithms.ppo import Samples
from lit_rl.envs.spaces.layouts import LAYOUTS
from lit_rl.experiments.cli.main import main
from lit_rl.experiments.keys import keys_of
from lit_rl.networks.observation_encoder import BUILT_IN
from lit_rl.networks.readers import Graphs, Sets
from lit_rl.trainer.callbacks.base import LateScore
from lit_rl.trainer.lightning_setup import SUPPORTED
from lit_rl.utils.config_values import import_class
from tests.helpers import ROOT, fit

ALGORITHMS = [lit_rl.PPO, lit_rl.DQN, lit_rl.SAC, lit_rl.TD7]


def quoted(text):
    return re.findall(r"`(.+?)`", text)


def table(heading):
    """The names in each row's second cell, by the text of its first."""
    section = (ROOT / "docs/public.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    _, *rows = re.findall(r"^\| (.+?) \| (.+) \|$", section, re.M)
    return {first: quoted(second) for first, second in rows}


def signature(function, with_keys):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    if with_keys:  # the table of keys lists the keyword arguments
        parameters = [x for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        parameters.append(inspect.Parameter("keys", inspect.Parameter.VAR_KEYWORD))
    return str(inspect.Signature(parameters))


def test_the_exports_and_their_signatures():
    entries = [entry.partition("(") for cell in table("Python") for entry in quoted(cell)]
    assert {name.split(".")[0] for name, _, _ in entries} == set(lit_rl.__all__)
    for name, bracket, arguments in entries:
        found = reduce(getattr, name.split("."), lit_rl)
        if bracket:
            assert signature(found, "**keys" in arguments) == bracket + arguments, name


def test_what_the_users_code_is_handed():
    samples, transitions, sets, graphs, score, *_ = map(tuple, table("Extending").values())
    assert [samples, transitions, sets, graphs] == [
        x._fields for x in (Samples, Transitions, Sets, Graphs)
    ]
    assert (*score, "snapshot") == LateScore._fields


def test_losses_written_from_the_page_alone():
    class OwnPPO(lit_rl.PPO):
        def loss(self, minibatch):
            distribution, value = self.policy.network(minibatch.observation)
            gain = distribution.log_prob(minibatch.action) * minibatch.advantage
            loss = self.objective.value_coef * (value - minibatch.value_target).square() - gain
            return {"loss": loss.mean(), "entropy": distribution.entropy()}

    class OwnDQN(lit_rl.DQN):
        def loss(self, minibatch):
            best = self.target_network(minibatch.next_observation)
            assert best.of(best.mode()).equal(best.values.amax(1))
            value = self.policy.network(minibatch.observation).of(minibatch.action)
            return {"loss": (value - self.target_value(minibatch)).square().mean()}

    assert fit(algorithm=OwnPPO)[0].metrics()[0]["entropy"] == pytest.approx(0.693, abs=0.01)
    assert fit(algorithm=OwnDQN)[1].updates == 48
    with pytest.raises(lit_rl.InputError, match="each sample a `priority`"):
        fit(algorithm=OwnDQN, model={"replay": {"prioritized": True}})


def test_the_commands_and_their_flags(capsys):
    def help_for(*command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return capsys.readouterr().out

    listed = {cell.strip("`"): flags for cell, flags in table("Commands").items()}
    assert re.findall(r"^    (\w+)  ", help_for(), re.M) == list(listed)
    for command, flags in listed.items():
        options = help_for(command).split("options:")[1].split("\n\n")[0]
        keys = ["--env"] * (command in ("fit", "check"))  # their epilog has it
        assert re.findall(r"^  (--\w+)", options, re.M) + keys == flags


def test_the_config_keys():
    listed = table("Config keys")
    assert listed["The top level"] == list(keys_of(lit_rl.Trainer))
    assert listed["data"] == list(keys_of(lit_rl.EnvDataModule))
    assert listed["trainer"] == list(SUPPORTED)
    for kind in [*ALGORITHMS, lit_rl.BC, lit_rl.Distill, lit_rl.OffPolicy]:
        rows = [keys for title, keys in listed.items() if kind.__name__ in title]
        assert set(listed["model"]).union(*rows) == keys_of(kind).keys()


def test_the_names():
    def with_arguments(name, kind):
        names = [
            x for x in inspect.signature(kind).parameters if x not in ("space", "channels_known")
        ]
        return f"{name}({', '.join(names)})"

    configs, encoders, layouts, envs, wrappers, networks, report, extras = table("Names").values()
    ours = [x for x in gym.registry.values() if "lit_rl.tasks" in str(x.entry_point)]
    assert configs == sorted(path.stem for path in ROOT.glob("configs/*.yaml"))
    assert encoders == [with_arguments(name, kind) for name, (kind, _) in BUILT_IN.items()]
    assert set(layouts) == set(LAYOUTS)
    assert envs == [with_arguments(x.id, import_class(x.entry_point, gym.Env)) for x in ours]
    assert report == list(lit_rl.report(fit()[0]))
    for entry in wrappers + networks:  # the first argument is the env, or the spec
        path, base = entry.partition("(")[0], gym.Wrapper if entry in wrappers else lit_rl.Network
        arguments = list(inspect.signature(import_class(path, base)).parameters)[1:]
        assert entry == f"{path}({', '.join(arguments)})"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(extras) == project["optional-dependencies"].keys() - {"bench", "dev", "suite"}


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_the_metrics_the_files_and_the_attributes(kind):
    env = "Pendulum-v1" if kind in (lit_rl.SAC, lit_rl.TD7) else "CartPole-v1"
    run, model = fit(env, 256, algorithm=kind, eval_every=1000, eval_episodes=1, keep_every=128)
    metrics, (always, usually, sometimes) = table("Metrics"), table("The run folder").values()
    always += usually
    columns = metrics["Every run"] + metrics["Evaluation"] + metrics[kind.__name__]
    columns += ["observations_clipped"] + ["action_saturation"] * (env == "Pendulum-v1")
    columns += {lit_rl.SAC: ["action_std"], lit_rl.TD7: ["beta"]}.get(kind, [])
    assert set(run.dataframe()) == set(columns)

    files = [str(x.relative_to(run.dir)) for x in run.dir.rglob("[!.]*") if x.is_file()]
    assert all(any(fnmatch(name, pattern) for name in files) for pattern in always)
    assert all(any(fnmatch(name, pattern) for pattern in always + sometimes) for name in files)

    assert all(getattr(run, name).exists() for name in table("Python")["`Run(dir)`"])
    assert (model.env_steps, model.updates) == (256, run.metrics()[-1]["updates"])
    assert model.policy.act(model.policy.observation_space.sample()) in model.policy.action_space


class WithLayer(lit_rl.PPO):
    def __init__(self, **keys):
        super().__init__(**keys)
        self.layer = torch.nn.Linear(1, 1)

    def loss(self, minibatch):
        return super().loss(minibatch) | {"bias": self.layer.bias}


@pytest.mark.parametrize("base", [lit_rl.PPO, lit_rl.DQN])
def test_a_subclass_may_keep_its_own_things_under_everyday_names(base):
    class Own(base):
        def __init__(self, **keys):
            super().__init__(**keys)
            self.start = self.stop = self.build = self.steps_per_env = self.batch_length = 0.5
            if not self.is_off_policy:
                self.replay_buffer = [1]

    model = fit(algorithm=Own)[1]
    assert model.updates > 0
    assert copy.deepcopy(model).replay_buffer == (None if model.is_off_policy else [1])


def test_the_seed_covers_a_subclasss_own_layers():
    model = {"class_path": "tests.test_public.WithLayer", "init_args": {"rollout_steps": 1}}
    runs = [
        lit_rl.train("ppo_default", total_steps=1, eval_every=0, seed_everything=seed, model=model)
        for seed in (1, 2, 1)
    ]
    first, other, again = (run.metrics()[0]["bias"] for run in runs)
    assert first == again != other


def config_naming(class_path):
    Path("a.yaml").write_text(f"model: {{class_path: {class_path}}}")
    return "a.yaml"


def fit_with_loss(change):
    class Changed(lit_rl.PPO):
        def loss(self, minibatch):
            return change(super().loss(minibatch))

    fit(algorithm=Changed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_with_loss(lambda terms: terms["loss"]), "must return a dict"),
        (lambda: fit_with_loss(lambda x: x | {"lr": x["loss"]}), "lr is already a column"),
        (lambda: lit_rl.train({"total_steps": 1}), "path or name"),
        (lambda: lit_rl.train("ppo_default", model=lit_rl.PPO()), "use Trainer"),
        (lambda: lit_rl.train("ppo_default", model="__main__.Gone"), "Gone"),
        (lambda: lit_rl.train(config_naming("lit_rl.Gone")), "Can't import lit_rl.Gone"),
        (lambda: lit_rl.train("ppo_default", trainer={"callbacks": [{}, object()]}), "mixes"),
        (lambda: lit_rl.Run("nowhere").config(), "no run"),
        (lambda: lit_rl.DQN(replay=True), "model.replay must be a dict"),
        (lambda: lit_rl.SAC(target={"tua": 1}), "model.target.tua. Did you mean tau"),
    ],
)
def test_a_near_miss_is_named(call, message):
    with pytest.raises(lit_rl.InputError, match=message):
        call()
