"""Ranks with their own envs must end with one policy."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from tensordict import TensorDict

import lit_rl
from lit_rl.trainer.devices import within_gpus
from lit_rl.utils.processes.cores import own_cores
from tests.helpers import (
    assert_same_weights,
    curve,
    fit,
    says_eager,
    says_inexact,
    warnings_in,
    weights,
)
from tests.jobs import (
    DumpRank,
    WithoutInductor,
    dumps,
    free_port,
    job,
    run_job,
    torchrun,
    with_callback,
    write_config,
)

TWO = {"devices": 2}


class Replay(Callback):
    """Puts the ranks' batches, joined, in place of the collected ones."""

    def __init__(self, by_rank):
        self.batches = zip(*(rank["batches"] for rank in by_rank), strict=True)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        batch.update_(torch.cat([TensorDict(x, [4, 16]) for x in next(self.batches)]))


class NoteCores(Callback):
    def on_train_start(self, trainer, pl_module):
        Path(f"cores-{trainer.global_rank}").write_text(str(trainer.datamodule.cores))


def episode_columns(by_rank):
    """Those of the first row, by hand."""
    returns, lengths = [], []
    for after in (rank["batches"][0]["next"] for rank in by_rank):
        for rewards, done in zip(after["reward"][..., 0], after["done"][..., 0], strict=True):
            *ended, _ = rewards.tensor_split(done.nonzero()[:, 0] + 1)
            returns += [episode.sum().item() for episode in ended]
            lengths += map(len, ended)
    return {
        "episodes": len(returns),
        "return_mean": np.mean(returns),
        "return_std": np.std(returns),
        "length_mean": np.mean(lengths),
    }


