"""SAC on discrete and hybrid actions."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import lit_rl
from lit_rl.networks.distributions import ILLEGAL, Candidates, Categorical
from lit_rl.networks.soft_policy import SoftPolicy
from tests.helpers import (
    RAW,
    Batches,
    assert_compiled_equals_eager,
    fit,
    slow,
    transitions,
    untrained,
    warnings_in,
)
from tests.space_envs import Legal, Quiz

HYBRID = spaces.Dict(move=spaces.Box(-1, 1, (1,)), fire=spaces.Discrete(2))


class Shown(lit_rl.Network):
    """The observation is the actor's output. The twins give 2 a + 1 and 3 a, for the last a."""

    def __init__(self, spec):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(spec.outputs))

    def actor(self, observation):
        return observation["observation"] + self.shift

    def critic(self, observation, action):
        return 2 * action[:, -1] + 1, 3 * action[:, -1]


def shown(actions, outputs, **model):
    network = {"class_path": Shown, "temperature_init": 0.5}
    space = spaces.Box(-99, 99, (outputs,))
    return untrained(lit_rl.SAC, space, actions, **RAW, network=network, **model)


def test_the_losses_of_a_masked_choice_by_hand():
    sac = shown(spaces.Discrete(4), 4)
    logits, ones = torch.tensor([[1.0, 1.0, 2.0, 9.0]]).log(), torch.ones(1)
    batch = transitions(logits, torch.tensor([[2.0]]), ones, 0.9 * ones, logits)
    batch.observation["action_mask"] = torch.tensor([[True, True, True, False]])
    batch.next_observation["action_mask"] = torch.tensor([[False, False, False, True]])
    terms = sac.loss(batch)
    # The only next action is 3, which the twins value at 7 and 9, with no entropy.
    target = 1 + 0.9 * 7
    assert terms["value_loss"].item() == pytest.approx((5 - target) ** 2 + (6 - target) ** 2)
    # The probabilities are 1/4, 1/4 and 1/2, and the lower values 0, 3 and 5.
    entropy = 1.5 * math.log(2)
    assert terms["policy_loss"].item() == pytest.approx(-(3 / 4 + 5 / 2) - 0.5 * entropy)
    excess = entropy - 0.25 * math.log(3)
    assert terms["temperature_loss"].item() == pytest.approx(math.log(0.5) * excess)
    (gradient,) = torch.autograd.grad(terms["loss"], sac.policy.network.shift)
    chances, values = np.array([0.25, 0.25, 0.5]), np.array([0, 3, 5])
    soft = values - 0.5 * np.log(chances)
    assert gradient.tolist() == pytest.approx([*(-chances * (soft - chances @ soft)), 0], abs=1e-6)


def test_the_target_has_the_entropy_and_no_value_where_nothing_is_legal():
    sac, rows = shown(spaces.Discrete(2), 2), 20_000
    zeros = torch.zeros(rows, 2)
    batch = transitions(zeros, zeros[:, :1], torch.ones(rows), torch.full((rows,), 0.9), zeros)
    mean = 1 + 0.9 * (3 / 2 + 0.5 * math.log(2))
    assert sac.target_value(batch).mean().item() == pytest.approx(mean, abs=0.05)
    batch.next_observation["action_mask"] = zeros.bool()
    assert sac.target_value(batch).eq(1).all()


def test_no_draw_is_of_the_padding_where_nothing_is_legal():
    sac, zeros = (
        untrained(lit_rl.SAC, spaces.Box(-1, 1), spaces.MultiDiscrete([5, 2])),
        torch.zeros(99),
    )
    batch = transitions(zeros[:, None], torch.zeros(99, 2), zeros + 1, zeros + 1, zeros[:, None])
    batch.next_observation["action_mask"] = torch.zeros(99, 7, dtype=torch.bool)
    assert sac.target_value(batch).eq(1).all()


@pytest.mark.parametrize("masked", [-1e8, -math.inf])
def test_options_that_an_actor_rules_out_do_not_count_toward_the_target_entropy(masked):
    logits, zero = torch.tensor([[0, 0, masked, masked]]), torch.zeros(1)
    terms = shown(spaces.Discrete(4), 4).loss(transitions(logits, zero[None], zero, zero, logits))
    assert terms["temperature_loss"].item() == pytest.approx(math.log(0.5) * 0.75 * math.log(2))
    assert terms["loss"].isfinite()


def test_each_part_of_a_hybrid_action_has_its_own_temperature_and_target():
    sac = shown(HYBRID, 4, objective={"target_entropy": -3.0, "choice_entropy": 0.5})
    network, rows = sac.policy.network, 20_000
    network.log_temperature.data = torch.tensor([0.1, 2.0]).log()
    seen, zeros = torch.tensor([0.0, -5.0, 0.0, 0.0]).expand(rows, -1), torch.zeros(rows)
    terms = sac.loss(transitions(seen, torch.zeros(rows, 2), zeros, zeros, seen))
    # So narrow a Gaussian is hardly squashed.
    narrow, even = -5 + math.log(2 * math.pi * math.e) / 2, math.log(2)
    expected = {
        "entropy": narrow,
        "choice_entropy": even,
        "temperature": 0.1,
        "choice_temperature": 2.0,
        "policy_loss": -(1.5 + 0.1 * narrow + 2 * even),
    }
    assert {name: terms[name].item() for name in expected} == pytest.approx(expected, abs=0.03)
    (gradient,) = torch.autograd.grad(terms["loss"], network.log_temperature)
    assert gradient.tolist() == pytest.approx([narrow + 3, even / 2], abs=0.03)


