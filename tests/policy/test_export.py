from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import lit_rl
from lit_rl.policy.exporting.acting import Acting
from lit_rl.policy.exporting.checking import cases_for
from tests.helpers import Batches, fit
from tests.networks_of_users import OnlyActor
from tests.onnx_checks import assert_same_actions, shaken
from tests.space_envs import AnySpaces

ODD = spaces.Dict(
    ids=spaces.MultiDiscrete([3, 700], start=[-1, 4]),
    far=spaces.Box(1e9, 1e9 + 1, (2,), np.float64),
    flags=spaces.MultiBinary(3),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-9, 9, (), np.int16)]),
    picture=spaces.Box(0, 255, (9, 12, 3), np.uint8),
    items=spaces.Sequence(spaces.Discrete(4, start=2)),
    graph=spaces.Graph(spaces.Discrete(3), None),
)
ACTIONS = spaces.Dict(
    move=spaces.Box(np.float32([100, -np.inf]), np.float32([104, 0])),
    gear=spaces.Box(0, 4, (), np.int64),
    side=spaces.Discrete(3, start=-1),
    keys=spaces.MultiDiscrete([[2], [3]]),
    lights=spaces.MultiBinary(2),
)


def test_odd_spaces_match_in_any_batch_size():
    run, _ = fit(lambda: AnySpaces(ODD, ACTIONS), 32, model={"rollout_steps": 8})
    ODD.seed(0)
    observations = [ODD.sample() for _ in range(40)]
    empty = [x for x in observations if not x["items"]] or [observations[0] | {"items": ()}]
    assert_same_actions(shaken(run), [observations, observations[:1], empty])
    assert str(Path(lit_rl.__file__).parent).encode() not in Path("policy.onnx").read_bytes()


def test_a_mask_from_info_is_an_input_and_onnxruntime_alone_runs_it():
    run, _ = fit(
        "tests.space_envs:Legal", algorithm=lit_rl.DQN, data={"env_kwargs": {"way": "info"}}
    )
    session = onnxruntime.InferenceSession(lit_rl.export(run, "out/policy.onnx"))
    (action,) = session.run(None, {"observation": np.zeros(12, int), "action_mask": np.eye(12) > 0})
    assert action.tolist() == list(range(1, 13))


class Branching(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, x):
        return x if x.sum() > 0 else -x


class FixedBatch(Branching):
    def forward(self, x):
        return x.reshape(len(x), 4)


class Summing(Branching):
    def forward(self, x):
        return x.index_add(0, (x[:, 0] > 1e9).long(), x)


@pytest.mark.parametrize(
    ("encoder", "cause"),
    [("Branching", ""), ("FixedBatch", r"len\(x\)"), ("Summing", "scatter_add")],
)
def test_what_onnx_cannot_express_is_named(encoder, cause):
    run, _ = fit(steps=1, model={"network": {"encoders": {"observation": f"{__name__}.{encoder}"}}})
    with pytest.raises(lit_rl.InputError, match=f"{encoder}.*{cause}"):
        lit_rl.export(run, "policy.onnx")
    assert not Path("policy.onnx").exists()


class MixesDtypes(OnlyActor):
    def forward(self, observation):
        output = self.body(observation)
        return torch.stack([output > 0, output]).sum(0)


def test_a_file_that_would_not_load_is_not_written():
    run, _ = fit(steps=1, model={"network": MixesDtypes})
    with pytest.raises(lit_rl.InputError, match="MixesDtypes"):
        lit_rl.export(run, "policy.onnx")
    assert not Path("policy.onnx").exists()


def test_a_checkpoint_keeps_late_observations_that_an_export_is_tried_on(notices):
    run, _ = fit("tests.envs:Throttle-v0", 512, callbacks=[seen := Batches()])
    (kept,) = lit_rl.load(run.last_checkpoint).examples.values()
    late = seen.seen[-1]["observation"].flatten(0, 1)
    assert torch.equal(kept, late[::4])
    lit_rl.export(run.last_checkpoint, "policy.pt2")
    assert "32 observations from training" in notices.text


class OtherwiseInExport(Branching):
    def forward(self, x):
        return x.flip(1) if torch.compiler.is_exporting() else x


@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2", "policy.h"])
def test_a_file_that_acts_otherwise_is_not_written(name):
    network = {"encoders": {"observation": f"{__name__}.OtherwiseInExport"}}
    run, _ = fit("Pendulum-v1", 1, model={"network": network})
    with pytest.raises(lit_rl.InputError, match="not written"):
        lit_rl.export(run, name)
    assert not Path(name).exists()


def test_the_check_is_as_fine_as_the_range_that_the_policy_uses():
    run, _ = fit(lambda: AnySpaces(ODD["flags"], spaces.Box(-1000, 1000, (1,), np.float16)), 1)
    policy = lit_rl.load(run.last_checkpoint)
    policy.action_range.factor.fill_(1 / 1024)
    cases = cases_for(policy, Acting(policy, False))
    assert cases.mismatch(cases.outputs) is None
    assert cases.mismatch({"action": cases.outputs["action"] + 0.01})


def test_float32_is_refused_for_a_feature_that_it_would_lose():
    run, _ = fit(lambda: AnySpaces(ODD["far"], ACTIONS["move"]), 1)
    with pytest.raises(lit_rl.InputError, match="centre any feature"):
        lit_rl.export(run, "policy.h")


def test_an_output_cannot_replace_a_checkpoint():
    run, _ = fit(steps=1)
    with pytest.raises(lit_rl.InputError, match=r"\.onnx"):
        lit_rl.export(run, run.last_checkpoint)
