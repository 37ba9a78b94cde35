import pytest

import lit_rl
from tests.helpers import fit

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
    fit(steps=32, algorithm=algorithm, model=model)
    warned = [x.split()[0] for x in notices.messages if "has no effect" in x]
    assert warned == [f"model.{key}" for key in named]


def test_a_key_that_the_spaces_call_for_is_not_named(notices):
    fit("Pendulum-v1", 32, model={"network": {"log_std_init": 0}})
    assert "has no effect" not in notices.text


@pytest.mark.parametrize("epsilon", [1.0, 0.1])
def test_a_fine_tuned_dqn_that_would_play_at_random_says_so(epsilon, notices):
    first, _ = fit(steps=32, algorithm=lit_rl.DQN)
    fit(steps=32, algorithm=lit_rl.DQN, model={"epsilon_start": epsilon}, init_from=first)
    assert notices.text.count("model.epsilon_start is 1") == (epsilon == 1)
