import json

import numpy as np
import onnxruntime
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from PIL import Image

import lit_rl
from lit_rl.trainer.callbacks.self_play import League
from tests import agent_envs
from tests.helpers import (
    RAW,
    Batches,
    Watched,
    assert_compiled_equals_eager,
    assert_same_weights,
    cli,
    fit,
    in_the_rewards_unit,
    saved_steps,
    slow,
    warnings_in,
    weights,
)

SIGNAL, NIM = "tests.agent_envs:Signal", "tests.agent_envs:Nim"
QUICK = {"lr": 1e-2, "hidden_sizes": [16], "minibatch_size": 128, "epochs": 4}
MEMORY = {"memory": "gru", "memory_size": 8, "sequence_length": 4}


def train(env, steps, agents=None, model=None, data=None, **keys):
    data = {"agents": agents or {}} | (data or {})
    return fit(env, steps, model=QUICK | (model or {}), data=data, **keys)[0]


@pytest.mark.parametrize("critic", [slow("own"), "state", slow("observations")])
def test_two_groups_with_different_spaces_learn_to_talk(critic):
    run = train(SIGNAL, 3000, {"critic": critic}, {"objective": {"entropy_coef": 0.05}})
    result = lit_rl.evaluate(run.last_checkpoint, 30)
    assert result["groups"] == {"speaker": result["return_mean"], "listener": result["return_mean"]}
    assert result["return_mean"] > 0.5  # without the word, a third
    assert {"entropy/speaker", "entropy/listener", "entropy"} < run.metrics()[-1].keys()
    policies = lit_rl.load(run)
    assert policies.act({"speaker": 2}).keys() == {"speaker"}
    reads = str(policies["listener"].observation_space)
    assert ("critic_input" in reads) == (critic != "own")


def test_the_critic_is_given_the_state_or_every_observation():
    for critic, width in [("state", 3), ("observations", 7)]:
        train(SIGNAL, 128, {"critic": critic}, callbacks=[spy := Batches()])
        (batch,) = spy.seen
        cue, word = batch["speaker", "observation/observation"], batch["listener"]
        whole = torch.cat([torch.eye(3)[cue], word["observation/observation"]], -1)
        assert word["observation/critic_input"].equal(whole[..., :width])


def test_a_listener_with_memory_learns_from_a_scripted_speaker_and_acts_alone():
    agents = {"frozen": {"speaker": "tests.agent_envs:honest_speaker"}, "critic": "state"}
    run = train(SIGNAL, 3000, agents, {"network": MEMORY}, {"env_kwargs": {"hidden": True}})
    with pytest.raises(lit_rl.InputError, match=r"honest_speaker.*--frozen"):
        lit_rl.evaluate(run)
    frozen = {"speaker": agent_envs.honest_speaker}
    assert lit_rl.evaluate(run.last_checkpoint, frozen=frozen)["return_mean"] == 1
    policies = lit_rl.load(run.last_checkpoint)
    for cue in range(3):
        policies.reset()
        words = np.zeros(4), np.eye(4)[cue], np.zeros(4)
        assert [policies.act({"listener": word}) for word in words][-1] == {"listener": cue}


def test_with_memory_the_update_starts_from_the_policy_that_acted():
    def values(sequence_length):
        """Of the first batch, by the number that only one observation has."""
        network = MEMORY | {"sequence_length": sequence_length}
        model = RAW | {"network": network, "minibatch_size": 128, "epochs": 1}
        _, ppo = fit(agent_envs.TurnChaos, 128, algorithm=Watched, model=model)
        assert len(ppo.seen) == 2  # groups
        found = {}
        for samples, _ in ppo.seen:
            numbers = samples.observation["observation"][:, 1].tolist()
            for number, value in zip(numbers, samples.old_value.tolist(), strict=True):
                found.setdefault(number, value)  # a repeat pads its sequence
        return found

    # Sequences of one step start each from the state that was stored while acting.
    stepwise = values(1)
    assert len(stepwise) > 100
    assert values(4) == pytest.approx(stepwise, abs=1e-5)


@pytest.mark.parametrize(("ids", "best"), [(True, 1), (False, 0)])
def test_agents_that_share_a_policy_can_differ_if_they_are_told_who_they_are(ids, best):
    run = train(agent_envs.Corners, 1500, {"ids": ids}, data={"ignore_keys": ["text"]})
    result = lit_rl.evaluate(run.last_checkpoint, 2, env=agent_envs.Corners)
    assert (result["return_mean"], result["info"]) == (best, {"a": 1.5})
    actions = lit_rl.load(run).act({agent: {"x": np.zeros(1)} for agent in (0, 1)})
    assert (actions[0] != actions[1]) == ids


