"""How to make one environment: its id or factory, its arguments and its wrappers."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from lit_rl.envs.agent_settings import AgentSettings
from lit_rl.envs.atari import is_preprocessed, preprocessed
from lit_rl.envs.batched_spaces import is_batched
from lit_rl.envs.many_agents import ManyAgents
from lit_rl.envs.scenarios import Scenario, ScenarioEnv
from lit_rl.envs.turns import has_agents
from lit_rl.envs.wrappers import as_function, without_training_aids
from lit_rl.utils.config_values import class_entry, path_of
from lit_rl.utils.errors import InputError, first_line, suggestion
from lit_rl.utils.extras import import_extra, install_hint
from lit_rl.utils.notices import log
from lit_rl.utils.untrusted import ancestors, is_installed, may_run, registers_envs

EnvSource = str | Callable[..., Any]
_INDEX, _SIZE, _DEVICE = "env_index", "num_envs", "device"
_ENV_CLASSES = {"Env", "EnvBase", "VectorEnv", "AECEnv", "ParallelEnv"}
_PETTINGZOO_FACTORIES = ("env", "raw_env", "parallel_env", "par_fn")


class NotGymnasium(Exception):
    """Carries an env that is batched or not a Gymnasium env, so another back end can take it."""

    def __init__(self, env: Any) -> None:
        self.env = env


@dataclass(frozen=True)
class EnvRecipe:
    env: EnvSource
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    ignore_keys: Sequence[str] = ()
    first_index: int = 0  # the `env_index` of copy 0
    device: str = "cpu"  # the learner's
    size: int = 1  # the `num_envs` of an env that is a batch
    overrides_size: bool = False  # whether `size` overrides the env's default `num_envs`
    agents: AgentSettings = field(default_factory=AgentSettings)
    against: Any = None  # with many agents, what plays the sides that the policy does not
    for_evaluation: bool = False  # so that messages tell these envs from the training ones
    keeps_training_aids: bool = True  # of the wrappers that the env's own function applies
    reports_info: bool = False  # whether each `Step` has the numbers in `info`
    scenarios: Sequence[Scenario] = ()  # if any, the seed of a reset is the number of one
    found: EnvSpec | Callable[..., Any] | None = None  # what `env` names, once it is portable

    def __post_init__(self) -> None:
        if isinstance(self.env, gym.Env) or not (isinstance(self.env, str) or callable(self.env)):
            raise InputError(
                f"The env must be an id or a function that makes one, not {self.env!r:.60}. "
                "Try `lambda: gym.make(...)`."
            )
        if isinstance(self.env, str) and self.env.startswith("<"):
            raise InputError(
                f"This run made its env with {self.env}, which a file can't hold. "
                "Pass it again: env=function to evaluate or record, or data.env for training."
            )

    def overlaid(self, kwargs: Mapping[str, Any]) -> "EnvRecipe":
        return replace(self, kwargs={**self.kwargs, **kwargs})

    def from_index(self, index: int) -> "EnvRecipe":
        """The recipe whose first copy is this recipe's copy `index`."""
        return replace(self, first_index=self.first_index + index)

    def unwatched(self) -> "EnvRecipe":
        """The recipe without `render_mode="human"`, so that only one copy opens a window."""
        watched = self.kwargs.get("render_mode") == "human"
        return self.overlaid({"render_mode": None}) if watched else self

    def portable(self) -> "EnvRecipe":
        """Resolve names for a worker, which lacks this process's registry and notebook classes."""
        wrappers = [as_function(entry) for entry in self.wrappers]
        return replace(self, found=self.maker(), wrappers=wrappers)

    def maker(self) -> EnvSpec | Callable[..., Any]:
        return self.env if callable(self.env) else self.found or _find(self.env)

    def takes(self, name: str) -> bool:
        """Whether the env has a parameter of this name that has not been given a value."""
        return name not in self.kwargs and _free_parameter(self.maker(), name) is not None

    def make(self) -> gym.Env:
        if self.scenarios:
            return ScenarioEnv(self._make_for_a_scenario, self.scenarios)
        env = self.make_unwrapped()
        if has_agents(env):
            return ManyAgents(self.wrapped(env), self.agents, self.ignore_keys, self.against)
        if not isinstance(env, gym.Env) or is_batched(env):
            raise NotGymnasium(env)
        return self.wrapped(env)

    def _make_for_a_scenario(self, kwargs: Mapping[str, Any]) -> gym.Env:
        with suppress(NotGymnasium):
            if not isinstance(
                env := replace(self.overlaid(kwargs), scenarios=()).make(), ManyAgents
            ):
                return env
        raise InputError("Scenarios are for a single Gymnasium env, with one agent")

    def wrapped(self, env: Any) -> Any:
        env = env if self.keeps_training_aids else without_training_aids(env)
        for entry in self.wrappers:
            try:
                env = as_function(entry)(env)
            except (TypeError, ValueError, AssertionError) as error:
                name = name_of(class_entry("data.wrappers", entry)[0])
                raise InputError(f"Can't apply the wrapper {name}: {first_line(error)}") from error
        return env

    def make_unwrapped(self) -> Any:
        try:
            maker = self.maker()
            kwargs = self._supplied(maker) | dict(self.kwargs)
            return _registered(maker, kwargs) if isinstance(maker, EnvSpec) else maker(**kwargs)
        except InputError:
            raise
        except (gym.error.Error, ImportError, TypeError, ValueError, OSError) as error:
            limit = ". Use a TimeLimit wrapper" * ("argument 'max_episode_steps'" in str(error))
            cause = first_line(error).split(" was raised from the environment creator")[0]
            raise InputError(f"Can't make the env {name_of(self.env)}: {cause}{limit}") from error

    def _supplied(self, maker: Any) -> dict[str, Any]:
        """A single env may have `num_envs` and `device` too, so their defaults are kept."""
        offered, supplied = {_INDEX: self.first_index, _SIZE: self.size, _DEVICE: self.device}, {}
        for name, value in offered.items():
            if parameter := _free_parameter(maker, name):
                overrides = name == _INDEX or (name == _SIZE and self.overrides_size)
                if overrides or parameter.default is parameter.empty:
                    supplied[name] = value
        return supplied


