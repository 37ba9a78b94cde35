import pytest
import torch
from lightning import Callback
from torchrl.collectors import BaseCollector, Collector

import lit_rl
from tests.helpers import Batches, curve, fit


@pytest.mark.parametrize("terminal", [None, 3])
def test_both_collectors_lay_a_batch_out_alike(terminal):
    batches = {}
    for kind in ("fast", "torchrl"):
        data = {"collector": kind, "env_kwargs": {"terminal": terminal}}
        fit("Clock-v0", data=data, callbacks=[spy := Batches()])
        batches[kind] = torch.cat(spy.seen, dim=1)
    ours, stock = batches.values()
    assert ours["action"].shape == stock["action"].shape
    following = ("observation", "reward", "terminated", "truncated", "done")
    for key in ["observation", *[("next", name) for name in following]]:
        torch.testing.assert_close(ours[key], stock[key], check_dtype=False)
    length = terminal or 5  # no step joins an episode's end to the next one's start
    assert ours["observation"][0, :, 0].tolist() == [step % length for step in range(64)]
    assert torch.equal(ours["next", "observation"], ours["observation"] + 1)


def test_the_collectors_are_torchrls():
    class Kind(Callback):
        def on_train_start(self, trainer, pl_module):
            collector = trainer.datamodule.collector
            kinds.append(type(getattr(collector, "inner", collector)))

    kinds = []
    for kind in ("fast", "torchrl"):
        fit(steps=1, data={"collector": kind}, callbacks=[Kind()])
    assert issubclass(kinds[0], BaseCollector)
    assert kinds[1] is Collector


@pytest.mark.parametrize("collector", ["fast", "torchrl"])
def test_neighbouring_seeds_share_no_env_stream(collector):
    starts = set()
    for seed in (0, 1):
        spy = Batches()
        fit(steps=1, seed_everything=seed, data={"collector": collector}, callbacks=[spy])
        starts |= {tuple(row) for row in spy.seen[0]["observation"][:, 0].tolist()}
    assert len(starts) == 8


@pytest.mark.parametrize("collector", ["fast", "torchrl"])
def test_each_batch_is_drawn_from_the_policy_that_then_learns_from_it(collector):
    class Checked(lit_rl.PPO):
        def improve(self, rollout):
            with torch.no_grad():
                self.policy.network.action_head.log_std.fill_(
                    -10
                )  # the next batch is all but greedy
                mean = rollout.network.distribution(rollout.observation).mode()
                gaps.append((rollout.action - mean).abs().max().item())
                self.policy.network.action_head.mean.weight.normal_()  # stands for an update
            return {}

    gaps = []
    fit("Pendulum-v1", 512, algorithm=Checked, data={"collector": collector})
    assert gaps[0] > 1  # and the samples are stored unclipped
    assert max(gaps[1:]) < 1e-3


def test_the_stock_collector_repeats_with_the_same_seed():
    first, second = (fit("Pendulum-v1", data={"collector": "torchrl"})[0] for _ in range(2))
    assert curve(first) == curve(second)
