"""What to use in place of each argument of Stable-Baselines3 that has another name here."""

import inspect
from collections.abc import Iterable

_KEYS = {
    "learning_rate": "model.lr",
    "n_epochs": "model.epochs",
    "gae_lambda": "model.advantages.gae_lambda",
    "normalize_advantage": "model.advantages.normalize",
    "clip_range": "model.objective.clip",
    "clip_range_vf": "model.objective.value_clip",
    "vf_coef": "model.objective.value_coef",
    "max_grad_norm": "model.optimizer.max_grad_norm",
    "tau": "model.target.tau",
    "target_update_interval": "model.target.every_updates, which counts updates and not env steps",
    "target_entropy": "model.objective.target_entropy",
    "train_freq": "model.rollout_steps, with model.updates_per_step",
    "gradient_steps": "model.updates_per_step, which is gradient_steps / (train_freq * n_envs)",
    "exploration_initial_eps": "model.epsilon_start",
    "exploration_final_eps": "model.epsilon_end",
    "exploration_fraction": "model.epsilon_steps, in env steps",
    "action_noise": "model.exploration.noise, in TD7 or an off-policy algorithm of your own",
    "policy_delay": "model.objective.actor_every, in TD7",
    "target_policy_noise": "model.objective.target_noise, in TD7",
    "target_noise_clip": "model.objective.noise_clip, in TD7",
    "n_quantiles": "model.network.quantiles, in DQN",
    "replay_buffer_class": "the keys of model.replay",
    "replay_buffer_kwargs": "the keys of model.replay",
    "n_sampled_goal": "model.replay.hindsight_share, which is n / (n + 1)",
    "goal_selection_strategy": "model.replay.hindsight, whose strategy is future",
    "policy_kwargs": "model.hidden_sizes, and the keys of model.network",
    "net_arch": "model.hidden_sizes, and for PPO's vf model.network.critic_hidden_sizes",
    "activation_fn": "model.network.activation",
    "log_std_init": "model.network.log_std_init",
    "features_extractor_class": "model.network.encoders",
    "features_extractor_kwargs": "model.network.encoders",
    "share_features_extractor": "model.network.shared",
    "lstm_hidden_size": "model.network.memory_size",
    "optimizer_class": "model.optimizer.class_path",
    "optimizer_kwargs": "model.optimizer.init_args",
    "norm_obs": "model.normalize.observations",
    "norm_reward": "model.normalize.rewards",
    "clip_obs": "model.normalize.clip",
    "env": "data.env",
    "env_id": "data.env",
    "n_envs": "data.num_envs",
    "env_wrapper": "data.wrappers",
    "wrapper_class": "data.wrappers",
    "frame_stack": "data.wrappers, with gymnasium.wrappers.FrameStackObservation",
    "vec_env_cls": "data.backend",
    "total_timesteps": "total_steps",
    "n_timesteps": "total_steps",
    "seed": "seed_everything",
    "eval_freq": "eval_every, in env steps of all envs together",
    "n_eval_episodes": "eval_episodes",
    "save_freq": "keep_every, in env steps of all envs together",
    "tensorboard_log": "run_dir, which always gets TensorBoard's files",
    "device": "trainer.accelerator, and trainer.devices for their number",
    "callback": "trainer.callbacks",
    "verbose": "trainer.enable_progress_bar",
    "progress_bar": "trainer.enable_progress_bar",
}
_BY_ALGORITHM = {  # (off-policy, on-policy)
    "n_steps": ("model.replay.n_step", "model.rollout_steps"),
    "batch_size": ("model.batch_size", "model.minibatch_size"),
    "ent_coef": (
        "model.network.temperature_init, which is then tuned",
        "model.objective.entropy_coef",
    ),
}
_WITHOUT_A_KEY = {
    "policy": "The network is chosen from the env's spaces.",
    "use_sde": "There is no state-dependent exploration.",
    "sde_sample_freq": "There is no state-dependent exploration.",
    "use_sde_at_warmup": "There is no state-dependent exploration.",
    "optimize_memory_usage": "The replay buffer always keeps each observation once.",
    "reset_num_timesteps": "To train on, give the same run_dir and a larger total_steps.",
}


def sb3_hint(key: str, is_off_policy: bool) -> str:
    """A hint that names our equivalent of an SB3 argument in the dotted key, or "" if none."""
    names = key.replace("-", "_").split(".")
    for name in reversed(names if "policy_kwargs" in names else names[-1:]):
        ours = _BY_ALGORITHM[name][not is_off_policy] if name in _BY_ALGORITHM else _KEYS.get(name)
        if ours or name in _WITHOUT_A_KEY:
            return f" Use {ours}." if ours else f" {_WITHOUT_A_KEY[name]}"
    return ""


def refuse_sb3_names(kind: type, section: str, keywords: Iterable[str]) -> None:
    """Raise the TypeError that the constructor would, but with the remedy.

    `section` is the class's part of a config. Its keys are the class's own arguments.
    """
    parameters = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    if any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        return
    for name in keywords:
        if name not in parameters and (
            hint := sb3_hint(name, getattr(kind, "is_off_policy", False))
        ):
            remedy = hint.replace(f" {section}.", " ")
            raise TypeError(f"{kind.__name__} has no argument {name}.{remedy}")
