"""Any optimiser and scheduler, and their state across a resume."""

import math
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import BaseFinetuning
from torch.optim import lr_scheduler

import lit_rl
from lit_rl.experiments.cli.main import main
from tests.helpers import assert_same_weights, curve, fit, weights
from tests.jobs import SendSignal

EXPONENTIAL = {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}}


class Rates(Callback):
    """The first optimiser's rate at each of its steps."""

    def __init__(self):
        self.used = []

    def on_train_start(self, trainer, module):
        trainer.optimizers[0].register_step_pre_hook(self.note)

    def note(self, optimizer, *_):
        self.used.append(optimizer.param_groups[0]["lr"])


def rates_of(steps=512, callbacks=(), **keys):
    fit(steps=steps, callbacks=[rates := Rates(), *callbacks], **keys)
    return rates.used


def each_batch(*rates):
    return pytest.approx([rate for rate in rates for _ in range(4)])


class StepsItself(lit_rl.PPO):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.08, momentum=0.9)
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def on_train_batch_end(self, *_):
        self.lr_schedulers().step()


class OneCycle(lit_rl.PPO):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class TwoOptimizers(lit_rl.PPO):
    def configure_optimizers(self):
        critic = self.policy.network.critic_weights()
        actor = [weight for weight in self.parameters() if weight not in set(critic)]
        first, second = torch.optim.Adam(actor, 1e-3), torch.optim.RMSprop(critic, 1e-3)
        return [first, second], [lr_scheduler.CosineAnnealingLR(second, self.trainer.max_epochs)]


class Halve(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.policy.network.actor)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1 and len(optimizer.param_groups) == 1:
            self.unfreeze_and_add_param_group(module.policy.network.actor, optimizer)


def test_a_scheduler_that_the_user_steps_is_not_stepped_again():
    assert rates_of(algorithm=StepsItself) == each_batch(0.08, 0.04, 0.02, 0.01)


def test_a_scheduler_is_stepped_at_its_interval_and_multiplies_with_our_schedule():
    def rates(scheduler, **optimizer):
        model = {"lr": 0.08, "optimizer": {"lr_scheduler": scheduler} | optimizer}
        return rates_of(model=model, eval_every=256, eval_episodes=1)

    assert rates(EXPONENTIAL) == each_batch(0.08, 0.08, 0.04, 0.04)
    assert rates(EXPONENTIAL | {"interval": "step", "frequency": 4}) == each_batch(
        0.08, 0.04, 0.02, 0.01
    )
    absolute = {
        "class_path": "torch.optim.lr_scheduler.CosineAnnealingWarmRestarts",
        "init_args": {"T_0": 2},
    }
    assert rates(absolute, final_lr_factor=0) == each_batch(0.08, 0.06, 0.02, 0.01)


def test_one_cycle_spans_the_run():
    rates = rates_of(algorithm=OneCycle)
    assert (len(rates), rates[0], rates[-1]) == (16, pytest.approx(4e-4), pytest.approx(4e-8))


def test_a_plateau_scheduler_watches_its_column():
    plateau = {
        "class_path": "torch.optim.lr_scheduler.ReduceLROnPlateau",
        "monitor": "eval_return_mean",
    }
    plateau["init_args"] = {"mode": "max", "patience": 0}
    model = {"lr": 0.1, "optimizer": {"lr_scheduler": plateau}}
    assert rates_of(env="Clock-v0", model=model, eval_every=128) == each_batch(
        0.1, 0.1, 0.01, 0.001
    )


def test_a_rate_that_a_callback_sets_stays_and_our_schedule_scales_it():
    assert rates_of(model={"lr": 0.08}, callbacks=[Halve()]) == each_batch(0.08, 0.04, 0.02, 0.01)
    model = {"lr": 0.08, "optimizer": {"final_lr_factor": 0}}
    assert rates_of(model=model, callbacks=[Halve()]) == each_batch(0.08, 0.03, 0.01, 0.0025)


