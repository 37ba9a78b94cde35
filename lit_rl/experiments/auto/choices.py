"""From what a probe found and the budget, to settings. docs/auto.md lists the rules."""

import math
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from lit_rl.envs.atari import AtariEnvs
from lit_rl.envs.spaces.agents import Agents
from lit_rl.envs.spaces.nesting import part_names
from lit_rl.experiments.auto.draft import Budget, Draft
from lit_rl.experiments.auto.probe import Findings
from lit_rl.networks.action_range import MOSTLY_SIZE, ONLY_SIZE, wide_radii
from lit_rl.networks.observation_encoder import default_encoder

# The largest budgets in env steps for which SAC is worth its time.
_SAC_STEPS_FOR_BOXES, _SAC_STEPS_FOR_CHOICES = 500_000, 50_000
_MOST_SAC_UPDATES = 100_000
# Rough costs on one core, for a budget in minutes.
_SAC_UPDATE_SECONDS, _PPO_STEP_SECONDS = 3e-3, 6e-5
_COSTLY_STEP_SECONDS, _SLOW_STEP_SECONDS = 5e-4, 1e-3
_RARE_NEWS = 0.01
# Envs that hide nothing stay below these. The second is for a probe of 3,000 steps.
_REWARD_GAIN, _OBSERVATION_GAIN = 0.1, 0.015
_LONG_HORIZON = 600
_SEQUENCE = 8
_SCORED_STEPS = 1000  # of an episode that may never end


def choose(
    found: Findings, budget: Budget, given: Mapping[str, Any], algorithms: list[str]
) -> Draft:
    """`algorithms` are those that the user's own keys allow, and `given` are those keys."""
    draft = Draft(given)
    if found.text_parts:
        parts = ", ".join(found.text_parts)
        draft.say(f"Leaving out {parts}", "a network can't read text. A wrapper could encode it")
        draft.set({"data.ignore_keys": found.text_parts})
    workers = _workers(draft, found, budget)
    learning = _PPO_STEP_SECONDS / (4 if found.batch_size else 1)
    steps = budget.steps_at(found.step_seconds / workers + learning)
    algorithm, base, reason = _learner(found, steps, steps < budget.steps, given, algorithms)
    draft.start_from(base)
    draft.say(f"{algorithm}, from {base}", reason)
    if algorithm == "PPO":
        _ppo(draft, found, steps, base)
    else:
        steps = _off_policy(draft, found, budget, workers, base)
    if base in ("ppo_mujoco", "sac_default", "ppo_batched"):
        _discount(draft, found, algorithm)
        _exploration(draft, found)
        _memory(draft, found)
    _evaluation(draft, found, steps)
    return draft


def _learner(
    found: Findings, steps: float, is_timed: bool, given: Mapping[str, Any], allowed: list[str]
) -> tuple[str, str, str]:
    """The first algorithm that suits and is allowed, its shipped config, and the reason."""
    if isinstance(found.observation_space, Agents):
        return "PPO", "ppo_multi_agent", "the env has many agents"
    actions = found.codec.actions
    is_discrete = isinstance(found.action_space, spaces.Discrete)
    is_bounded = sum(x.stop - x.start for x in actions.bounded_columns) == actions.continuous
    # Only PPO can find out that wide bounds stand for none.
    suits_sac = is_bounded and not (
        found.size_correlation < MOSTLY_SIZE and wide_radii(actions).any()
    )
    most = _SAC_STEPS_FOR_BOXES if actions.continuous else _SAC_STEPS_FOR_CHOICES
    is_few = steps <= most and not (found.batch_size or _has_costly_encoder(found))
    goals, few = "the env has goals, which replay can relabel", f"{steps:,.0f} steps are few"
    if is_timed:  # then SAC's updates would take the place of steps
        is_few &= found.step_seconds >= _COSTLY_STEP_SECONDS
        few = f"steps of {1000 * found.step_seconds:.2g} ms are costly"
    candidates = [
        ("DQN", "dqn_atari_cpu", "the env is an Atari game", found.backend == AtariEnvs.name),
        ("DQN", "dqn_goals", goals, found.has_goals and is_discrete),
        ("SAC", "sac_goals", goals, found.has_goals and suits_sac),
        ("SAC", "sac_default", "there are demonstrations", _has_demonstrations(given)),
        ("SAC", "sac_default", f"{few}, and replay gets most from each", is_few and suits_sac),
        ("PPO", "ppo_batched", "the env is a batched simulator", found.batch_size),
        ("PPO", "ppo_atari", "the observation has a large image", _has_pixels(found)),
        ("PPO", "ppo_mujoco", "it learns fastest where there are steps enough", True),
        ("SAC", "sac_default", "", True),
        ("DQN", "dqn_default", "", True),
        ("TD7", "td7_mujoco", "", True),
    ]
    suitable = [x[:3] for x in candidates if x[3]]
    best = next(x for x in suitable if x[0] in allowed)
    return best if best == suitable[0] else (*best[:2], "your settings ask for it")