def test_a_two_rank_update_equals_the_one_rank_update_on_the_joined_batch(pytestconfig):
    model = {"minibatch_size": 128, "epochs": 4, "lr": 3e-3, "advantages": {"recompute": True}}
    keys = {"env": "tests.envs:Dice-v0", "total_steps": 512, "eval_every": 0}
    config = write_config(model=model | {"compile": True}, trainer=TWO, threads=None, **keys)
    quicker = [] if pytestconfig.getoption("all") else [with_callback(WithoutInductor)]
    output = run_job(config, with_callback(DumpRank), with_callback(NoteCores), *quicker)
    first, second = by_rank = dumps()
    assert not says_eager(output)
    assert int(Path("cores-0").read_text()) == max(1, own_cores() // 2)
    assert not torch.equal(*(rank["batches"][0]["observation"] for rank in by_rank))
    assert not torch.allclose(*(rank["batches"][0]["action"] for rank in by_rank), atol=0.5)
    assert_same_weights(first["weights"], second["weights"])

    config = write_config("joined", model=model, data={"num_envs": 8}, **keys)
    joined = lit_rl.train(config, trainer={"callbacks": [Replay(by_rank)]})
    found = weights(joined), first["weights"]
    for each in found:  # the rewards' usual size is the higher of the ranks' own percentiles
        each["reward_scale._extra_state"]["sizes"][-1] = 0
    assert_same_weights(*found, tolerance=1e-5)
    rows = curve(lit_rl.Run("job"))
    # Episodes are counted as they are collected, so the joined run has its own.
    episodes = episode_columns(by_rank)
    for ours, expected in zip(rows, curve(joined), strict=True):
        for column in expected.keys() - {"world_size", *episodes}:
            assert ours[column] == pytest.approx(expected[column], rel=1e-3, abs=1e-5), column
    assert {column: rows[0][column] for column in episodes} == pytest.approx(episodes, rel=1e-3)


class Poisoned(lit_rl.PPO):
    """Only the second rank sees a NaN, in its second batch."""

    def optimize(self, samples, *arguments, **keywords):
        if self.global_rank == 1 and self.env_steps == 256:
            samples.old_log_prob.fill_(torch.nan)
        return super().optimize(samples, *arguments, **keywords)


class Hooked(Poisoned):
    """Before the last batch, only the second rank gets a hook, which a graph can't call."""

    def on_train_batch_start(self, *_):
        if self.global_rank == 1 and self.env_steps == 512:
            self.policy.network.actor.register_forward_hook(lambda *_: Path("hooked").touch())


class Lopsided(Poisoned):
    """It also sees a large KL, in its third."""

    def loss(self, minibatch):
        terms = super().loss(minibatch)
        if self.global_rank == 1 and self.env_steps == 384:
            terms["approx_kl"] = terms["approx_kl"] + 1
        return terms


def test_ranks_that_see_different_things_stay_together_and_resume_on_one():
    model = "--model=tests.ranks.test_agreement.Lopsided"
    config = write_config(env="tests.envs:ByRank-v0", model={"target_kl": 0.1}, trainer=TWO)
    run, seen = lit_rl.Run("job"), []
    for steps in (384, 512):  # the second is a resume
        run_job(config, model, f"--total_steps={steps}", with_callback(DumpRank), cold=steps == 512)
        first, second = dumps()
        assert_same_weights(first["weights"], second["weights"])
        seen += [batch["observation"].flatten() for batch in first["batches"] + second["batches"]]
    rows = run.metrics()
    assert [row["skipped_updates"] for row in rows] == [0, 4, 4, 4]
    assert [row["epochs"] for row in rows] == [2, 2, 1, 2]
    assert (rows[-1]["episodes"], rows[-1]["return_mean"]) == (64, 4)  # all from the second rank
    assert rows[-1]["eval_return_mean"] == pytest.approx((50 + 4 + 50) / 3)
    samples, mean, variance = lit_rl.load(run.last_checkpoint).normalizers[0].moments
    seen = torch.cat(seen).double()
    assert samples == 512
    torch.testing.assert_close((mean[0], variance[0]), (seen.mean(), seen.var(correction=0)))

    output = run_job(config, model, "--total_steps=576", "--trainer.devices=1")
    assert any(says_inexact(line) and "ranks" in line for line in output.splitlines())
    assert [row["world_size"] for row in run.metrics()] == [2, 2, 2, 2, 1]


@pytest.mark.slow
def test_compiled_ranks_stay_together_through_a_nan_and_a_hook_on_one():
    model = {"minibatch_size": 128, "epochs": 4, "compile": True}
    config = write_config(env="tests.envs:Dice-v0", model=model, trainer=TWO, total_steps=512)
    run_job(config, "--model=tests.ranks.test_agreement.Hooked", with_callback(DumpRank))
    first, second = dumps()
    assert Path("hooked").exists()
    assert_same_weights(first["weights"], second["weights"])
    assert [row["skipped_updates"] for row in lit_rl.Run("job").metrics()] == [0, 4, 4, 4]


def test_two_torchrun_nodes_without_a_shared_disk_learn_and_resume():
    model = {"rollout_steps": 32, "minibatch_size": 128, "epochs": 8, "lr": 2e-3, "optimizer": {}}
    model["hidden_sizes"] = [64, 64]
    keys = {"env": "InvertedPendulum-v5", "eval_every": 0, "checkpoint_every": 0}
    config = write_config(model=model, data={"num_envs": 8}, **keys)
    for node in "01":
        os.mkdir(node)
    for steps in (2048, 20480):
        options = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        arguments = config, f"--total_steps={steps}", with_callback(DumpRank)
        with (
            job(*arguments, launcher=torchrun(*options, "--node-rank=0"), cwd="0") as first,
            job(*arguments, launcher=torchrun(*options, "--node-rank=1"), cwd="1") as second,
        ):
            assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
    assert "2,048" in first.output  # where it resumed
    assert not says_inexact(first.output)
    assert "natively" in first.output  # the envs' back end
    assert os.listdir("1") == ["rank-1.pt"]
    one, other = dumps("0", "1")
    assert_same_weights(one["weights"], other["weights"])
    assert lit_rl.evaluate("0/job/checkpoints/last.ckpt", max_steps=1000)["return_mean"] > 100


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_gpus_that_do_not_exist_warns_and_trains(notices):
    run, _ = fit(accelerator="cuda", devices=4)
    assert warnings_in(notices, "4", "GPU", "CPU")
    assert run.metrics()[-1]["world_size"] == 1


@pytest.mark.parametrize(
    ("devices", "ranks_fixed", "expected"),
    [
        (2, False, {}),
        ("auto", False, {}),
        (4, False, {"devices": 2}),
        ("4", False, {"devices": 2}),
        ("1,3", False, {"devices": [1]}),
        (4, True, {"accelerator": "cpu", "devices": 4}),
    ],
)
def test_a_request_is_cut_down_to_two_gpus(devices, ranks_fixed, expected):
    assert within_gpus("cuda", devices, 2, ranks_fixed) == expected


@pytest.mark.slow
def test_two_ranks_resume_exactly_on_a_dict_of_a_graph_a_set_and_candidates():
    config = write_config(env="tests.space_envs:Everything", trainer=TWO, total_steps=512)
    run, arguments = lit_rl.Run("job"), ["--keep_every=256", with_callback(DumpRank)]
    run_job(config, *arguments, cold=True)
    first, second = dumps()
    assert_same_weights(first["weights"], second["weights"])
    expected = curve(run)
    min(run.dir.glob("checkpoints/step-*")).replace(run.last_checkpoint)
    assert not says_inexact(run_job(config, *arguments))
    assert curve(run) == expected
    assert_same_weights(weights(run), first["weights"])


UNEVEN_GAMES = """
import os, torch, lit_rl
from tests.data.test_recorded import ENV, play_games

games = 3 if os.environ.get("LOCAL_RANK") == "1" else 40
source = lit_rl.RecordedEpisodes(
    lambda policy: play_games(policy, games), ENV.observation_space, ENV.action_space
)
trainer = lit_rl.Trainer(200, run_dir="job", accelerator="cpu", devices=2)
trainer.fit(ppo := lit_rl.PPO(epochs=1), source)
torch.save({"weights": ppo.policy.state_dict()}, f"rank-{trainer.global_rank}.pt")
"""


@pytest.mark.slow
def test_ranks_may_record_different_numbers_of_steps():
    Path("games.py").write_text(UNEVEN_GAMES)
    run_job("unused", launcher=[sys.executable, "games.py"])
    assert_same_weights(*(rank["weights"] for rank in dumps()))
    rows = lit_rl.Run("job").metrics()
    assert [(row["env_steps"], row["updates"]) for row in rows] == [(129, 2), (258, 4)]
