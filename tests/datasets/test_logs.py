"""Logs as tables and arrays."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import lit_rl
from lit_rl.data.datasets.episodes import Dataset, Reading
from lit_rl.data.datasets.tables import CsvFormat
from tests.helpers import assert_same_weights, fit, warnings_in, weights

SPACES = spaces.Box(-99, 99, (1,)), spaces.Box(-2, 2, (1,))
TEXT = "site,x,u,r,end\na,1,0.5,1,0\nb,11,1,2,0\na,2,-1,3,1\nb,12,2,4,0\nb,13,0,5,0\n"
NAMES = {"observation": ["x"], "action": "u", "reward": "r", "episode": "site", "terminated": "end"}
# Each episode's observations, actions in the bounds' unit, rewards, and whether it terminated.
EXPECTED = [([1, 2, 2], [0.25, -0.5], [1, 3], True), ([11, 12, 13], [0.5, 1], [2, 4], False)]


def read(source, columns=None, known=SPACES, **csv):
    return Dataset("data.dataset", source, known, Reading((), columns or {}, CsvFormat(**csv)))


def episodes(dataset):
    found = (dataset[x] for x in range(len(dataset.lengths)))
    return [
        (
            x.observations["observation"][:, 0].tolist(),
            x.actions[:, 0].tolist(),
            x.rewards.tolist(),
            x.terminated,
        )
        for x in found
    ]


def saved(content, name="log.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def test_each_form_gives_the_same_episodes():
    frame = pd.read_csv(saved(TEXT))
    frame.to_parquet("log.parquet")
    arrays = {name: np.array(x.tolist()) for name, x in frame.items()}
    np.savez("log.npz", **arrays)
    sources = "log.csv", Path("log.parquet"), "log.npz", frame, frame.set_index("site"), arrays
    for source in (*sources, lit_rl.Episodes(frame, *SPACES)):
        assert episodes(read(source, NAMES)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "csv"),
    [
        ("\ufeff" + TEXT.replace("\n", "\r\n"), {}),
        (TEXT.replace("\n", ",,\n") + ",,,,,,\n\n", {}),
        (TEXT.replace(",", ", ").replace(" 0\n", " FALSE\n").replace(" 1\n", " TRUE\n"), {}),
        (TEXT.replace(",", ";").replace(".", ","), {"sep": ";", "decimal": ","}),
        ("My log\n\n" + TEXT, {"skiprows": 2}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
    ],
    ids=range(6),
)
def test_a_file_as_a_spreadsheet_saves_it(content, csv):
    assert episodes(read(saved(content), NAMES, **csv)) == EXPECTED
    if csv:
        with pytest.raises(lit_rl.InputError, match=f"data.csv.{next(iter(csv))}"):
            read("log.csv", NAMES)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("12,2", "12,", "row 5, column u: the value is missing"),
        ("b,12", "\n,12", "row 6, column site: the value is missing"),
        ("12,2", "12,2 kW", "row 5, column u.*2 kW.*not a number"),
        ("0.5", '"0,5"', "row 2, column u.*data.csv.decimal"),
        ("0.5", "0,5", "can't be read.*decimal"),
        ("12,2", "inf,2", "row 5, column x.*infinite"),
        ("3,1", "3,2", "row 4, column end.*true or false"),
        ("site,x", "site,xx", "no column x"),
        ("r,end", "r,end,u", "two of its columns are called u"),
    ],
)
def test_a_fault_is_named_by_row_and_column(old, new, message):
    with pytest.raises(lit_rl.InputError, match=f"log.csv: .*{message}"):
        read(saved(TEXT.replace(old, new)), NAMES)


def test_an_npz_file_is_not_unpickled():
    np.savez("log.npz", observations=np.array([{}], object))
    with pytest.raises(lit_rl.InputError, match="can't be read"):
        read("log.npz")


@pytest.mark.parametrize("seed", range(8))
def test_arrays_and_lists_keep_every_true_transition_and_invent_none(seed):
    rng, time = np.random.default_rng(seed), np.arange(60.0)
    ends, cuts = rng.random((2, 60)) < 0.15
    following = np.where(ends | cuts, -time, time + 1)
    log = {
        "observations": time[:, None],
        "actions": np.zeros((60, 1)),
        "rewards": time,
        "terminals": ends,
    }
    rows = [
        {"observation": [t], "next_observation": [x], "action": [0], "reward": t, "done": end}
        for t, x, end in zip(time, following, ends, strict=True)
    ]

    def transitions(source):
        return [
            (seen[t], seen[t + 1], reward, is_end and t == len(rewards) - 1)
            for seen, _, rewards, is_end in episodes(read(source))
            for t, reward in enumerate(rewards)
        ]

    true = list(zip(time, following, time, ends, strict=True))
    assert transitions(log | {"next_observations": following}) == transitions([rows]) == true
    known = [
        (t, t if end else x, t, end)
        for (t, x, _, end), cut in zip(true, cuts, strict=True)
        if end or not (cut or t == 59)
    ]
    assert transitions(log | {"timeouts": cuts}) == known


def test_the_usual_names_and_the_spaces_of_the_data():
    frame = pd.DataFrame({f"obs_{x}": [x, 0.0] for x in (10, 2, 1)} | {"action": [1, 2]})
    dataset = read(frame, known=None)
    assert (dataset.observation_space.shape, dataset.action_space) == ((3,), spaces.Discrete(3))
    assert dataset[0].observations["observation"][0].tolist() == [1, 2, 10]
    assert dataset.lengths.tolist() == [2]  # without rewards, the last row is of use too
    columns = {"observation": {"a": "obs_1", "b": ["obs_2", "obs_10"]}, "action": "obs_10"}
    dataset = read(frame / 4, columns, None)
    assert dataset.action_space == spaces.Box(0, 2.5, (1,))
    assert dataset[0].observations["observation/b"][0].tolist() == [0.5, 2.5]


def test_masks_and_ids_are_checked():
    known = spaces.Discrete(3, start=1), spaces.Discrete(2)
    log = {"observations": [1, 3], "actions": [0, 1], "action_masks": [[1, 0], [0, 1]]}
    assert read(log, known=known)[0].observations["observation"].tolist() == [0, 2, 2]
    for key, values in {
        "observations": [1, 4],
        "actions": [0, 0.5],
        "action_masks": [[1, 0]] * 2,
    }.items():
        with pytest.raises(lit_rl.InputError, match=f"row 1, column {key}"):
            read(log | {key: values}, known=known)


def test_actions_are_clipped_unless_their_unit_is_wrong():
    log = {"observations": np.zeros(4), "actions": np.array([-3, 1, 2, 2.5])}
    assert episodes(dataset := read(log))[0][1] == [-1, 0.5, 1, 1]
    assert "50% of the actions" in dataset.summary
    with pytest.raises(lit_rl.InputError, match="unit"):
        read(log | {"actions": np.array([0, 0, 0, 100.0])})


def test_one_long_log_without_rewards_is_cloned_and_resumes_exactly(capsys):
    x = np.random.default_rng(0).uniform(-1, 1, 2000)
    data = {
        "dataset": pd.DataFrame({"x": x, "u": 30 * x}),
        "columns": {"observation": "x", "action": "u"},
    }

    def train(steps, folder):
        model = {"compile": False, "optimizer": {"decay_steps": 60_000}}
        return lit_rl.train(data=data, model=model, total_steps=steps, run_dir=folder)

    run = train(60_000, "a")
    assert lit_rl.load(run).act(np.float32([0.5])) == pytest.approx(15, abs=2)
    assert "held-out loss" in capsys.readouterr().err
    train(20_000, "b")
    assert_same_weights(weights(train(60_000, "b")), weights(run))
    with pytest.raises(lit_rl.InputError, match="no rewards"):
        fit(None, algorithm=lit_rl.TD7, data=data)


def test_auto_takes_a_table_of_demonstrations():
    frame = pd.DataFrame({"observation": [0.0, 0.5], "action": 12.0, "reward": 0.0, "done": True})
    data = {"env": "tests.envs:Aim-v0", "demonstrations": frame}
    assert lit_rl.train(data=data, total_steps=100).config()["model"]["class_path"] == "lit_rl.SAC"


def test_a_point_beside_a_decimal_comma_is_refused():
    with pytest.raises(lit_rl.InputError, match=r"row 3.*thousands"):
        read(saved("obs;action\n0,5;0\n1.234;0\n"), sep=";", decimal=",")


def test_an_empty_row_changes_no_type():
    dataset = read(
        saved("obs,action_0,action_1,done\n1,0,2,False\n\n2,1,0,True\n,,,\n"), known=None
    )
    assert dataset.action_space == spaces.MultiDiscrete([2, 3])
    assert dataset[0].terminated


def test_done_ends_an_episode_beside_a_named_termination():
    log = {"obs": [1, 2, 3], "action": [0, 0, 0], "fell": [0, 0, 1], "done": [1, 0, 1]}
    assert [x[3] for x in episodes(read(log, {"terminated": "fell"}))] == [False, True]


def test_keys_may_end_in_digits_or_be_numbers():
    log = {"observation/t1": [1.0], "observation/t2": [2.0], "action": [12345.678]}
    assert list(read(log, known=None).observation_space) == ["t1", "t2"]
    lit_rl.evaluate("random", 3, env="Blackjack-v1", trace="trace.csv")
    known = spaces.Tuple(map(spaces.Discrete, (32, 11, 2))), spaces.Discrete(2)
    assert len(read("trace.csv", known=known).lengths) == 3


def test_columns_that_leave_the_envs_bounds_are_named(notices):
    read({"obs": [1, 500], "action": [0, 0]})
    assert warnings_in(notices, "50% of the log's column obs")