def _has_demonstrations(given: Mapping[str, Any]) -> bool:
    return given.get("data.demonstrations") is not None


def _starts_from_a_run(draft: Draft) -> bool:
    return draft.given.get("init_from") not in (None, "null")


def _has_costly_encoder(found: Findings) -> bool:
    """Replay would run it on each step hundreds of times."""
    return any(default_encoder(part) != "flatten" for part in found.codec.parts)


def _has_pixels(found: Findings) -> bool:
    return any(x.image and math.prod(x.shape) >= 32 * 32 for x in found.codec.leaves)


def _workers(draft: Draft, found: Findings, budget: Budget) -> int:
    """How many processes will step the envs. Only a budget in minutes has measured a step."""
    if found.step_seconds < _SLOW_STEP_SECONDS or budget.cores == 1 or found.backend != "gymnasium":
        return 1
    cost = f"a step takes {1000 * found.step_seconds:.2g} ms"
    draft.say(f"Envs in {budget.cores} processes", cost, {"data.backend": "split"})
    return budget.cores if draft.given.get("data.backend", "split") in ("split", "workers") else 1


def _ppo(draft: Draft, found: Findings, steps: float, base: str) -> None:
    """Batches small enough that the run has a hundred or more."""
    if base == "ppo_batched":
        is_free = found.batch_size == 1
        envs = _power_of_two(steps / 24 / 200, 16, 4096) if is_free else found.batch_size
        envs = draft.value("data.num_envs", envs)
        length = draft.value("model.rollout_steps", max(24, _power_of_two(1024 / envs, 1, 1024)))
        minibatch = max(256, envs * length // 16 // _SEQUENCE * _SEQUENCE)
        critic_only = ["critic"] * ({"critic"} < set(part_names(found.observation_space)))
        draft.set({"model.minibatch_size": minibatch, "model.network.critic_only": critic_only})
    elif base == "ppo_mujoco":
        batch = _power_of_two(steps / 100, 256, 2048)
        # Over a long horizon, a young critic's errors would hide what pays off late.
        is_long = _horizon(found, "PPO")[0] >= _LONG_HORIZON
        envs = draft.value("data.num_envs", max(4, batch // (256 if is_long else 64)))
        draft.set({"model.rollout_steps": _power_of_two(batch / envs, 16, 2048), "model.lr": 5e-4})
        # In a short run the critic stays young, and its errors would also spoil a good policy.
        is_brief_tuning = batch < 2048 and _starts_from_a_run(draft)
        draft.set({"model.advantages.gae_lambda": 0.98 if is_long or is_brief_tuning else 0.9})
        draft.set({"model.network.log_std_init": -0.5})
    elif base == "ppo_atari" and found.backend != AtariEnvs.name:
        draft.set({"model.normalize.value_targets": True, "model.hidden_sizes": [256]})
        draft.unset("model.network.encoders", "data.clip_rewards", "data.life_loss_terminals")
    if found.is_zero_sum:
        reason = "the game is zero-sum, so self-play always scores 0"
        draft.say("Scored against random play", reason, {"data.agents.eval_against": "random"})
    if isinstance(found.observation_space, Agents):
        return
    actions = found.codec.actions
    if actions.choices:
        draft.set({"model.objective.entropy_coef": 0.01})
    if not actions.continuous:
        draft.unset("model.network.log_std_init", "model.objective.bounds_coef")
    if base == "ppo_mujoco" and _has_costly_encoder(found):
        shared = {"model.network.shared": True, "model.epochs": 4, "model.lr": 1e-3}
        shared["model.advantages.recompute"] = False
        draft.say("One trunk for the actor and the critic", "its encoder is costly", shared)


def _off_policy(draft: Draft, found: Findings, budget: Budget, workers: int, base: str) -> float:
    """Fit the number of updates and the warm-up to the budget. Returns the steps to expect."""
    ratio = draft.value("model.updates_per_step", draft.settings.get("model.updates_per_step", 1))
    steps = budget.steps_at(found.step_seconds / workers + ratio * _SAC_UPDATE_SECONDS)
    if base == "sac_default":
        ratio = min(1, _MOST_SAC_UPDATES / steps)
        # With a budget in minutes, updates take about as long as the steps, or up to four a step.
        if math.isfinite(budget.minutes):
            ratio = min(4, max(0.25, found.step_seconds / workers / _SAC_UPDATE_SECONDS))
        ratio = draft.value("model.updates_per_step", float(f"{ratio:.2g}"))
        steps = budget.steps_at(found.step_seconds / workers + ratio * _SAC_UPDATE_SECONDS)
        draft.set(
            {"data.num_envs": 2 * workers if workers > 1 else _power_of_two(2 / ratio - 1, 1, 8)}
        )
        if found.step_seconds >= _SLOW_STEP_SECONDS:  # a batch must be a small part of the time
            envs = draft.value("data.num_envs", draft.settings["data.num_envs"])
            draft.set(
                {"model.rollout_steps": _power_of_two(steps / 100 / envs, 1, 256 // envs or 1)}
            )
    for key, share in {"model.learning_starts": 0.1, "model.epsilon_steps": 0.2}.items():
        if key in draft.settings:
            draft.set({key: min(draft.settings[key], max(1, _round(share * steps)))})
    if not found.counts_lives:
        draft.unset("data.life_loss_terminals")
    return steps


def _horizon(found: Findings, algorithm: str) -> tuple[int, str]:
    """A horizon well past a short episode's end, or the discount would change what is best."""
    horizon, reason, limit = 100, "the probe met no time limit", found.time_limit
    if limit:
        ends_early = any(length < limit for length in found.lengths) or not found.steps
        horizon = min(max(20, 4 * limit), 140 if algorithm == "PPO" else 100)
        if algorithm == "PPO" and not ends_early:
            horizon = max(horizon, min(limit, 1000))
        reason = f"episodes last {'up to ' * ends_early}{limit:,} steps"
    return horizon, reason


def _discount(draft: Draft, found: Findings, algorithm: str) -> None:
    horizon, reason = _horizon(found, algorithm)
    gamma = round(1 - 1 / horizon, 3)
    draft.say(f"gamma {gamma}, to look {horizon:,} steps ahead", reason, {"model.gamma": gamma})


def _exploration(draft: Draft, found: Findings) -> None:
    if _starts_from_a_run(draft):
        return  # random play says nothing of what that policy finds
    if found.size_correlation < ONLY_SIZE and not wide_radii(found.codec.actions).any():
        reason = "random play was only charged for its effort"
    elif found.news < _RARE_NEWS:
        reason = f"only {found.news:.1%} of the random steps brought news of a reward"
    else:
        return
    draft.say(
        "A bonus for unusual observations, which fades", reason, {"model.exploration.bonus": 1.0}
    )


def _memory(draft: Draft, found: Findings) -> None:
    gains, key = found.gains, "model.network.memory"
    noise = math.sqrt(3000 / max(1, found.steps))
    hint = f"If the env hides state, give --{key}=gru"
    if gains is None:
        draft.say("No memory", f"the probe could not tell. {hint}", {key: None})
    elif gains.reward < _REWARD_GAIN and gains.observation < _OBSERVATION_GAIN * noise:
        draft.say("No memory", f"earlier observations predicted nothing more. {hint}", {key: None})
    elif not _has_demonstrations(draft.given):
        what = "reward" if gains.reward > gains.observation else "observation's change"
        reason = f"earlier observations explain a further {min(1, max(gains)):.0%} of the {what}"
        draft.say("Memory", reason, {key: "gru"})
    if draft.given.get(key, draft.settings.get(key)) not in (None, "null"):
        sizes = [
            draft.given.get(f"model.{x}") for x in ("rollout_steps", "minibatch_size", "batch_size")
        ]
        length = math.gcd(_SEQUENCE, *(int(str(x)) for x in sizes if str(x).isdecimal()))
        draft.set({"model.network.sequence_length": length})


def _evaluation(draft: Draft, found: Findings, steps: float) -> None:
    """Up to ten evaluations, which together take about a fifth as many steps as training."""
    length = found.time_limit or max(found.lengths, default=_SCORED_STEPS)
    if found.steps and not (found.time_limit or found.lengths):
        reason = "no episode ended in the probe. If they should end, give the env a time limit"
        draft.say(f"Scores over {length:,} steps", reason, {"eval_max_steps": length})
    episodes = int(min(30, max(5, steps / 25 / length)))
    episodes = max(episodes, min(found.batch_size, 64))
    count = min(10, max(1, steps / 5 / (episodes * length))) if not found.batch_size else 5
    draft.set({"eval_episodes": episodes, "eval_every": max(1, _round(steps / count))})


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(max(value, 1)))))


def _round(value: float) -> int:
    """To two digits, since the file is for people."""
    return int(float(f"{value:.2g}"))
