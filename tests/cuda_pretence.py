"""A pretended GPU, on which a whole fit runs with real numbers.

Its tensors are CPU tensors that say they are on cuda:0, and that refuse what CUDA's refuse: mixed
devices, `.numpy()` and a host generator. They divide by a number as CUDA's do, and refuse a batched
QR, which CUDA does slowly. It checks placement and that arithmetic, and nothing else about real
hardware.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from torchonline._support.torch_internals import DispatchMode
from torchonline.engines import selection
from torchonline.engines.eager import graphs

GPU = torch.device("cuda", 0)
STREAM = 0x5700
_Generator = torch.Generator


class _MarkedGenerator(_Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = torch.device(device).type == "cuda"
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return GPU if self.on_gpu else torch.device("cpu")


def _tensors(value):
    return [part for part in tree_leaves(value) if isinstance(part, Tensor)]


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return torch.func.debug_unwrap(tensor).untyped_storage()  # vmap's tensors have none


def _on_gpu(tensor):
    return getattr(_storage(tensor), "on_gpu", False)


def _placed(result, on_gpu):
    if on_gpu:
        for tensor in _tensors(result):
            _storage(tensor).on_gpu = True
    return result


def _move(tensor, *args, device=None, dtype=None, copy=False, **_):
    for value in args:
        if isinstance(value, Tensor):
            device, dtype = GPU if _on_gpu(value) else "cpu", value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif isinstance(value, str | torch.device):
            device = value
    on_gpu = _on_gpu(tensor) if device is None else torch.device(device).type == "cuda"
    if on_gpu != _on_gpu(tensor) and isinstance(mode := _get_current_dispatch_mode(), _HostTraffic):
        mode.found.append("_to_copy")
    return _placed(tensor.to(dtype or tensor.dtype, copy=copy or on_gpu != _on_gpu(tensor)), on_gpu)


def _divides_by_a_number(args, kwargs):
    """CUDA's kernel then multiplies by the reciprocal. A trace sees the division above it."""
    is_traced = type(_get_current_dispatch_mode()).__module__.startswith("torchonline.compiler")
    is_number = isinstance(args[1], int | float) and args[1] != 0
    return is_number and args[0].is_floating_point() and not kwargs and not is_traced


class _Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and func.__self__.__name__ == "device" and _on_gpu(args[0]):
            return GPU
        if name in ("to", "cpu"):
            return _move(*args, **kwargs | ({"device": "cpu"} if name == "cpu" else {}))
        tensors = _tensors((args, kwargs))
        on_gpu = any(map(_on_gpu, tensors))
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("__getitem__", "__setitem__"):
            if not _on_gpu(args[0]) and any(map(_on_gpu, _tensors(args[1]))):
                raise RuntimeError("indices should be on the device of the indexed tensor")
            on_gpu = _on_gpu(args[0])
        elif name in ("copy_", "expand_as", "__set__", "_has_compatible_shallow_copy_type"):
            on_gpu = _on_gpu(args[0])
        elif kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        elif on_gpu and any(part.ndim and not _on_gpu(part) for part in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if on_gpu and name in ("div", "__truediv__") and _divides_by_a_number(args, kwargs):
            func, args = torch.mul, (args[0], 1 / args[1])
        if on_gpu and name in ("linalg_qr", "geqrf", "ormqr") and args[0].shape[:-2].numel() > 1:
            raise RuntimeError(f"The device would take one matrix after another, in {name}")
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "on_gpu", False) != on_gpu:
            raise RuntimeError(f"The generator is on another device, in {name}")
        return _placed(func(*args, **kwargs), on_gpu)


class _HostTraffic(graphs.HostTraffic):
    """Below the dispatcher the tensors are what they are, so `_move` reports its copies itself."""

    def __init__(self, device):
        super().__init__(torch.device("cpu"))


class _Recorder(DispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result


def record(work, device):
    """For `graphs.capture`. As in a graph, no Python runs again and every address is frozen."""
    work()
    with _Recorder() as recorder:
        work()

    def replay():
        with torch._C.DisableTorchFunction():
            for func, args, kwargs, result in recorder.calls:
                again = func(*args, **kwargs)
                for old, new in zip(_tensors(result), _tensors(again), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    return replay


@contextmanager
def pretended_gpu():
    """With the torch back end only. `gpu/emulation.py` adds a driver for the fused kernel."""
    on_torch = tuple(x for x in selection._FASTEST_FIRST["cuda"] if x.backend == "torch")
    with pretended_device(), mock.patch.dict(selection._FASTEST_FIRST, cuda=on_torch):
        yield


@contextmanager
def pretended_device():
    stream = SimpleNamespace(synchronize=lambda: None, cuda_stream=STREAM)
    replaced = {
        "torch.Generator": _MarkedGenerator,
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.mem_get_info": lambda device: (2**33, 2**33),
        "torch.cuda.memory_reserved": lambda device: 0,
        "torch.cuda.memory_allocated": lambda device: 0,
        "torch.cuda.current_stream": lambda device: stream,
        "torch.cuda.device_count": lambda: 1,
        f"{graphs.__name__}.HostTraffic": _HostTraffic,
        f"{graphs.__name__}.capture": record,
    }
    with ExitStack() as patches:
        for name, value in replaced.items():
            patches.enter_context(mock.patch(name, value))
        with _Placement():
            yield
