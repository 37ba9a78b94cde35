import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

import lit_rl
from lit_rl.policy.exporting import c_operations
from tests.header_checks import (
    COMPILERS,
    LANGUAGES,
    assert_header_acts_alike,
    build,
    player,
)
from tests.helpers import cli, fit, slow
from tests.onnx_checks import shaken
from tests.policy.test_export import ACTIONS
from tests.space_envs import AnySpaces

PARTS = spaces.Dict(
    ids=spaces.MultiDiscrete([3, 700], start=[-1, 4]),
    far=spaces.Box(1e6, 1e6 + 2, (2,)),
    flags=spaces.MultiBinary(3),
    empty=spaces.Box(0, 1, (0,)),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-9, 9, (), np.int16)]),
    picture=spaces.Box(0, 255, (20, 24, 3), np.uint8),
    grid=spaces.Box(0, 3, (5, 5, 2), np.uint8),
    rows=spaces.Box(-1, 1, (4, 3)),
    history=spaces.Box(-1, 1, (12, 2)),
)
BOX = spaces.Box(-2, 2, (3,))
OFF_POLICY = {"learning_starts": 16, "buffer_size": 500, "batch_size": 16, "rollout_steps": 16}


def episodes_of(space, lengths=(12, 5)):
    space.seed(0)
    return [[space.sample() for _ in range(length)] for length in lengths]


def trained(observations=BOX, actions=BOX, algorithm=lit_rl.PPO, **network):
    model = OFF_POLICY if algorithm.is_off_policy else {"rollout_steps": 16}
    model = model | {"network": network}
    return fit(lambda: AnySpaces(observations, actions), 64, algorithm=algorithm, model=model)[0]


def test_every_kind_of_fixed_part_and_action_matches_with_the_sanitizers_on():
    run = trained(PARTS, ACTIONS, layouts={"rows": "set", "history": "sequence"}, memory="lstm")
    assert_header_acts_alike(shaken(run), episodes_of(PARTS), sanitized=True)


@pytest.mark.parametrize(
    ("algorithm", "actions", "network"),
    [
        (lit_rl.DQN, spaces.MultiDiscrete([12, 12, 3]), {"quantiles": 3}),
        (lit_rl.SAC, spaces.Dict(a=BOX, b=spaces.Discrete(3)), {"memory": "gru"}),
        slow(lit_rl.DQN, spaces.Discrete(3), {"memory": "lstm"}),
        slow(lit_rl.TD7, BOX, {}),
        slow(lit_rl.PPO, BOX, {"memory": "gru", "shared": True}),
    ],
)
def test_each_algorithm_matches_over_episodes(algorithm, actions, network):
    assert_header_acts_alike(trained(BOX, actions, algorithm, **network), episodes_of(BOX))


def test_a_mask_is_an_argument():
    data = {"env_kwargs": {"way": "info"}}
    run, _ = fit("tests.space_envs:Legal", algorithm=lit_rl.DQN, data=data)
    assert_header_acts_alike(run, [[0] * 12], [list(np.eye(12) > 0)])


class Layers(lit_rl.Network):
    """Its memory is the output of each layer, so that no error can hide behind a later one."""

    def __init__(self, spec, group):
        super().__init__()
        self.start, self.group = nn.Linear(3, 144), group
        self.layers = nn.ModuleList(LAYERS[group]())
        for weight in (*self.layers.parameters(), *self.layers.buffers()):
            if weight.is_floating_point():
                weight.data += torch.rand_like(weight) / 4
        self.memory_size = self._all(torch.ones(2, 3)).shape[1]
        self.end = nn.Linear(self.memory_size, spec.outputs)
        self.value = nn.Linear(self.memory_size, 1)

    def _all(self, observation):
        x = 2 * self.start(observation).reshape(-1, 4, 6, 6)
        return torch.cat([layer(x).reshape(x.shape[0], -1).float() for layer in self.layers], 1)

    def next_memory(self, observation, memory):
        return self._all(observation["observation"]) + memory.flip(1) / 4

    def actor(self, observation):
        return self.end(observation["next_memory"]) / 10

    def critic(self, observation):
        return self.value(observation["next_memory"])


