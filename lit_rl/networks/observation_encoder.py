"""One feature vector from a whole observation: an encoder for each part, side by side."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.config_values import class_entry, import_class
from lit_rl.errors import InputError, first_line, suggestion
from lit_rl.networks import encoders
from lit_rl.networks.readers import Graphs, Sets, Tensors, reader_for
from lit_rl.spaces.nesting import name_of
from lit_rl.spaces.observations import ObservationCodec
from lit_rl.spaces.parts import GraphPart, Leaf, Part, SetPart

BUILT_IN: dict[str, tuple[type[nn.Module], type]] = {
    "flatten": (encoders.FlattenEncoder, Leaf),
    "mlp": (encoders.MlpEncoder, Leaf),
    "cnn": (encoders.ImageEncoder, Leaf),
    "set": (encoders.SetEncoder, SetPart),
    "graph": (encoders.GraphEncoder, GraphPart),
}


class ObservationEncoder(nn.Module):
    def __init__(
        self, codec: ObservationCodec, chosen: Mapping[str, Any], normalized: bool
    ) -> None:
        super().__init__()
        names = [part_name(part) for part in codec.parts]
        for name in chosen:
            if str(name) not in names:
                known = suggestion(str(name), names) or f" It has {', '.join(names)}."
                raise InputError(
                    f"model.network.encoders: the observation has no part {name}.{known}"
                )
        chosen = {str(name): choice for name, choice in chosen.items()}
        self.parts, self.widths = nn.ModuleList(), []
        for name, part in zip(names, codec.parts, strict=True):
            reader = reader_for(part, normalized)
            choice = chosen.get(name, default_encoder(part))
            encoder, width = _build(f"model.network.encoders.{name}", choice, part, reader.space)
            self.parts.append(nn.Sequential(reader, encoder))
            self.widths.append(width)
        self.width = sum(self.widths)
        if self.width == 0:
            raise InputError(f"The observation space {codec.space} has no features to learn from")

    def forward(self, observation: Tensors) -> Tensor:
        encoded = [part(observation) for part in self.parts]
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1)


def part_name(part: Part) -> str:
    return name_of(part.path) if part.path else "observation"


def default_encoder(part: Part) -> str:
    if isinstance(part, Leaf):
        return "flatten" if part.image is None else "cnn"
    return "set" if isinstance(part, SetPart) else "graph"


def _build(where: str, choice: Any, part: Part, space: Any) -> tuple[nn.Module, int]:
    """The encoder, and the width of its output, found by trying it."""
    kind, arguments = class_entry(where, choice)
    if kind in BUILT_IN:
        if not isinstance(part, BUILT_IN[kind][1]):
            raise InputError(f"{where}: {kind} can't encode {part.space}")
        if kind == "cnn" and isinstance(part, Leaf):
            arguments = {"channels_known": part.image is not None, **arguments}
        kind = BUILT_IN[kind][0]
    elif isinstance(kind, str):
        if "." not in kind and ":" not in kind:
            raise InputError(
                f"{where}: {kind} is neither a class path nor one of {', '.join(BUILT_IN)}"
            )
        kind = import_class(kind, nn.Module)
    try:
        encoder = kind(space, **arguments).eval()
        with torch.no_grad():
            shape = tuple(encoder(_example(space)).shape)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise InputError(f"{where} fails on {space}: {first_line(error)}") from error
    if len(shape) != 2 or shape[0] != 2:
        raise InputError(
            f"{where} must give [batch, features], but gave {list(shape)} for a batch of 2"
        )
    return encoder, shape[1]


def _example(space: Any) -> Any:
    """A batch of two."""
    batch = torch.arange(2)
    if isinstance(space, spaces.Sequence):
        return Sets(_example(space.feature_space), batch, 2)
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else _example(space.edge_space)
        return Graphs(_example(space.node_space), batch.expand(2, 2), edges, batch, 2)
    return torch.zeros(2, *space.shape)
