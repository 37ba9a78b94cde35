"""Observations, rewards and terminations of Gymnasium's v5 MuJoCo tasks, for a whole batch.

Each task repeats Gymnasium's arithmetic in the same order and precision, and tests check that the
two are equal bit for bit.
"""

import inspect
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np


class Outcome(NamedTuple):
    observation: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    info: dict[str, np.ndarray]


class Task(ABC):
    """One task's rules, over `num_envs` simulations of a Gymnasium env's model."""

    keeps_data = False  # whether each simulation needs an MjData of its own

    def __init__(self, env: Any, num_envs: int, threads: int) -> None:
        from mujoco.batch import Batch  # an older MuJoCo has none

        parameters = inspect.signature(type(env)).parameters.values()
        self.options = {item.name: item.default for item in parameters} | env.spec.kwargs
        self.env = env
        self.batch = Batch(env.model, num_envs, threads, persistent=self.keeps_data)
        self.qpos, self.qvel, self.ctrl = map(self.batch.bind, ("qpos", "qvel", "ctrl"))
        # Where each robot stood after its last step; velocities are measured from here.
        self.position = np.zeros((num_envs, *self.position_in(env.data).shape))

    @abstractmethod
    def outcome(self, action: np.ndarray) -> Outcome:
        """The result of the step that the batch has just simulated."""

    def position_in(self, data: Any) -> np.ndarray:
        return data.qpos[0]

    def velocity(self, position: np.ndarray) -> np.ndarray:
        velocity = (position - self.position) / self.env.dt
        self.position[:] = position
        return velocity

    def control_cost(self, action: np.ndarray) -> np.ndarray:
        return self.options["ctrl_cost_weight"] * np.square(action).sum(1)

    def motion_in_plane(self, velocity: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "x_position": self.qpos[:, 0],
            "y_position": self.qpos[:, 1],
            "distance_from_origin": np.linalg.norm(self.qpos[:, :2], axis=1),
            "x_velocity": velocity[:, 0],
            "y_velocity": velocity[:, 1],
        }

    def visible_qpos(self, world_coordinates: int) -> np.ndarray:
        hidden = self.options["exclude_current_positions_from_observation"]
        return self.qpos[:, world_coordinates:] if hidden else self.qpos

    def within(self, values: np.ndarray, option: str) -> np.ndarray:
        low, high = self.options[option]
        return (low < values) & (values < high)


class HalfCheetah(Task):
    def outcome(self, action: np.ndarray) -> Outcome:
        velocity = self.velocity(self.qpos[:, 0])
        forward, cost = self.options["forward_reward_weight"] * velocity, self.control_cost(action)
        info = {
            "x_position": self.position,
            "x_velocity": velocity,
            "reward_forward": forward,
            "reward_ctrl": -cost,
        }
        observation = np.concatenate([self.visible_qpos(1), self.qvel], axis=1)
        return Outcome(observation, forward - cost, np.zeros(len(action), dtype=bool), info)


class Walker2d(Task):
    def healthy(self) -> np.ndarray:
        standing = self.within(self.qpos[:, 1], "healthy_z_range")
        return standing & self.within(self.qpos[:, 2], "healthy_angle_range")

    def outcome(self, action: np.ndarray) -> Outcome:
        velocity, healthy = self.velocity(self.qpos[:, 0]), self.healthy()
        forward, cost = self.options["forward_reward_weight"] * velocity, self.control_cost(action)
        survive = healthy * self.options["healthy_reward"]
        info = {
            "x_position": self.position,
            "z_distance_from_origin": self.qpos[:, 1] - self.env.init_qpos[1],
            "x_velocity": velocity,
            "reward_forward": forward,
            "reward_ctrl": -cost,
            "reward_survive": survive,
        }
        observation = np.concatenate([self.visible_qpos(1), self.qvel.clip(-10, 10)], axis=1)
        terminated = ~healthy & bool(self.options["terminate_when_unhealthy"])
        return Outcome(observation, forward + survive - cost, terminated, info)


class Hopper(Walker2d):
    def healthy(self) -> np.ndarray:
        state = np.concatenate([self.qpos[:, 2:], self.qvel], axis=1)
        return super().healthy() & self.within(state, "healthy_state_range").all(1)


class Swimmer(Task):
    def position_in(self, data: Any) -> np.ndarray:
        return data.qpos[:2]

    def outcome(self, action: np.ndarray) -> Outcome:
        velocity, cost = self.velocity(self.qpos[:, :2]), self.control_cost(action)
        forward = self.options["forward_reward_weight"] * velocity[:, 0]
        info = self.motion_in_plane(velocity) | {"reward_forward": forward, "reward_ctrl": -cost}
        observation = np.concatenate([self.visible_qpos(2), self.qvel], axis=1)
        return Outcome(observation, forward - cost, np.zeros(len(action), dtype=bool), info)