class Of(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x) if self.layer is None else self.function(self.layer, x)


def ids(x):
    return x.argmax(3)


def written_in_place(x):
    x = x.clone()
    x[:, 1], x[:, 2:, ::2] = 3, x[:, :2, 1::2] * 2
    x[:, [0, 2]] = -x[:, [2, 0]]
    x[x < -1] = 0.5
    return x


LAYERS = {
    "activations": lambda: [
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(4), nn.ELU(0.7), nn.SELU(), nn.CELU()),
        *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus(), nn.Softsign()),
        *(nn.Sigmoid(), nn.LogSigmoid(), nn.Hardtanh(), nn.Hardswish(), nn.Hardsigmoid()),
        *(nn.Softmax(1), nn.LogSoftmax(2), nn.GLU(), nn.Tanh(), Of(lambda x: (9 * x).tanh())),
    ],
    "norms": lambda: [
        *(nn.LayerNorm([6, 6]), nn.LayerNorm(6, elementwise_affine=False), nn.RMSNorm(6)),
        *(nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
        *(nn.InstanceNorm2d(4, track_running_stats=True), nn.Dropout()),
        Of(lambda x: functional.normalize(x, dim=2) + x.std(1, keepdim=True)),
        Of(lambda f, x: f(x), nn.utils.parametrizations.weight_norm(nn.Linear(6, 2))),
    ],
    "convolutions": lambda: [
        nn.Conv2d(4, 6, (3, 2), (2, 1), (2, 1), (1, 2), groups=2),
        nn.Conv2d(4, 2, 3, padding="same", bias=False),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
        Of(lambda f, x: f(x.flatten(2)), nn.Conv1d(4, 2, 5, 3, 2)),
        Of(lambda f, x: f(x[:, None]), nn.Conv3d(1, 2, 2)),
        *(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d((4, 1))),
        *(nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AdaptiveAvgPool2d(1)),
        *(Of(lambda f, x: f(x.flatten(2)), nn.MaxPool1d(4)), nn.AdaptiveMaxPool2d(2)),
    ],
    "sequences": lambda: [
        Of(lambda f, x: f(x[:, 0])[0], nn.GRU(6, 3, batch_first=True)),
        Of(lambda f, x: f(x[:, 0])[0], nn.LSTM(6, 2, 2, batch_first=True, bidirectional=True)),
        Of(lambda f, x: f(x[:, 0, 0]), nn.RNNCell(6, 3)),
        Of(lambda f, x: f(x[:, 0]), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)),
        Of(lambda f, x: f(ids(x)), nn.Embedding(6, 2)),
    ],
    "tensors": lambda: map(
        Of,
        [
            lambda x: x.permute(0, 3, 1, 2)[:, 1::2].reshape(x.shape[0], -1).roll(5, 1),
            lambda x: (
                x.repeat(1, 1, 2, 1).cumsum(2)[..., 0] + x.max(2).values.sum((1, 2))[:, None, None]
            ),
            lambda x: x.gather(3, ids(-x)[..., None]) * x.amin((1, 2, 3), True),
            lambda x: x[torch.arange(x.shape[0]), ids(x)[:, 0, 0] % 4 - 4, 2],
            lambda x: functional.one_hot(ids(x), 6) * (x > 0).any(3, keepdim=True),
            lambda x: torch.stack(
                [(ids(x) - 3) // 2, (ids(x) - 3) % -2, ids(x) / 4, x.argmin(2)]
            ).sum(0),
            lambda x: torch.where(
                ~(x > 1) & (x != 0), x.abs() ** 1.5, x.sin() - x.sign() * x.exp()
            ),
            lambda x: (
                torch.einsum("bcij,bckj->bik", x, x).sub(1, alpha=2) / 10
                + torch.atan2(x[:, 0], x[:, 1])
            ),
            lambda x: x.masked_fill(x < -1, -torch.inf).exp().clamp(max=3) @ torch.ones(6),
            lambda x: (
                x.round() % 0.1 + x.detach().round() // 0.1 + x.round() % -3 + x.hypot(x.exp2())
            ),
            lambda x: (ids(x).to(torch.uint8) - 3) / 100,
            lambda x: torch.cat([x.exp()[:, :0], x], 1),
            written_in_place,
        ],
    ),
}


