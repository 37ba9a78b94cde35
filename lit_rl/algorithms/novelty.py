"""An exploration bonus for observations that lie far from earlier ones. It trains nothing."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.algorithms.rewards import RewardStream
from lit_rl.algorithms.rollout import Rollout, select_valid
from lit_rl.networks.action_range import ONLY_SIZE, size_correlation
from lit_rl.networks.layers import linear, mlp
from lit_rl.networks.readers import Tensors
from lit_rl.utils.schedules import ramp
from lit_rl.utils.transfers import upload

REFERENCES = 1024  # earlier observations, with which each new one is compared
_NEIGHBOUR = 3
_MOST_FEATURES = 32
_CHUNK = 1024  # rows at a time, so that their distances stay in the processor's cache
_STEPS_JUDGED = 4096
_LEAST_SHARE = 0.1
_REPLAY_WEIGHT = 0.1  # of a typical reward
_SEEN = "seen_features"  # in the episode state, which each rank saves for itself


def novelty(features: Tensor, references: Tensor) -> Tensor:
    """ln(1 + the distance to the third nearest reference), for each row (Seo et al., 2021)."""
    k = min(_NEIGHBOUR, len(references))
    nearest = (torch.cdist(x, references).topk(k, largest=False)[0] for x in features.split(_CHUNK))
    return torch.cat([x[:, -1] for x in nearest]).log1p()


def bonus_weight(model: Any, action: Tensor, reward: Tensor) -> float:
    """`exploration.bonus`, as it fades, times the share of these steps whose reward is no guide.

    Those are the steps with the commonest reward, or all of them if only effort is charged for.
    So where rewards are dense, there is no bonus to distract from them.
    """
    settings, clock = model.exploration, model.run_clock
    end = settings.bonus_steps or clock.budget("set model.exploration.bonus_steps") / 2
    if not (weight := ramp(settings.bonus, 0, clock.steps_before_batch, end)):
        return 0.0
    numbers = action[:_STEPS_JUDGED, : model.policy.actions.continuous].clamp(-1, 1).cpu()
    if size_correlation(numbers, reward := reward[:_STEPS_JUDGED].cpu()) < ONLY_SIZE:
        return weight
    share = float((reward == reward.mode().values).float().mean())
    return weight * share * (share >= _LEAST_SHARE)


def with_bonus(model: Any, samples: Any) -> Any:
    """Transitions from replay with the bonus in their rewards. They are their own references."""
    if not (weight := bonus_weight(model, samples.action, samples.reward)):
        return samples
    features = model.bonus_features(samples.next_observation)
    chosen = torch.randperm(len(features), device=features.device)[:REFERENCES]
    bonus = novelty(features, features[chosen])
    bonus = (bonus - bonus.mean()) / (bonus.std(correction=0) + 1e-8)
    return samples._replace(
        reward=samples.reward + weight * _REPLAY_WEIGHT * model.reward_unit * bonus
    )


class RandomFeatures(nn.Module):
    """An untrained encoder. A random projection keeps distances, so a wide output gets one."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        is_wide = encoder.width > _MOST_FEATURES
        projection = linear(encoder.width, _MOST_FEATURES, 1) if is_wide else nn.Identity()
        self.layers = nn.Sequential(encoder, projection).requires_grad_(False)

    @torch.no_grad()
    def forward(self, observation: Tensors) -> Tensor:
        count = len(next(iter(observation.values())))
        chunks = (
            {key: x[start : start + _CHUNK] for key, x in observation.items()}
            for start in range(0, count, _CHUNK)
        )
        return torch.cat([self.layers(chunk).float() for chunk in chunks])


class NoveltyStream(RewardStream):
    """PPO's bonus. Its own critic keeps it out of the values of the env's rewards."""

    def __init__(self, model: Any) -> None:
        encoder = model.make_encoder()
        critic = nn.Sequential(encoder, mlp([encoder.width, 64, 64], nn.ReLU), linear(64, 1, 1))
        super().__init__(self._bonus, critic)
        self.features = RandomFeatures(model.make_encoder())

    def estimate(self, name: str, rollout: Rollout, model: Any) -> tuple[Tensor, Tensor, float]:
        steps = (select_valid(rollout.real, x) for x in (rollout.action, rollout.reward.flatten()))
        self.weight = bonus_weight(model, *steps)
        self._latest = self._novelty(rollout, model) if self.weight else 0 * rollout.reward
        return super().estimate(name, rollout, model)

    def _novelty(self, rollout: Rollout, model: Any) -> Tensor:
        clock = model.run_clock
        features = self.features(rollout.next_observation)
        real = select_valid(rollout.real, features)
        drawn = real[torch.randint(len(real), (REFERENCES,), device=real.device)]
        seen = upload(model.episode_state.get(_SEEN, drawn), real.device)
        # Reservoir sampling: each step so far is as likely to be among the references.
        share = 1 - clock.steps_before_batch / clock.env_steps
        is_new = torch.rand(REFERENCES, 1, device=real.device) < share
        model.episode_state[_SEEN] = seen = torch.where(is_new, drawn, seen)
        bonus = novelty(features, seen)
        # Centred, so that it is no reason to avoid an episode's end, or to seek it.
        return bonus - select_valid(rollout.real, bonus).mean()

    def _bonus(self, rollout: Rollout) -> Tensor:
        return self._latest
