"""`Policy.act_batch`: raw observations of many envs in, their actions out."""

from typing import Any

import torch
from torch import Tensor

from lit_rl.envs.spaces.batches import BatchDecoder, BatchEncoder, Faults, as_tensor, first_part
from lit_rl.envs.spaces.observations import MASK
from lit_rl.utils.errors import InputError
from lit_rl.utils.transfers import CPU, moved, upload
from lit_rl.utils.trees import tree_map


class BatchActor:
    """Holds each row's recurrent state, and the codecs' constants on the policy's device."""

    def __init__(self, policy: Any) -> None:
        self._codec, self.device = policy.observations.for_actor, policy.device
        if not self._codec.fixed_size:
            raise InputError("act_batch takes no sets, graphs or lists of actions. Use act.")
        self._faults = Faults("Row")
        self._encoders = {x: BatchEncoder(self._codec, x, self._faults) for x in {CPU, self.device}}
        self._decoders = {x: BatchDecoder(policy.actions, x) for x in {CPU, self.device}}
        self._memory: Tensor | None = None

    def forget(self, rows: Any) -> None:
        if self._memory is None:
            return
        flags = upload(as_tensor(rows, "rows"), self.device)
        if flags.dtype != torch.bool or flags.numel() != len(self._memory):
            raise InputError(f"reset takes True or False for each of the {len(self._memory)} rows")
        self._memory = self._memory.masked_fill(flags.reshape(-1, 1), 0)

    def act(self, policy: Any, observations: Any, mask: Any, greedy: bool) -> Any:
        first = first_part(self._codec, observations)
        origin = first.device if torch.is_tensor(first) else CPU
        device = CPU if origin.type == "cpu" else self.device
        if device.type != "cpu":
            policy.normalizers.keep_on(device)
        size = next(iter(as_tensor(first, self._codec.leaves[0].key).shape), 1)
        tensors = self._encoders[device].encode(observations, size, mask)
        if policy.masked and MASK not in tensors:
            raise InputError("This policy learnt with masks: give act_batch an action_mask")
        self._encoders[device].check_playable(tensors)
        self._faults.check_finite(tensors)
        self._faults.raise_first()  # this forces a GPU sync, but a robot must not be sent NaN
        if self._memory is not None and len(self._memory) != size:
            raise InputError(
                f"The recurrent state is for a batch of {len(self._memory)}. Call reset() first."
            )
        vectors, self._memory = policy.choose_tensors(tensors, self._memory, greedy=greedy)
        actions = self._decoders[device].decode(vectors.to(device))
        return moved(actions, origin) if torch.is_tensor(first) else tree_map(Tensor.numpy, actions)
