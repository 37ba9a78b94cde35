"""Holding an exported policy equal to `policy.act`."""

import numpy as np
import onnxruntime
import torch
from gymnasium import spaces

import lit_rl
from lit_rl.envs.spaces.nesting import assemble, name_of, pick, walk
from lit_rl.envs.spaces.observations import stack


def shaken(run):
    """A checkpoint with louder heads: a barely trained policy would hardly look at its input."""
    saved = torch.load(run.last_checkpoint)
    for name, weight in saved["policy"]["weights"].items():
        if "action_head" in name:
            weight.copy_(torch.randn_like(weight) / weight.shape[-1] ** 0.5)
    torch.save(saved, path := run.dir / "shaken.ckpt")
    return path


def extreme(space, observation, rng):
    """Every number at one of its bounds, or a million where it has none."""

    def push(part, value):
        if isinstance(part, spaces.Graph):
            return value._replace(nodes=push(part.node_space, value.nodes))
        if isinstance(part, spaces.Sequence):
            return push(part.feature_space, value)
        if not isinstance(part, spaces.Box):
            return value
        bounds = np.where(rng.random(np.shape(value)) < 0.5, part.low, part.high)
        return bounds.astype(float).clip(-1e6, 1e6).astype(part.dtype)

    return assemble(space, (push(part, pick(observation, path)) for path, part in walk(space)))


def assert_same_actions(checkpoint, batches):
    policy = lit_rl.load(checkpoint)
    session = onnxruntime.InferenceSession(lit_rl.export(checkpoint, "policy.onnx"))
    names = [output.name for output in session.get_outputs()]
    for observations in batches:
        codec = policy.observations.for_actor
        inputs = stack([codec.encode(x) for x in observations])
        for leaf in codec.leaves:  # encoding counts ids from 0, and the file does not
            if leaf.choices is not None:
                inputs[leaf.key] += leaf.space.start
        if "legal_actions" in inputs:
            inputs["legal_actions"] += policy.action_space.start
        for memory in (x for x in session.get_inputs() if x.name == "memory"):
            inputs["memory"] = np.zeros((len(observations), memory.shape[1]), np.float32)
        outputs = dict(zip(names, session.run(None, inputs), strict=True))
        expected = [policy.reset() or policy.act(observation) for observation in observations]
        for path, _ in walk(policy.action_space):
            actions = np.stack([pick(action, path) for action in expected])
            found = outputs[name_of(("action", *path))]
            np.testing.assert_allclose(found, actions, atol=1e-4, rtol=0, strict=True)
