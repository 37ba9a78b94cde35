from dataclasses import replace

import pytest
import torch
from lightning import Callback
from torch import nn
from torch.nn.utils import parameters_to_vector

import lit_rl
from lit_rl.optim.compilation import kernels
from lit_rl.optim.compilation.compiler import CHANGED, Compiler
from lit_rl.utils.transfers import CPU
from tests.helpers import Batches, assert_same_weights, curve, fit, slow, weights

EVERY_TERM = {
    "hidden_sizes": [16],
    "lr": 3e-3,
    "critic_lr": 1e-3,
    "objective": {
        "entropy_coef": 0.01,
        "value_clip": 0.2,
        "huber_delta": 0.5,
        "final_clip": 0.01,
        "final_entropy_coef": 0.1,
    },
    "optimizer": {"final_lr_factor": 0.1, "eps": 1e-5},
}


class Gradients(Callback):
    def __init__(self):
        self.steps = 0

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.steps += 1


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that have been built so far, the one for acting among them."""
    built, build = [], Compiler._build
    monkeypatch.setattr(Compiler, "_build", lambda *x: built.append(x) or build(*x))
    return built


@pytest.mark.parametrize(
    ("env", "hooked"), [("Aim-v0", False), slow("CartPole-v1", False), ("CartPole-v1", True)]
)
def test_the_compiled_update_equals_the_eager_one(env, hooked, request, monkeypatch):
    hook = Gradients()
    callbacks = [hook] if hooked else []
    eager, _ = fit(env, 640, model=EVERY_TERM)
    if hooked:
        request.getfixturevalue("inductor_only_with_all")
    else:
        monkeypatch.delattr(torch.optim.Adam, "_init_group")  # the graph takes the step itself
    compiled, ppo = fit(env, 640, model=EVERY_TERM | {"compile": True}, callbacks=callbacks)
    assert (ppo.compiler.fallback_reason, ppo.trainer.global_step) == (None, 20)
    assert_same_weights(weights(compiled), weights(eager), tolerance=2e-5)
    for ours, expected in zip(curve(compiled), curve(eager), strict=True):
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert hook.steps == 20 * hooked


@pytest.mark.skipif(not kernels.suit(CPU), reason="needs x86 Linux")
def test_it_does_on_a_graph_a_set_and_candidates_of_any_length(graphs, pytestconfig, monkeypatch):
    if not pytestconfig.getoption("all"):  # test_scatters.py builds a graph for any length
        monkeypatch.setattr("lit_rl.optim.compilation.graph.Program", lambda graph, *_: graph)
        for name in ("products", "scatters"):
            monkeypatch.setattr(f"lit_rl.optim.compilation.{name}.replacements", lambda _: {})
    small = {"graph edges": {"class_path": "graph", "init_args": {"width": 8, "layers": 1}}}
    model = {"hidden_sizes": [16], "network": {"shared": True, "encoders": small}}
    model |= {"optimizer": {"eps": 1e-4}, "minibatch_size": 8, "rollout_steps": 4}
    env, data, batches = "tests.space_envs:Everything", {"num_envs": 2}, Batches()
    eager, _ = fit(env, 64, model=model, data=data, callbacks=[batches])
    compiled, ppo = fit(env, 64, model=model | {"compile": True}, data=data)
    assert (ppo.compiler.fallback_reason, len(graphs)) == (None, 2)
    assert len({x["observation/set:present"].shape for x in batches.seen}) > 1
    assert_same_weights(weights(compiled), weights(eager), tolerance=5e-5)


@pytest.mark.usefixtures("inductor_only_with_all")
def test_it_does_in_bf16_to_that_precision():
    model = {"hidden_sizes": [16], "optimizer": {"eps": 1e-2}, "lr": 1e-2}
    start, eager, (_, ppo) = (
        fit("Aim-v0", 128, model=model | keys, precision="bf16-mixed")
        for keys in ({"lr": 1e-12}, {}, {"compile": True})
    )
    assert ppo.compiler.fallback_reason is None
    first, expected, found = (
        parameters_to_vector(x.parameters()) for x in (start[1], eager[1], ppo)
    )
    assert (found - expected).norm() < 0.05 * (expected - first).norm()


def test_the_critics_own_optimiser_equals_a_second_adam():
    class TwoAdams(Callback):
        """Steps copies of the weights by the same gradients."""

        def on_train_start(self, trainer, ppo):
            named = dict(ppo.named_parameters())
            self.copies = {name: weight.detach().clone() for name, weight in named.items()}
            critic = [x for name, x in self.copies.items() if "critic" in name or "value" in name]
            actor = [x for name, x in self.copies.items() if "actor" in name or "action" in name]
            self.adams = [torch.optim.Adam(actor, 1e-3), torch.optim.Adam(critic, 2e-2)]

        def on_after_backward(self, trainer, ppo):
            for name, weight in ppo.named_parameters():
                self.copies[name].grad = weight.grad.clone()
            for adam in self.adams:
                torch.nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], 0.1)
                adam.step()

    twin, model = TwoAdams(), {"lr": 1e-3, "critic_lr": 2e-2, "optimizer": {"max_grad_norm": 0.1}}
    model["normalize"] = {"value_targets": False}  # which would rescale the critic's last layer
    _, ppo = fit(model=model, callbacks=[twin])
    assert_same_weights(dict(ppo.named_parameters()), twin.copies, tolerance=1e-5)


def test_without_a_compiler_it_trains_eagerly_and_says_why(monkeypatch, notices):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run, _ = fit(model={"compile": True})
    assert "no-such-compiler" in notices.text
    assert run.metrics()[-1]["updates"] == 8


class Branching(lit_rl.PPO):
    def loss(self, minibatch):
        terms = super().loss(minibatch)
        return terms | {"sign": torch.tensor(1.0 if terms["loss"] > 0 else -1.0)}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("mode", ["auto", True])
def test_a_loss_of_the_users_is_obeyed(mode, notices):
    stop = After(lambda *_: None, lambda ppo, _: setattr(ppo.trainer, "should_stop", True))
    run, _ = fit(steps=10**7, algorithm=Branching, model={"compile": mode}, callbacks=[stop])
    line = Branching.loss.__code__.co_firstlineno + 2
    assert f"line {line} of test_update.py" in notices.text
    assert "sign" in run.metrics()[-1]
    assert_same_weights(weights(run), weights(fit()[0]))


class Annealed(lit_rl.SAC):
    @property
    def temperature(self):
        return torch.tensor(0.5**self.global_step)


@pytest.mark.parametrize("mode", ["auto", True])
@pytest.mark.usefixtures("without_inductor")
def test_other_code_that_the_loss_calls_is_obeyed(mode):
    waits = [lambda *_: None] * 5
    stop = After(*waits, lambda sac, _: setattr(sac.trainer, "should_stop", True))
    _, sac = fit("Aim-v0", 10**6, algorithm=Annealed, model={"compile": mode}, callbacks=[stop])
    assert "the trainer" in sac.compiler.fallback_reason


class After(Callback):
    """Makes one change after each batch."""

    def __init__(self, *changes):
        self.changes = changes

    def on_train_batch_end(self, trainer, ppo, outputs, batch, batch_idx):
        if batch_idx < len(self.changes):
            self.changes[batch_idx](ppo, trainer.optimizers[0])


def assert_both_paths_obey(*changes):
    """Returns the compiled run's module."""
    steps = 128 * (len(changes) + 1)
    _, eager = fit("Aim-v0", steps, model=EVERY_TERM, callbacks=[After(*changes)])
    _, compiled = fit(
        "Aim-v0", steps, model=EVERY_TERM | {"compile": True}, callbacks=[After(*changes)]
    )
    assert_same_weights(list(compiled.parameters()), list(eager.parameters()), tolerance=3e-5)
    return compiled


