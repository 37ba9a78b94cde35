"""A setting that is changed in mid-run takes effect, or is refused with the remedy."""

import pytest
from lightning import Callback

import lit_rl
from tests.helpers import assert_same_run, assert_same_weights, fit, in_the_rewards_unit


class Sets(Callback):
    def __init__(self, at=0, **settings):
        self.at, self.settings = at, settings

    def on_train_batch_start(self, trainer, model, *_):
        for name, value in self.settings.items() if model.env_steps == self.at else ():
            setattr(model, name, value)


def trained(algorithm, model, *callbacks, steps=256):
    env = "CartPole-v1" if algorithm in (lit_rl.PPO, lit_rl.DQN) else "Pendulum-v1"
    return fit(env, steps, algorithm=algorithm, model=model, callbacks=list(callbacks))[1]


LIVE = {
    lit_rl.PPO: {
        "objective": {"entropy_coef": 0.5, "huber_delta": 0.1},
        "advantages": {"gae_lambda": 0.5},
        "optimizer": {"max_grad_norm": 0.01},
        "minibatch_size": 32,
        "epochs": 3,
    },
    lit_rl.DQN: {"target": {"tau": 0.5, "every_updates": 3}, "epsilon_end": 0.5, "batch_size": 8},
    lit_rl.SAC: {"objective": {"target_entropy": 5.0}, "updates_per_step": 0.25},
    lit_rl.TD7: {"exploration": {"noise": 0.5}, "replay": {"beta_start": 0.0, "beta_end": 0.0}},
}


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(
    ("algorithm", "compiled"), [*((x, False) for x in LIVE), (lit_rl.PPO, True), (lit_rl.DQN, True)]
)
def test_a_change_before_the_first_update_equals_that_config(algorithm, compiled):
    settings = LIVE[algorithm] | {"gamma": 0.5}
    base = {"hidden_sizes": [8]} | ({"updates_per_step": 0.125} if algorithm.is_off_policy else {})
    changed = trained(algorithm, base | {"compile": compiled}, Sets(**settings), steps=160)
    configured = trained(algorithm, base | settings, steps=160)
    assert_same_weights(*(list(x.parameters()) for x in (changed, configured)), 1e-4 * compiled)


@pytest.mark.usefixtures("without_inductor")
def test_a_compiled_update_follows_a_later_change():
    change = Sets(160, gamma=0.5, objective={"double": False}, **LIVE[lit_rl.DQN])
    model = {"hidden_sizes": [8], "updates_per_step": 0.25, "optimizer": {"eps": 1e-4}}
    both = (trained(lit_rl.DQN, model | {"compile": x}, change) for x in (False, True))
    assert_same_weights(*(list(x.parameters()) for x in both), tolerance=1e-4)


def test_a_resume_keeps_a_change_unless_the_config_has_another():
    def train(folder, steps, **model):
        change = Sets(128, lr=0.01, gamma=0.5, objective={"entropy_coef": 0.5})
        return fit(steps=steps, model=model, run_dir=folder, callbacks=[change])

    for steps in (256, 384, 512):
        run, _ = train("broken", steps)
    assert_same_run(run, train("unbroken", 512)[0])
    _, ppo = train("broken", 640, gamma=0.8)
    assert (ppo.gamma, ppo.objective.entropy_coef) == (0.8, 0.5)


@pytest.mark.parametrize(
    ("algorithm", "change", "remedy"),
    [
        (lit_rl.PPO, {"entropy_coef": 0.1}, "model.objective = {'entropy_coef'"),
        (lit_rl.PPO, {"learning_rate": 0.1}, "model.lr"),
        (lit_rl.PPO, {"batch_size": 8}, "model.minibatch_size"),
        (lit_rl.PPO, {"gamma": 2}, "gamma.*1"),
        (lit_rl.PPO, {"objective": {"entropy_cof": 1}}, "entropy_cof.*entropy_coef"),
        (lit_rl.PPO, {"rollout_steps": 8}, "rollout_steps.*resume"),
        (lit_rl.PPO, {"compile": True}, "compile.*resume"),
        (lit_rl.PPO, {"hidden_sizes": [8]}, "hidden_sizes.*new"),
        (lit_rl.PPO, {"normalize": {"clip": 1}}, "normalize.*new"),
        (lit_rl.PPO, {"optimizer": {"eps": 1}}, "param_groups"),
        (lit_rl.PPO, {"optimizer": {"decay": "cosine"}}, "decay.*final_lr_factor"),
        (lit_rl.DQN, {"tau": 0.1}, "model.target = {'tau'"),
        (lit_rl.DQN, {"epsilon": 0.1}, "model.epsilon_end"),
        (lit_rl.DQN, {"replay": {"n_step": 3}}, "n_step.*resume"),
        (lit_rl.SAC, {"target_entropy": 0.0}, "model.objective = {'target_entropy'"),
    ],
)
def test_what_could_not_take_effect_is_refused(algorithm, change, remedy):
    with pytest.raises(lit_rl.InputError, match=remedy):
        trained(algorithm, {}, Sets(**change))


def test_a_schedule_may_take_the_learning_rate_to_0():
    def weights(steps, *more):
        return in_the_rewards_unit(fit(steps=steps, callbacks=[Sets(lr=0.0), *more])[1].policy)

    assert_same_weights(weights(384, Sets(128, gamma=0.5, lr=-1e-9)), weights(128), 1e-5)


def test_a_field_of_a_group_says_how_to_change_it():
    ppo = lit_rl.PPO(objective={"clip": 0.1})
    with pytest.raises(lit_rl.InputError, match=r"{'entropy_coef': 0.5}"):
        ppo.objective.entropy_coef = 0.5
    ppo.objective = {"entropy_coef": 0.5}
    assert (ppo.objective.clip, ppo.objective.entropy_coef) == (0.1, 0.5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"batch_size": 1e9}, "model.batch_size"),
        ({"batch_size": 1.5}, "model.batch_size.*1.5"),
        ({"batch_size": 10**5, "network": {"quantiles": 1024}}, "GB.*batch_size"),
    ],
)
def test_a_size_that_cannot_be_is_refused_before_a_folder_is_made(model, message, tmp_path):
    with pytest.raises(lit_rl.InputError, match=message):
        trained(lit_rl.DQN, model)
    assert not list(tmp_path.iterdir())
