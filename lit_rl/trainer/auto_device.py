"""What `accelerator: auto` does once the envs are open, and the network's size is known."""

from typing import Any

from lit_rl.networks.cost import multiply_adds
from lit_rl.trainer.devices import is_faster_on_cpu
from lit_rl.trainer.session import Session
from lit_rl.utils import internals
from lit_rl.utils.notices import log


def use_cpu_if_faster(session: Session, saved: dict[str, Any] | None) -> None:
    trainer, data = session.trainer, session.data
    module: Any = session.module
    device = trainer.strategy.root_device
    is_free = trainer.world_size == 1 and trainer.precision == "32-true"
    if device.type == "cpu" or not is_free or data.device.type != "cpu":
        return
    if module.compile_mode == "cuda_graphs" or (module.is_off_policy and module.replay.on_device):
        return
    if saved and any(device.type in rank["random"] for rank in saved["training"]["ranks"]):
        return  # a run stays on the device that it has trained on
    samples = module.minibatch_size or session.batch_size
    if is_faster_on_cpu(multiply_adds(module.policy) * samples):
        internals.move_to_cpu(trainer)
        data.move_learner_to_cpu()
        log.info(
            "Device: the CPU, which is faster for a network this small with envs on the CPU. "
            "Set trainer.accelerator to gpu to use that."
        )