def test_a_frozen_run_plays_its_group_and_stays_in_the_checkpoint():
    first = train(SIGNAL, 128, {"critic": "state"}, {"network": MEMORY}, run_dir="first")
    second = train(SIGNAL, 256, {"frozen": {"speaker": "first"}}, {"hidden_sizes": [8]})
    before = lit_rl.load(first)["speaker"].state_dict()
    first.dir.rename("gone")
    assert_same_weights(lit_rl.load(second)["speaker"].state_dict(), before)
    assert "entropy/listener" not in second.metrics()[-1]
    assert lit_rl.evaluate(second, 4)["groups"].keys() == {"speaker", "listener"}


def test_init_from_takes_each_group_by_its_name():
    first = train(SIGNAL, 128, run_dir="first")
    second = train(SIGNAL, 128, {"frozen": {"speaker": "random"}}, {"lr": 1e-12}, init_from=first)
    networks = (in_the_rewards_unit(lit_rl.load(x)["listener"]) for x in (first, second))
    assert_same_weights(*networks, tolerance=1e-5)


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    keys = {"callbacks": [lit_rl.SelfPlay(1000, 3)], "run_dir": tmp_path_factory.mktemp("nim")}
    keys |= {"eval_every": 2000, "eval_episodes": 40}
    model = {"objective": {"entropy_coef": 0.05}, "lr": 5e-3}
    return train(NIM, 6000, {"eval_against": "random"}, model, **keys)


def test_self_play_learns_a_game_and_its_rating_rises(nim):
    row = nim.metrics()[-1]
    assert (row["self_play_pool"], row["return_mean"]) == (3, 0)
    assert row["self_play_rating"] > 30
    assert row["eval_info/win"] > 0.7
    result = lit_rl.evaluate(nim.last_checkpoint, 6, against=agent_envs.perfect_nim)
    assert result["returns"] == [1, -1] * 3  # the first player can force a win
    assert result["info"] == {"win": 0.5, "draw": 0}


def test_runs_play_each_other_from_every_side(nim, capsys):
    groups = {"first": ["player_0"], "second": ["*_1"]}
    novice = train(NIM, 128, {"groups": groups}, {"lr": 1e-6, "network": MEMORY})
    cli("evaluate", nim.last_checkpoint, f"--against={novice.dir}", "--episodes=100", "--json")
    assert json.loads(capsys.readouterr().out)["info"]["win"] > 0.7
    reverse = lit_rl.evaluate(novice, 100, against=nim.last_checkpoint)
    assert reverse["info"]["win"] < 0.3
    assert reverse["groups"]["first"] > reverse["groups"]["second"]


@pytest.mark.parametrize(("keep_default", "share"), [(True, 0.75), (False, 0.5)])
def test_only_the_policys_own_seats_are_learnt_from(keep_default, share):
    callbacks = [lit_rl.SelfPlay(keep_default=keep_default), spy := Batches()]
    train(NIM, 2048, model={"rollout_steps": 512, "epochs": 1}, callbacks=callbacks)
    assert spy.seen[0]["player", "mask"].sum() / 2048 == pytest.approx(share, abs=0.05)


def test_the_league_by_hand():
    league = League()
    assert league.join(2) == 0
    league.record([(0, 1), (0, 1), (0, 0.5)])
    assert league.rating == pytest.approx(8 * (0.5 + 0.5 + 0))
    assert (league.join(2), league.ratings) == (1, [0, 8])
    league.win_rates = [0.8, 0.4]
    assert league.odds() == pytest.approx([0.1, 0.9])
    league.rating, league.ratings[0] = 400, 0
    league.record([(0, 0)])
    assert league.rating == pytest.approx(400 - 8 * 10 / 11)
    assert (league.join(2), league.win_rates) == (0, [0.5, 0.4])


@pytest.mark.usefixtures("inductor_only_with_all")
def test_the_compiled_update_equals_the_eager_one(notices):
    model = {"optimizer": {"eps": 1e-4}, "lr": 1e-3, "critic_lr": 2e-3, "minibatch_size": 32}
    assert_compiled_equals_eager(notices, agent_envs.TurnChaos, 384, model=model)


