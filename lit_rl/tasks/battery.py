"""A battery at a small site, with the rule that runs it today and a log of that rule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LOG = Path(__file__).with_name("battery_log.csv")  # `rule`, in the first twelve weeks
HOURS = 7 * 24
TRAINING_WEEKS = 500  # a reset draws from these, so any later week is held out
CAPACITY, POWER, GRID_LIMIT = 20.0, 5.0, 9.0  # in kWh, kW and kW
_EFFICIENCY = 0.95  # of charging, and again of discharging
_WEAR = 0.01  # euros for each kWh in or out


class Battery(gym.Env):
    """Each hour of a week, charge (above 0) or discharge a battery, at a power in kW.

    The reward is the money saved, in euros. `info["overload"]` is the energy in kWh that the site
    drew above its grid limit. The battery starts empty, and can't feed the grid.
    `reset(options={"week": n})` chooses the week, whose loads and prices are always the same.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            hour=spaces.Box(0, 23, ()),
            load=spaces.Box(0, np.inf, ()),
            price=spaces.Box(0, np.inf, ()),
            stored=spaces.Box(0, CAPACITY, ()),
        )
        self.action_space = spaces.Box(-POWER, POWER, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        week = (options or {}).get("week", self.np_random.integers(TRAINING_WEEKS))
        self._load, self._price = _loads_and_prices(week)
        self._time, self._stored = 0, 0.0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        load, price = self._load[self._time], self._price[self._time]
        least = -min(POWER, load, self._stored * _EFFICIENCY)
        most = min(POWER, (CAPACITY - self._stored) / _EFFICIENCY)
        power = min(most, max(least, float(action[0])))
        gained = power * _EFFICIENCY if power > 0 else power / _EFFICIENCY
        self._stored = min(CAPACITY, max(0.0, self._stored + gained))
        self._time += 1
        info = {"grid": load + power, "overload": max(0.0, load + power - GRID_LIMIT)}
        return (
            self._observe(),
            -price * power - _WEAR * abs(power),
            False,
            self._time == HOURS,
            info,
        )

    def _observe(self) -> dict[str, np.ndarray]:
        time = self._time
        numbers = time % 24, self._load[time], self._price[time], self._stored
        names = "hour", "load", "price", "stored"
        return {name: np.array(x, np.float32) for name, x in zip(names, numbers, strict=True)}


def rule(observation: Mapping[str, Any]) -> np.ndarray:
    """Charge at night, discharge in the evening, and stay under the grid limit where possible."""
    hour, room = observation["hour"], GRID_LIMIT - 0.2 - observation["load"]
    wanted = 4.0 if hour < 6 else -3.0 if 17 <= hour < 22 else 0.0
    return np.array([max(-POWER, min(wanted, room))], np.float32)


def _loads_and_prices(week: int) -> tuple[list[float], list[float]]:
    """Both peak in the morning and in the evening. On a sunny day, power is cheap at noon."""
    rng, time = np.random.default_rng(week), np.arange(HOURS + 1)
    morning, noon, evening = (np.exp(-(((time % 24 - x) / 2.5) ** 2)) for x in (8, 13, 19))
    sun, demand = (rng.uniform(low, high, 8)[time // 24] for low, high in ((0, 1), (0.7, 1.3)))
    load = 4.5 + demand * (2.5 * morning + 4 * evening) + rng.normal(0, 0.5, len(time))
    price = 0.2 + demand * (0.14 * morning + 0.22 * evening) - 0.17 * sun * noon
    price *= np.exp(rng.normal(0, 0.12, len(time)))
    return load.clip(0).round(2).tolist(), price.round(3).tolist()