class _WithContacts(Task):
    keeps_data = True

    def __init__(self, env: Any, num_envs: int, threads: int) -> None:
        import mujoco  # not sooner, since other envs don't need it

        super().__init__(env, num_envs, threads)
        self._scratch, self._derive_forces = mujoco.MjData(env.model), mujoco.mj_rnePostConstraint

    def contact_forces(self) -> np.ndarray:
        """The batch leaves these at zero, so derive them from a copy of each simulation."""
        forces = np.empty((len(self.qpos), *self._scratch.cfrc_ext.shape))
        for index in range(len(forces)):
            self.batch.get_data(index, self._scratch)
            self._derive_forces(self.env.model, self._scratch)
            forces[index] = self._scratch.cfrc_ext
        return forces.reshape(len(forces), -1)

    def walking_outcome(
        self,
        seen: list[np.ndarray],
        velocity: np.ndarray,
        healthy: np.ndarray,
        control: np.ndarray,
        contact: np.ndarray,
    ) -> Outcome:
        """`seen` is appended to the observation. `control` and `contact` are costs."""
        forward = self.options["forward_reward_weight"] * velocity[:, 0]
        survive = healthy * self.options["healthy_reward"]
        info = self.motion_in_plane(velocity) | {
            "reward_forward": forward,
            "reward_ctrl": -control,
            "reward_contact": -contact,
            "reward_survive": survive,
        }
        observation = np.concatenate([self.visible_qpos(2), self.qvel, *seen], axis=1)
        terminated = ~healthy & bool(self.options["terminate_when_unhealthy"])
        return Outcome(observation, forward + survive - (control + contact), terminated, info)


class Ant(_WithContacts):
    def __init__(self, env: Any, num_envs: int, threads: int) -> None:
        super().__init__(env, num_envs, threads)
        self._xpos = self.batch.bind("xpos")
        self._torso = env.model.body(self.options["main_body"]).id

    def position_in(self, data: Any) -> np.ndarray:
        return data.body(self.options["main_body"]).xpos[:2]

    def healthy(self) -> np.ndarray:
        low, high = self.options["healthy_z_range"]
        finite = np.isfinite(self.qpos).all(1) & np.isfinite(self.qvel).all(1)
        return finite & (low <= self.qpos[:, 2]) & (self.qpos[:, 2] <= high)

    def outcome(self, action: np.ndarray) -> Outcome:
        velocity = self.velocity(self._xpos[:, self._torso, :2])
        forces = self.contact_forces().clip(*self.options["contact_force_range"])
        contact = self.options["contact_cost_weight"] * np.square(forces).sum(1)
        # The first body is the world.
        seen = [forces[:, 6:]] if self.options["include_cfrc_ext_in_observation"] else []
        costs = self.control_cost(action), contact
        return self.walking_outcome(seen, velocity, self.healthy(), *costs)


class Humanoid(_WithContacts):
    def __init__(self, env: Any, num_envs: int, threads: int) -> None:
        super().__init__(env, num_envs, threads)
        self._xipos = self.batch.bind("xipos")
        self._fields = {name: self.batch.bind(name) for name in ("cinert", "cvel", "qfrc_actuator")}

    def position_in(self, data: Any) -> np.ndarray:
        return self._centre_of_mass(data.xipos)

    def outcome(self, action: np.ndarray) -> Outcome:
        velocity, forces = self.velocity(self._centre_of_mass(self._xipos)), self.contact_forces()
        contact = self.options["contact_cost_weight"] * np.square(forces).sum(1)
        contact = contact.clip(*self.options["contact_cost_range"])
        # Each field leaves out the world body or the root joint.
        fields = self._fields | {"cfrc_ext": forces}
        seen = [
            x[:, 1:].reshape(len(x), -1) if x.ndim == 3 else x[:, 6:]
            for name, x in fields.items()
            if self.options[f"include_{name}_in_observation"] is True
        ]
        healthy = self.within(self.qpos[:, 2], "healthy_z_range")
        return self.walking_outcome(seen, velocity, healthy, self.control_cost(self.ctrl), contact)

    def _centre_of_mass(self, bodies: np.ndarray) -> np.ndarray:
        mass = self.env.model.body_mass
        return (np.einsum("b,...bj->...j", mass, bodies) / mass.sum())[..., :2]


class InvertedPendulum(Task):
    def outcome(self, action: np.ndarray) -> Outcome:
        observation = np.concatenate([self.qpos, self.qvel], axis=1)
        upright = np.isfinite(observation).all(1) & (np.abs(observation[:, 1]) <= 0.2)
        reward = upright.astype(float)
        return Outcome(observation, reward, ~upright, {"reward_survive": reward})


TASKS: dict[str, type[Task]] = {
    "gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv": HalfCheetah,
    "gymnasium.envs.mujoco.walker2d_v5:Walker2dEnv": Walker2d,
    "gymnasium.envs.mujoco.hopper_v5:HopperEnv": Hopper,
    "gymnasium.envs.mujoco.ant_v5:AntEnv": Ant,
    "gymnasium.envs.mujoco.humanoid_v5:HumanoidEnv": Humanoid,
    "gymnasium.envs.mujoco.swimmer_v5:SwimmerEnv": Swimmer,
    "gymnasium.envs.mujoco.inverted_pendulum_v5:InvertedPendulumEnv": InvertedPendulum,
}

HONOURED_KWARGS = {
    "contact_cost_range",
    "contact_cost_weight",
    "contact_force_range",
    "ctrl_cost_weight",
    "exclude_current_positions_from_observation",
    "forward_reward_weight",
    "frame_skip",
    "healthy_angle_range",
    "healthy_reward",
    "healthy_state_range",
    "healthy_z_range",
    "include_cfrc_ext_in_observation",
    "include_cinert_in_observation",
    "include_cvel_in_observation",
    "include_qfrc_actuator_in_observation",
    "main_body",
    "max_episode_steps",
    "reset_noise_scale",
    "terminate_when_unhealthy",
    "xml_file",
}
