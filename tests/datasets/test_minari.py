"""Writing datasets, and reading them back."""

import warnings

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import lit_rl
from lit_rl.data.datasets.episodes import Dataset, Reading
from lit_rl.data.datasets.streams import Streams
from lit_rl.experiments.cli.main import main
from tests.helpers import Batches, fit
from tests.space_envs import AnySpaces

LEGAL = "tests.space_envs:Legal"


def test_minari_replays_what_a_run_played(capsys):
    run, _ = fit("Pendulum-v1")
    main(["record", str(run.dir), "--dataset=swing/first-v0", "--episodes=2", "--max_steps=9"])
    assert {"2", "18"} <= set(capsys.readouterr().out.split())
    dataset, policy = minari.load_dataset("swing/first-v0"), lit_rl.load(run)
    env, (metadata,) = dataset.recover_environment(), dataset.storage.get_episode_metadata([1])
    episode, (observation, _) = dataset[1], env.reset(seed=metadata["seed"])
    for time in range(9):
        assert data_equivalence(observation, episode.observations[time])
        assert data_equivalence(policy.act(observation), episode.actions[time])
        observation, reward, *_ = env.step(episode.actions[time])
        assert reward == episode.rewards[time]
    assert episode.truncations.tolist() == [False] * 8 + [True]
    with pytest.raises(lit_rl.InputError, match="swing/first-v0"):
        lit_rl.record(run, "swing/first-v0")
    assert len(minari.load_dataset("swing/first-v0")) == 2


def test_every_space_that_minari_stores_comes_back_as_it_was():
    observed = spaces.Dict(
        [
            ("z", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])),
            ("image", spaces.Box(0, 255, (40, 40, 3), np.uint8)),
            ("ids", spaces.MultiDiscrete([2, 4])),
            ("text", spaces.Text(5)),
        ]
    )
    actions = spaces.Dict(gear=spaces.Discrete(2, start=1), push=spaces.Box(2, 6, (2, 1)))
    seen, taken = [], []

    def player(observation):
        seen.append(observation)
        taken.append(actions.sample())
        return taken[-1]

    lit_rl.record(player, "all-v0", 1, env=lambda: AnySpaces(observed, actions), max_steps=3)
    dataset = Dataset("it", "all-v0", None, Reading(["text"]))
    for time, (observation, action) in enumerate(zip(seen, taken, strict=True)):
        found = {key: x[time] for key, x in dataset[0].observations.items()}
        np.testing.assert_equal(found, dataset.codec.encode(observation))
        assert data_equivalence(dataset.codec.actions.decode(dataset[0].actions)[time], action)


def test_the_episodes_before_a_failure_are_kept(notices):
    def player(observation):
        calls.append(0)
        return 0 if len(calls) < 8 else 5

    calls = []
    with pytest.raises(lit_rl.InputError, match=r"5 .*Discrete\(2\)"):
        lit_rl.record(player, "cut-v0", 9, env="CartPole-v1", max_steps=3)
    assert len(minari.load_dataset("cut-v0")) == 2
    assert " 2 episodes" in notices.text


