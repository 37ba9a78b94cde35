"""How to make one environment: its id or factory, its arguments and its wrappers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import gymnasium as gym

from lit_rl.errors import InputError, first_line, suggestion
from lit_rl.notices import log
from lit_rl.settings import import_class

EnvSource = str | Callable[..., Any]


@dataclass(frozen=True)
class EnvRecipe:
    env: EnvSource
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if isinstance(self.env, gym.Env) or not (isinstance(self.env, str) or callable(self.env)):
            raise InputError(
                f"The env must be an id or a function that makes one, not {self.env!r:.60}. "
                "Try `lambda: gym.make(...)`."
            )
        if isinstance(self.env, str) and self.env.startswith("<"):
            raise InputError(
                f"This run made its env with {self.env}, which a file can't hold. "
                "Pass it again: lit_rl.evaluate(run, env=function), or data.env for training."
            )

    @classmethod
    def recorded(cls, data: Mapping[str, Any], env: EnvSource | None = None) -> "EnvRecipe":
        """The recipe in the `data` section of a checkpoint's config."""
        return cls(env or data["env"], data["env_kwargs"], data["wrappers"])

    def overlaid(self, kwargs: Mapping[str, Any]) -> "EnvRecipe":
        return replace(self, kwargs={**self.kwargs, **kwargs})

    def make(self) -> gym.Env:
        try:
            env = self._make_unwrapped()
        except (gym.error.Error, ImportError, TypeError, OSError) as error:
            raise InputError(f"Can't make the env {self.env}: {first_line(error)}") from error
        if not isinstance(env, gym.Env):
            raise InputError(f"{self.env} gave {type(env).__name__}, which is not a Gymnasium env")
        for wrapper in self.wrappers:
            env = _wrap(env, wrapper)
        return env

    def _make_unwrapped(self) -> Any:
        if callable(self.env):
            return self.env(**self.kwargs)
        spec = find_spec(self.env)
        with _mujoco_load_warnings_logged(spec):
            return gym.make(spec, **{"disable_env_checker": True, **self.kwargs})


def find_spec(name: str) -> gym.envs.registration.EnvSpec:
    """The registration of `Id` or `module:Id`."""
    module, _, env_id = name.rpartition(":")
    if module := module or ("ale_py" if env_id.startswith("ALE/") else ""):
        try:
            import_module(module)
        except ImportError as error:
            raise InputError(f"Can't import {module} for the env {name}: {error}") from None
    if env_id not in gym.registry:
        versions = [spec for spec in gym.registry.values() if spec.name == env_id.split("-v")[0]]
        hint = f" Did you mean {versions[-1].id}?" if versions else suggestion(env_id, gym.registry)
        raise InputError(f"Unknown env {name}.{hint}")
    return gym.registry[env_id]


def _wrap(env: gym.Env, wrapper: Any) -> gym.Env:
    """Apply a callable, a class path, or a dict of `class_path` and `init_args`."""
    if callable(wrapper):
        return wrapper(env)
    entry: Any = {"class_path": wrapper} if isinstance(wrapper, str) else wrapper
    if not isinstance(entry, Mapping) or set(entry) - {"init_args"} != {"class_path"}:
        raise InputError(f"data.wrappers: {wrapper} needs class_path, and may have init_args")
    kind = import_class(entry["class_path"], gym.Wrapper)
    try:
        return kind(env, **entry.get("init_args", {}))
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"Can't apply {entry['class_path']}: {first_line(error)}") from error


@contextmanager
def _mujoco_load_warnings_logged(spec: gym.envs.registration.EnvSpec) -> Iterator[None]:
    """Gymnasium's own models warn on each load, and MuJoCo then drops a file in the cwd."""
    if not str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        yield
        return
    import mujoco

    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(log.debug)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
