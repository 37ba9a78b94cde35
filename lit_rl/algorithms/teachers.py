"""What labels a student's steps: another run's policy, or a user's function."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from lit_rl.algorithms.following import follow
from lit_rl.algorithms.rollout import observations_of, raw_observations
from lit_rl.data.base import BatchSource
from lit_rl.envs.agent_settings import RANDOM, check_player, is_run
from lit_rl.envs.players import imported_player, offering, script_for
from lit_rl.envs.spaces.batches import IS_REAL
from lit_rl.envs.spaces.description import describe_space, without_bounds
from lit_rl.envs.spaces.observations import CANDIDATES, MASK, ObservationCodec
from lit_rl.envs.spaces.parts import Part, part_name
from lit_rl.envs.spaces.raw import RawBatches, raw_observation
from lit_rl.policy.checkpoint import read_checkpoint
from lit_rl.policy.loading import policy_from
from lit_rl.policy.policy import Policy
from lit_rl.policy.run_folder import find_checkpoint
from lit_rl.utils.errors import InputError, blamed_on
from lit_rl.utils.notices import log
from lit_rl.utils.processes import ranks

_TO_HIDE = "To hide a key from the student, use model.network.critic_only and not data.ignore_keys."
_MEMORY = "teacher's memory"  # in the episodes' state


def check_teacher(teacher: Any) -> None:
    if teacher is None or teacher == RANDOM:
        raise InputError("Distill needs model.teacher: a run, a checkpoint or module:function")
    check_player("model.teacher", teacher)


def open_teacher(
    teacher: Any, codec: ObservationCodec, hidden: Sequence[Any]
) -> "RunTeacher | FunctionTeacher":
    """`hidden` are the parts of the observation that the student is known not to read."""
    with blamed_on("model.teacher"):
        return RunTeacher(teacher, codec, hidden) if is_run(teacher) else FunctionTeacher(teacher)


class RunTeacher:
    """Reads its own parts of the observation, with its own normalisers and memory."""

    def __init__(self, source: Any, codec: ObservationCodec, hidden: Sequence[Any]) -> None:
        checkpoint = ranks.on_first(lambda: read_checkpoint(find_checkpoint(source)))
        if "members" in (saved := checkpoint["policy"]):
            raise InputError("it is a run with many agents")
        self._policy: Policy = policy_from(saved)
        _check_same_actions(self._policy.action_space, codec.actions.space)
        own = self._policy.observations.for_actor
        if own.has_candidates != codec.has_candidates:
            raise InputError(f"it and the env must both have {CANDIDATES}, or neither")
        parts = [_counterpart(part, codec, hidden) for part in own.parts]
        if len(set(parts)) < len(parts):
            raise InputError(f"it reads {own.space}, but the env gives {codec.space}")
        self.privileged = [] if hidden else _privileged(self._policy.observations, parts, codec)
        self._keys = {
            ours: theirs
            for pair in zip(parts, own.parts, strict=True)
            for ours, theirs in zip(*map(_array_keys, pair), strict=True)
        }
        names, steps = ", ".join(map(part_name, parts)), checkpoint["env_steps"]
        log.info(f"The teacher was saved at {steps:,} steps, and reads {names}.")
        self.checksum = zlib.crc32(
            parameters_to_vector(self._policy.parameters()).detach().numpy().data
        )

    def start(self, student: Policy, data: BatchSource, earlier: int | None) -> None:
        """`earlier` is the checksum of the teacher in the launch that this one resumes."""
        if earlier not in (None, self.checksum):
            log.warning("This resume is not exact: the teacher's weights have changed.")
            data.episode_state.pop(_MEMORY, None)
        self._policy.to(student.device).normalizers.keep_on(data.device)

    def share_action_range(self, student: Policy) -> None:
        """A new student's noise would drown a teacher that uses only a part of a wide Box."""
        if student.action_range is not None and self._policy.action_range is not None:
            student.action_range.load_state_dict(self._policy.action_range.state_dict())

    def label(self, batch: TensorDictBase, episode_state: dict[str, Any]) -> Tensor:
        own = batch.select(("next", "done"), ("next", "episode_ended"), strict=False)
        for key, item in observations_of(batch).items():
            if key in self._keys or key.startswith((MASK, CANDIDATES)):
                own[self._keys.get(key, key)] = item
        return follow(self._policy, own, episode_state, _MEMORY).action


