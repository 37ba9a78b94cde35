"""Envs for every kind of space and mask. Other processes reach them as `tests.space_envs:Name`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import GraphInstance


class AnySpaces(gym.Env):
    """Samples its observations, and insists on actions from its own space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert_member(action, self.action_space)
        self.actions.append(action)
        ends = self.np_random.random(2) < 0.2
        return self.observation_space.sample(), self.np_random.random(), *ends, {}


def assert_member(action, space):
    assert action in space, (action, space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert type(action) is (dict if isinstance(space, spaces.Dict) else tuple)
        for key in space.spaces if isinstance(space, spaces.Dict) else range(len(space)):
            assert_member(action[key], space[key])
    else:
        assert (action.shape, action.dtype) == (space.shape, space.dtype)


def picture(shape, dtype=np.uint8, high=255):
    """The answer is the half of the image that is lit. The sides are its two longest axes."""

    def draw(answer, rng):
        image = np.zeros(shape, dtype)
        np.array_split(image, 2, axis=int(np.argmax(shape)))[answer][...] = high
        return image

    return spaces.Box(0, high, shape, dtype), draw


def items(answer, rng):
    """One item in the set gives the answer, which is 0 for an empty set."""
    found = [np.float32([0, rng.random()]) for _ in range(rng.integers(0, 5))]
    found += [np.float32([1, rng.random()])] * answer
    return tuple(found[index] for index in rng.permutation(len(found)))


def graph(by_edge_feature):
    """Two nodes are marked. The answer is whether a link joins them, or that link's feature."""

    def draw(answer, rng):
        size = rng.integers(4, 8)
        first, second, third, fourth = rng.permutation(size)[:4]
        nodes = np.isin(np.arange(size), [first, second]).astype(np.float32)[:, None]
        if by_edge_feature:
            links = np.array([[first, second], [third, fourth]])
            return GraphInstance(nodes, np.array([answer, 1 - answer]), links)
        pairs = [[first, second], [third, fourth]] if answer else [[first, third], [fourth, second]]
        return GraphInstance(nodes, None, np.array(pairs))

    return spaces.Graph(
        spaces.Box(0, 1, (1,)), spaces.Discrete(2) if by_edge_feature else None
    ), draw


NOISE = spaces.Box(0, 1, (2,))
CLUES = {
    "scalar": (spaces.Box(0, 1, ()), lambda a, rng: np.array(a, np.float32)),
    "offset": (spaces.Box(0, 2e9, (2,), np.float64), lambda a, rng: np.array([1e9 + a / 100, 7])),
    "integers": (spaces.Box(-9, 9, (2, 2, 2), np.int16), lambda a, rng: np.full((2, 2, 2), a)),
    "discrete": (spaces.Discrete(4, start=-2), lambda a, rng: 2 * a - 2 + rng.integers(2)),
    "many ids": (spaces.Discrete(5000), lambda a, rng: 4000 * a + rng.integers(3)),
    "multi-discrete": (spaces.MultiDiscrete([3, 2]), lambda a, rng: np.array([rng.integers(3), a])),
    "multi-binary": (spaces.MultiBinary(2), lambda a, rng: np.int8([rng.integers(2), a])),
    "nested": (
        spaces.Dict({"a.b": NOISE, "keys": spaces.Tuple([NOISE, spaces.Discrete(2)])}),
        lambda a, rng: {"a.b": rng.random(2, np.float32), "keys": (rng.random(2, np.float32), a)},
    ),
    "channels last": picture((36, 40, 3)),
    "channels first": picture((2, 9, 8), np.float32, 1),
    "grey": picture((12, 10)),
    "set": (spaces.Sequence(NOISE), items),
    "graph links": graph(by_edge_feature=False),
    "graph edges": graph(by_edge_feature=True),
}

ANSWERS = {
    "discrete": (spaces.Discrete(2), lambda action, a: action == a),
    "multi-discrete": (
        spaces.MultiDiscrete([[3], [2]], start=[[-1], [5]]),
        lambda action, a: np.mean(action[:, 0] == [a, 6 - a]),
    ),
    "multi-binary": (spaces.MultiBinary(3), lambda action, a: np.mean(action == [a, 1 - a, a])),
    "unbounded": (spaces.Box(-np.inf, np.inf, (1,)), lambda action, a: 1 - abs(action[0] - a)),
    "dict": (
        spaces.Dict(move=spaces.Box(100, 104, (1,)), fire=spaces.Discrete(2)),
        lambda action, a: (action["fire"] == a) - abs(action["move"][0] - 101 - 2 * a) / 4,
    ),
    "tuple": (
        spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 4, (), np.int64)]),
        lambda action, a: np.mean([action[0] == 2 * a, action[1] == 3 - 2 * a]),
    ),
}


class Quiz(gym.Env):
    """The observation tells an answer of 0 or 1. The best action for it pays 1."""

    def __init__(self, clue="discrete", answer="discrete", length=1):
        self.observation_space, self.draw = CLUES[clue]
        self.action_space, self.score = ANSWERS[answer]
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.ask(), {}

    def ask(self):
        self.answer = int(self.np_random.integers(2))
        return self.draw(self.answer, self.np_random)

    def step(self, action):
        assert_member(action, self.action_space)
        reward, self.time = float(self.score(action, self.answer)), self.time + 1
        return self.ask(), reward, self.time == self.length, False, {}


class Legal(gym.Env):
    """A few of its actions are legal at a time, and it tells which in one of four ways.

    Ids of the right parity pay 1, and one such is always legal. An illegal action raises.
    """

    def __init__(self, way, size=12, legal=4, length=3):
        self.way, self.size, self.count, self.length = way, size, legal, length
        self.action_space, state = spaces.Discrete(size, start=1), spaces.Discrete(2)
        self.observation_space = {
            "key": spaces.Dict(state=state, action_mask=spaces.MultiBinary(size)),
            "list": spaces.Dict(state=state, legal_actions=spaces.Sequence(self.action_space)),
        }.get(way, state)
        if way == "method":
            self.action_masks = lambda: self.mask.astype(bool).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.deal()

    def deal(self):
        rng, self.mask = self.np_random, np.zeros(self.size, np.int8)
        self.parity = int(rng.integers(2))
        if self.time < self.length:  # nothing is legal at the end
            self.mask[rng.integers(self.size, size=rng.integers(1, self.count))] = 1
            self.mask[2 * rng.integers(self.size // 2) + self.parity] = 1
        listed = tuple(rng.permutation(self.mask.nonzero()[0] + 1))
        observation = {
            "key": {"state": self.parity, "action_mask": self.mask},
            "list": {"state": self.parity, "legal_actions": listed},
        }.get(self.way, self.parity)
        return observation, {"action_mask": self.mask} if self.way == "info" else {}

    def step(self, action):
        assert self.mask[action - 1], "an illegal action"
        reward, self.time = float((action - 1) % 2 == self.parity), self.time + 1
        observation, info = self.deal()
        return observation, reward / self.length, self.time == self.length, False, info


class Everything(Legal):
    """A Dict of a graph, a set and a list of legal actions."""

    def __init__(self):
        super().__init__("list", length=7)
        extra = {name: CLUES[name][0] for name in ("graph edges", "set", "nested")}
        self.observation_space = spaces.Dict(self.observation_space.spaces | extra)

    def deal(self):
        observation, info = super().deal()
        names = ("graph edges", "set", "nested")
        return observation | {x: CLUES[x][1](self.parity, self.np_random) for x in names}, info
