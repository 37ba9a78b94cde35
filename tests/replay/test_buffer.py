"""The buffer against a plain list of everything that it was given."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from lit_rl.data.layout import tensordict
from lit_rl.data.replay import files
from lit_rl.data.replay.buffer import ReplayBuffer
from lit_rl.data.replay.records import NO_RECORD
from lit_rl.data.replay.settings import Replay
from lit_rl.envs.spaces.actions import ActionCodec
from lit_rl.envs.spaces.observations import ObservationCodec, stack

GAMMA = 0.9


def new_buffer(capacity, frames=1, n_step=1, folder=None, space=None, prioritized=True, length=1):
    codec = ObservationCodec(
        space or spaces.Box(0, 1e6, (frames,)), ActionCodec(spaces.Discrete(3))
    )
    settings = Replay(n_step=n_step, folder=folder, prioritized=prioritized and length == 1)
    return ReplayBuffer(settings, capacity, GAMMA, codec, frames, sequence_length=length)


def as_batch(rows):
    """From each env's list of (observation, action, next observation, reward, terminated, done)."""
    steps, shape = [step for row in rows for step in row], (len(rows), len(rows[0]))
    before = stack([step[0] | {"action": np.float32([step[1]])} for step in steps])
    names = ("reward", "terminated", "done")
    after = stack(
        [x[2] | {k: np.array([y]) for k, y in zip(names, x[3:], strict=True)} for x in steps]
    )
    before, after = (
        {k: x.reshape(shape + x.shape[1:]) for k, x in y.items()} for y in (before, after)
    )
    return tensordict(before, shape, next=tensordict(after, shape))


class World:
    """Random episodes whose every frame and action is a different number."""

    def __init__(self, rng, envs, frames):
        self.rng, self.frames, self.count = rng, frames, 0
        self.episodes = []
        self.latest, self.live = np.zeros(envs, int), [None] * envs
        self.restart()

    def number(self):
        self.count += 1
        return self.count

    def restart(self):
        self.latest[:], self.live = NO_RECORD, [None] * len(self.live)

    def step(self, env):
        if self.live[env] is None:
            self.episodes.append([])
            self.live[env] = self.episodes[-1], [self.number() for _ in range(self.frames)]
        episode, seen = self.live[env]
        seen.append(self.number())
        before, after = ({"observation": np.float32(x[-self.frames :])} for x in (seen[:-1], seen))
        terminated, truncated = self.rng.random(2) < 0.08
        episode.append(
            (before, self.number(), after, self.rng.normal(), terminated, terminated or truncated)
        )
        if terminated or truncated:
            self.live[env] = None
        return episode[-1]

    def feed(self, buffer, steps):
        rows = [[self.step(env) for _ in range(steps)] for env in range(len(self.live))]
        buffer.store(as_batch(rows), self.latest)

    def transitions(self, n_step):
        found = {}
        for episode in self.episodes:
            for time, (before, action, *_) in enumerate(episode):
                span = episode[time : time + n_step]
                reward = sum(GAMMA**k * step[3] for k, step in enumerate(span))
                discount = 0 if span[-1][4] else GAMMA ** len(span)
                found[action] = [
                    *before["observation"],
                    reward,
                    discount,
                    *span[-1][2]["observation"],
                ]
        return found


