"""What a session needs of the module that it trains. `lit_rl.Algorithm` provides it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from gymnasium import Space
from tensordict import TensorDictBase
from torch import Tensor, nn

from lit_rl.data.replay.experience import Experience
from lit_rl.data.replay.settings import Replay
from lit_rl.optim.compilation.compiler import Compile
from lit_rl.optim.settings import Optimizer
from lit_rl.utils.clock import Clock


class Learner(Protocol):
    run_clock: Clock
    row_tally: Any
    policy: Any  # a `Policy` or `Policies`
    lr: float
    gamma: float
    hidden_sizes: Sequence[int]
    rollout_steps: int
    minibatch_size: int | None
    steps_per_row: int
    skips_reset_steps: bool
    takes_datasets: bool
    needs_dataset: bool
    trains_critic: bool
    compile_mode: Compile
    network: Any
    optimizer: Optimizer
    device: torch.device

    # The session sets these for a fit.
    built_from: Sequence[Mapping[str, Any]]
    is_pretrained: bool
    is_offline: bool
    is_fitting: bool
    changed_settings: dict[str, list[Any]]
    update: Any
    compiler: Any
    episode_state: dict[str, Any]

    # Only an off-policy module, for which `reuses_data` is true, has the rest of these.
    reuses_data: bool
    replay: Replay
    buffer_size: int
    learning_starts: int
    experience: Experience

    def build_policy(self, observation_space: Space, action_space: Space) -> Any: ...
    def build_modules(self) -> None: ...
    def parameter_groups(self) -> list[dict[str, Any]]: ...
    def target_pairs(self) -> list[tuple[Tensor, Tensor]]: ...
    def planned_updates(self, batches: int, batch_size: int, ranks: int) -> int: ...
    def training_step(self, batch: TensorDictBase, batch_idx: int) -> Any: ...
    def update_normalizers(self, batch: TensorDictBase) -> None: ...
    def set_exploration(self) -> dict[str, float]: ...
    def unused_keys(self) -> dict[str, str]: ...
    def restore_changes(self, saved: Mapping[str, list[Any]]) -> None: ...
    def count_updates(self) -> None: ...
    def row_metrics(self) -> dict[str, float]: ...
    def settings(self) -> dict[str, Any]: ...
    def constructor_arguments(self) -> dict[str, Any]: ...
    def modules(self) -> Iterator[nn.Module]: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Any: ...