def test_each_group_is_exported_filmed_and_checked(capsys):
    run = train(SIGNAL, 128, {"critic": "observations"})
    with pytest.raises(lit_rl.InputError, match=r"--group.*speaker.*listener"):
        lit_rl.export(run)
    session = onnxruntime.InferenceSession(lit_rl.export(run, group="listener"))
    words = np.eye(4, dtype=np.float32)
    expected = [lit_rl.load(run).act({"listener": word})["listener"] for word in words]
    assert session.run(None, {"observation/observation": words})[0].tolist() == expected
    lit_rl.evaluate(run, 1, video="film.gif")
    assert Image.open("film.gif").n_frames == 3
    cli("check", "--config=ppo_multi_agent", f"--data.env={SIGNAL}")
    assert "listener:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "data"),
    [
        ("mpe2.simple_tag_v4:parallel_env", {"env_kwargs": {"continuous_actions": True}}),
        ("mpe2.simple_speaker_listener_v4:env", {"agents": {"critic": "state"}}),
        ("pettingzoo:classic/tictactoe-v3", {"agents": {"critic": "observations"}}),
        ("lit_rl.tasks:OpenSpielAgents", {"env_kwargs": {"game": "leduc_poker"}}),
    ],
)
def test_envs_that_others_wrote(env, data):
    run, _ = fit(env, 256, data=data, callbacks=[lit_rl.SelfPlay(128)])
    assert all(np.isfinite(row["loss"]) for row in run.metrics())
    assert "win" in lit_rl.evaluate(run, 2, against="random")["info"]


def test_a_run_on_one_seat_of_openspiel_starts_and_opposes_one_on_all():
    data = {"env_kwargs": {"game": "tic_tac_toe"}}
    one_seat, _ = fit("lit_rl.tasks:OpenSpiel-v0", 128, data=data)
    every_seat, _ = fit("lit_rl.tasks:OpenSpielAgents", 128, data=data, init_from=one_seat)
    returns = lit_rl.evaluate(every_seat, 40, against=one_seat)["returns"]
    assert {-1, 1} <= set(returns) <= {-1, 0, 1}


def test_of_equal_scores_the_latest_is_the_best(notices):
    run = train(NIM, 384, eval_every=128, eval_episodes=2)
    assert saved_steps(run.best_checkpoint) == 384
    assert notices.text.count("data.agents.eval_against") == 1


def test_a_tied_best_has_the_averaged_weights_that_were_scored():
    averaging = EMAWeightAveraging(decay=0.9)
    run = train(NIM, 384, eval_every=128, eval_episodes=2, callbacks=[averaging])
    assert_same_weights(lit_rl.load(run.best_checkpoint).state_dict(), weights(run))


def test_a_game_that_ends_before_our_turn_counts():
    run = train("tests.agent_envs:Folding", 128)
    assert lit_rl.evaluate(run, 4, against="random")["returns"] == [-1, 1, -1, 1]


def test_an_agent_that_has_left_counts_and_one_that_never_came_does_not():
    groups = {"groups": {"a": "a", "rest": ["b", "c"]}}
    row = train(agent_envs.Race, 256, groups, callbacks=[lit_rl.SelfPlay()]).metrics()[-1]
    assert (row["info/success"], row["return_mean"], row["self_play_rating"]) == (0.5, 1, 0)


def test_each_group_has_its_own_reward_scale_and_rate():
    model = {"normalize": {"rewards": True}, "optimizer": {"desired_kl": 10}, "lr": 1e-4}
    data = {"env_kwargs": {"prizes": [1000, 1]}, "agents": {"groups": {"a": "a"}}}
    _, ppo = fit(agent_envs.Race, 256, model=model, data=data)
    assert ppo.policy["agents"].reward_scale.std.item() == pytest.approx(0.5)
    _, ppo = fit(SIGNAL, 128, model=model)
    rates = [group["lr"] for group in ppo.trainer.optimizers[0].param_groups]
    assert rates == pytest.approx([1e-4 * 1.5**2] * 2)


def test_a_group_that_init_from_lacks_starts_afresh(notices):
    first = train(SIGNAL, 128, {"frozen": {"speaker": "random"}})
    train(SIGNAL, 128, {"frozen": {"listener": first.dir}}, init_from=first)
    assert warnings_in(notices, "init_from", "speaker")


def test_clipping_reaches_each_agents_reward_and_not_the_score():
    data = {"env_kwargs": {"prizes": [5, -3]}, "clip_rewards": True}
    run = train(agent_envs.Race, 128, data=data, callbacks=[spy := Batches()])
    assert spy.seen[0]["next", "agents", "reward"].unique().tolist() == [-1, 0, 1]
    assert run.metrics()[0]["return_mean"] == 1


def test_each_group_reports_its_own_clipped_observations():
    # The listener's observation is a Box. The speaker's is an id, which is never normalised.
    rows = train(SIGNAL, 384, model={"normalize": {"clip": 0.01}}).metrics()
    assert [row["observations_clipped/listener"] for row in rows] == [1, 1, 1]
    assert not [row for row in rows if "observations_clipped/speaker" in row]


def test_a_reused_self_play_callback_starts_with_a_new_pool():
    self_play = lit_rl.SelfPlay(every=128)
    first, second = (weights(train(NIM, 384, callbacks=[self_play])) for _ in range(2))
    assert_same_weights(first, second)
