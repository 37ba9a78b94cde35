"""Mixed precision and divergence."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision

import lit_rl
from tests.helpers import Watched, assert_same_weights, fit, saved_steps, says_eager, weights


def fp16():
    """Lightning's fp16 plugin with a real gradient scaler, which torch also has for the CPU."""
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_bf16_is_used_and_the_first_ratio_stays_one(env):
    class Typed(Watched):
        def on_train_start(self):
            super().on_train_start()
            layer = next(x for x in self.policy.network.modules() if isinstance(x, torch.nn.Linear))
            layer.register_forward_hook(
                lambda _, __, out: dtypes.add((out.requires_grad, out.dtype))
            )

    dtypes = set()
    _, ppo = fit(env, 640, algorithm=Typed, model={"lr": 0.01}, precision="bf16-mixed")
    assert {dtype for learning, dtype in dtypes if learning} == {torch.bfloat16}
    for samples, terms in ppo.seen[:: ppo.epochs]:
        assert samples.old_log_prob.dtype == samples.advantage.dtype == torch.float32
        assert terms["ratio"][0].item() == pytest.approx(1, abs=1e-4)
        assert abs(terms["approx_kl"][0]) < 1e-6 < terms["approx_kl"][1]


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_it_learns_in_half_precision(half):
    precision = fp16() if half == "fp16" else {"precision": "bf16-mixed"}
    run, _ = fit("Aim-v0", 3000, model={"lr": 2e-3, "epochs": 4}, **precision)
    assert lit_rl.evaluate(run.last_checkpoint)["return_mean"] > -0.1


def test_fp16_gradients_are_clipped_after_unscaling():
    class Norms(lit_rl.PPO):
        def on_train_start(self):
            self.optimizers().register_step_pre_hook(lambda *_: norms.append(self.norm()))

        def norm(self):
            return torch.nn.utils.get_total_norm([x.grad for x in self.parameters()]).item()

    norms, model = [], {"lr": 1e-9, "optimizer": {"max_grad_norm": 0.01}}
    half, _ = fit(steps=640, algorithm=Norms, model=model, run_dir="half", **fp16())
    full, _ = fit(steps=640, model=model)
    assert len(norms) >= 10
    assert norms == pytest.approx([0.01] * len(norms), rel=1e-3)
    last = half.metrics()[-1]
    assert last["grad_norm"] == pytest.approx(full.metrics()[-1]["grad_norm"], rel=0.02)
    assert last["loss_scale"] == 65536 / 2 ** last["skipped_updates"]


def test_a_precision_without_float32_weights_is_refused():
    with pytest.raises(lit_rl.InputError, match=r"precision.*bf16-true"):
        fit(precision="bf16-true")


class Poison(Callback):
    """Makes the advantages NaN in the batches that end at these steps."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if pl_module.env_steps + batch.numel() in self.steps:
            batch["next", "reward"][0, -1] = torch.nan


@pytest.mark.quick
@pytest.mark.parametrize("compiled", [False, True])
def test_a_non_finite_update_is_skipped_and_counted(compiled, notices):
    model = {"compile": compiled, "hidden_sizes": [16]}
    run, _ = fit(steps=384, model=model, callbacks=[Poison([256])], keep_every=128)
    counts = [(row["updates"], row["skipped_updates"]) for row in run.metrics()]
    assert counts == [(4, 0), (4, 4), (8, 4)]
    assert says_eager(notices.text) != compiled
    both = sorted(run.dir.glob("checkpoints/step-*"))[:2]
    assert_same_weights(*(torch.load(x)["optimizer_states"][0]["state"] for x in both))
    assert_same_weights(*(lit_rl.load(x).network.state_dict() for x in both))


def test_a_non_finite_loss_with_a_finite_gradient_is_skipped_too():
    class Infinite(lit_rl.PPO):
        def loss(self, minibatch):
            terms = super().loss(minibatch)
            return terms | {"loss": terms["loss"] + torch.inf}

    row = fit(steps=128, algorithm=Infinite)[0].metrics()[0]
    assert (row["updates"], row["skipped_updates"]) == (0, 4)


def test_lasting_divergence_stops_the_run_with_its_cause():
    with pytest.raises(lit_rl.RunError, match=r"1,152.*policy_loss"):
        fit(steps=5000, callbacks=[Poison(range(256, 5000))], run_dir="run", checkpoint_every=1)
    assert saved_steps("run") == 128


def test_a_stop_during_divergence_keeps_the_last_good_checkpoint():
    class Stop(Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            trainer.should_stop = pl_module.env_steps == 512

    run, _ = fit(steps=5000, callbacks=[Poison(range(256, 5000)), Stop()], checkpoint_every=1)
    assert [saved_steps(x) for x in run.dir.glob("checkpoints/step-*")] == [128]


def test_non_finite_weights_are_never_saved():
    class Spoil(Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            if pl_module.env_steps == 256:
                pl_module.policy.network.value_head.bias.data.fill_(torch.inf)

    with pytest.raises(lit_rl.RunError, match=r"value_head\.bias"):
        fit(steps=512, callbacks=[Spoil()], checkpoint_every=128, run_dir="run")
    run = lit_rl.Run("run")
    assert saved_steps(run) == 128
    assert weights(run)["network.value_head.bias"].isfinite().all()