@pytest.mark.parametrize(("sizes", "is_listed"), [([3, 2, 4], False), ([12], False), ([3], True)])
def test_drawn_actions_give_the_expectation_and_its_gradient(sizes, is_listed):
    torch.manual_seed(0)
    free = torch.randn(len(sizes), max(sizes), requires_grad=True)
    logits = torch.where(torch.arange(max(sizes)) < torch.tensor(sizes)[:, None], free, ILLEGAL)
    table, rows = 5 + torch.randn(sizes), 100_000
    chances = logits.softmax(1)
    exact = sum(
        table[action] * math.prod(chances[choice, x] for choice, x in enumerate(action))
        for action in itertools.product(*map(range, sizes))
    )
    choices = Categorical(logits.expand(rows, -1, -1))
    if is_listed:  # the ids are the places in reverse
        choices, table = (
            Candidates(choices, torch.tensor([2, 1, 0]).expand(rows, -1)),
            table.flip(0),
        )
    actions, weights, _ = SoftPolicy(None, choices, torch.zeros(())).weighted_actions()
    found = (weights * table[actions.long().unbind(2)]).sum(0).mean()
    gradients = [torch.autograd.grad(x, free, retain_graph=True) for x in (found, exact)]
    torch.testing.assert_close((found, gradients[0]), (exact, gradients[1]), atol=8e-3, rtol=0)


def test_rollouts_draw_legal_options_evenly_at_first_and_then_by_their_probabilities():
    logits = torch.tensor([ILLEGAL, 0, ILLEGAL, math.log(3), ILLEGAL]).expand(20_000, 1, -1)
    for is_uniform, share in ((1.0, 0.5), (0.0, 0.75)):
        drawn = SoftPolicy(None, Categorical(logits), torch.tensor(is_uniform)).sample()
        assert drawn.unique().tolist() == [1, 3]
        assert drawn.eq(3).float().mean().item() == pytest.approx(share, abs=0.015)


def test_the_same_noise_gives_the_same_choices_after_the_warm_up_too():
    logits = torch.tensor([[0, ILLEGAL, math.log(3)], [0, 0, ILLEGAL]]).expand(4, -1, -1)
    noise = torch.tensor([[0, 0], [0.24, 0.51], [0.26, 0.49], [1 - 2**-24, 1 - 2**-24]])
    drawn = SoftPolicy(None, Categorical(logits), torch.zeros(())).sample(noise)
    assert drawn.tolist() == [[0, 0], [0, 1], [2, 0], [2, 1]]


QUICK = {
    "lr": 1e-2,
    "updates_per_step": 0.25,
    "objective": {"actor_stride": 2},
    "exploration": {"max_hold": 4},
    "network": {"layer_norm": True, "unit_weights": True, "temperature_init": 0.05},
}


@pytest.mark.parametrize(
    "env",
    [
        *(partial(Quiz, answer=x) for x in ("multi-discrete", "dict")),
        *(partial(Legal, x) for x in ("info", "list")),
        *(slow(partial(Quiz, answer=x)) for x in ("discrete", "multi-binary", "tuple")),
    ],
    ids=lambda x: str(x.args or x.keywords),
)
def test_it_learns(env):
    run, _ = fit(env, 700, algorithm=lit_rl.SAC, model=QUICK)
    assert lit_rl.evaluate(run.last_checkpoint, 30, env=env)["return_mean"] > 0.9


def test_held_noise_never_picks_an_illegal_action():
    model, batches = {"exploration": {"max_hold": 50}, "learning_starts": 200}, Batches()
    fit(
        partial(Legal, "key", length=20),
        208,
        algorithm=lit_rl.SAC,
        model=model,
        callbacks=[batches],
    )
    assert all(x["action_mask"].gather(2, x["action"].long()).all() for x in batches.seen)


@pytest.mark.usefixtures("inductor_only_with_all")
@pytest.mark.parametrize(
    "env",
    [partial(Quiz, answer="dict", length=5), slow(partial(Quiz, answer="multi-discrete"))],
    ids=["hybrid", "multi-discrete"],
)
def test_the_compiled_update_equals_the_eager_one(env, notices):
    model = QUICK | {"lr": 1e-3, "objective": {"actor_stride": 2, "action_penalty": 1.0}}
    assert_compiled_equals_eager(notices, env, 96, algorithm=lit_rl.SAC, model=model)


def test_a_target_entropy_that_no_action_has_is_named(notices):
    untrained(lit_rl.SAC, spaces.Discrete(2), spaces.Discrete(2), objective={"target_entropy": 0.3})
    assert warnings_in(notices, "target_entropy", "choice_entropy")
