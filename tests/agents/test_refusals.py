from pathlib import Path

import numpy as np
import pytest
from torchrl.envs import ParallelEnv, PendulumEnv

import lit_rl
from lit_rl.envs.turns import has_agents
from tests.agent_envs import Race, Signal
from tests.helpers import cli, fit, warnings_in


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ({"frozen": {"speker": "random"}}, "speker.*speaker"),
        ({"groups": {"a": ["listner"]}}, "listner.*listener"),
        ({"groups": {"a": []}}, "data.agents.groups.a"),
        ({"groups": {"a": "*"}}, "speaker.*Discrete.*listener.*Box"),
        ({"groups": {"a": "s*", "b": "speaker"}}, "data.agents.groups.*speaker"),
        ({"groups": {"next": "speaker"}}, "next.*data.agents.groups"),
        ({"groups": ["speaker"]}, "data.agents.groups"),
        ({"frozen": {"speaker": "random", "listener": "random"}}, "data.agents.frozen"),
        ({"frozen": {"speaker": "nowhere"}}, "data.agents.frozen.speaker.*nowhere"),
        ({"frozen": {"speaker": "tests.agent_envs:gone"}}, "tests.agent_envs:gone"),
        ({"frozen": {"speaker": lambda observation: None}}, "action.*speaker"),
        ({"frozen": {"speaker": lambda observation: 9}}, "9.*speaker"),
        ({"frozen": {"speaker": 3}}, "data.agents.frozen.speaker.*3"),
        ({"eval_against": "runs/other"}, "--against"),
        ({"critic": "team"}, "own, state, observations"),
        ({"id": True}, "data.agents.id.*ids"),
    ],
)
def test_bad_settings(agents, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit(Signal, data={"agents": agents})


def stranger(env, result):
    result[1]["ghost"] = 1.0
    return result


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda env, x: [{"speaker": 0}, *x[1:]], "observation.*listener"),
        (lambda env, x: [x[0] | {"speaker": 7}, *x[1:]], "speaker.*observation.*7"),
        (lambda env, x: [x[0], {"speaker": [1, 2]}, *x[2:]], "reward.*speaker"),
        (lambda env, x: [x[0], {"speaker": float("nan")}, *x[2:]], "reward.*NaN"),
        (lambda env, x: x[:4], "step.*tuple"),
        (stranger, "ghost.*possible_agents"),
    ],
)
def test_a_faulty_env(fault, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit(lambda: Signal(fault=fault))


class Shrinking(Signal):
    def state(self):
        return np.ones(5 - self.time)


class Uncopied(Race):
    def __init__(self):
        super().__init__()
        self.possible_agents = ["a", "b"]

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return {"a": 0, "b": 0}, {}


def cut_unseen(env, result):
    return [result[0] if env.agents else {}, result[1], {}, result[2], {}]


def test_a_missing_final_observation_is_warned_of_once(notices):
    fit(Race, 128)
    assert not warnings_in(notices, "final")
    fit(lambda: Signal(fault=cut_unseen), 128)
    assert len(warnings_in(notices, "final")) == 1


class OwnStep(lit_rl.PPO):
    def training_step(self, batch, batch_idx):
        self.optimize(lit_rl.Rollout(batch, self.policy).observation)


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (Signal, {"algorithm": lit_rl.DQN}, "DQN.*PPO"),
        (Signal, {"algorithm": lit_rl.TD7}, "TD7.*PPO"),
        (Signal, {"algorithm": OwnStep}, "OwnStep.*PPO"),
        (Signal, {"data": {"collector": "torchrl"}}, "data.collector"),
        (Signal, {"data": {"ignore_keys": ["absent"]}}, "absent"),
        (Signal, {"model": {"network": {"encoders": {"absent": "mlp"}}}}, "absent"),
        ("CartPole-v1", {"data": {"agents": {"ids": True}}}, "data.agents"),
        ("tests.agent_envs:Nim", {"data": {"agents": {"critic": "state"}}}, r"state\(\)"),
        ("mpe2.simple_spread_v4", {}, "mpe2:mpe/simple_spread-v4"),
        (lambda env=Signal(): env, {}, "object"),  # noqa: B008
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(env, keys, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit(env, **keys)
    assert not list(Path().iterdir())


def test_runs_and_envs_that_do_not_match():
    many, one = fit("tests.agent_envs:Signal", 128)[0], fit(steps=128)[0]
    with_state = {"agents": {"critic": "state"}}
    calls = {
        "against": lambda: lit_rl.evaluate(one, against="random"),
        "speaker.*Box.*Discrete": lambda: lit_rl.evaluate(many, against=one),
        "data.agents.ids.*critic": lambda: fit(Signal, data=with_state, init_from=many),
        "nobody": lambda: lit_rl.evaluate(many, frozen={"nobody": "random"}),
        r"\(5,\).*\(4,\)": lambda: fit(Shrinking, data=with_state),
        r"list\(self.possible_agents\)": lambda: fit(Uncopied),
        "agents": lambda: fit(init_from=many),
        "group.*nobody": lambda: lit_rl.export(many, group="nobody"),
        "agent.*nobody": lambda: lit_rl.load(many).act({"nobody": 0}),
        "dict": lambda: lit_rl.load(many).act(0),
    }
    for message, call in calls.items():
        with pytest.raises(lit_rl.InputError, match=message):
            call()


def test_check_tries_the_opponent_and_act_takes_infos(capsys):
    arguments = ["check", "--config=ppo_multi_agent", "--data.env=tests.agent_envs:Nim"]
    with pytest.raises(SystemExit):
        cli(*arguments, "--data.agents.eval_against=tests.agent_envs:typo")
    assert "tests.agent_envs:typo" in capsys.readouterr().err
    policies = lit_rl.load(fit("tests.agent_envs:Nim", 128)[0])
    infos = {"player_0": {"action_mask": [0, 0, 1], "other": 1}}
    assert policies.act({"player_0": 7}, infos) == {"player_0": 3}


def test_torchrls_parallel_env_is_not_taken_for_pettingzoos():
    assert not has_agents(ParallelEnv(2, PendulumEnv))
