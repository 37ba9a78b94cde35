from pathlib import Path

import numpy as np
import pytest

import lit_rl
from lit_rl.experiments.cli.main import main
from lit_rl.utils.notices import warn_once
from tests.agent_envs import Race, Signal
from tests.helpers import fit


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ({"frozen": {"speker": "random"}}, "no group speker. Did you mean speaker"),
        ({"groups": {"a": ["listner"]}}, "no agent listner. Did you mean listener"),
        ({"groups": {"a": []}}, "lists no agent"),
        ({"groups": {"a": "*"}}, "share a policy, but speaker has the spaces"),
        ({"groups": {"a": "s*", "b": "speaker"}}, "speaker in two groups"),
        ({"groups": {"next": "speaker"}}, "can't be called next"),
        ({"groups": ["speaker"]}, "must be like"),
        ({"frozen": {"speaker": "random", "listener": "random"}}, "no group to learn"),
        ({"frozen": {"speaker": "nowhere"}}, "data.agents.frozen.speaker: .*nowhere"),
        ({"frozen": {"speaker": "tests.agent_envs:gone"}}, "Can't import the player"),
        ({"frozen": {"speaker": lambda observation: None}}, "gave no action for speaker"),
        ({"frozen": {"speaker": lambda observation: 9}}, "gave 9 for speaker"),
        ({"frozen": {"speaker": 3}}, "must be a run's path"),
        ({"eval_against": "runs/other"}, "evaluate --against"),
        ({"critic": "team"}, "must be one of own, state, observations"),
        ({"id": True}, "Unknown key data.agents.id. Did you mean ids"),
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
        (lambda env, x: [{"speaker": 0}, *x[1:]], "no observation for listener"),
        (lambda env, x: [x[0] | {"speaker": 7}, *x[1:]], "For speaker: observation is 7"),
        (lambda env, x: [x[0], {"speaker": [1, 2]}, *x[2:]], "reward of speaker must be one"),
        (lambda env, x: [x[0], {"speaker": float("nan")}, *x[2:]], "reward is NaN"),
        (lambda env, x: x[:4], "step must return the tuple"),
        (stranger, "ghost is not among the env's possible_agents"),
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
    warn_once.cache_clear()
    fit(Race, 128)
    assert "without a final" not in notices.text
    fit(lambda: Signal(fault=cut_unseen), 128)
    assert notices.text.count("without a final") == 1


class OwnStep(lit_rl.PPO):
    def training_step(self, batch, batch_idx):
        self.optimize(lit_rl.Rollout(batch, self.policy).observation)


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        (Signal, {"algorithm": lit_rl.DQN}, "many agents, which DQN can't train"),
        (Signal, {"algorithm": lit_rl.TD7}, "many agents, which TD7 can't train"),
        (Signal, {"algorithm": OwnStep}, "which OwnStep can't train"),
        (Signal, {"data": {"collector": "torchrl"}}, "needs data.collector fast"),
        (Signal, {"data": {"ignore_keys": ["x"]}}, "no key x"),
        (Signal, {"model": {"network": {"encoders": {"x": "mlp"}}}}, "no part x"),
        ("CartPole-v1", {"data": {"agents": {"ids": True}}}, "this one has one agent"),
        ("tests.agent_envs:Nim", {"data": {"agents": {"critic": "state"}}}, r"state\(\)"),
        ("mpe2.simple_spread_v4", {}, "Did you mean mpe2.simple_spread_v4:parallel_env"),
        (lambda env=Signal(): env, {}, "the same object twice"),  # noqa: B008
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(env, keys, message):
    with pytest.raises(lit_rl.InputError, match=message):
        fit(env, **keys)
    assert not list(Path().iterdir())


def test_runs_and_envs_that_do_not_match():
    many, one = fit("tests.agent_envs:Signal", 128)[0], fit(steps=128)[0]
    calls = {
        "for a run with many agents": lambda: lit_rl.evaluate(one, against="random"),
        "Its policy for speaker has the space": lambda: lit_rl.evaluate(many, against=one),
        "Group .*same data.agents.ids and critic": lambda: fit(
            Signal, data={"agents": {"critic": "state"}}, init_from=many
        ),
        "no function played a group x": lambda: lit_rl.evaluate(many, frozen={"x": "random"}),
        r"from \(5,\) to \(4,\)": lambda: fit(Shrinking, data={"agents": {"critic": "state"}}),
        "copy it: self.agents": lambda: fit(Uncopied),
        "this env has one": lambda: fit(init_from=many),
        "no policy for a group x": lambda: lit_rl.export(many, group="x"),
        "no policy for the agent x": lambda: lit_rl.load(many).act({"x": 0}),
        "a dict of observations by agent": lambda: lit_rl.load(many).act(0),
    }
    for message, call in calls.items():
        with pytest.raises(lit_rl.InputError, match=message):
            call()


def test_check_tries_the_opponent_and_act_takes_infos(capsys):
    arguments = ["check", "--config=ppo_multi_agent", "--data.env=tests.agent_envs:Nim"]
    with pytest.raises(SystemExit):
        main([*arguments, "--data.agents.eval_against=tests.agent_envs:typo"])
    assert "Can't import the player" in capsys.readouterr().err
    policies = lit_rl.load(fit("tests.agent_envs:Nim", 128)[0])
    infos = {"player_0": {"action_mask": [0, 0, 1], "other": 1}}
    assert policies.act({"player_0": 7}, infos) == {"player_0": 3}
