"""Acting on a batch, and the files for torch.export and for runtimes without float64."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from torch.utils._pytree import tree_map

import lit_rl
from lit_rl.experiments.cli.main import main
from tests.helpers import fit, slow
from tests.onnx_checks import shaken
from tests.space_envs import AnySpaces

IDS = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])])
SEEN = spaces.Dict(ids=IDS, place=spaces.Box(-5, 5, (3,), np.float64))
DONE = spaces.Dict(ids=IDS, move=spaces.Box(2, 5, (2,), np.float64))


def policy_for(seen, done, **model):
    return shaken(fit(lambda: AnySpaces(seen, done), 64, model={"rollout_steps": 16} | model)[0])


def samples(space, count):
    space.seed(0)
    singles = [space.sample() for _ in range(count)]
    return singles, concatenate(space, singles, create_empty_array(space, count))


def test_a_batch_of_arrays_or_tensors_gets_the_actions_of_its_rows():
    policy, (singles, batch) = lit_rl.load(policy_for(SEEN, DONE)), samples(SEEN, 5)
    actions = policy.act_batch(batch)
    assert actions in batch_space(DONE, 5)
    for row, observation in zip(iterate(batch_space(DONE, 5), actions), singles, strict=True):
        torch.testing.assert_close(row, policy.act(observation), atol=1e-5, rtol=0)
    of_tensors = policy.act_batch(tree_map(torch.from_numpy, batch))
    torch.testing.assert_close(of_tensors, tree_map(torch.from_numpy, actions))


def test_each_row_has_its_own_memory():
    space = spaces.Box(-1, 1, (2,))
    policy = lit_rl.load(policy_for(space, space, network={"memory": "gru"}))
    singles, batch = samples(space, 2)
    first, second = policy.act(singles[1]), policy.act(singles[1])
    policy.act_batch(batch)
    policy.reset([True, False])
    np.testing.assert_allclose(policy.act_batch(batch[[1, 1]]), [first, second], atol=1e-5)
    with pytest.raises(lit_rl.InputError, match=r"batch.* 2"):
        policy.act_batch(batch[:1])


def test_masks_are_obeyed_and_faulty_rows_are_named():
    policy = lit_rl.load(policy_for(spaces.Box(-1, 1, (2,)), spaces.Discrete(3)))
    batch = torch.zeros(3, 2)
    assert policy.act_batch(batch, torch.eye(3), greedy=False).tolist() == [0, 1, 2]
    with pytest.raises(lit_rl.InputError, match=r"\(2,\)"):
        policy.act_batch(batch[0])
    batch[1, 0] = torch.nan
    with pytest.raises(lit_rl.InputError, match=r"1.*observation.*NaN"):
        policy.act_batch(batch)


RUN_ALONE = """
import sys, torch
outputs = torch.export.load("policy.pt2").module()(torch.load("inputs.pt"))
assert "lit_rl" not in sys.modules
torch.save(outputs, "outputs.pt")
"""


def named(batch, root):
    key = "place" if "place" in batch else "move"
    parts = {"ids/0": batch["ids"][0], "ids/1": batch["ids"][1], key: batch[key]}
    return {f"{root}/{name}": x for name, x in parts.items()}


@pytest.mark.parametrize("is_alone", [False, slow(True)])
def test_the_torch_file_needs_only_torch_and_takes_any_batch(is_alone):
    checkpoint, (_, batch) = policy_for(SEEN, DONE), samples(SEEN, 1)
    lit_rl.export(checkpoint, "policy.pt2")
    inputs = tree_map(torch.from_numpy, named(batch, "observation"))
    if is_alone:
        torch.save(inputs, "inputs.pt")
        subprocess.run([sys.executable, "-c", RUN_ALONE], check=True)
        outputs = torch.load("outputs.pt")
    else:
        outputs = torch.export.load("policy.pt2").module()(inputs)
    expected = named(lit_rl.load(checkpoint).act_batch(batch), "action")
    torch.testing.assert_close(outputs, tree_map(torch.from_numpy, expected))


def test_both_kinds_of_file_list_the_same_inputs_and_outputs(capsys):
    points = spaces.Sequence(spaces.Box(0, 1, (3,)), stack=True)
    checkpoint = policy_for(spaces.Dict(points=points), spaces.Box(-1, 1, (2,), np.float64))
    for output in ("policy.onnx", "policy.pt2"):
        main(["export", str(checkpoint), f"--output={output}"])
        assert capsys.readouterr().out.replace("rows_0", "rows").splitlines()[-3:] == [
            "  in  observation/points: float32 [batch, rows, 3]",
            "  in  observation/points:present: bool [batch, rows]",
            "  out action: float64 [batch, 2]",
        ]


def test_a_float32_file_has_no_float64():
    checkpoint, (_, batch) = policy_for(SEEN, DONE), samples(SEEN, 5)
    path = lit_rl.export(checkpoint, float32=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    kinds = {x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    assert onnx.TensorProto.DOUBLE not in kinds | {x.data_type for x in graph.initializer}
    inputs = named(batch | {"place": batch["place"].astype(np.float32)}, "observation")
    found = onnxruntime.InferenceSession(path).run(None, inputs)
    expected = named(lit_rl.load(checkpoint).act_batch(batch), "action")
    for ours, theirs in zip(expected.values(), found, strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-4)
