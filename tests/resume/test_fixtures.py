"""Run folders of every released format must go on opening whole."""

import json
import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Graph, Sequence

import lit_rl
from lit_rl.networks.observation_encoder import BUILT_IN
from lit_rl.policy.checkpoint import FORMAT_VERSION, unpack
from lit_rl.policy.loading import policy_from
from lit_rl.policy.migration import migrated
from tests.fixtures.write import KINDS, first_outputs, record_dataset
from tests.helpers import ROOT, says_inexact, warnings_in
from tests.jobs import run_job

FOLDERS = sorted(ROOT.glob("tests/fixtures/format-*/*/"))


def test_every_format_has_its_fixtures():
    assert {x.parent.name for x in FOLDERS} >= {f"format-{n}" for n in range(1, FORMAT_VERSION)}
    assert {x.name for x in FOLDERS} >= KINDS.keys()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda x: f"{x.parent.name}/{x.name}")
def test_a_released_run_acts_evaluates_and_resumes(folder, notices):
    run = lit_rl.Run(shutil.copytree(folder, "run"))
    expected = json.loads(folder.with_suffix(".json").read_text())
    found = np.array(first_outputs(run))
    if folder.parts[-2:] == ("format-1", "dqn"):  # the Q-values of a state have another baseline
        for values in (slice(1, 9), slice(19, 25)):
            found[values] += expected[values.start] - found[values.start]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    assert len(lit_rl.evaluate(run, episodes=1)["returns"]) == 1
    assert lit_rl.report(run)["seeds"].tolist() == [1]

    if "bits-v0" in run.config_file.read_text():
        record_dataset()
    before = run.metrics()
    if before[-1]["world_size"] == 1:
        lit_rl.train(run.config_file, run_dir=run.dir, total_steps=384)
    else:
        assert not says_inexact(run_job(run.config_file, "--run_dir=run", "--total_steps=384"))
    *_, last = rows = run.metrics()
    assert rows[: len(before)] == before
    assert last["env_steps"] == 384
    assert last["updates"] > before[-1]["updates"] > 0
    assert last["episodes"] >= before[-1]["episodes"]
    (adam,) = torch.load(run.last_checkpoint)["optimizer_states"]
    updates = last["updates"]
    # TD7's actor takes every second update, and two groups of agents divide them.
    steps = {"td7": {updates, updates // 2}, "ppo-agents": {updates / 4, updates * 3 / 4}}
    assert {x["step"].item() for x in adam["state"].values()} == steps.get(folder.name, {updates})
    assert warnings_in(notices) == warnings_in(notices, "Evaluation", "50")  # its cap


def test_a_first_release_run_that_had_no_reward_yet_does_not_divide_by_0():
    old = unpack(torch.load(ROOT / "tests/fixtures/format-1/ppo/checkpoints/last.ckpt"))
    zero = torch.zeros((), dtype=torch.float64)
    state = {"samples": 256, "mean": zero, "variance": zero}
    old["policy"]["weights"]["reward_scale._extra_state"] = state
    scale = policy_from(migrated(old)["policy"]).reward_scale
    scale.update(torch.zeros(8))
    assert scale.std == 1


def test_a_score_under_a_wrapper_that_evaluation_now_leaves_out_is_no_longer_the_top():
    old = unpack(torch.load(ROOT / "tests/fixtures/format-2/dqn/checkpoints/last.ckpt"))
    old["score"] = {"eval_return_mean": -10.0}
    assert migrated(old)["selection"]["top"] == {"value": -10.0}
    old["config"]["data"]["wrappers"] = [{"class_path": "gymnasium.wrappers.ClipReward"}]
    assert migrated(old)["selection"]["top"] is None


@pytest.mark.parametrize(
    ("name", "space", "shapes"),
    [
        ("mlp", Box(0, 1, (3,)), [(64, 3)]),
        (
            "cnn",
            Box(0, 1, (4, 84, 84)),
            [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (128, 3136)],
        ),
        ("cnn", Box(0, 1, (3, 30, 30)), [(16, 3, 3, 3), (32, 16, 3, 3), (128, 2048)]),
        ("set", Sequence(Box(0, 1, (3,))), [(64, 3), (64, 64)]),
        ("graph", Graph(Box(0, 1, (3,)), None), [(64, 3), *[(64, 64)] * 6]),
    ],
)
def test_default_encoders_keep_their_layers_since_a_checkpoint_only_names_them(name, space, shapes):
    assert [x.shape for x in BUILT_IN[name][0](space).parameters() if x.ndim > 1] == shapes
