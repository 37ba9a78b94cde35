"""The example networks read their tasks as the envs mean them."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import lit_rl
from lit_rl.envs.spaces.observations import stack
from lit_rl.tasks.afterstates import Backgammon, DouDizhu
from lit_rl.tasks.compass import Compass
from lit_rl.tasks.cover_world import CoverWorld, DiscreteHeadings
from lit_rl.tasks.open_spiel import OpenSpielGame
from tests.helpers import slow
from tests.onnx_checks import assert_same_actions
from tests.quick_runs import quick_fit


def spec(env):
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    return SimpleNamespace(
        **spaces, outputs=int(env.action_space.n), hidden_sizes=[8], activation=nn.ReLU
    )


def decisions(env, games):
    """Each position of some random games: its state once for each legal action, and the actions."""
    rng = np.random.default_rng(0)
    for seed in range(games):
        (observation, _), over = env.reset(seed=seed), False
        while not over:
            actions = torch.from_numpy(observation["legal_actions"])
            yield torch.from_numpy(observation["state"]).expand(len(actions), -1), actions
            observation, _, over, *_ = env.step(rng.choice(observation["legal_actions"]))


def test_backgammons_boards_are_those_that_openspiel_reaches():
    env, seen = OpenSpielGame("backgammon"), set()
    network = Backgammon(spec(env))

    def track(state, seat):
        points = [state.board(seat, point) for point in range(24)]
        bar, off = state.observation_tensor(seat)[192:194]
        return [bar, *(points[::-1] if seat else points), off]

    for states, actions in decisions(env, games=6):
        own, other = network.checkers_after(states, actions)
        after = [env.state.child(action) for action in actions.tolist()]
        assert own.tolist() == [track(x, env.seat) for x in after]
        assert other.tolist() == [track(x, 1 - env.seat) for x in after]
        seen.add(env.seat)
    assert seen == {0, 1}


def test_dou_dizhus_hands_are_those_that_openspiel_reaches():
    env, compared = OpenSpielGame("dou_dizhu"), 0
    network = DouDizhu(spec(env))

    def hand(state, seat):
        cards = state.observation_string(seat).splitlines()[0].removeprefix("My hand ")
        cards = cards.replace("(BWJ)", "j").replace("(CJ)", "c")
        return np.array([cards.count(rank) for rank in "3456789TJQKA2jc"])

    for states, actions in decisions(env, games=6):
        if "Bid" in env.state.action_to_string(actions[-1]):
            continue  # the winner of the auction draws three more cards
        counts = network.describe(states, actions)[:, :168].unflatten(1, (-1, 4)).sum(2).numpy()
        unseen = sum(hand(env.state, seat) for seat in range(3) if seat != env.seat)
        for action, row in zip(actions.tolist(), counts, strict=True):
            left = hand(env.state.child(action), env.seat)
            assert row.tolist() == [*hand(env.state, env.seat) - left, *left[:14], *unseen[1:14]]
            compared += 1
    assert compared > 100


@pytest.mark.parametrize("turn", [4, 12])
def test_turning_the_map_turns_the_compass_and_padding_changes_nothing(turn):
    env = DiscreteHeadings(CoverWorld())
    env.reset(seed=0)
    nodes, network = torch.from_numpy(env.step(3)[0].nodes), Compass(spec(env))
    angle = torch.tensor(turn * math.tau / 16)
    rotation = torch.tensor([[angle.cos(), angle.sin()], [-angle.sin(), angle.cos()]])
    turned = torch.cat([nodes[:, :2] @ rotation, nodes[:, 2:3], nodes[:, 3:] @ rotation], 1)

    def outputs(rows):
        present = torch.arange(len(rows)) < len(nodes)
        return network(
            {"observation:nodes": rows[None], "observation:nodes:present": present[None]}
        )

    logits, value = outputs(nodes)
    assert logits.std() > 1e-5
    expected = logits.roll(turn, 1), value
    torch.testing.assert_close(
        outputs(torch.cat([turned, torch.ones(3, 5)])), expected, atol=1e-6, rtol=1e-4
    )
    last_heading = network.polar_map(
        {"observation:nodes": nodes[None], "observation:nodes:present": torch.ones(1, len(nodes))}
    )[0, :, -1]
    assert last_heading.argmax() == 3


def test_the_compass_knows_what_a_step_covers_and_that_it_is_safe():
    env, rng, safe = DiscreteHeadings(CoverWorld()), np.random.default_rng(0), []
    network, graph = Compass(spec(env)), env.reset(seed=0)[0]
    for _ in range(200):
        nodes, action = torch.from_numpy(graph.nodes)[None], rng.integers(16)
        observation = {
            "observation:nodes": nodes,
            "observation:nodes:present": torch.ones(nodes.shape[:2]),
        }
        is_near, is_inside, reached = network.step_ends(observation)[0, action].tolist()
        graph, reward, terminated, _, info = env.step(action)
        safe.append(is_near and is_inside)
        assert not (safe[-1] and info["collided"])
        if terminated:
            graph = env.reset()[0]
        else:
            assert is_near
            assert reward + 0.1 == pytest.approx(4 * reached)
    assert 100 < sum(safe) < 200


@pytest.mark.parametrize(
    ("config", "keys", "expected"),
    [
        (
            "ppo_dou_dizhu_self_play",
            {"data": {"env_kwargs": {"game": "backgammon"}}},
            "dou_dizhu",
        ),
        ("ppo_coverworld_compass", {"data": {"wrappers": []}}, "DiscreteHeadings"),
        (
            "ppo_coverworld_compass",
            {"model": {"normalize": {"observations": True}}},
            "model.normalize.observations",
        ),
    ],
)
def test_one_is_refused_where_it_would_misread_the_task(config, keys, expected):
    data = {"num_envs": 2} | keys.get("data", {})
    with pytest.raises(lit_rl.InputError, match=expected):
        lit_rl.train(config, total_steps=64, **keys | {"data": data})


@pytest.mark.parametrize(
    ("network", "game"), [slow(Backgammon, "backgammon"), (DouDizhu, "dou_dizhu")]
)
def test_afterstates_ignore_padding_and_export(network, game):
    model = {"network": network, "hidden_sizes": [16], "normalize": {"observations": False}}
    run, ppo = quick_fit(
        "lit_rl.tasks:OpenSpiel-v0", 32, model=model, data={"env_kwargs": {"game": game}}
    )
    seen = [
        {"state": x[0].numpy(), "legal_actions": y.numpy()}
        for x, y in decisions(OpenSpielGame(game), games=1)
    ][:12]

    def outputs(observations):
        arrays = stack([ppo.policy.observations.encode(x) for x in observations])
        return ppo.policy.network.module({key: torch.from_numpy(x) for key, x in arrays.items()})

    logits, values = outputs(seen)
    assert len({len(x["legal_actions"]) for x in seen}) > 1
    for row, observation in enumerate(seen):
        alone, value = outputs([observation])
        torch.testing.assert_close(
            (logits[row, : alone.shape[1]], values[row]), (alone[0], value[0])
        )

    # Two moves may reach one position, and then rounding decides between them.
    best = logits.masked_fill(logits == 0, -1e9).topk(2).values
    clear = [x for x, (first, second) in zip(seen, best, strict=True) if first - second > 1e-6]
    assert len(clear) > 3
    assert_same_actions(run.last_checkpoint, [clear, clear[:1]])