def test_the_cosine_decay_and_the_objectives_schedules_by_hand():
    objective = {"clip": 0.3, "final_clip": 0.1, "entropy_coef": 0.1, "final_entropy_coef": 0}
    optimizer = {"decay": "cosine", "final_lr_factor": 0}
    run, ppo = fit(steps=512, model={"lr": 0.01, "objective": objective, "optimizer": optimizer})
    for batch, row in enumerate(run.metrics()):
        left = (1 + math.cos(math.pi * batch / 4)) / 2
        found = row["lr"], row["clip"], row["entropy_coef"]
        assert found == pytest.approx((0.01 * left, 0.1 + 0.2 * left, 0.1 * left))
        terms = row["policy_loss"] + row["value_loss"] / 4 - 0.1 * left * row["entropy"]
        assert row["loss"] == pytest.approx(terms, abs=1e-6)
    assert ppo.objective.clip == 0.3


@pytest.mark.parametrize(("desired", "factor"), [(1e-12, 1 / 1.5), (10.0, 1.5)])
def test_the_rate_adapts_to_the_kl_after_each_epoch(desired, factor):
    rates = rates_of(256, model={"lr": 1e-3, "optimizer": {"desired_kl": desired}})
    assert rates == pytest.approx([1e-3 * factor ** (update // 2) for update in range(8)])


def test_the_floor_of_the_kl_rule_does_not_undo_a_decay():
    optimizer = {"desired_kl": 1e-30, "final_lr_factor": 0}
    rates = rates_of(model={"lr": 1e-5, "optimizer": optimizer})
    assert rates == each_batch(1e-5, 0.75e-5, 0.5e-5, 0.25e-5)


@pytest.mark.parametrize(
    ("keys", "callback"),
    [
        ({"algorithm": StepsItself}, Callback),
        ({"algorithm": OneCycle}, Callback),
        ({"algorithm": TwoOptimizers}, Callback),
        (
            {
                "model": {
                    "optimizer": {"class_path": "torch.optim.RAdam", "lr_scheduler": EXPONENTIAL}
                }
            },
            Callback,
        ),
        ({"model": {"optimizer": {"desired_kl": 1e-4, "final_lr_factor": 0.1}}}, Halve),
        ({}, Unfreeze),
    ],
)
def test_it_resumes_exactly(keys, callback):
    def train(name, *others):
        common = {"steps": 192, "eval_every": 64, "eval_episodes": 1, "eval_max_steps": 5}
        common |= {"data": {"num_envs": 1}, "run_dir": name}
        common["model"] = {"hidden_sizes": [8, 8], "minibatch_size": 16} | keys.get("model", {})
        return fit(callbacks=[callback(), *others], **keys | common)

    for steps in (64, 96):  # at an epoch's end, and within one
        with pytest.raises(KeyboardInterrupt):
            train("broken", SendSignal("SIGINT", steps))
    (run, module), (unbroken, _) = train("broken"), train("unbroken")
    assert curve(run) == curve(unbroken)
    assert_same_weights(weights(run), weights(unbroken))
    assert module.trainer.global_step == 24
    assert len(module.trainer.optimizers[0].state) >= 6


def test_flags_name_an_optimiser_and_new_values_win_on_a_resume(capsys):
    def train(*flags):
        small = ["--model.rollout_steps=16", "--model.epochs=1", "--eval_every=0", "--run_dir=run"]
        scheduler = f"--model.optimizer.lr_scheduler={EXPONENTIAL}"
        main(["fit", "--model=lit_rl.PPO", "--data.env=CartPole-v1", *small, scheduler, *flags])
        (group,) = torch.load("run/checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"]
        return group

    sgd = "--model.optimizer=torch.optim.SGD"
    group = train(
        sgd, "--total_steps=128", "--model.lr=0.1", "--model.optimizer.init_args.momentum=0.5"
    )
    assert (group["lr"], group["momentum"]) == (0.05, 0.5)
    group = train(
        sgd, "--total_steps=256", "--model.lr=0.2", "--model.optimizer.init_args.momentum=0.8"
    )
    assert (group["lr"], group["momentum"]) == (0.05, 0.8)
    with pytest.raises(SystemExit):
        train("--total_steps=384")
    assert "model.optimizer.class_path torch.optim.SGD" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        ({"class_path": "torch.optim.SGD", "init_args": {"lr": 1}}, "model.lr"),
        ({"class_path": "torch.optim.SGD", "eps": 1e-5}, "SGD.*eps"),
        ("torch.optim.LBFGS", "LBFGS"),
        ("torch.nn.Linear", "torch.nn.Linear"),
        ({"lr_scheduler": EXPONENTIAL | {"interval": "batch"}}, "interval"),
        (
            {"lr_scheduler": {"class_path": "torch.optim.lr_scheduler.ReduceLROnPlateau"}},
            "monitor",
        ),
    ],
)
def test_a_bad_optimiser_is_named(optimizer, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit(model={"optimizer": optimizer})


def test_weights_that_no_optimiser_holds_are_named(notices):
    class Partial(lit_rl.PPO):
        def configure_optimizers(self):
            return torch.optim.Adam(self.policy.network.actor.parameters())

    fit(steps=1, algorithm=Partial)
    assert "policy.network.critic.0.weight" in notices.text


def warm_up(start):
    path = "torch.optim.lr_scheduler.LinearLR"
    arguments = {"start_factor": start, "total_iters": 4}
    return {"lr_scheduler": {"class_path": path, "init_args": arguments}}


@pytest.mark.parametrize(("today", "rates"), [({}, (1, 1)), (warm_up(0.2), (0.6, 0.8))])
def test_a_changed_scheduler_does_not_multiply_the_saved_rate(today, rates):
    fit(steps=256, model={"lr": 0.01, "optimizer": warm_up(0.01)}, run_dir="run")
    found = rates_of(model={"lr": 0.01, "optimizer": today}, run_dir="run")
    assert found == each_batch(*(0.01 * rate for rate in rates))


def test_groups_that_were_added_come_back_in_their_order():
    class OneByOne(Callback):
        def setup(self, trainer, module, stage):
            self.weights = list(module.policy.network.actor.requires_grad_(False).parameters())

        def on_train_start(self, trainer, module):
            for weight in self.weights if module.env_steps == 0 else []:
                trainer.optimizers[0].add_param_group({"params": [weight.requires_grad_()]})

    class Trainable(lit_rl.PPO):
        def configure_optimizers(self):
            return torch.optim.Adam(x for x in self.parameters() if x.requires_grad)

    for steps in (128, 256):
        _, ppo = fit(
            steps=steps, algorithm=Trainable, callbacks=[adds := OneByOne()], run_dir="run"
        )
    added = [id(group["params"][0]) for group in ppo.trainer.optimizers[0].param_groups[1:]]
    assert added == list(map(id, adds.weights))


def test_a_new_lr_on_the_model_is_obeyed():
    class Lower(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.lr = 0.04

    model = {"lr": 0.08, "optimizer": {"final_lr_factor": 0}}
    assert rates_of(model=model, callbacks=[Lower()]) == each_batch(0.08, 0.03, 0.02, 0.01)


def test_each_optimisers_hook_comes_before_the_clipping():
    class Norms(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            norms.append(torch.nn.utils.get_total_norm([x.grad for x in module.parameters()]))

    norms, model = [], {"optimizer": {"max_grad_norm": 1e-4}}
    fit(steps=1, algorithm=TwoOptimizers, model=model, callbacks=[Norms()])
    assert norms[0] == norms[1] > 1e-3


class NotTorchs(lit_rl.PPO):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [SimpleNamespace(optimizer=optimizer, state_dict=dict)]


@pytest.mark.parametrize(
    ("algorithm", "optimizer", "expected"),
    [
        (NotTorchs, {}, "lr_scheduler_step"),
        (StepsItself, {"lr_scheduler": EXPONENTIAL}, "model.optimizer.lr_scheduler"),
        (
            lit_rl.PPO,
            {"class_path": "torch.optim.AdamW", "eps": 1e-3, "init_args": {"eps": 1e-5}},
            "model.optimizer.eps",
        ),
    ],
)
def test_what_would_be_ignored_is_refused(algorithm, optimizer, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        fit(algorithm=algorithm, model={"optimizer": optimizer})
