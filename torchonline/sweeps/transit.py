"""Pickles for a helper process, which must give the same bits and import no user's module."""

import ctypes
import io
import pickle
import sys
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from .._support.threads import fork_safe_lock

LIBRARIES = {"torchonline", "torch", "numpy", "scipy", "llvmlite", "cloudpickle"}
LIBRARIES |= sys.stdlib_module_names
_REGISTRY_LOCK = fork_safe_lock()


def packed(content: Any, known: Any = None) -> bytes:
    """`known` is an object that the other side has too, and gives to `unpacked`."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer) if known is None else _Replier(buffer, known)
    pickler.dump(content)
    return buffer.getvalue()


def unpacked(content: bytes, known: Any = None) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Any:
            return known

    return Unpickler(io.BytesIO(content)).load()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not (value.flags.forc or value.dtype.hasobject):
            # Pickle would close the gaps, and NumPy adds contiguous numbers in another order.
            first, end = np.lib.array_utils.byte_bounds(value)
            memory = bytearray(ctypes.string_at(first, end - first))
            offset = value.ctypes.data - first
            return np.ndarray, (value.shape, value.dtype, memory, offset, value.strides)
        module = value.__module__ if isinstance(value, type | FunctionType) else ""
        if module in sys.modules and module.partition(".")[0] not in LIBRARIES:
            return self._with_its_code(value)
        return super().reducer_override(value)

    def _with_its_code(self, value: Any) -> Any:
        """Importing its module would run that again, and miss what has been changed in it."""
        module = sys.modules[value.__module__]
        with _REGISTRY_LOCK:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(value)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


class _Replier(_Pickler):
    def __init__(self, buffer: io.BytesIO, known: Any) -> None:
        super().__init__(buffer)
        self._known = known

    def persistent_id(self, value: Any) -> str | None:
        return "known" if value is self._known else None
