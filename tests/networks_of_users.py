"""Networks and algorithms as users write them. Checkpoints must be able to import these."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import distributions, nn
from torchrl import modules, objectives

import lit_rl


class Body(nn.Module):
    def __init__(self, spec, outputs, actions=0, middle=nn.Identity):
        super().__init__()
        self.encoder = spec.encoder()
        first = nn.Linear(self.encoder.width + actions, 32)
        self.layers = nn.Sequential(first, middle(32), nn.Tanh(), nn.Linear(32, outputs))

    def forward(self, observation, *action):
        return self.layers(torch.cat([self.encoder(observation), *action], 1))


class OnlyActor(lit_rl.Network):
    def __init__(self, spec, scale=1.0):
        super().__init__()
        self.body, self.scale = Body(spec, spec.outputs), scale

    def forward(self, observation):
        return self.scale * self.body(observation)


class Listed(lit_rl.Network):
    """Scores each listed action by its parity, beside the state."""

    scores_listed_actions = True

    def __init__(self, spec, quantiles=1):
        super().__init__()
        self.body, self.quantiles = Body(spec, 2 * quantiles), quantiles

    def actor(self, observation):
        by_parity = self.body(observation).unflatten(1, (2, self.quantiles))
        is_odd = observation["legal_actions"][..., None] % 2 == 1
        return torch.where(is_odd, by_parity[:, 1:], by_parity[:, :1]).flatten(1)


class OnlyCritic(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.critic = Body(spec, 1)


class SharedTrunk(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.trunk, self.actor, self.critic = (
            Body(spec, 16),
            nn.Linear(16, spec.outputs),
            nn.Linear(16, 1),
        )

    def forward(self, observation):
        features = self.trunk(observation).tanh()
        return self.actor(features), self.critic(features)


class Beta(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.body = Body(spec, 2 * spec.action_size)

    def actor(self, observation):
        return distributions.Beta(*(1 + self.body(observation).exp()).chunk(2, 1))


class Categorical(OnlyActor):
    def forward(self, observation):
        return distributions.Categorical(logits=self.body(observation))


class Ensemble(lit_rl.Network):
    """Three critics side by side, from a method."""

    def __init__(self, spec):
        super().__init__()
        self.values = Body(spec, 3, spec.action_size)

    def critic(self, observation, action):
        return self.values(observation, action)


class BatchNorm(lit_rl.Network):
    train_mode = True

    def __init__(self, spec):
        super().__init__()
        self.actor = Body(spec, spec.outputs, middle=nn.BatchNorm1d)
        self.critic = Body(spec, 1, spec.action_size, middle=nn.BatchNorm1d)


def mlp(inputs, outputs):
    return modules.MLP(inputs, outputs, num_cells=[32], activation_class=nn.ReLU)


def probabilistic_actor(spec, kind=modules.TanhNormal):
    layers = nn.Sequential(
        mlp(spec.observation_space.shape[0], 2 * spec.action_size), NormalParamExtractor()
    )
    parameters = TensorDictModule(layers, ["observation"], ["loc", "scale"])
    return modules.ProbabilisticActor(
        parameters, ["loc", "scale"], distribution_class=kind, return_log_prob=True
    )


class Probabilistic(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        self.actor = probabilistic_actor(spec)


class Pair(modules.ActorCriticWrapper):
    """A TensorDictModule that is the whole network."""

    def __init__(self, spec):
        critic = modules.ValueOperator(mlp(spec.observation_space.shape[0], 1), ["observation"])
        super().__init__(probabilistic_actor(spec, modules.IndependentNormal), critic)


class QActor(lit_rl.Network):
    def __init__(self, spec):
        super().__init__()
        layers = mlp(spec.observation_space.shape[0], spec.outputs)
        self.actor = modules.QValueActor(
            layers, in_keys=["observation"], action_space="categorical"
        )


class TorchRLSAC(lit_rl.TorchRLOffPolicy):
    default_network = Probabilistic

    def make_loss(self):
        inputs = self.policy.observation_space.shape[0] + self.policy.action_space.shape[0]
        critic = modules.ValueOperator(mlp(inputs, 1), ["observation", "action"])
        return objectives.SACLoss(
            self.policy.network.actor, critic, target_entropy=-1, alpha_init=0.05
        )


class TorchRLDQN(lit_rl.TorchRLOffPolicy):
    default_network = QActor

    def make_loss(self):
        return objectives.DQNLoss(self.policy.network.actor, action_space="categorical")


class TorchRLPPO(lit_rl.TorchRLOnPolicy):
    default_network = Pair

    def make_loss(self):
        return objectives.ClipPPOLoss(self.policy.network.actor, self.policy.network.critic)
