"""Which layers of a policy are in training mode while a loss runs. At other times none is."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lit_rl.utils.errors import InputError
from lit_rl.utils.notices import log


class TrainingMode:
    """For a network or encoder that sets `train_mode`, and for layers that can't learn without."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self.chosen = [x for x in network.modules() if _train_mode(x) and _learns(x)]
        inside = {layer for root in self.chosen for layer in root.modules()}
        others = [x for x in network.modules() if x not in inside]
        # cuDNN keeps what a backward pass needs only in training mode.
        self._recurrent = [x for x in others if isinstance(x, nn.RNNBase)]
        # Spectral norm follows its weight only in training mode.
        self._spectral = [x for x in others if _is_spectral(x)]

    @contextmanager
    def __call__(self) -> Iterator[None]:
        layers = [*self.chosen, *self._recurrent, *self._spectral]
        dropouts = [layer.dropout for layer in self._recurrent]
        for layer in self._recurrent:
            layer.dropout = 0.0
        for module in layers:
            module.train()
        try:
            yield
        finally:
            for module in layers:
                module.eval()
            for layer, dropout in zip(self._recurrent, dropouts, strict=True):
                layer.dropout = dropout

    def check(self) -> None:
        """Refuse a new batch norm that would never normalise, unless `train_mode` is False."""
        said = (x for x in self._network.modules() if _train_mode(x) is not None)
        decided = {layer for root in said for layer in root.modules()}
        idle = {name: x for name, x in self._network.named_modules() if x not in decided}
        for name, layer in idle.items():
            is_new = getattr(layer, "num_batches_tracked", None) == 0 and _learns(layer)
            if is_new and (layer.get_buffer("running_var") == 1).all():  # or it is pretrained
                raise InputError(
                    f"The {type(layer).__name__} at {name} would never gather statistics. Use "
                    "LayerNorm or GroupNorm, or set train_mode = True on the class of your "
                    "network or encoder."
                )
        if any("Dropout" in type(x).__name__ and getattr(x, "p", 0) for x in idle.values()):
            log.info("Dropout is off, since its network or encoder does not set train_mode.")


def _train_mode(module: nn.Module) -> bool | None:
    return vars(module).get("train_mode", getattr(type(module), "train_mode", None))


def _is_spectral(module: nn.Module) -> bool:
    """As either of torch's functions makes it."""
    return hasattr(module, "n_power_iterations") or hasattr(module, "weight_u")


def _learns(module: nn.Module) -> bool:
    """False for a frozen copy, such as TD7's fixed embeddings."""
    weights = list(module.parameters())
    return not weights or any(weight.requires_grad for weight in weights)
