"""Checks that turn what users pass into clean values, or into an error that says what to pass."""

import cmath
import difflib
import math
import numbers
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch

from .memory import free_memory

_REAL = (int, float, numbers.Real)  # the last is slow to test
_TOO_SMALL_TO_CHECK = 2**24  # bytes; reading the limits would slow down a sweep of small fits
_CPU = torch.device("cpu")
_LONGEST_SHOWN = 400  # characters of a refused array that its message shows
_BYTES_FOR_TIME = 192  # the least that recording one time takes


def _masked_count(value: Any) -> int:
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        return sum(map(_masked_count, value))
    return int(np.count_nonzero(np.ma.getmask(value))) if isinstance(value, np.ndarray) else 0


def unmasked(name: str, value: Any) -> None:
    """Refuse masked entries, also in nested lists, since a conversion would ignore the mask."""
    if count := _masked_count(value):
        raise ValueError(
            f"{name} must have no masked entries, got {count}; drop them, or replace them with "
            "numbers, as with .filled(0)."
        )


def _unwrap(name: str, value: Any) -> Any:
    unmasked(name, value)
    is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
    return value.item() if is_array and value.ndim == 0 else value


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number, in any form: `2000`, `2e3`, a NumPy integer."""
    value = _unwrap(name, value)
    if isinstance(value, bool) or not isinstance(value, _REAL):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if not math.isfinite(value) or value % 1 or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return int(value)  # type: ignore[arg-type]


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite real number in [low, high]."""
    value = _unwrap(name, value)
    if isinstance(value, bool) or not isinstance(value, _REAL):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    if not low <= float(value) <= high:
        allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {allowed}, got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """A finite number above 0."""
    result = number(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be greater than 0, got {value!r}.")
    return result


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Sequence[str], otherwise: str = "") -> str:
    """One of `options`. `otherwise` describes what else the argument takes, for the message."""
    if isinstance(value, str) and value in options:
        return str(value)
    valid = ", ".join(map(repr, options)) + (f", or {otherwise}" if otherwise else "")
    close = difflib.get_close_matches(str(value).lower(), options, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"{name} must be one of {valid}; got {value!r}.{hint}")


def length(value: Sized) -> int:
    """`len(value)`, also for a range so long that `len` overflows."""
    if isinstance(value, range):
        return max(0, -((value.start - value.stop) // value.step))
    return len(value)


def shape(value: Any) -> tuple[int, ...]:
    """The shape that an array of `value` would have, without making the array."""
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if isinstance(value, range | list | tuple):
        return (length(value), *shape(value[0])) if value else (0,)
    return ()


def _size(value: Any) -> int:
    return math.prod(shape(value))


def array(name: str, value: Any) -> np.ndarray:
    """Finite real numbers of any shape, as a float64 copy."""
    if "complex" in str(getattr(value, "dtype", "")):
        raise TypeError(f"{name} must hold real numbers, got the dtype {value.dtype}.")
    size = _size(value)
    each = 9 if hasattr(value, "shape") else 48  # a range's numbers pass through Python objects
    fits_in_memory(f"{name}, with {size:,} numbers,", size * each, _CPU, "pass fewer")
    unmasked(name, value)
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    try:
        result = np.array(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a number or an array of numbers, got {_shown(value)}."
        ) from None
    if not np.isfinite(result).all():
        raise ValueError(f"{name} must hold finite numbers only, got {_shown(value)}.")
    return result


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"


def fits_float32(numbers: np.ndarray) -> bool:
    """Whether they may have been float32. A list or a widened copy has lost that dtype."""
    with np.errstate(over="ignore"):
        return bool((numbers.astype(np.float32) == numbers).all())


def is_finite_tensor(value: torch.Tensor) -> bool:
    """Whether all entries are finite. A finite sum shows that at less cost."""
    return cmath.isfinite(value.sum().item()) or bool(value.isfinite().all())


def finite_tensor(name: str, value: torch.Tensor) -> None:
    """Refuse a tensor that holds NaN or infinite values."""
    if not is_finite_tensor(value):
        bad = value.numel() - int(value.isfinite().sum())
        raise ValueError(f"{name} holds {bad} NaN or infinite values; replace them with numbers.")


def times_fit_in_memory(count: int) -> None:
    fits_in_memory(f"times, with {count:,} points,", count * _BYTES_FOR_TIME, _CPU, "lower times")


def sample_times(times: Any) -> np.ndarray:
    """Times that are not negative and strictly increase."""
    times_fit_in_memory(_size(times))
    result = array("times", times)
    if result.ndim != 1 or not result.size:
        raise ValueError(f"times must be a non-empty list of times, got shape {result.shape}.")
    if result.min() < 0:
        raise ValueError(f"times must not be negative, got {result.min():g}.")
    if (np.diff(result) <= 0).any():
        at = int(np.argmax(np.diff(result) <= 0))
        raise ValueError(
            f"times must strictly increase, got {result[at]:g} and then {result[at + 1]:g}; "
            "numpy.unique(times) sorts them and drops repeats."
        )
    return result


def device(value: Any) -> torch.device:
    """The device that `value` names, or torch's default for None."""
    try:
        result = torch.get_default_device() if value is None else torch.device(value)
    except RuntimeError:
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1', got {value!r}.") from None
    if result.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {str(value)!r}, but CUDA is not available: {why_no_cuda()}")
    return result


def least_driver() -> int:
    """The oldest version of NVIDIA's driver that this CUDA build of torch runs on."""
    return 525 if str(torch.version.cuda).startswith("12.") else 580


def why_no_cuda() -> str:
    installed = f"torch {torch.__version__}"
    if torch.version.hip is not None:
        return f"{installed} is built for ROCm, and finds no AMD GPU or driver. Use 'cpu'."
    if torch.version.cuda is None:
        return (
            f"{installed} is built without it. Use 'cpu', or on a machine with an NVIDIA GPU "
            "install a CUDA build of torch: https://pytorch.org/get-started/locally/"
        )
    return (
        f"{installed} is built for CUDA {torch.version.cuda}, but finds no GPU, or no driver of "
        f"version {least_driver()} or later. Use 'cpu', or check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES."
    )


def weight_dtype(name: str, value: Any) -> torch.dtype:
    if value not in (torch.float32, torch.float64):
        raise ValueError(f"{name} must be torch.float32 or torch.float64, got {value!r}.")
    return value


def fits_in_memory(what: str, size: float, where: torch.device, fix: str) -> None:
    """Refuse to take `size` bytes if the system would then swap, or end the process.

    The message begins with `what` and ends with `fix`.
    """
    if where.type == "cuda":
        cached = torch.cuda.memory_reserved(where) - torch.cuda.memory_allocated(where)
        free, limit = torch.cuda.mem_get_info(where)[0] + cached, ""
    elif size < _TOO_SMALL_TO_CHECK:
        return
    else:
        free, limit = free_memory()
    if size > free:
        raise MemoryError(
            f"{what} needs about {size / 2**30:,.1f} GiB of memory on {where}, "
            f"and {free / 2**30:,.1f} GiB is free{limit}; {fix}."
        )
