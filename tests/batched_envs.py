"""One small game, as a single env and as batches. Other processes reach these by module."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

LIMIT, EDGE = 6, 3
VIEW = spaces.Dict(policy=spaces.Box(-9, 9, (1,)), critic=spaces.Box(0, 9, (2,)))


class Walk(gym.Env):
    """Each step moves by one and pays the new place. It starts where its index and episode say."""

    observation_space, action_space = VIEW, spaces.Discrete(2)

    def __init__(self, env_index):
        self.index, self.pay = env_index, 1.0

    def reset(self, *, seed=None, options=None):
        self.episode = 0 if seed is not None else self.episode + 1
        self.place, self.time = (self.index + self.episode) % 3 - 1, 0
        return self.view(), {}

    def view(self):
        return {"policy": np.float32([self.place]), "critic": np.float32([self.time, self.index])}

    def step(self, action):
        self.place, self.time = self.place + 2 * int(action) - 1, self.time + 1
        ended = abs(self.place) == EDGE
        ends = ended, self.time == LIMIT and not ended
        return self.view(), self.pay * self.place, *ends, {"cost": {"steps": 1.0}}

    def double(self, times=1):
        self.pay *= 2**times
        return self.pay


class Walks:
    """`Walk` in Isaac Lab's manner. It hands out the same buffers at every step."""

    def __init__(self, num_envs, device="cpu", gives_final=True, finite_horizon=False):
        self.num_envs, self.device, self.gives_final, self.pay = num_envs, device, gives_final, 1.0
        self.cfg = SimpleNamespace(is_finite_horizon=finite_horizon)
        self.single_observation_space, self.single_action_space = VIEW, Walk.action_space
        self.index = torch.arange(num_envs, device=device).float()
        self.place, self.time, self.episode, self.reward = (self.index * 0 for _ in range(4))
        self.buffers = {k: torch.zeros(num_envs, *x.shape, device=device) for k, x in VIEW.items()}

    def reset(self, *, seed=None, options=None):
        self.episode.fill_(-1)
        self.restart(self.index >= 0)
        return self.view(), {}

    def restart(self, rows):
        self.episode += rows
        self.place = torch.where(rows, (self.index + self.episode) % 3 - 1, self.place)
        self.time.masked_fill_(rows, 0)

    def view(self):
        self.buffers["policy"].copy_(self.place[:, None])
        self.buffers["critic"].copy_(torch.stack([self.time, self.index], 1))
        return self.buffers

    def step(self, action):
        assert action.device == self.place.device
        self.place += 2 * action - 1
        self.time += 1
        ended = self.place.abs() == EDGE
        cut = (self.time == LIMIT) & ~ended
        self.reward.copy_(self.pay * self.place)
        extras = {"cost": {"steps": torch.ones_like(self.time)}, "log": {"pay": self.pay}}
        if self.gives_final:
            extras["final_obs"] = {key: x.clone() for key, x in self.view().items()}
        self.restart(ended | cut)
        return self.view(), self.reward, ended, cut, extras

    double = Walk.double


class OnlyOne(Walks):
    """As a simulator of which a process can hold only one."""

    is_open = False

    def __init__(self, num_envs):
        if OnlyOne.is_open:
            raise RuntimeError("Simulation context already exists")
        OnlyOne.is_open = True
        super().__init__(num_envs)

    def close(self):
        OnlyOne.is_open = False


class IsaacLike(Walks, gym.Env):
    """Isaac Lab's envs are single ones by their class, and `gym.make` wraps them."""

    def __init__(self, num_envs=4096):
        super().__init__(num_envs)
        self.observation_space = batch_space(VIEW, num_envs)
        self.action_space = batch_space(Walk.action_space, num_envs)


gym.register("IsaacLike-v0", IsaacLike)


def vector_of(make, num_envs, mode="NextStep", kind="Sync", wrapped=False):
    """`make` takes a copy's index. Under a wrapper, a step that only resets can't be avoided."""
    makers = [lambda index=index: make(index) for index in range(num_envs)]
    options = {"context": "fork"} if kind == "Async" else {}  # spawned copies would import torch
    options["autoreset_mode"] = AutoresetMode(mode)
    env = getattr(gym.vector, f"{kind}VectorEnv")(makers, **options)
    return gym.vector.VectorWrapper(env) if wrapped else env


def walks(num_envs, mode="NextStep", kind="Sync", wrapped=False):
    return vector_of(Walk, num_envs, mode, kind, wrapped)


def cart_poles(num_envs, mode=None):
    """Without a mode, Gymnasium's own batched CartPole."""
    if mode is None:
        return gym.make_vec("CartPole-v1", num_envs)
    return gym.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": AutoresetMode(mode)})