def first_layer(ppo):
    return ppo.policy.network.actor[0]


def test_numbers_and_replaced_tensors_are_obeyed_without_leaving_the_graph(graphs):
    ppo = assert_both_paths_obey(
        lambda ppo, _: setattr(ppo, "objective", replace(ppo.objective, value_coef=2.0)),
        lambda ppo, _: setattr(ppo, "optimizer", replace(ppo.optimizer, max_grad_norm=1e-4)),
        lambda _, adam: adam.param_groups[1].update(betas=(0.5, 0.9), eps=1e-3),
        lambda _, adam: adam.state.clear(),
        lambda ppo, _: setattr(first_layer(ppo).weight, "data", first_layer(ppo).weight.data / 2),
    )
    assert (ppo.compiler.fallback_reason, len(graphs)) == (None, 2)


@pytest.mark.usefixtures("without_inductor")
def test_a_frozen_layer_and_weight_decay_get_a_graph_of_their_own(graphs):
    def change(ppo, adam):
        first_layer(ppo).requires_grad_(False)
        adam.param_groups[0].update(weight_decay=0.5)
        adam.param_groups[1].update(weight_decay=5.0, decoupled_weight_decay=True)

    def undo(ppo, adam):
        first_layer(ppo).requires_grad_(True)  # whose step count is now behind the others'
        for group in adam.param_groups:
            group.update(weight_decay=0)

    ppo = assert_both_paths_obey(change, undo)
    assert (ppo.compiler.fallback_reason, len(graphs)) == (None, 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda ppo, _: setattr(ppo, "objective", replace(ppo.objective, huber_delta=0.01)),
        lambda ppo, _: ppo.policy.network.critic.__setitem__(1, nn.ReLU()),
        lambda ppo, _: first_layer(ppo).register_forward_hook(lambda _, __, output: -output),
        lambda ppo, _: setattr(ppo.policy.normalizers[0], "clip", 0.1),
    ],
)
@pytest.mark.usefixtures("without_inductor")
def test_a_value_that_the_graph_holds_ends_it(change, notices):
    assert_both_paths_obey(change)
    assert CHANGED in notices.text


@pytest.mark.usefixtures("without_inductor")
def test_a_hook_on_a_gradient_is_obeyed():
    ppo = assert_both_paths_obey(lambda ppo, _: first_layer(ppo).weight.register_hook(torch.neg))
    assert ppo.compiler.fallback_reason is None


@pytest.mark.usefixtures("without_inductor")
def test_a_small_budget_skips_the_compile_and_a_resume_keeps_the_choice(graphs):
    class StopAtOnce(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    def reason(steps, folder):
        model = EVERY_TERM | {"compile": "auto"}
        _, ppo = fit(steps=steps, model=model, run_dir=folder, callbacks=[StopAtOnce()])
        return ppo.compiler.fallback_reason

    assert "budget" in reason(1000, "small")
    assert not graphs
    assert "budget" in reason(10**7, "small")
    fit(steps=1, model=EVERY_TERM, run_dir="told")
    assert "model.compile" in reason(10**7, "told")
    assert reason(10**7, "large") is None
    assert reason(1000, "large") is None