def contents(buffer):
    """Each transition that can be drawn, by its action."""
    drawn = buffer.storage.get(buffer.sampler.weights.nonzero()[0])
    before, after = (drawn[name]["observation"] for name in ("observation", "next_observation"))
    table = np.column_stack([before, drawn["reward"], drawn["discount"], after])
    return dict(zip(drawn["action"][:, 0].tolist(), table.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(30))
def test_n_step_returns_and_frame_stacks_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    envs, frames, n_step, steps = rng.integers(1, 5, 4).tolist()
    capacity = envs * (steps + frames) * (1 + frames) + int(rng.integers(40))
    buffer = new_buffer(capacity, frames, n_step, Path("mapped") if seed % 5 == 0 else None)
    world = World(rng, envs, frames)
    while buffer.storage.written < 3 * capacity:
        if rng.random() < 0.05:
            world.restart()
        world.feed(buffer, steps)
        held, expected = contents(buffer), world.transitions(n_step)
        np.testing.assert_allclose(list(held.values()), [expected[x] for x in held], atol=1e-5)
        # None is missing whose frames are all still there.
        there = set(buffer.storage.columns.arrays["observation"].ravel())
        assert set(held) == {k for k, x in expected.items() if {*x[:frames], x[-1]} <= there}


def test_three_steps_by_hand_over_a_terminal():
    seen = [{"observation": np.float32([time])} for time in range(5)]
    steps = [(seen[t], t, seen[t + 1], 1.0, t == 3, t == 3) for t in range(4)]
    buffer = new_buffer(10, n_step=3)
    buffer.store(as_batch([steps]), np.array([NO_RECORD]))
    targets = [reward + 100 * discount for _, reward, discount, _ in contents(buffer).values()]
    assert targets == pytest.approx([2.71 + 72.9, 2.71, 1.9, 1])


def test_sets_that_grow_and_a_mask_that_comes_late():
    space, latest = spaces.Sequence(spaces.Box(0, 9, (1,))), np.array([NO_RECORD])
    buffer = new_buffer(4, space=space)
    codec = ObservationCodec(space, ActionCodec(spaces.Discrete(3)))
    given = [(1, None), (0, None), (5, [0, 1, 0]), (2, None), (1, None), (3, None)]
    seen = [codec.encode([[size]] * size, mask) for size, mask in given]
    for time in range(5):
        buffer.store(as_batch([[(seen[time], 0, seen[time + 1], 0.0, False, False)]]), latest)
        drawn = buffer.storage.get(latest % 4)
        for name, (size, mask) in zip(
            ("observation", "next_observation"), given[time:], strict=False
        ):
            found = drawn[name]
            assert found["observation"][found["observation:present"]].tolist() == [[size]] * size
            assert found["observation"].shape[1] == max(1, size)
            assert found.get("action_mask", np.ones((1, 3)))[0].tolist() == (mask or [1, 1, 1])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("folder", [None, Path("mapped")])
def test_graphs_come_back_whole_and_take_the_sum_of_their_sizes(seed, folder):
    space, rng = spaces.Graph(spaces.Box(0, 1e6, (2,)), None), np.random.default_rng(seed)
    codec, latest = ObservationCodec(space, ActionCodec(spaces.Discrete(3))), np.array([NO_RECORD])
    sizes = rng.integers(1, 20, 130)
    sizes[rng.integers(90, 130)] = 8000
    seen = [
        codec.encode((np.full((n, 2), t), None, rng.integers(n, size=(n // 2, 2))))
        for t, n in enumerate(sizes)
    ]
    buffer = new_buffer(50, space=space, folder=folder)
    buffer.save_to(Path("saved"))
    for start in range(0, 129, 3):
        steps = [(seen[t], t, seen[t + 1], 0.0, False, False) for t in range(start, start + 3)]
        buffer.store(as_batch([steps]), latest)
    restored = new_buffer(50, space=space)
    assert restored.restore(buffer.state_dict(), Path("saved")) is None
    for each in (buffer, restored):
        drawn = each.storage.get(np.flatnonzero(each.sampler.weights))
        assert sorted(drawn["action"][:, 0]) == list(range(80, 129))
        for row, time in enumerate(drawn["action"][:, 0].astype(int)):
            for key, present in codec.padded.items():
                found = drawn["next_observation"]
                assert found[key][row][found[present][row]].tolist() == seen[time + 1][key].tolist()
    needed = sum(array.nbytes for arrays in seen for array in arrays.values())
    assert sum(column.nbytes for column in buffer.storage.columns.arrays.values()) < 2 * needed
    assert sum(path.stat().st_size for path in Path("saved").iterdir()) < 2 * needed


def saved_buffer(monkeypatch):
    monkeypatch.setattr(files, "_FILE_BYTES", 500)
    buffer, world = new_buffer(120, 3, 2), World(np.random.default_rng(0), 3, 3)
    buffer.save_to(Path("saved"))
    for _ in range(30):
        world.feed(buffer, 4)
        slots = buffer.sample(8)[1]
        buffer.update_priorities(slots, slots % 7)
    return buffer, world, buffer.state_dict()


def test_a_restored_buffer_holds_and_draws_the_same(monkeypatch):
    buffer, _, saved = saved_buffer(monkeypatch)
    files.remove_all_but(Path("saved"), saved["files"])
    restored = new_buffer(120, 3, 2)
    restored.restore(saved, Path("saved"))
    assert contents(restored) == contents(buffer)
    assert (restored.sampler.weights == buffer.sampler.weights).all()
    assert (restored.sample(50)[0]["action"] == buffer.sample(50)[0]["action"]).all()


@pytest.mark.parametrize("capacity", [11, 50, 1000])
def test_a_buffer_of_another_size_keeps_the_newest(capacity, monkeypatch):
    buffer, _, saved = saved_buffer(monkeypatch)
    restored = new_buffer(capacity, 3, 2)
    restored.restore(saved, Path("saved"))
    smaller, larger = sorted([contents(restored), contents(buffer)], key=len)
    assert smaller.items() <= larger.items()
    assert len(restored.storage) >= min(capacity, 120)


def test_a_lost_file_costs_only_what_is_older(monkeypatch):
    buffer, _, saved = saved_buffer(monkeypatch)
    Path("saved", lost := saved["files"][1]).unlink()
    restored = new_buffer(120, 3, 2)
    assert lost in restored.restore(saved, Path("saved"))
    assert len(restored.storage) == buffer.storage.written - files.ids_of(lost).stop > 20
    assert set() < contents(restored).keys() < contents(buffer).keys()
    assert all(contents(buffer)[key] == value for key, value in contents(restored).items())
    assert restored.state_dict()["files"] == saved["files"][2:]


def test_a_save_writes_only_what_is_new_and_spares_the_save_before(monkeypatch):
    buffer, world, first = saved_buffer(monkeypatch)
    before = {path: path.stat().st_mtime_ns for path in Path("saved").iterdir()}
    held, written = contents(buffer), buffer.storage.written
    for _ in range(4):
        world.feed(buffer, 4)
    second = buffer.state_dict()
    new = [files.ids_of(name) for name in second["files"] if name not in first["files"]]
    assert sum(map(len, new)) == buffer.storage.written - written
    assert before == {path: path.stat().st_mtime_ns for path in before}
    restored = new_buffer(120, 3, 2)
    restored.restore(first, Path("saved"))
    assert contents(restored) == held
    files.remove_all_but(Path("saved"), second["files"])
    assert sorted(path.name for path in Path("saved").iterdir()) == second["files"]


@pytest.mark.parametrize("frames", [1, 3])
def test_uniform_draws_cover_the_transitions_evenly_and_nothing_else(frames):
    buffer = new_buffer(60, frames, prioritized=False)
    world = World(np.random.default_rng(0), 2, frames)
    for _ in range(40):
        world.feed(buffer, 1)
    drawn = buffer.sample(100_000)[0]["action"][:, 0]
    actions, counts = np.unique(drawn, return_counts=True)
    assert buffer.storage.oldest > 0
    assert set(actions.tolist()) == contents(buffer).keys()
    assert counts == pytest.approx(np.full(len(counts), counts.mean()), rel=0.1)


@pytest.mark.parametrize("seed", range(12))
def test_sequences_follow_their_episodes_and_go_on_from_a_first_step(seed):
    rng = np.random.default_rng(seed)
    envs, frames, n_step = rng.integers(1, 4, 3).tolist()
    buffer, world = new_buffer(150, frames, n_step, length=6), World(rng, envs, frames)
    buffer.save_to(Path("saved"))
    while buffer.storage.written < 400:
        world.feed(buffer, 3)
    place = {x[1]: (n, t) for n, steps in enumerate(world.episodes) for t, x in enumerate(steps)}
    restored = new_buffer(150, frames, n_step, length=6)
    restored.restore(buffer.state_dict(), Path("saved"))
    drawn, _ = buffer.sample(60, 10)
    actions, expected = drawn["action"][:, 0].tolist(), world.transitions(n_step)
    assert restored.sample(60, 10)[0]["action"][:, 0].tolist() == actions
    before, after = drawn["observation"], drawn["next_observation"]
    table = before["observation"], drawn["reward"], drawn["discount"], after["observation"]
    np.testing.assert_allclose(np.column_stack(table), [expected[x] for x in actions], atol=1e-5)
    assert not (before["continues"] | after["continues"])[::6].any()
    for row in (x for x in range(600) if x % 6):
        (episode, time), now = place[actions[row - 1]], place[actions[row]]
        length = len(world.episodes[episode])
        assert before["continues"][row] == (time + 1 < length)
        assert now == ((episode, time + 1) if time + 1 < length else (now[0], 0))
        assert after["continues"][row] == (time + n_step < length)


def test_sequences_sample_an_episodes_first_steps_as_often_as_its_last():
    buffer, seen = new_buffer(500, length=8), {"observation": np.float32([0])}
    for length in [2, 5, 11] * 10:
        steps = [(seen, t, seen, 0.0, t == length - 1, t == length - 1) for t in range(length)]
        buffer.store(as_batch([steps]), np.array([NO_RECORD]))
    counts = np.bincount(buffer.sample(8, 50_000)[1])
    assert counts[counts > 0] == pytest.approx(np.full(180, 400_000 / 180), rel=0.1)
