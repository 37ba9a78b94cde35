"""One feature vector for an observation: the concatenated outputs of each part's encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.envs.spaces.layouts import BY_ROW
from lit_rl.envs.spaces.observations import ObservationCodec
from lit_rl.envs.spaces.parts import Leaf, Part, SetPart, check_part_names, part_name
from lit_rl.networks import encoders
from lit_rl.networks.readers import Graphs, Sets, Tensors, reader_for
from lit_rl.utils.config_values import class_entry, import_class
from lit_rl.utils.errors import InputError, first_line

BUILT_IN: dict[str, tuple[type[nn.Module], type]] = {
    "flatten": (encoders.FlattenEncoder, spaces.Box),
    "mlp": (encoders.MlpEncoder, spaces.Box),
    "cnn": (encoders.ImageEncoder, spaces.Box),
    "sequence": (encoders.SequenceEncoder, spaces.Box),
    "set": (encoders.SetEncoder, spaces.Sequence),
    "graph": (encoders.GraphEncoder, spaces.Graph),
}


class ObservationEncoder(nn.Module):
    def __init__(
        self, codec: ObservationCodec, chosen: Mapping[str, Any], normalized: bool
    ) -> None:
        super().__init__()
        self.names = [part_name(part) for part in codec.parts]
        check_part_names("model.network.encoders", chosen, codec.all_parts, "part")
        chosen = {str(name): choice for name, choice in chosen.items()}
        self.parts, self.widths = nn.ModuleList(), []
        for name, part in zip(self.names, codec.parts, strict=True):
            reader = reader_for(part, normalized)
            choice = chosen.get(name, default_encoder(part))
            encoder, width = _build(f"model.network.encoders.{name}", choice, part, reader.space)
            self.parts.append(nn.Sequential(reader, encoder))
            self.widths.append(width)
        self.width = sum(self.widths)
        self._presence_keys = {
            index: key for index, part in enumerate(codec.parts) for key in part.padded.values()
        }
        if self.width == 0:
            raise InputError(f"The observation space {codec.space} has no features to learn from")

    def forward(self, observation: Tensors) -> Tensor:
        encoded = [part(observation) for part in self.parts]
        for index, key in self._presence_keys.items():
            if (rows := encoded[index].shape[0]) != (size := observation[key].shape[0]):
                raise InputError(
                    f"model.network.encoders.{self.names[index]} gave {rows} rows for a batch of "
                    f"{size}. Some sets or graphs may be empty, so pass `size` when you pool."
                )
        return encoded[0] if len(encoded) == 1 else torch.cat(encoded, dim=1)


def default_encoder(part: Part) -> str:
    if isinstance(part, Leaf):
        return part.layout if part.layout in BY_ROW else "cnn" if part.image else "flatten"
    return "set" if isinstance(part, SetPart) else "graph"


def _build(where: str, choice: Any, part: Part, space: Any) -> tuple[nn.Module, int]:
    """The encoder, and the width of its output, found by trying it."""
    kind, arguments = class_entry(where, choice)
    if kind in BUILT_IN:
        is_box = isinstance(part, Leaf) and len(part.shape) > 1
        if is_box and kind in BY_ROW and default_encoder(part) != kind:
            raise InputError(
                f"{where}: first set model.network.layouts.{part_name(part)} to {kind}"
            )
        if not isinstance(space, BUILT_IN[kind][1]):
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