def _registered(spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    spec = preprocessed(spec) if is_preprocessed(spec, kwargs) else spec
    with _mujoco_load_warnings_logged(spec), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*HumanRendering wrapper is being applied")
        return gym.make(spec, **{"disable_env_checker": True, **kwargs})


def check_trusted(env: str) -> None:
    """Refuse a checkpoint's env if any function may make it. Its module has then not been run."""
    module, _, name = env.rpartition(":")
    if not module or not is_installed(module):
        return
    if may_run(module):
        maker = _find(env)
        if isinstance(maker, EnvSpec) or _in_pettingzoo(name) or _is_pettingzoo_factory(maker):
            return
    elif not name.isidentifier() and registers_envs(module):
        return
    if not _ENV_CLASSES & ancestors(module, name):
        raise InputError(
            f"This run's env {env} is not plainly an env's class or id, and a checkpoint can't "
            f"name a function to run. If you trust it, add --env {env}, or env= in Python."
        )


def name_of(maker: Any) -> str:
    """For messages. The `repr` of a partial would show its arguments, which may be secret."""
    if isinstance(maker, partial):
        return name_of(maker.func)
    return maker if isinstance(maker, str) else path_of(maker)


def _free_parameter(source: Any, name: str) -> inspect.Parameter | None:
    """The parameter `name` of `source`, or None if it is missing or already bound."""
    if isinstance(source, EnvSpec):
        entry = source.entry_point
        maker = load_env_creator(entry) if isinstance(entry, str) else entry
        return None if name in source.kwargs else _free_parameter(maker, name)
    if isinstance(source, partial) and not source.args:
        return None if name in source.keywords else _free_parameter(source.func, name)
    if isinstance(source, type) and type(source).__call__ is not type.__call__:
        source = source.__init__  # type: ignore[misc]  # TorchRL's metaclass hides the signature
    try:
        parameters = inspect.signature(source).parameters
    except (TypeError, ValueError):  # a class from an extension module may have no signature
        return None
    return None if name in getattr(source, "keywords", {}) else parameters.get(name)


def _find(name: str) -> EnvSpec | Callable[..., Any]:
    """The registration of `Id` or `module:Id`, or else the module's class or function."""
    path, _, env_id = name.rpartition(":")
    module = None
    if not path and env_id not in gym.registry:
        _register_family(env_id)
    if path:
        try:
            module = import_module(path)
        except ImportError as error:
            is_extra = error.name in ("pettingzoo", "mpe2")
            hint = f". {install_hint(str(error.name), 'agents')}" if is_extra else ""
            raise InputError(f"Can't import {path} for the env {name}: {error}{hint}") from None
    if env_id in gym.registry:
        return gym.registry[env_id]
    if module is not None and callable(maker := getattr(module, env_id, None)):
        return maker
    if maker := _in_pettingzoo(env_id):
        return maker
    versions = [spec for spec in gym.registry.values() if spec.name == env_id.split("-v")[0]]
    hint = f" Did you mean {versions[-1].id}?" if versions else suggestion(env_id, gym.registry)
    if not hint and "." in env_id:
        hint = f" Did you mean {':'.join(env_id.rsplit('.', 1))}?"
    if env_id.startswith(("pettingzoo.", "mpe2.")) or path in ("pettingzoo", "mpe2"):
        hint = " Give its id, as in pettingzoo:classic/tictactoe-v3 or mpe2:mpe/simple_spread-v4."
    if not path:
        hint += f" If a package or module registers it, name that too: MODULE:{env_id}"
    raise InputError(f"Unknown env {name}.{hint}")


def _in_pettingzoo(env_id: str) -> Callable[..., Any] | None:
    """An env in PettingZoo's registries. If both have it, its agents act at once."""
    for kind in ("parallel", "aec"):
        registry = getattr(zoo := sys.modules.get("pettingzoo"), f"{kind}_registry", {})
        if env_id in registry:  # by its spec, since a worker's registry lacks the id
            return partial(vars(zoo)["make"], kind, registry[env_id])
    return None


def _register_family(env_id: str) -> None:
    """Import the package that registers this id, for families usually named without a module."""
    if env_id.startswith("MiniGrid-"):
        import_extra("minigrid", "minigrid")
    elif env_id.startswith("MinAtar/"):
        if "MinAtar/Breakout-v1" not in gym.registry:
            import_extra("minatar.gym", "minatar").register_envs()
    elif env_id.startswith("ALE/") or "NoFrameskip" in env_id or find_spec("ale_py"):
        import_extra("ale_py", "atari")


def _is_pettingzoo_factory(maker: Any) -> bool:
    """Whether it is one of PettingZoo's own env functions, which are as safe as an env class."""
    home, name = getattr(maker, "__module__", ""), getattr(maker, "__name__", "")
    return home.startswith(("pettingzoo.", "mpe2.")) and name in _PETTINGZOO_FACTORIES


@contextmanager
def _mujoco_load_warnings_logged(spec: EnvSpec) -> Iterator[None]:
    """Log MuJoCo's warnings about Gymnasium's models, which it would write to a file in the cwd."""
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
