import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import lit_rl
from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.tasks.open_spiel import OpenSpielGame
from tests.helpers import assert_same_weights, curve, weights
from tests.quick_runs import quick_fit

GAME = "lit_rl.tasks:OpenSpiel-v0"


def with_cards_swapped(env, rng):
    """The same game so far, but that two dealt cards have changed places, if that is legal."""
    history, state = env.state.full_history(), env.game.new_initial_state()
    actions = [move.action for move in history]
    first, second = rng.choice([i for i, move in enumerate(history) if move.player < 0], 2, False)
    actions[first], actions[second] = actions[second], actions[first]
    for action in actions:
        if action not in state.legal_actions():
            return None
        state.apply_action(action)
    return state


def test_the_learner_never_sees_another_players_cards():
    env, rng, compared = OpenSpielGame("dou_dizhu"), np.random.default_rng(0), 0

    def hand(state, seat):
        return state.observation_string(seat).splitlines()[0]

    for seed in range(40):
        observation, _ = env.reset(seed=seed)
        for _ in range(rng.integers(6)):
            observation = env.step(observation["legal_actions"][0])[0]
        real = env.state
        for other in filter(None, [with_cards_swapped(env, rng) for _ in range(10)]):
            changed = {seat for seat in range(3) if hand(other, seat) != hand(real, seat)}
            face_up = {x.observation_string(0).split("face up")[1] for x in (real, other)}
            if len(changed) == 2 and len(face_up) == 1:
                env.state = other
                unchanged = data_equivalence(env.observe(env.seat), observation, exact=True)
                assert unchanged == (env.seat not in changed)
                compared += unchanged
    assert compared > 30


@pytest.mark.parametrize(
    "game", ["dou_dizhu", "backgammon", "leduc_poker", "go(board_size=3)", "2048"]
)
def test_seats_rotate_and_rewards_add_up_to_the_seats_return(game):
    env, rng, seats = OpenSpielGame(game), np.random.default_rng(0), set()
    for seed in range(12):
        (observation, _), total, over = env.reset(seed=seed), 0, False
        while not over:
            assert env.state.current_player() == env.seat
            observation, reward, over, _, info = env.step(rng.choice(observation["legal_actions"]))
            total += reward
        assert total == env.state.returns()[env.seat]
        assert info == ({} if game == "2048" else {"win": total > 0})
        seats.add(env.seat)
    assert len(seats) == env.game.num_players()


def test_an_opponent_gets_its_own_view():
    def opponent(observation):
        seat = env.state.current_player()
        assert data_equivalence(observation, env.observe(seat))
        seats.add(seat)
        return observation["legal_actions"][0]

    seats, env = set(), OpenSpielGame(opponents=[opponent])
    env.reset(seed=0)
    while not env.state.is_terminal():
        env.step(env.state.legal_actions()[-1])
    assert seats == {0, 1, 2} - {env.seat}


def test_an_illegal_move_loses():
    env = OpenSpielGame("tic_tac_toe")
    env.reset(seed=0)
    env.step(action := env.state.legal_actions()[0])
    assert env.step(action)[1:] == (-1, True, False, {"win": False})


@pytest.mark.parametrize(
    ("game", "expected"),
    [
        ("backgamon", "backgamon.*backgammon"),
        ("goofspiel", "goofspiel.*turn_based_simultaneous_game"),
    ],
)
def test_a_game_that_cannot_be_played_is_named(game, expected):
    with pytest.raises(lit_rl.InputError, match=expected):
        quick_fit(GAME, data={"env_kwargs": {"game": game}})


def test_self_play_meets_its_snapshots_and_resumes_exactly(notices):
    def train(name, steps, callbacks=True):
        pool = [lit_rl.SelfPlay(every=64, pool_size=2, keep_default=False)] * callbacks
        data = {"env_kwargs": {"game": "tic_tac_toe"}}
        return quick_fit(
            GAME, steps, data=data, run_dir=name, callbacks=pool, keep_every=64, eval_every=32
        )[0]

    train("broken", 160)
    run, unbroken, plain = (
        train("broken", 256),
        train("unbroken", 256),
        train("plain", 96, False),
    )
    assert "not exact" not in notices.text
    assert curve(run) == curve(unbroken)
    assert_same_weights(weights(run), weights(unbroken))
    assert [row["self_play_pool"] for row in curve(run)] == [0, 1, 1, 2, 2, 2, 2, 2]
    losses = [[row["loss"] for row in curve(x)[:3]] for x in (run, plain)]
    assert np.equal(*losses).tolist() == [True, True, False]
    notices.clear()
    train("broken", 288, callbacks=False)  # which must not lose the pool
    assert "SelfPlay" in notices.text
    pool = read_checkpoint(run.last_checkpoint)["callbacks"]["SelfPlay"]["pool"]
    kept = [lit_rl.load(run.numbered_checkpoint(steps)).state_dict() for steps in (192, 256)]
    assert_same_weights([saved["weights"] for saved in pool], kept)


def test_self_play_needs_an_env_that_takes_opponents():
    with pytest.raises(lit_rl.InputError, match="set_opponents"):
        quick_fit(callbacks=[lit_rl.SelfPlay()])


def test_a_game_that_draws_its_own_chance_events_follows_the_seed():
    def deals(seed):
        env = OpenSpielGame("negotiation")
        return [env.reset(seed=x) and str(env.state) for x in (seed, None)]

    assert deals(1) == deals(1)
    assert len({*deals(1), *deals(2)}) == 4
