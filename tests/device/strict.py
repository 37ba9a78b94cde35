"""A stand-in for a GPU, `strict:0`, which computes on the CPU.

Like CUDA, it refuses to mix devices and has its own generator. Like MPS, it has no float64. It
counts what would make the host wait, and each upload. Registering it changes the process for good.
"""

from collections import Counter

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
traffic = Counter()  # "wait" and "upload"
_generator = torch.Generator()
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Their results' values or shapes must reach the host.
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}


class _Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def synchronize(self, device=None):
        traffic["wait"] += 1


backend_registration._setup_privateuseone_for_python_backend("strict", _Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("strict", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("This device has no float64")
        layout = values.shape, values.stride(), values.storage_offset()
        made = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        made.on_host = values
        return made

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation is aten.gru_cell.default:
            return _gru_cell(*args)
        # In inference mode, an operation such as `to` arrives before it is broken down.
        result = operation.decompose(*args, **kwargs or {})
        return _dispatch(operation, args, kwargs or {}) if result is NotImplemented else result

    def __repr__(self):
        return f"OnDevice({self.on_host})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_weight = isinstance(self, torch.nn.Parameter)
        memo[id(self)] = torch.nn.Parameter(twin, self.requires_grad) if is_weight else twin
        return memo[id(self)]

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()


def _is_here(value):
    return isinstance(value, OnDevice)


def _check_and_count(operation, args, tensors, lands_here):
    kind, strays = operation.overloadpacket, [x for x in tensors if not _is_here(x) and x.ndim]
    if kind is aten.copy_:
        traffic["upload"] += _is_here(args[0]) and bool(strays)
        traffic["wait"] += not _is_here(args[0])
    elif kind in _INDEXING and _is_here(args[0]) and not any(x is y for x in strays for y in args):
        traffic["upload"] += len(strays)
        traffic["wait"] += any(x is not None and x.dtype == torch.bool for x in args[1])
    elif strays or (operation._schema.is_mutable and not _is_here(tensors[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    else:
        traffic["wait"] += kind in _WAITING or not lands_here


def _dispatch(operation, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    lands_here = torch.device(kwargs.get("device") or DEVICE).type == DEVICE.type
    _check_and_count(operation, args, tensors, lands_here)
    host_args, host_kwargs = tree_map_only(OnDevice, lambda x: x.on_host, (args, kwargs))
    if "device" in host_kwargs:
        host_kwargs["device"] = torch.device("cpu")
    if torch.Tag.nondeterministic_seeded in operation.tags:
        result = _with_own_generator(operation, host_args, host_kwargs)
    else:
        result = operation(*host_args, **host_kwargs)
    if not lands_here:
        return result.clone()
    if result is host_args[0] and operation._schema.is_mutable and not _is_here(args[0]):
        return args[0]
    result = tree_map_only(torch.Tensor, OnDevice, result)
    return (
        result if result is None else return_and_correct_aliasing(operation, args, kwargs, result)
    )


def _with_own_generator(operation, args, kwargs):
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    result = operation(*args, **kwargs)
    _generator.set_state(torch.get_rng_state())
    torch.set_rng_state(of_cpu)
    return result


def _factory(operation):
    """A call that makes a tensor has none of ours among its arguments, so it needs a kernel."""

    def make(*args, **kwargs):
        on_cpu = kwargs | {"device": torch.device("cpu"), "pin_memory": False}
        return OnDevice(_with_own_generator(operation, args, on_cpu))

    return make


def _copy_from(source, target, non_blocking=False):
    traffic["upload"] += not _is_here(source)
    target.on_host.copy_(source.on_host if _is_here(source) else source)
    return target


def _gru_cell(x, hidden, w_ih, w_hh, b_ih=None, b_hh=None):
    """torch would call a fused kernel that only real devices have."""
    reset, update, new = torch.nn.functional.linear(x, w_ih, b_ih).chunk(3, 1)
    of_reset, of_update, of_new = torch.nn.functional.linear(hidden, w_hh, b_hh).chunk(3, 1)
    candidate = (new + (reset + of_reset).sigmoid() * of_new).tanh()
    return candidate.lerp(hidden, (update + of_update).sigmoid())


_kernels = torch.library.Library("aten", "IMPL")
for _name in ("empty.memory_format", "empty_strided", "randperm", "arange", "arange.start"):
    _packet, _, _overload = _name.partition(".")
    _operation = getattr(getattr(aten, _packet), _overload or "default")
    _kernels.impl(_name, _factory(_operation), "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
for _key in ("PrivateUse1", "AutogradPrivateUse1"):
    _kernels.impl("gru_cell", _gru_cell, _key)


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def strategy():
    return SingleDeviceStrategy(DEVICE, accelerator=_Accelerator())
