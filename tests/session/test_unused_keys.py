import pytest

import lit_rl
from tests.helpers import fit, warnings_in

DECAY = {"optimizer": {"decay": "cosine"}}


@pytest.mark.parametrize(
    ("algorithm", "model", "named"),
    [
        (lit_rl.PPO, {"network": {"memory_size": 8}}, ["network.memory_size"]),
        (lit_rl.PPO, {"network": {"memory_size": 8, "memory": "gru"}}, []),
        (lit_rl.PPO, {"network": {"log_std_init": 0}}, ["network.log_std_init"]),
        (lit_rl.DQN, {"network": {"candidate_width": 8}}, ["network.candidate_width"]),
        (lit_rl.PPO, DECAY, ["optimizer.decay"]),
        (lit_rl.PPO, DECAY | {"objective": {"final_clip": 0}}, []),
        (lit_rl.DQN, {"replay": {"alpha": 0.5}}, ["replay.alpha"]),
        (lit_rl.DQN, {"replay": {"alpha": 0.5, "prioritized": True}}, []),
    ],
)
def test_a_key_that_has_no_effect_is_named(algorithm, model, named, notices):
    fit(steps=80, algorithm=algorithm, model=model)
    warned = warnings_in(notices)
    assert len(warned) == len(named)
    assert all(f"model.{key}" in warning for key, warning in zip(named, warned, strict=True))


def test_a_key_that_the_spaces_call_for_is_not_named(notices):
    fit("Pendulum-v1", 32, model={"network": {"log_std_init": 0}})
    assert not warnings_in(notices, "log_std_init")


@pytest.mark.parametrize("epsilon", [1.0, 0.1])
def test_a_fine_tuned_dqn_that_would_play_at_random_says_so(epsilon, notices):
    first, _ = fit(steps=32, algorithm=lit_rl.DQN)
    fit(steps=32, algorithm=lit_rl.DQN, model={"epsilon_start": epsilon}, init_from=first)
    assert len(warnings_in(notices, "model.epsilon_start")) == (epsilon == 1)
