"""The compiled step off the CPU, and the buffers of CUDA graphs."""

from contextlib import nullcontext

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import lit_rl
from lit_rl.optim import compiled_actor as actor
from lit_rl.optim import compiled_step
from lit_rl.optim.compilation import cuda_graphs
from tests.device import target
from tests.device.target import on_the_device
from tests.helpers import assert_same_weights, curve, fit, slow, weights
from tests.jobs import SendSignal

HOVER = "lit_rl.tasks:Hover-v0"
SMALL = {"hidden_sizes": [8], "lr": 3e-3}
KINDS = {
    "PPO": (HOVER, lit_rl.PPO, SMALL | {"rollout_steps": 8, "minibatch_size": 16}),
    "SAC": (HOVER, lit_rl.SAC, SMALL | {"updates_per_step": 0.25}),
    "TD7": (HOVER, lit_rl.TD7, SMALL | {"updates_per_step": 0.25}),
    "DQN": ("CartPole-v1", lit_rl.DQN, SMALL | {"updates_per_step": 0.25}),
}
GRAPHS = {"TD7": 3}  # beside the one for acting, updates with and without the actor


def train(kind, mode, **keys):
    env, algorithm, model = KINDS[kind]
    return fit(env, 128, algorithm=algorithm, model=model | {"compile": mode}, **keys)


def traced(function, inputs, device):
    leaves, layout = tree_flatten(inputs)
    with FakeTensorMode(allow_non_fake_inputs=True):
        moved = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in leaves
        ]
    flat = make_fx(lambda *x: function(*tree_unflatten(x, layout)), tracing_mode="fake")
    return flat(*moved)


@pytest.fixture
def devices(monkeypatch):
    """For each graph, the devices of its tensors if it is traced on `meta`."""
    compile_graph, found = compiled_step.compile_graph, []

    def also_on_meta(function, inputs, varying):
        with monkeypatch.context() as patch:
            patch.setattr("lit_rl.networks.normalizer.upload", lambda x, *_: x)  # they stay put
            patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses meta
            nodes = traced(function, inputs, "meta").graph.nodes
        values = tree_leaves([node.meta.get("val") for node in nodes])
        found.append({x.device.type for x in values if torch.is_tensor(x)})
        return compile_graph(function, inputs, varying)

    for module in (compiled_step, actor):
        monkeypatch.setattr(module, "compile_graph", also_on_meta)
    return found


@pytest.fixture
def replays(monkeypatch, without_inductor):
    """In place of CUDA's graphs: a replay sees only the tensors that were recorded."""
    calls = []

    def record(function):
        outputs = [function(), function()][1]

        def replay():
            calls.append(function)
            for output, new in zip(outputs, function(), strict=True):
                output.copy_(new)

        return replay, outputs

    monkeypatch.setattr(cuda_graphs, "can_record", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "record", record)
    return calls


@pytest.mark.parametrize("kind", ["PPO", "SAC", slow("TD7"), "DQN"])
def test_recording_changes_nothing_and_no_tensor_is_bound_to_the_cpu(kind, replays, request):
    """A CUDA graph would freeze such a tensor. Reading a value on the host would fail the trace."""
    expected, _ = train(kind, True)
    devices = request.getfixturevalue("devices")
    recorded, module = train(kind, "cuda_graphs")
    assert devices == [{"meta"}] * GRAPHS.get(kind, 2)
    assert len(set(replays)) == GRAPHS.get(kind, 2)
    assert len(replays) == 128 // 4 + module.updates
    assert_same_weights(weights(recorded), weights(expected))


def test_a_tensor_that_moves_is_followed(replays):
    class Moves(Callback):
        def on_train_batch_end(self, trainer, ppo, *_):
            trainer.optimizers[0].state.clear()
            for weight in ppo.parameters():
                weight.data = weight.data / 2

    recorded, eager = (train("PPO", x, callbacks=[Moves()])[1] for x in ("cuda_graphs", False))
    assert len(replays) == 128 // 4 + recorded.updates
    assert_same_weights(list(recorded.parameters()), list(eager.parameters()), tolerance=3e-5)


def fp16(device):
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20, growth_interval=3)
    return {"plugins": [MixedPrecision("16-mixed", device, scaler)]}


@pytest.mark.usefixtures("replays")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_in_a_graph_follows_the_eager_path_and_resumes(precision):
    def run(mode, **keys):
        keys |= fp16("cpu") if precision == "fp16" else {"precision": "bf16-mixed"}
        return train("PPO", mode, **keys)

    (graphed, ppo), (eager, _) = run("cuda_graphs"), run(False)
    assert ppo.compiler.fallback_reason is None
    assert_same_weights(weights(graphed), weights(eager), tolerance=5e-3)
    if precision == "fp16":
        scales = [[(x["loss_scale"], x["updates"]) for x in y.metrics()] for y in (graphed, eager)]
        assert scales[0] == scales[1]
        assert graphed.metrics()[-1]["skipped_updates"] > 0
    with pytest.raises(KeyboardInterrupt):
        run("cuda_graphs", run_dir="job", callbacks=[SendSignal("SIGINT", 64)])
    resumed, _ = run("cuda_graphs", run_dir="job")
    assert curve(resumed) == curve(graphed)
    assert_same_weights(weights(resumed), weights(graphed))


@pytest.mark.skipif(not target.IS_REAL, reason="needs a GPU")
@pytest.mark.parametrize(
    ("kind", "precision"),
    [*((kind, "32-true") for kind in KINDS), ("PPO", "bf16-mixed"), ("PPO", "16-mixed")],
)
@on_the_device
def test_real_cuda_graphs_follow_the_eager_path(kind, precision):
    keys = target.trainer_keys() | {"precision": precision}
    (graphed, module), (eager, _) = train(kind, "cuda_graphs", **keys), train(kind, False, **keys)
    assert module.compiler.fallback_reason is None, module.compiler.fallback_reason
    assert_same_weights(weights(graphed), weights(eager), 1e-3 if precision == "32-true" else 2e-2)


class WithEigenvalues(lit_rl.PPO):
    """`eigvalsh` can be traced, but waits for the device, which a capture does not allow."""

    def loss(self, minibatch):
        terms = super().loss(minibatch)
        matrix = terms["loss"].detach() * torch.eye(2, device=self.device)
        return terms | {"eigenvalue": torch.linalg.eigvalsh(matrix)[0]}


@on_the_device
def test_after_a_failed_capture_the_run_goes_on_eagerly():
    def run(mode):
        model = KINDS["PPO"][2] | {"compile": mode}
        return fit(HOVER, 32, algorithm=WithEigenvalues, model=model, **target.trainer_keys())

    (fallen_back, ppo), (eager, _) = run("cuda_graphs"), run(False)
    assert_same_weights(weights(fallen_back), weights(eager), 1e-3)
    if target.IS_REAL:
        assert "CUDA" in ppo.compiler.fallback_reason, ppo.compiler.fallback_reason
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        torch.cuda.empty_cache()
        assert (
            train("PPO", "cuda_graphs", **target.trainer_keys())[1].compiler.fallback_reason is None
        )
