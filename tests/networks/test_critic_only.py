import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import lit_rl
from tests.helpers import Batches, fit

HOVER = "lit_rl.tasks:Hover-v0"
ONLY = {"critic_only": ["critic"]}


class Asymmetric(lit_rl.Network):
    def __init__(self, spec, for_critic=True):
        super().__init__()
        sees, knows = spec.encoder(), spec.encoder(for_critic)
        self.actor = nn.Sequential(sees, nn.Linear(sees.width, spec.outputs))
        self.critic = nn.Sequential(knows, nn.Linear(knows.width, 1))


@pytest.mark.parametrize(
    ("algorithm", "network"),
    [
        (lit_rl.PPO, {}),
        (lit_rl.PPO, {"memory": "lstm", "sequence_length": 4}),
        (lit_rl.PPO, {"class_path": f"{__name__}.Asymmetric"}),
        (lit_rl.PPO, {"class_path": "tests.networks_of_users.OnlyActor"}),
        (lit_rl.SAC, {}),
        (lit_rl.TD7, {}),
        (lit_rl.SAC, {"class_path": "tests.networks_of_users.OnlyActor"}),
    ],
)
def test_the_critic_reads_its_part_and_the_actor_does_without(algorithm, network):
    keys = {"model": {"network": ONLY | network}, "callbacks": [spy := Batches()]}
    run, _ = fit(HOVER, 80, algorithm=algorithm, eval_every=80, eval_max_steps=5, **keys)
    policy, raw = lit_rl.load(run), lit_rl.Rollout(spy.seen[-1], lit_rl.load(run)).observation
    hidden = raw["observation/critic"].requires_grad_()
    if algorithm is lit_rl.PPO:
        values = policy.network.value(raw)
    else:
        critics = policy.network.critics
        embeddings = [torch.zeros(len(hidden), 32)] * (2 if algorithm is lit_rl.TD7 else 0)
        values = critics(critics.encoder(raw), torch.zeros(len(hidden), 2), *embeddings)
    assert torch.autograd.grad(values.sum(), hidden)[0].any()

    seen = np.linspace(-1, 1, 7, dtype=np.float32)
    alone = [policy.act({"policy": seen}) for _ in range(2)]
    policy.reset()
    told = [policy.act({"policy": seen, "critic": np.full(9, 50.0)}) for _ in range(2)]
    np.testing.assert_array_equal(alone, told)
    inputs = {"observation/policy": seen[None]}
    if "memory" in network:
        session = onnxruntime.InferenceSession(lit_rl.export(run))
        inputs["memory"] = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)
        assert {x.name for x in session.get_inputs()} == set(inputs)
        np.testing.assert_allclose(session.run(None, inputs)[0][0], alone[0], atol=1e-5)
    elif "class_path" not in network:  # this kind of file is quicker to write, and takes exact keys
        exported = torch.export.load(lit_rl.export(run, "policy.pt2")).module()
        action = exported({key: torch.from_numpy(x) for key, x in inputs.items()})["action"]
        np.testing.assert_allclose(action.detach()[0], alone[0], atol=1e-5)


def test_an_actor_that_reads_a_group_named_critic_is_flagged(notices):
    fit(HOVER, 128)
    assert "critic_only" in notices.text


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"critic_only": ["critc"]}, r"critc.*critic\b"),
        ({"critic_only": ["critic", "policy"]}, "critic_only.*actor"),
        ({"critic_only": "critic"}, r"critic_only.*\[critic\]"),
        (ONLY | {"shared": True}, "critic_only.*shared"),
        (
            ONLY | {"class_path": f"{__name__}.Asymmetric", "init_args": {"for_critic": False}},
            r"spec\.encoder\(for_critic=True\)",
        ),
    ],
)
def test_what_would_be_ignored_is_refused(network, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit(HOVER, model={"network": network})


def test_dqn_has_no_critic():
    with pytest.raises(lit_rl.InputError, match="critic_only"):
        lit_rl.DQN(network=ONLY)
