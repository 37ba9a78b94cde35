import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import lit_rl
from lit_rl.envs.spaces.actions import ActionCodec
from tests.helpers import Batches, Watched
from tests.quick_runs import quick_fit
from tests.space_envs import AnySpaces, Legal

BOX = spaces.Box(0, 1, (2,))


def actions_sent(space, steps=64, **options):
    env = AnySpaces(BOX, space)
    _, ppo = quick_fit(lambda: env, steps, data={"num_envs": 1}, **options)
    return np.array(env.actions), ppo


def test_a_discrete_that_starts_below_zero():
    assert set(actions_sent(spaces.Discrete(3, start=-1))[0]) == {-1, 0, 1}


def test_uneven_bounds_are_spanned_and_the_unclipped_sample_is_scored():
    low, high = np.float32([1000, -1e-3, 5, -np.inf]), np.float32([1010, 3e-3, np.inf, np.inf])
    spy, model = Batches(), {"lr": 1e-9, "rollout_steps": 512}
    sent, ppo = actions_sent(
        spaces.Box(low, high), 512, model=model, callbacks=[spy], algorithm=Watched
    )
    assert np.median(sent, 0) == pytest.approx([1005, 1e-3, 6, 0], abs=0.5)
    assert sent.min(0)[:3].tolist() == low[:3].tolist()
    assert sent.max(0)[:2].tolist() == high[:2].tolist()
    sample = spy.seen[0]["action"][0]
    assert sample.abs().max() > 1.5
    expected = torch.distributions.Normal(0, math.exp(-0.5)).log_prob(sample).sum(1)
    torch.testing.assert_close(ppo.seen[0][0].old_log_prob, expected, atol=0.3, rtol=0)


def test_a_mixed_actions_log_probability_and_entropy_are_the_sums_of_its_parts():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,)), spaces.MultiBinary(1)])
    network = lit_rl.PPO(network={"log_std_init": 0}).build_policy(BOX, space).network
    mask = torch.tensor([[1, 0, 1, 1, 1]]).bool()
    distribution = network.distribution({"observation": torch.zeros(1, 2), "action_mask": mask})
    gaussian = -0.5 * math.log(2 * math.pi)
    log_prob = distribution.log_prob(torch.tensor([[2.0, 2, 1]]))
    assert log_prob.item() == pytest.approx(gaussian - 2 + 2 * math.log(0.5))
    assert distribution.entropy().item() == pytest.approx(0.5 - gaussian + 2 * math.log(2))


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 1, 1, 1],
        np.array([True, False, True, True, True]),
        {"a": np.int8([1, 0, 1])},
        {"a": [1, 0, 1], "b": None, "c": ([1, 1],)},
    ],
    ids=str,
)
def test_a_mask_may_be_flat_or_mirror_the_space(mask):
    space = spaces.Dict(a=spaces.Discrete(3), b=BOX, c=spaces.MultiDiscrete([2]))
    assert ActionCodec(space).encode_mask(mask).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize("way", ["key", "info", "method", "list"])
def test_2000_actions_with_changing_masks(way):
    data = {"env_kwargs": {"way": way, "size": 2000}}
    model = {"objective": {"entropy_coef": 0.1}}
    run, _ = quick_fit("tests.space_envs:Legal", data=data, model=model, eval_every=32)
    for row in run.metrics():  # the env raises on an illegal action, in evaluation too
        assert 0 < row["entropy"] < math.log(4)
        assert math.isfinite(row["grad_norm"])
        assert row["skipped_updates"] == 0


def test_one_mask_for_each_head_of_a_multi_discrete():
    class Heads(gym.Env):
        observation_space, action_space = BOX, spaces.MultiDiscrete([5, 2])

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.banned = self.np_random.integers([5, 2])
            masks = tuple(
                np.int8(np.arange(n) != x) for n, x in zip([5, 2], self.banned, strict=True)
            )
            return np.zeros(2, np.float32), {"action_mask": masks}

        def step(self, action):
            assert (action != self.banned).all()
            return np.zeros(2, np.float32), 0.0, True, False, {}

    run, _ = quick_fit(Heads, eval_every=32)
    assert run.metrics()[0]["entropy"] == pytest.approx(math.log(4), abs=1e-3)


def test_a_loaded_policy_asks_for_the_mask_that_it_learnt_with():
    policy = lit_rl.load(quick_fit(lambda: Legal("info"))[0].last_checkpoint)
    assert policy.act(0, np.arange(12) == 6) == 7
    with pytest.raises(lit_rl.InputError, match="action_mask"):
        policy.act(0)


def test_a_mask_narrows_a_list_and_may_not_have_unknown_keys():
    env = Legal("list")
    policy = lit_rl.PPO().build_policy(env.observation_space, env.action_space)
    for place in (2, 4):
        assert (
            policy.act({"state": 0, "legal_actions": (3, 5)}, np.arange(12) == place) == place + 1
        )
    with pytest.raises(lit_rl.InputError, match="'moves'"):
        ActionCodec(spaces.Dict(move=spaces.Discrete(2))).encode_mask({"moves": [1, 0]})


def test_an_unbounded_integer_action_starts_near_zero():
    sent, _ = actions_sent(spaces.Box(-np.inf, np.inf, (1,), np.int64))
    assert 0 < abs(sent).max() < 10


def test_candidates_score_as_the_same_actions_would_among_all():
    env = Legal("list")
    network = lit_rl.PPO().build_policy(env.observation_space, env.action_space).network
    torch.nn.init.normal_(network.action_head.query.weight)

    def distribution(ids, present):
        arrays = {
            "observation/state": [1],
            "legal_actions": [ids],
            "legal_actions:present": [present],
        }
        return network.distribution({key: torch.tensor(value) for key, value in arrays.items()})

    everything = distribution(list(range(12)), [True] * 12).places.logits[0, 0]
    expected = torch.distributions.Categorical(logits=everything[[0, 7, 3]])
    listed = distribution([7, 0, 3, 0, 0], [True, True, True, False, False])
    found = torch.cat([listed.log_prob(torch.tensor([[x]])) for x in (0.0, 7.0, 3.0)])
    torch.testing.assert_close(found, expected.logits)
    torch.testing.assert_close(listed.entropy()[0], expected.entropy())
    assert listed.mode().item() == [0, 7, 3][expected.mode]


@pytest.mark.parametrize("way", ["info", "now and then"])
@pytest.mark.usefixtures("without_inductor")
def test_the_compiled_path_obeys_masks_as_the_eager_one_does(way):
    class Sometimes(Legal):
        def deal(self):
            observation, info = super().deal()
            if way == "now and then" and self.time == 0:
                self.mask[:] = 1
                return observation, {}
            return observation, info

    runs = [
        quick_fit(lambda: Sometimes("info"), model={"compile": mode, "hidden_sizes": [8]})
        for mode in (True, False)
    ]
    assert runs[0][1].compiler.fallback_reason is None
    torch.testing.assert_close(*(ppo.policy.state_dict() for _, ppo in runs), atol=1e-5, rtol=0)
