"""Tiny envs. Other processes reach them as `tests.envs:Name-v0`.

An env for a worker process belongs here. In a test file, it would make each worker import torch.
"""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def registered(max_episode_steps=None):
    def register(kind):
        gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=max_episode_steps)
        return kind

    return register


@registered(max_episode_steps=5)
class Clock(gym.Env):
    """Pays 1 a step and shows the time. It terminates at `terminal`, if that comes in time."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, terminal=None):
        self.terminal = terminal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "success": True, "note": "text"}
        return np.float32([self.time]), 1.0, self.time == self.terminal, False, info


@registered()
class Endless(Clock):
    pass


@registered()
class Aim(gym.Env):
    """One step: hit a target that lies between uneven bounds. The best return is 0."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(10, 14, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target, {}

    def step(self, action):
        assert action in self.action_space
        return self.target, -abs(float(action[0] - 12 - self.target[0])), True, False, {}


class Gated(Aim):
    """Its step waits until the file `gate` exists."""

    def __init__(self, gate="."):
        self.gate = gate
        self.action_space = spaces.Discrete(3)

    def step(self, action):
        while not os.path.exists(self.gate):
            time.sleep(0.01)
        return self.target, -abs(float(action - 1 - self.target[0])), True, False, {}


@registered(max_episode_steps=20)
class Corridor(gym.Env):
    """Leaving pays 0.1 at once; walking four steps to the end pays 1."""

    observation_space = spaces.Box(0, 4, (1,))
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return np.float32([0]), {}

    def step(self, action):
        assert action in self.action_space
        self.place += int(action)
        reward = {-1: 0.1, 4: 1.0}.get(self.place, 0.0)
        return np.float32([max(self.place, 0)]), reward, reward > 0, False, {}


class GlobalNoise(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.float32(np.random.normal(scale=0.01))


@registered()
class Unrepeatable(Endless):
    """Shows something that no seed decides, as a real device would."""

    def step(self, action):
        _, *rest = super().step(action)
        return np.float32([np.random.default_rng().random()]), *rest


@registered()
class ByRank(Clock):
    """Each rank sees other numbers, and only the second one's episodes ever end."""

    def __init__(self):
        self.rank = int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))
        super().__init__(terminal=4 if self.rank == 1 else None)

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + 100 * self.rank, *rest


@registered(max_episode_steps=7)
class Dice(gym.Env):
    """Random observations, rewards and terminations."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=3).astype(np.float32), {}

    def step(self, action):
        observation, _ = self.reset()
        return observation, float(observation[:2] @ action), observation[2] > 1, False, {}


class Differs(Dice):
    def __init__(self, env_index, name, spaces):
        setattr(self, name, spaces[env_index % 2])


class Client(Clock):
    """Holds a port of its own while it is open."""

    def __init__(self, env_index):
        super().__init__(terminal=3)
        self.port = Path(f"port-{env_index}")
        self.port.touch(exist_ok=False)
        Path(f"used-{env_index}").touch()

    def close(self):
        self.port.unlink(missing_ok=True)


class FailsOnce(Clock):
    def __init__(self, env_index, failing):
        super().__init__()
        self.fails = env_index == failing

    def step(self, action):
        if self.fails:
            self.fails = False
            raise ZeroDivisionError
        return super().step(action)


class Broker(Clock):
    """Each step places an order. Its prices are those of the day from step `live_from` on."""

    def __init__(self, live_from=0, in_reward=False):
        super().__init__()
        self.live_from, self.in_reward = live_from, in_reward

    def price(self):
        return float(Path("day").read_text()) * (self.time >= self.live_from)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.price() * (not self.in_reward)]), {}

    def step(self, action):
        if Path("outage").exists() and orders() == 150:
            raise ConnectionError
        self.time += 1
        with open("orders", "a") as file:
            file.write("x")
        seen, reward = (0, self.price()) if self.in_reward else (self.price(), 0)
        return np.float32([seen]), reward, False, False, {}


def orders():
    return Path("orders").stat().st_size if Path("orders").exists() else 0


def in_frames(env):
    """Wide observations, four to a stack."""
    wide = spaces.Box(-np.inf, np.inf, (400,))
    env = gym.wrappers.TransformObservation(env, lambda x: x.repeat(100), wide)
    return gym.wrappers.FrameStackObservation(env, 4)


@registered(max_episode_steps=10)
class Throttle(gym.Env):
    """A step pays its throttle, from 0 to 1, and costs its square.

    With a limit L on the cost of the ten steps, the best return is sqrt(10 L).
    """

    observation_space = spaces.Box(0, 10, (1,))
    action_space = spaces.Box(0, 1, (1,))

    def __init__(self, gain=1.0, unit=1.0):
        self.gain, self.unit = gain, unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.bonus = 0, (options or {}).get("bonus", 0.0)
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        throttle = float(action[0])
        info = {"cost": self.unit * throttle**2, "time": self.time}
        return np.float32([self.time]), self.gain * throttle + self.bonus, False, False, info


def half_throttle(observation):
    return 0.5


def throttles(num_envs, mode):
    return gym.make_vec(
        "Throttle-v0", num_envs, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode}
    )
