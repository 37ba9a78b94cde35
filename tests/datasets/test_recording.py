"""No stop, full disk, torn file or reader costs `record` a finished episode."""

import resource
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import lit_rl
from lit_rl.experiments.cli.main import main
from tests.helpers import TRAIN, fit
from tests.jobs import launch

DATA = Path("datasets/poles-v0/data")


class Noisy(gym.Env):
    """It draws from NumPy's global generator."""

    observation_space, action_space = gym.spaces.Box(0, 1, (500,), float), gym.spaces.Discrete(2)

    def __init__(self, url="", api_key="", steps=2):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        self.left = self.steps
        return np.random.random(500), {}

    def step(self, action):
        self.left -= 1
        return np.random.random(500), float(action), self.left == 0, False, {}


def record(name="poles-v0", episodes=6, at_step=None, **keys):
    """Calls `at_step(n)` before the env's step n."""
    steps = iter(range(10**6))

    def player(observation):
        at_step and at_step(next(steps))
        return int(observation[0] > 0.5)

    return lit_rl.record(player, name, episodes, **{"env": Noisy} | keys)


def stop_after(episodes, **keys):
    def stop(step):
        if step == 2 * episodes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record(at_step=stop, **keys)


def contents(name="poles-v0"):
    return [vars(episode) for episode in minari.load_dataset(name)]


def assert_whole():
    record("unbroken-v0")
    assert data_equivalence(contents(), contents("unbroken-v0"), exact=True)
    assert len({x["observations"].tobytes() for x in contents()}) == 6
    assert sorted(x.name for x in DATA.iterdir()) == ["main_data.hdf5", "metadata.json"]
    assert not list(Path("datasets").glob(".*.partial"))


def test_signals_at_random_moments_lose_nothing():
    command = [TRAIN[0], "-m", "benchmarks.record_stops", "--stops=12"]
    with launch(command, ranks=2) as job:  # which starts it warm
        assert job.finish() == 0, job.output
    assert {"stops: 12", "lost: 0", "wrong: 0"} <= set(job.output.splitlines())


def test_only_the_same_request_goes_on():
    stop_after(3)
    for change in ({"seed": 1}, {"env_kwargs": {"steps": 3}}, {"max_steps": 1}):
        with pytest.raises(lit_rl.InputError, match=min(change)):
            record(**change)
    with pytest.raises(lit_rl.InputError, match="player"):
        lit_rl.record("random", "poles-v0", env=Noisy)
    with h5py.File(DATA / "main_data.hdf5") as file:
        assert len(file) == len(contents()) == 3
    played = []
    record(at_step=played.append)
    assert len(played) == 6
    assert_whole()


def test_what_the_envs_function_reads_is_part_of_the_request():
    def with_steps(steps):
        return lambda: Noisy(steps=steps)

    stop_after(3, env=with_steps(2))
    with pytest.raises(lit_rl.InputError, match="function"):
        record(env=with_steps(3))


def test_a_run_goes_on_only_with_the_same_weights():
    run, other = (fit(steps=1, seed_everything=seed)[0] for seed in (1, 2))
    with file_limit(20_000), pytest.raises(lit_rl.RunError):
        lit_rl.record(run, "poles-v0", 9, sample=True)
    with pytest.raises(lit_rl.InputError, match="player"):
        lit_rl.record(other, "poles-v0", 9, sample=True)
    for name in ("poles-v0", "unbroken-v0"):
        lit_rl.record(run, name, 12, sample=True)
    assert data_equivalence(contents(), contents("unbroken-v0"), exact=True)


def test_fewer_episodes_finish_a_stopped_dataset_with_all_that_it_has():
    stop_after(3)
    assert len(record(episodes=1)) == 3
    assert not (DATA / "episodes").exists()


@pytest.mark.parametrize(
    "name", ["metadata.json", "main_data.hdf5", "episodes/1.hdf5", "episodes/request.json"]
)
def test_a_torn_file_is_written_again(name):
    stop_after(4)
    (DATA / name).write_bytes((DATA / name).read_bytes()[:-20])
    played = []
    record(at_step=played.append)
    assert len(played) == (6 if name == "episodes/1.hdf5" else 4)
    assert_whole()