@pytest.mark.parametrize("group", LAYERS)
def test_a_users_layers_match(group):
    run = trained(class_path=Layers, init_args={"group": group}, sequence_length=1)
    assert_header_acts_alike(run, episodes_of(BOX), sanitized=group == "convolutions")


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("compiler", COMPILERS)
def test_two_headers_share_a_program_and_keep_no_state(compiler, language):
    run = trained(memory="gru")
    lit_rl.export(run, "7 left-leg.h"), lit_rl.export(run, "right.h")
    source = '#include "7 left-leg.h"\n' + '#include "right.h"\n' * 2
    source += "int main(void) { return policy_7_left_leg_check() + right_check(); }\n"
    build(source, compiler, *LANGUAGES[language], "-O2")
    assert subprocess.run(["./main"]).returncode == 0
    build(source, compiler, *LANGUAGES[language], "-c")
    symbols = subprocess.check_output(["nm", "main"], text=True).splitlines()
    assert not [x for x in symbols if x.split()[-2] in "bBdDC"]
    assert Path("right.h").read_text().count("#include") == 1


def test_the_check_notices_a_changed_weight(capsys):
    cli("export", shaken(trained()), "--output", "robot.h")
    assert "in  observation: float [3]" in capsys.readouterr().out
    text = (header := Path("robot.h")).read_text()
    assert "void robot_act(const float *observation, float *action)" in text
    header.write_text(text.replace("w0[3] = {\n        ", "w0[3] = {\n        0.01f + "))
    build(player(header))
    assert subprocess.run(["./main"], input=b"").returncode > 0


def test_names_from_the_env_stay_text():
    keys = ["*/ int x = y; /*", "a\n#error", "??/", "é", "a b", "a_b", "A_B", "int", "{{ 1 }}$"]
    space = spaces.Dict(dict.fromkeys(keys, BOX))
    run = trained(space, spaces.Dict({"*/": BOX, "\\": spaces.Discrete(2)}))
    assert_header_acts_alike(shaken(run), episodes_of(space))
    assert Path("policy.h").read_text().isascii()


class Sorts(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, x):
        return x.sort(1).values


def test_what_c_lacks_is_named():
    with pytest.raises(lit_rl.InputError, match=r"encoder Sorts: it uses aten\.sort"):
        lit_rl.export(trained(encoders={"observation": f"{__name__}.Sorts"}), "policy.h")
    with pytest.raises(lit_rl.InputError, match="sets, graphs"):
        lit_rl.export(trained(spaces.Sequence(BOX)), "policy.h")
    assert not Path("policy.h").exists()


def test_a_header_that_acts_otherwise_or_cannot_be_tried_is_not_written(monkeypatch):
    checkpoint = shaken(trained())
    monkeypatch.setitem(c_operations._ELEMENTWISE, "mul", "1.01f * {0} * {1}")
    with pytest.raises(lit_rl.InputError, match=r"not written.* action is .* the policy's"):
        lit_rl.export(checkpoint, "policy.h")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(lit_rl.InputError, match=r"no-such-compiler.* CC"):
        lit_rl.export(checkpoint, "policy.h")
    assert not Path("policy.h").exists()


def test_only_an_export_is_replaced():
    run = trained()
    lit_rl.export(run, "policy.h"), lit_rl.export(run, "policy.h")
    Path("motor.h").write_text("int speed;")
    with pytest.raises(lit_rl.InputError, match="not an export"):
        lit_rl.export(run, "motor.h")
    assert Path("motor.h").read_text() == "int speed;"