@pytest.mark.parametrize("steps", [1, 5, 40])
def test_streams_give_each_step_once_a_pass_and_hold_few_episodes(steps, monkeypatch):
    monkeypatch.setattr("lit_rl.data.datasets.episodes._CACHE_BYTES", 500)

    def episode(index):
        numbers = [np.float32([index, time]) for time in range(2 + index % 5)]
        made = [{"observation": x, "action": 0, "reward": x.sum(), "done": False} for x in numbers]
        return [*made[:-2], made[-2] | {"done": index % 2, "next_observation": numbers[-1]}]

    source = lit_rl.Episodes(
        list(map(episode, range(20))), spaces.Box(0, 99, (2,)), spaces.Discrete(1)
    )
    streams = Streams(Dataset("it", source, None), range(20), 1, seed=steps)
    batch = torch.cat([streams.batch(steps) for _ in range(120 // steps)], 1)[0]
    now, following = batch["observation"], batch["next"]
    assert len(streams._open) <= 1 < len(streams._dataset._cached) < 10
    assert [len(x.unique(dim=0)) for x in now.split(60)] == [60, 60]
    assert not now[:60].equal(now[60:])
    assert following["observation"].equal(now + torch.tensor([0, 1]))
    assert following["reward"][:, 0].equal(now.sum(1).double())
    assert following["done"][:, 0].equal(now[:, 1] == now[:, 0] % 5)
    assert following["terminated"].equal(following["done"] & (now[:, :1] % 2 == 1))


@pytest.mark.parametrize("seed", range(20))
def test_the_streams_of_all_ranks_cover_every_step_in_the_first_pass(seed):
    rng = np.random.default_rng(seed)
    lengths, (count, ranks) = rng.integers(1, 30, rng.integers(1, 9)), rng.integers(1, 6, 2)
    episodes = [
        [
            {"observation": np.float32([index, x]), "action": 0, "reward": 0, "done": x == n - 1}
            for x in range(n)
        ]
        for index, n in enumerate(lengths)
    ]
    dataset = Dataset("it", episodes, (spaces.Box(0, 99, (2,)), spaces.Discrete(1)))
    order, steps = rng.permutation(len(lengths)).tolist(), -(-lengths.sum() // (count * ranks))
    streams = [Streams(dataset, order, count, rank, (rank, ranks)) for rank in range(ranks)]
    seen = torch.cat([x.batch(steps)["observation"].flatten(0, 1) for x in streams])
    assert len(seen.unique(dim=0)) == lengths.sum()


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [
        ({}, True),
        ({"truncated": True}, False),
        ({"timeouts": 1.0}, False),
        ({"TimeLimit.truncated": True}, False),
        ({"truncated": True, "terminated": True}, True),
        ({"done": False, "terminated": True}, True),
    ],
)
def test_the_flags_beside_done_are_read(flags, terminated):
    step = {"observation": 0, "action": 0, "reward": 0, "done": True, "next_observation": 1}
    assert Dataset("it", [[step | flags]], (spaces.Discrete(2),) * 2)[0].terminated == terminated


def walk_of(*places, **last):
    steps = [{"observation": x, "action": 0, "reward": x, "done": False} for x in places]
    return [*steps[:-1], steps[-1] | last]


def test_a_time_out_that_led_nowhere_known_is_left_out():
    both = (spaces.Discrete(9),) * 2
    episode = Dataset("it", [walk_of(4, 5, 6, done=True, truncated=True)], both)[0]
    assert episode.observations["observation"].ravel().tolist() == [4, 5, 6]
    assert (episode.rewards.tolist(), episode.terminated) == ([4, 5], False)
    with pytest.raises(lit_rl.InputError, match="next_observation"):
        Dataset("it", [walk_of(4, done=True, truncated=True)], both)


@pytest.mark.parametrize(
    ("end", "seen"),
    [
        ({"truncated": True}, [0, 1]),
        ({"terminated": True}, [0, 1, 1]),
        ({"timeout": True}, [0, 1]),
        ({"next_observation": 2}, [0, 1, 2]),
    ],
)
def test_two_episodes_in_one_list_are_split(end, seen):
    both, second = (spaces.Discrete(9),) * 2, walk_of(0, 1, done=True)
    dataset = Dataset("it", [walk_of(0, 1, **end) + second], both)
    assert [dataset[x].observations["observation"].tolist() for x in (0, 1)] == [seen, [0, 1, 1]]
    joined = walk_of(7, 8, next_observation=0) + second
    assert Dataset("it", [joined], both).lengths.tolist() == [4]


def minaris_own(shape, values, is_jpeg):
    """Write a dataset of one step, whose part `grid` holds these values. Return that part."""
    grids = np.random.default_rng(0).choice(np.uint8(values), size=(2, *shape))
    step = {"actions": [0], "rewards": [0.0], "terminations": [True], "truncations": [False]}
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author
        minari.create_dataset_from_buffers(
            "grids-v0",
            [minari.data_collector.EpisodeBuffer(observations={"grid": grids}, **step)],
            observation_space=spaces.Dict(grid=spaces.Box(0, 255, shape, np.uint8)),
            action_space=spaces.Discrete(2),
            jpeg_encoding=is_jpeg,
        )
    return grids


def first_observation(dataset):
    """Of the part `grid`, as a clone learns from it."""
    keys = {"model": {"rollout_steps": 1}, "callbacks": [spy := Batches()]}
    fit(None, 1, algorithm=lit_rl.BC, data={"dataset": dataset, "num_envs": 1}, **keys)
    return spy.seen[0]["observation/grid"][0, 0].numpy()


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        ((32, 32), range(6)),
        ((32, 32), [0, 1, 2, 100, 200]),
        ((64, 64), [0, 255]),
        ((32, 32, 3), [0, 1, 2, 100, 200]),
        ((40, 40, 3), range(6)),
    ],
)
def test_a_grid_that_minari_stored_as_jpeg_is_refused(shape, values):
    grids = minaris_own(shape, values, is_jpeg=True)
    assert (minari.load_dataset("grids-v0")[0].observations["grid"] != grids).any()
    with pytest.raises(lit_rl.InputError, match=r"grid.*JPEG.*jpeg_encoding=False"):
        first_observation("grids-v0")


@pytest.mark.parametrize(("shape", "is_jpeg"), [((40, 40, 3), True), ((32, 32), False)])
def test_a_colour_picture_in_jpeg_is_only_named_and_a_raw_grid_is_read_as_it_was(
    shape, is_jpeg, notices
):
    grids = minaris_own(shape, range(256), is_jpeg)
    has_changed = (first_observation("grids-v0") != grids[0]).any()
    assert ("JPEG" in notices.text) == is_jpeg == has_changed


def test_a_grey_picture_in_jpeg_can_be_given_as_episodes():
    minaris_own((40, 40), range(256), is_jpeg=True)
    stored = minari.load_dataset("grids-v0")
    episodes = lit_rl.Episodes(list(stored), stored.observation_space, stored.action_space)
    np.testing.assert_array_equal(first_observation(episodes), stored[0].observations["grid"][0])


def test_actions_that_would_be_misread_are_refused():
    one, choices = spaces.Discrete(1), [("a", spaces.Discrete(2)), ("b", spaces.Discrete(3))]
    for theirs, ours, message in [
        (spaces.Box(-1, 1), spaces.Box(-2, 2), "data.wrappers"),
        (spaces.Dict(choices), spaces.Dict(choices[::-1]), "order"),
    ]:
        with pytest.raises(lit_rl.InputError, match=message):
            Dataset("it", lit_rl.Episodes([], one, theirs), (one, ours))


def test_minari_keeps_the_order_of_an_actions_parts():
    actions = spaces.Dict([("b", spaces.Discrete(3)), ("a", spaces.Discrete(2))])
    lit_rl.record("random", "parts-v0", 1, env=lambda: AnySpaces(spaces.Discrete(2), actions))
    assert len(Dataset("it", "parts-v0", (spaces.Discrete(2), actions)).lengths) == 1


@pytest.mark.parametrize(
    ("env", "kwargs", "key", "value", "message"),
    [
        ("Pendulum-v1", {}, "observations", np.nan, "observation.*NaN"),
        ("Pendulum-v1", {}, "rewards", np.inf, "reward.*infinite"),
        ("Pendulum-v1", {}, "actions", np.nan, "nan.*Box"),
        ("Pendulum-v1", {}, "terminations", True, "terminated"),
        ("Pendulum-v1", {}, "truncations", True, "truncated"),
        ("Taxi-v4", {}, "observations", 999, "observation.*999"),
        ("Taxi-v4", {}, "infos/action_mask", False, "action.*legal"),
    ],
)
def test_a_bad_step_is_named_before_training(env, kwargs, key, value, message, tmp_path):
    dataset = lit_rl.record("random", "bad-v0", 3, env=env, env_kwargs=kwargs, max_steps=5)
    with h5py.File(f"{dataset.spec.data_path}/main_data.hdf5", "a") as file:
        file[f"episode_1/{key}"][3] = value
    with pytest.raises(lit_rl.InputError, match=f"data.dataset.*episode 1.*step 3.*{message}"):
        fit(env, algorithm=lit_rl.BC, data={"dataset": "bad-v0"})
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("env", "algorithm", "data", "message"),
    [
        (None, lit_rl.BC, {"dataset": "swin-v0"}, "swin-v0.*swing-v0"),
        ("CartPole-v1", lit_rl.BC, {"dataset": "swing-v0"}, "observation.*Box"),
        ("Pendulum-v1", lit_rl.BC, {}, "BC.*data.dataset"),
        ("Pendulum-v1", lit_rl.BC, {"dataset": []}, "data.dataset.*episode"),
        (None, lit_rl.BC, {"dataset": [[]]}, "lit_rl.Episodes"),
        (None, lit_rl.PPO, {"dataset": "swing-v0"}, "BC.*TD7"),
        (None, lit_rl.SAC, {"dataset": "swing-v0"}, "data.demonstrations"),
        (None, lit_rl.TD7, {"dataset": "swing-v0", "held_out": 0.1}, "held_out.*BC"),
        ("Pendulum-v1", lit_rl.PPO, {"demonstrations": "swing-v0"}, "data.demonstrations"),
        (None, lit_rl.BC, {"dataset": "swing-v0", "env_kwargs": {"g": 1}}, r"data.env\b"),
        (None, lit_rl.PPO, {}, r"data.env\b"),
    ],
)
def test_what_does_not_fit_is_refused(env, algorithm, data, message):
    lit_rl.record("random", "swing-v0", 1, env="Pendulum-v1", max_steps=2)
    with pytest.raises(lit_rl.InputError, match=message):
        fit(env, algorithm=algorithm, data=data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": "no version"}, "robot/expert-v0.*no version"),
        ({"dataset": "plain"}, "plain.*version"),
        ({"dataset": "a/b-v0"}, "a/b-v0.*characters"),
        ({"dataset": "../b-v0"}, "b-v0.*letters"),
        ({"env": None}, "--env"),
        ({"sample": True}, "sample"),
        ({"env": LEGAL, "env_kwargs": {"way": "list"}}, "Sequence"),
        ({"env": "tests.agent_envs:Nim"}, "agents"),
        ({"env": lambda: gym.make_vec("CartPole-v1")}, "Gymnasium"),
    ],
)
def test_what_cannot_be_recorded(arguments, message):
    with pytest.raises(lit_rl.InputError, match=message):
        lit_rl.record("random", **{"dataset": "a-v0", "env": "CartPole-v1"} | arguments)
    assert not minari.list_local_datasets()