@contextmanager
def file_limit(size):
    """Writes beyond this size fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("size", "kept"), [(10_000, 2), (50_000, 6)])
def test_a_full_disk_gives_one_line_and_keeps_the_episodes(size, kept, capsys):
    command = ["record", "random", "--env=tests.datasets.test_recording:Noisy", "--episodes=6"]
    with file_limit(20_000), pytest.raises(SystemExit):  # an episode fits, but not two
        main([*command, "--dataset=poles-v0", "--episodes=2"])
    capsys.readouterr()
    with file_limit(size), pytest.raises(SystemExit) as stop:
        main([*command, "--dataset=poles-v0"])
    (line,) = [x for x in capsys.readouterr().err.splitlines() if "already" not in x]
    assert stop.value.code == 1
    assert "poles-v0/data" in line
    assert f" {kept} episodes" in line
    assert len(contents()) == kept
    main([*command, "--dataset=poles-v0"])
    assert len(contents()) == 6


def test_readers_that_hold_the_files_see_the_finished_episodes_and_stop_nothing():
    held = []

    def read(step):
        if step >= 2:
            assert len(contents()) == step // 2
            held.append(minari.load_dataset("poles-v0").iterate_episodes())
            next(held[-1])  # it now has the main file open
            with pytest.raises(lit_rl.InputError, match=r"process.*poles-v0"):
                record()

    record(at_step=read)
    assert_whole()


def test_minari_lists_and_appends_to_what_was_recorded():
    dataset = record("lab/arm/poles-v0", 2)
    assert minari.namespace.list_local_namespaces() == ["lab", "lab/arm"]
    assert list(minari.list_local_datasets()) == ["lab/arm/poles-v0"]
    fields = vars(dataset[0]) | {"id": None}
    dataset.update_dataset_from_buffer([minari.data_collector.EpisodeBuffer(**fields)])
    assert [len(x["rewards"]) for x in contents("lab/arm/poles-v0")] == [2] * 3


def test_secrets_reach_the_env_and_no_file(monkeypatch):
    secrets = {"api_key": "made-up-SECRET", "url": "https://me:made-up-SECRET@db.invalid/x"}
    given = []
    spec = gym.envs.registration.EnvSpec("Noisy-v0", "tests.datasets.test_recording:Noisy")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    watch = lambda env: given.append(env.spec.kwargs) or env  # noqa: E731
    with file_limit(30_000), pytest.raises(lit_rl.RunError):
        lit_rl.record("random", "poles-v0", env=spec.id, env_kwargs=secrets, wrappers=[watch])
    assert given == [secrets]
    assert minari.load_dataset("poles-v0").env_spec.id == spec.id
    assert not [x for x in Path().rglob("*") if x.is_file() and b"SECRET" in x.read_bytes()]


def test_a_folder_that_cannot_be_written_is_named(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("MINARI_DATASETS_PATH", "file/datasets")
    with pytest.raises(lit_rl.InputError, match=r"file/datasets.*MINARI_DATASETS_PATH"):
        record()
    with pytest.raises(lit_rl.InputError, match="poles-v0"):
        fit(None, algorithm=lit_rl.BC, data={"dataset": "poles-v0"})


def test_a_run_whose_env_is_a_function_is_given_it_again():
    def make():
        return gym.make("CartPole-v1")

    run, _ = fit(make, 1)
    with pytest.raises(lit_rl.InputError, match="env="):
        lit_rl.record(run, "poles-v0", 1)
    assert len(lit_rl.record(run, "poles-v0", 1, env=make)) == 1


def test_a_run_plays_at_its_curriculums_level():
    level = lit_rl.Curriculum("steps", {0: 5}, envs="both")
    run, _ = fit("tests.datasets.test_recording:Noisy", callbacks=[level], eval_every=256)
    assert lit_rl.record(run, "level-v0", 1).total_steps == 5
    assert lit_rl.record(run, "other-v0", 1, env_attrs={"steps": 3}).total_steps == 3


def test_an_episode_lasts_as_long_as_its_env_allows(monkeypatch):
    monkeypatch.setattr("lit_rl.policy.playing.MAX_EPISODE_STEPS", 50)
    assert lit_rl.record("random", "swing-v0", 1, env="Pendulum-v1").total_steps == 200
