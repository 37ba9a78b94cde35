import numpy as np
import onnxruntime
import pytest

import lit_rl
from lit_rl.policy.recorded_task import recorded_recipe
from tests.header_checks import assert_header_acts_alike
from tests.helpers import ROOT, assert_same_weights, curve, weights
from tests.onnx_checks import assert_same_actions, extreme, shaken

# A sample of the networks. The rest are repeated and exported with --all.
ALWAYS_IN_FULL = ("ppo_connect_four", "ppo_mujoco")


def sampled(policy):
    policy.observation_space.seed(0)
    return [policy.observation_space.sample() for _ in range(30)]


def played(policy, env, seed):
    """The observations of a whole episode."""
    (observation, _), ends = env.reset(seed=seed), [False]
    policy.reset()
    while not any(ends):
        yield observation
        observation, _, *ends, _ = env.step(policy.act(observation, greedy=False))


@pytest.mark.parametrize(
    "config", sorted(ROOT.glob("configs/*_*.yaml")), ids=lambda path: path.stem
)
def test_it_trains_repeats_from_its_resolved_config_and_exports(config, pytestconfig):
    model, data = {"compile": False, "rollout_steps": 16}, {"num_envs": 2, "backend": "auto"}
    if config.stem in ("bc_default", "td7_offline"):
        lit_rl.record("random", "random-v0", 2, env="Pendulum-v1")
        data |= {"dataset": "random-v0", "env": "Pendulum-v1"}
    if config.stem == "distill_default":
        data["env"], model["teacher"] = "tests.envs:Throttle-v0", "tests.envs:half_throttle"
    if not config.stem.startswith(("ppo", "bc", "distill")):
        model |= {"learning_starts": 56, "buffer_size": 1000}
    if config.stem == "dqn_atari_cpu":  # it updates once in 32 steps
        model["learning_starts"] = 24
    first = lit_rl.train(
        config.stem,
        total_steps=64,
        eval_every=0,
        threads=1,
        model=model,
        data=data,
        trainer={"devices": 1, "logger": False},
    )
    assert first.metrics()[-1]["updates"] > 0
    if config.stem not in ALWAYS_IN_FULL and not pytestconfig.getoption("all"):
        return
    second = lit_rl.train(first.config_file, run_dir="again")
    assert curve(second) == curve(first)
    assert_same_weights(weights(second), weights(first))

    policy, rng = lit_rl.load(first), np.random.default_rng(0)
    if isinstance(policy, lit_rl.Policies):
        session = onnxruntime.InferenceSession(lit_rl.export(first))
        assert session.get_outputs()[0].name == "action"
        if policy.current.observations.fixed_size:
            assert_header_acts_alike(first, [sampled(policy.current)], sanitized=True)
        return
    if config.stem == "ppo_batched":
        episodes = [sampled(policy)]
    else:
        seeds = [0] if "atari" in config.stem else [0, 1]  # a game takes minutes under sanitizers
        with recorded_recipe(first.config()["data"]).make() as env:
            episodes = [list(played(policy, env, seed)) for seed in seeds]
    seen = [x for episode in episodes for x in episode][:30]
    pushed = [extreme(policy.observation_space, observation, rng) for observation in seen]
    assert_same_actions(shaken(first), [seen, seen[:1], pushed])
    if policy.observations.fixed_size:
        assert_header_acts_alike(shaken(first), [*episodes, pushed], sanitized=True)


def test_a_key_that_clashes_with_a_shipped_config_is_refused_and_changes_no_other():
    with pytest.raises(lit_rl.InputError, match=r"critic_hidden_sizes.*shared"):
        lit_rl.train("ppo_mujoco", model={"network": {"shared": True}})
