"""The `model.replay` keys."""

from lit_rl.utils.config_values import settings_group
from lit_rl.utils.errors import InputError, check_range


@settings_group
class Replay:
    """How transitions are kept and drawn.

    Args:
        n_step: Steps of real reward in a target, before it bootstraps.
        recency: Sample new transitions more often. With 0 it is uniform, and with 1 the newest
            quarter of the buffer gives half of the samples.
        prioritized: Sample transitions in proportion to a power of their last TD error.
        alpha: The exponent of the priorities; 0 is uniform.
        beta_start: The exponent of the importance weights at the first step. Below 1, values
            lean toward the transitions with large errors.
        beta_end: That exponent at `total_steps`.
        folder: Hold the buffer in memory-mapped files in this folder; null for in memory.
        save: Keep a copy in the run folder, for a resume.
        on_device: Keep observations and actions on the learner's GPU; null to do so if the envs are
            on a GPU.
        max_priority_every: A new transition gets the highest priority so far. At this interval in
            updates, that is reset to the highest in the buffer; null for never.
        hindsight: On a goal env, learn from goals that were reached later in a step's episode.
        hindsight_share: The fraction of the samples that get such a goal.
        demonstration_share: The fraction of each minibatch that is from `data.demonstrations`.
    """

    n_step: int = 1
    recency: float = 0.0
    prioritized: bool = False
    alpha: float = 0.6
    beta_start: float = 1.0
    beta_end: float = 1.0
    folder: str | None = None
    save: bool = True
    on_device: bool | None = None
    max_priority_every: int | None = None
    hindsight: bool = False
    hindsight_share: float = 0.8
    demonstration_share: float = 0.25

    def __post_init__(self) -> None:
        check_range("model.replay.n_step", self.n_step, at_least=1, at_most=1000)
        check_range("model.replay.recency", self.recency, at_least=0, at_most=4)
        check_range("model.replay.max_priority_every", self.max_priority_every, at_least=1)
        check_range(
            "model.replay.demonstration_share", self.demonstration_share, above=0, at_most=1
        )
        if self.hindsight_share != Replay.hindsight_share and not self.hindsight:
            raise InputError("model.replay.hindsight_share needs model.replay.hindsight true")
        if self.on_device and self.folder:
            raise InputError("Set model.replay.on_device or model.replay.folder, not both")
        for name in ("alpha", "beta_start", "beta_end", "hindsight_share"):
            check_range(f"model.replay.{name}", getattr(self, name), at_least=0, at_most=1)
