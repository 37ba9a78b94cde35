"""Signs that a run is going wrong, read from its rows of metrics.

The limits are wide, so that a run which learns well gets no warning. A check whose columns are
missing stays silent. The callback is in another file, so that `report` need not import Lightning.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

from lit_rl.utils.constraint_columns import describe, excess, latest_costs
from lit_rl.utils.limits import CRITIC_WARMUP_BATCHES, RECENT_EPISODES
from lit_rl.utils.notices import short_number

_WINDOW = 5  # rows; one odd batch proves nothing
_LONGEST_WAIT = 100_000  # env steps before a lack of progress counts
_WATCHED = (
    "approx_kl", "clip_fraction", "entropy", "action_std", "action_saturation", "q_mean",
    "explained_variance", "observations_clipped", "return_mean", "return_std",
)  # fmt: skip
_SUCCESS_KEYS = ("is_success", "success")
_OTHER_SOURCES_OF_REWARD = ("model.replay.hindsight", "data.demonstrations")


class Finding(NamedTuple):
    check: str
    env_steps: int
    message: str

    def __str__(self) -> str:
        return f"at {self.env_steps:,} steps: {self.message}"


@dataclass
class History:
    """What the checks keep of earlier rows. It is plain data, for a checkpoint."""

    is_complete: bool = True  # whether it goes back to the run's first row, and lacks no column
    found: list[str] = field(default_factory=list)
    recent: dict[str, list[float]] = field(default_factory=dict)
    highest: dict[str, float] = field(default_factory=dict)
    updates: float = 0
    rows_with_updates: int = 0  # counting only updates that could have changed the policy
    episodes: float = 0
    episode_ended_at: float = 0
    first_return: list[float] = field(default_factory=list)  # its mean and standard deviation
    best_return: list[float] = field(default_factory=list)  # the same, and the lowest earlier mean
    lowest_return: float = math.inf
    reward_has_varied: bool = False


class Health:
    """Takes a run's rows in order, and reports each fault once.

    Args:
        settings: The run's config, by dotted keys.
    """

    def __init__(self, settings: Mapping[str, Any], history: History | None = None) -> None:
        self._settings, self.history = settings, history or History()
        self._row: Mapping[str, float] = {}

    def see(self, row: Mapping[str, float]) -> list[Finding]:
        self._row = {name: x for name, x in row.items() if not math.isnan(x)}
        self._remember()
        findings = []
        is_offline = self._settings.get("data.dataset") is not None
        for name in ["runaway_values"] if is_offline else CHECKS:  # the others need rollouts
            if name not in self.history.found and (message := getattr(self, name)()):
                self.history.found.append(name)
                findings.append(Finding(name, int(self._steps), message))
        return findings

    # The checks. Each returns what is wrong and what to change, or None.

    def large_updates(self) -> str | None:
        kl, clipped = self._typical("approx_kl"), self._typical("clip_fraction")
        if self._latest("approx_kl") > 5 and self._latest("clip_fraction") > 0.5:
            kl, clipped = self._latest("approx_kl"), self._latest("clip_fraction")
        if not (kl > 0.5 or clipped > 0.7):
            return None
        return (
            f"updates are far too large (approx_kl {kl:.3g}, clip_fraction {clipped:.2f}). "
            "Lower model.lr or model.epochs, or set model.target_kl to 0.03."
        )

    def small_updates(self) -> str | None:
        past, kl = self.history, self._highest("approx_kl")
        is_known = past.is_complete and past.rows_with_updates >= 2 * _WINDOW
        if not (is_known and kl < 1e-5):
            return None
        return (
            f"updates are far too small (approx_kl has not passed {max(kl, 0):.1g}). "
            "Raise model.lr."
        )

    def entropy_collapse(self) -> str | None:
        if "action_std" in self._row:
            name, has_collapsed = "action_std", self._typical("action_std") < 0.03
        else:  # continuous actions' entropy can pass through 0 in a healthy run
            is_choice = "action_saturation" not in self._row
            name, has_collapsed = "entropy", is_choice and 0 <= self._typical("entropy") < 0.03
        if not has_collapsed or self._share_done > 0.5 or self._has_improved():
            return None
        target = "target_entropy" if name == "action_std" else "choice_entropy"
        is_tuned = f"model.objective.{target}" in self._settings
        remedy = f"Raise model.objective.{target if is_tuned else 'entropy_coef'}"
        if name == "action_std" and "model.network.log_std_init" in self._settings:
            remedy += " or model.network.log_std_init"
        return (
            f"entropy has collapsed before the return rose ({name} {self._typical(name):.2g}), so "
            f"the policy has stopped exploring. {remedy}, or lower model.lr."
        )

    def useless_critic(self) -> str | None:
        past, best = self.history, self._highest("typical explained_variance")
        is_known = past.is_complete and past.rows_with_updates >= 4 * _WINDOW and self._has_waited
        if not (is_known and best < 0.05):
            return None
        return (
            f"the critic explains nothing (explained_variance has not passed {best:.2f}). Check "
            "that the observation predicts the reward, and that model.normalize.value_targets is "
            "true and model.objective.value_coef above 0."
        )

    def saturated_actions(self) -> str | None:
        share = self._typical("action_saturation")
        if not (share > 0.95 or (share > 0.85 and self._has_waited and not self._has_improved())):
            return None
        if "model.network.log_std_init" in self._settings:
            remedy = "Lower model.network.log_std_init, model.objective.entropy_coef or model.lr"
        else:
            remedy = "Lower model.lr"
        if self._settings.get("model.objective.bounds_coef", "not a key") is None:
            remedy += ", set model.objective.bounds_coef"
        return (
            f"{share:.0%} of the actions are saturated at their bounds. {remedy}, "
            "or widen the action space if the task needs that."
        )

    def no_reward(self) -> str | None:
        past, reward = self.history, self._latest("reward_max")
        has_played = past.episodes >= 20 or self._steps_per_env(0) >= 2000
        # Relabelled goals and demonstrations have rewards that the run's own steps lack.
        has_others = any(self._settings.get(key) for key in _OTHER_SOURCES_OF_REWARD)
        if past.reward_has_varied or math.isnan(reward) or has_others:
            return None
        if not (past.is_complete and has_played and self._has_waited):
            return None
        what = "no reward has been seen" if reward == 0 else "the reward has never varied"
        return (
            f"{what}, so there is nothing to learn from. Check the env's reward, shape it with "
            "data.wrappers, or start from an easier task."
        )

    def endless_episodes(self) -> str | None:
        steps = self._steps_per_env(self.history.episode_ended_at)
        if steps < max(5000, 10 * self._row.get("length_mean", 0)) or not self.history.is_complete:
            return None
        return (
            f"no episode has ended in {steps:,.0f} steps of each env. If they should end, add a "
            "time limit with data.env_kwargs.max_episode_steps or data.wrappers."
        )

    def runaway_values(self) -> str | None:
        gamma = self._settings.get("model.gamma", math.nan)
        horizon = self._highest("length_mean") if gamma == 1 else 1 / (1 - gamma)
        bound = horizon * (self._highest("reward") + self.history.highest.get("entropy bonus", 0))
        value = self._typical("q_mean")
        # A new network's outputs are near one reward, or near 1 until there has been one.
        if not (
            abs(value) > 2 * bound + 10 * (self._highest("reward") or 1)
            and (bound or self.history.is_complete)
        ):
            return None
        slower = "lower model.target.tau or raise model.target.every_updates"
        return (
            f"Q-values are running away (q_mean {short_number(value)}, where the rewards allow "
            f"at most {short_number(bound)}). Lower model.lr or model.gamma, or {slower}."
        )

    def fallen_return(self) -> str | None:
        is_moving_goal = any(x == "self_play_pool" or "curriculum/" in x for x in self._row)
        is_limited = self._settings.get("model.constraints")  # keeping a limit may cost return
        if is_moving_goal or is_limited or not self.history.best_return:
            return None
        best, best_std, start = self.history.best_return
        now, std = self._typical("return_mean"), max(best_std, self._typical("return_std"))
        noise = std / math.sqrt(min(max(self.history.episodes, 1), RECENT_EPISODES))
        if not best - now > max(0.6 * (best - start), 8 * noise, 0.1 * abs(best)):
            return None
        is_constant = self._settings.get("model.optimizer.final_lr_factor") == 1
        decay = " or model.optimizer.final_lr_factor" * is_constant
        return (
            f"the return has fallen to {short_number(now)} from its best of {short_number(best)}. "
            f"Lower model.lr{decay}, or raise model.gamma if rewards come late."
        )

    def clipped_observations(self) -> str | None:
        share = self._typical("observations_clipped")
        if not share > 0.4:
            return None
        return (
            f"{share:.0%} of the normalised observations are clipped. Raise model.normalize.clip, "
            "or look for features that drift or grow without limit."
        )

    # What they share.

    def _remember(self) -> None:
        past, row = self.history, self._row
        for name in row.keys() & _WATCHED:
            past.recent[name] = [*past.recent.get(name, []), row[name]][-_WINDOW:]
        low, high = self._latest("reward_min"), self._latest("reward_max")
        candidates = {
            "approx_kl": self._latest("approx_kl"),
            "length_mean": self._latest("length_mean"),
            "typical explained_variance": self._typical("explained_variance"),
            "reward": max(abs(low), abs(high)),
            "entropy bonus": abs(self._latest("temperature") * self._latest("entropy")),
        }
        for name, value in candidates.items():
            if not math.isnan(value):
                past.highest[name] = max(value, past.highest.get(name, value))
        self._remember_returns()
        # A constant reward still teaches something if the episodes differ in length.
        mean = self._latest("return_mean")
        returns_differ = self._latest("return_std") > 1e-6 * abs(mean)
        past.reward_has_varied |= bool(low < high or returns_differ)
        # The first update on a batch has a KL of 0, and a warm-up keeps the others small.
        taken, past.updates = row.get("updates", 0) - past.updates, row.get("updates", 0)
        is_warm = self._steps > self._warmup_steps
        past.rows_with_updates += taken > 1 and is_warm and past.reward_has_varied
        if row.get("episodes", math.inf) > past.episodes:
            past.episodes, past.episode_ended_at = row.get("episodes", 0), self._steps

    def _remember_returns(self) -> None:
        past = self.history
        if not {"return_mean", "return_std"} <= self._row.keys():
            return
        past.first_return = past.first_return or [self._row["return_mean"], self._row["return_std"]]
        mean, std = self._typical("return_mean"), self._typical("return_std")
        # The first episodes to end are the short ones, whose returns mislead.
        if math.isnan(mean) or self._row.get("episodes", 0) < max(20, 2 * self._envs):
            return
        past.lowest_return = min(past.lowest_return, mean, past.first_return[0])
        if not past.best_return or mean > past.best_return[0]:
            past.best_return = [mean, std, past.lowest_return]

    def _has_improved(self) -> bool:
        """Whether the return exceeds the first mean by more than the first standard deviation."""
        if not self.history.is_complete:
            return True
        return bool(self.history.first_return) and (
            self._latest("return_mean") > sum(self.history.first_return)
        )

    def _latest(self, column: str) -> float:
        """NaN where there is no value, which makes every comparison false."""
        return self._row.get(column, math.nan)

    def _typical(self, column: str) -> float:
        values = self.history.recent.get(column, [])
        return median(values) if len(values) >= 3 else math.nan

    def _highest(self, name: str) -> float:
        return self.history.highest.get(name, math.nan)

    def _steps_per_env(self, since: float) -> float:
        return (self._steps - since) / self._envs

    @property
    def _warmup_steps(self) -> float:
        """Until then the rate is low, or the actor is frozen. A run can start from a clone."""
        setting = self._settings.get
        frozen = setting("model.critic_warmup_steps", 0)
        if frozen is None:
            batch = self._envs * setting("model.rollout_steps", 1)
            frozen = CRITIC_WARMUP_BATCHES * batch * bool(setting("init_from"))
        return max(frozen, setting("model.optimizer.warmup_steps", 0))

    @property
    def _envs(self) -> float:
        return (self._settings.get("data.num_envs") or 1) * self._row.get("world_size", 1)

    @property
    def _steps(self) -> float:
        return self._row.get("env_steps", 0)

    @property
    def _share_done(self) -> float:
        return self._steps / (self._settings.get("total_steps") or math.inf)

    @property
    def _has_waited(self) -> bool:
        return self._share_done >= 0.5 or self._steps >= _LONGEST_WAIT


CHECKS = (
    "large_updates", "small_updates", "entropy_collapse", "useless_critic", "saturated_actions",
    "no_reward", "endless_episodes", "runaway_values", "fallen_return", "clipped_observations",
)  # fmt: skip


def broken_limits(
    limits: Mapping[str, float], rows: Sequence[Mapping[str, float]]
) -> list[Finding]:
    """For a run that has ended. Being outside the limits is no fault while it learns."""
    if not excess(costs := latest_costs(rows, limits), limits):
        return []
    message = (
        f"the run has ended outside its limits ({describe(costs, limits)}). best.ckpt has the "
        "best policy that kept them, or else the nearest. Train for longer, or check that they "
        "can be kept."
    )
    return [Finding("broken_limits", int(rows[-1]["env_steps"]), message)]


def findings(settings: Mapping[str, Any], rows: Iterable[Mapping[str, float]]) -> list[Finding]:
    rows = list(rows)
    if rows and not settings.get("total_steps"):  # its budget was in minutes
        settings = {**settings, "total_steps": rows[-1]["env_steps"]}
    health = Health(settings, History(all("return_std" in x for x in rows if "return_mean" in x)))
    return [finding for row in rows for finding in health.see(row)]


def success_column(columns: Iterable[str], prefix: str = "") -> str | None:
    """The column with the share of episodes that the env called a success."""
    names = set(columns)
    return next((x for key in _SUCCESS_KEYS if (x := f"{prefix}info/{key}") in names), None)
