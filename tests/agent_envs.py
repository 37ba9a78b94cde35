"""PettingZoo envs for the tests."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

LOGS = {}  # of each `Chaos`, by its index


class Chaos:
    """Agents join, wait, die, time out and come back at random, and all are paid at any step.

    An observation is a random value, and a number that no other observation has. The log has what
    happened to each agent, with the count of steps at that moment. One that has ended is not paid
    until it next acts.
    """

    metadata = {}  # noqa: RUF012
    possible_agents = ["red_0", "blue_0", "red_1", "red_2"]  # noqa: RUF012

    def __init__(self, env_index=0):
        self.log = LOGS[env_index] = {agent: [] for agent in self.possible_agents}
        self.index, self.steps, self.shown = env_index, 0, 0

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2 if "red" in agent else 3,))

    def action_space(self, agent):
        return spaces.Discrete(3) if "red" in agent else spaces.Box(-1, 1, (2,))

    def show(self, agent, event):
        self.shown += 1
        self.out = self.out - {agent} if event == "acts" else self.out | {agent}
        numbers = [self.rng.normal(), 10_000 * self.index + self.shown, 0]
        observation = np.float32(numbers[: self.observation_space(agent).shape[0]])
        self.log[agent].append((event, self.steps, observation))
        return observation

    def begin(self, seed):
        self.rng, self.out = np.random.default_rng(seed), set()
        self.alive = [x for x in self.possible_agents if self.rng.random() < 0.6] or ["red_0"]

    def play(self):
        """The rewards, and for each agent that ends, whether it is terminated."""
        self.steps += 1
        rewards = {agent: self.rng.normal() * (agent not in self.out) for agent in self.alive}
        for agent, reward in rewards.items():
            self.log[agent].append(("reward", self.steps, reward))
        chance = 1 if self.rng.random() < 0.08 else 0.1
        ends = {x: self.rng.random() < 0.5 for x in self.alive if self.rng.random() < chance}
        self.finals = {
            x: self.show(x, "terminated" if is_terminal else "truncated")
            for x, is_terminal in ends.items()
        }
        outside = [x for x in self.possible_agents if x not in self.alive]
        self.alive = [x for x in self.alive if x not in ends]
        self.alive += [x for x in outside if self.alive and self.rng.random() < 0.2]
        return rewards, ends


class ParallelChaos(Chaos, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return self.choose_agents(), {}

    def choose_agents(self):
        self.agents = [x for x in self.alive if self.rng.random() < 0.7] or self.alive[:1]
        return {agent: self.show(agent, "acts") for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(action in self.action_space(agent) for agent, action in actions.items())
        rewards, ends = self.play()
        timeouts = {agent: not is_terminal for agent, is_terminal in ends.items()}
        return self.finals | self.choose_agents(), rewards, ends, timeouts, {}


class TurnChaos(Chaos, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.finals, self._cumulative_rewards = {}, {}
        self.set_up({}, {})

    def set_up(self, rewards, ends):
        self.agents = [*ends, *self.alive]
        self.rewards = {x: rewards.get(x, 0.0) for x in self.agents}
        owed, self.infos = self._cumulative_rewards, {x: {} for x in self.agents}
        self._cumulative_rewards = {x: owed.get(x, 0.0) + self.rewards[x] for x in self.agents}
        self.terminations = {x: ends.get(x) is True for x in self.agents}
        self.truncations = {x: ends.get(x) is False for x in self.agents}
        if self.alive:
            self.agent_selection = self.alive[self.rng.integers(len(self.alive))]
            self.finals[self.agent_selection] = self.show(self.agent_selection, "acts")
        self._deads_step_first()

    def observe(self, agent):
        return self.finals.get(agent)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert action in self.action_space(agent)
        self._cumulative_rewards[agent] = 0.0
        return self.set_up(*self.play())


class Signal(ParallelEnv):
    """A speaker sees one of three cues and sends a word. A listener must then name the cue.

    If `hidden`, the word is shown only in the second of three steps, so the listener needs memory.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    possible_agents = ["speaker", "listener"]  # noqa: RUF012

    def __init__(self, hidden=False, render_mode=None, fault=None):
        self.length, self.fault, self.render_mode = 2 + hidden, fault, render_mode

    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == "speaker" else spaces.Box(0, 1, (4,))

    def action_space(self, agent):
        return spaces.Discrete(4 if agent == "speaker" else 3)

    def reset(self, seed=None, options=None):
        self.cue, self.time = int(np.random.default_rng(seed).integers(3)), 0
        self.agents = list(self.possible_agents)
        return {"speaker": self.cue, "listener": np.zeros(4, np.float32)}, {}

    def step(self, actions):
        self.time += 1
        word = np.eye(4, dtype=np.float32)[actions["speaker"]] * (self.time == 1)
        is_over = self.time == self.length
        reward = float(is_over and actions["listener"] == self.cue)
        flags, both = dict.fromkeys(self.agents, is_over), self.agents
        self.agents = [] if is_over else self.agents
        observations = {"speaker": self.cue, "listener": word}
        result = [observations, dict.fromkeys(both, reward), flags, {}, {}]
        return tuple(self.fault(self, result) if self.fault else result)

    def state(self):
        return np.eye(3)[self.cue]

    def render(self):
        return np.full((8, 8, 3), 80 * self.time, np.uint8)


class Corners(ParallelEnv):
    """Two agents that see nothing are paid if they choose differently."""

    metadata = {}  # noqa: RUF012
    possible_agents = [0, 1]  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Dict(x=spaces.Box(0, 1, (1,)), text=spaces.Text(4))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return dict.fromkeys(self.agents, {"x": np.zeros(1, np.float32), "text": "hi"}), {}  # noqa: RUF024

    def step(self, actions):
        self.agents, reward = [], float(actions[0] != actions[1])
        return {}, {0: reward, 1: reward}, {0: True, 1: True}, {}, {0: {"a": 1}, 1: {"a": 2}}


class Nim(AECEnv):
    """Take one to three stones; who takes the last wins. Each can force a win from some piles."""

    metadata = {}  # noqa: RUF012
    possible_agents = ["player_0", "player_1"]  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.pile = list(self.possible_agents), 7
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.pass_turn(self.agents[0])

    def pass_turn(self, agent):
        self.agent_selection = agent
        self.infos = {x: {"action_mask": np.arange(1, 4) <= self.pile} for x in self.agents}

    def observe(self, agent):
        return self.pile

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        assert 1 <= action <= min(3, self.pile)
        self.pile -= int(action)
        if self.pile == 0:
            self.rewards = {x: 1 if x == agent else -1 for x in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
        return self.pass_turn(self.agents[1 - self.agents.index(agent)])


def perfect_nim(observation):
    return observation % 4 or 1


def honest_speaker(observation, agent):
    assert agent == "speaker"
    return observation


class Folding(Nim):
    """The first player may give up at once, and leaves then. The second wins if it does."""

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self.rewards = {"player_0": -1, "player_1": 1}
        self.terminations = dict.fromkeys(self.agents, True)
        return None


class Race(ParallelEnv):
    """One runner succeeds and leaves, another fails later, and a third never comes."""

    metadata = {}  # noqa: RUF012
    possible_agents = ["a", "b", "c"]  # noqa: RUF012

    def __init__(self, prizes=(1, 1)):
        self.prizes = dict(zip("ab", prizes, strict=True))

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        first = self.agents.pop(0)
        infos = {first: {"success": first == "a"}}
        return {"b": 0}, {first: self.prizes[first]}, {first: True}, {}, infos