class FunctionTeacher:
    """Is called for each observation, or for a batched env once for each step of all its copies."""

    checksum = 0
    privileged: Sequence[str] = ()  # unknown

    def __init__(self, function: Any) -> None:
        self._function = imported_player(function)
        if hasattr(self._function, "reset"):
            raise InputError(
                "it has a reset, but it labels the steps of all envs in turn, and so can't keep "
                "a state. Put what it needs into the observation."
            )

    def start(self, student: Policy, data: BatchSource, earlier: int | None) -> None:
        self._codec, self._raw = student.observations, None
        if data.is_batched:
            self._raw = RawBatches(self._codec, data.device, data.envs.gives_tensors)

    def label(self, batch: TensorDictBase, episode_state: dict[str, Any]) -> Tensor:
        try:
            if self._raw is None:
                return self._one_by_one(batch)
            with blamed_on("model.teacher"):
                labels = [self._all_at_once(self._raw, step) for step in batch.unbind(1)]
                self._raw.faults.raise_first()
        except KeyError as error:
            raise InputError(f"model.teacher finds no key {error}. {_TO_HIDE}") from error
        return torch.stack(labels, 1)

    def _one_by_one(self, batch: TensorDictBase) -> Tensor:
        script = script_for(self._function, self._codec, "model.teacher", clips=True)
        arrays = {key: x.numpy() for key, x in raw_observations(batch).items()}
        rng, labels = np.random.default_rng(int(torch.randint(2**31, ()))), []
        for row in zip(*arrays.values(), strict=True):
            own = dict(zip(arrays, row, strict=True))
            action = script("the agent", raw_observation(self._codec, own), own.get(MASK), rng)
            labels.append(self._codec.actions.encode(action))
        return torch.from_numpy(np.array(labels)).unflatten(0, batch.shape)

    def _all_at_once(self, raw: RawBatches, step: TensorDictBase) -> Tensor:
        mask = step.get(MASK, None)
        offered = None if mask is None else raw.given(mask)
        actions = offering(self._function)(
            raw.observations(observations_of(step)), action_mask=offered
        )
        if mask is not None and (is_real := step.get(IS_REAL, None)) is not None:
            mask = mask | ~is_real[:, None]  # a final observation may allow nothing
        return raw.encode_actions(actions, len(step), mask)


def _check_same_actions(theirs: Space, ours: Space) -> None:
    if describe_space(theirs) != describe_space(ours):
        raise InputError(f"its action space is {theirs}, but the env's is {ours}")


def _counterpart(part: Part, codec: ObservationCodec, hidden: Sequence[Any]) -> Part:
    """The env's part with this one's name. Where either space has no names, shapes decide."""
    form = without_bounds(describe_space(part.space))
    fitting = [x for x in codec.parts if without_bounds(describe_space(x.space)) == form]
    found = [x for x in fitting if not (x.path and part.path) or part_name(x) == part_name(part)]
    if len(found) > 1:
        found = [x for x in found if part_name(x) in map(str, hidden)] or found
    if len(found) > 1:
        names = " or ".join(map(part_name, found))
        raise InputError(f"it could read {names}. Name its part in model.network.critic_only.")
    if not found:
        raise InputError(
            f"it reads {part_name(part)}, a {part.space}, which the observation lacks. {_TO_HIDE}"
        )
    return found[0]


def _privileged(teachers: ObservationCodec, read: list[Part], codec: ObservationCodec) -> list[str]:
    """The parts that a student is taken not to have: the teacher's, if that leaves any.

    Otherwise it gets the view of the teacher's actor.
    """
    names, of_actor = list(map(part_name, codec.parts)), list(map(part_name, read))
    known = {*of_actor, *map(part_name, teachers.parts)}
    if known >= set(names):
        return [name for name in names if name not in of_actor]
    if len(of_actor) > 1:  # the student may share some, as it does a robot's joint angles
        raise InputError(
            f"it reads {', '.join(of_actor)}. Say what the student must not read, as in "
            f"--model.network.critic_only=[{of_actor[-1]}]"
        )
    return [name for name in names if name in known]


def _array_keys(part: Part) -> list[str]:
    return [*(leaf.key for leaf in part.leaves), *part.padded]
