"""What the papers' closed forms share: arguments that broadcast, and a linear relaxation."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ..._support import arguments

Numbers: TypeAlias = float | np.ndarray


def require(name: str, values: np.ndarray, valid: np.ndarray, expected: str) -> np.ndarray:
    """The `values`, or a `ValueError` that names the first one that is not `valid`."""
    if not valid.all():
        raise ValueError(f"{name} must be {expected}, got {float(values[~valid][0])!r}.")
    return values


def at_least(name: str, value: ArrayLike, low: float = 0.0) -> np.ndarray:
    values = arguments.array(name, value)
    return require(name, values, values >= low, f"at least {low:g}")


def positive(name: str, value: ArrayLike) -> np.ndarray:
    values = arguments.array(name, value)
    return require(name, values, values > 0, "greater than 0")


def cosines(name: str, value: ArrayLike) -> np.ndarray:
    values = arguments.array(name, value)
    # A cosine that was measured from float32 weights overshoots by this much.
    require(name, values, np.abs(values) <= 1 + 1e-6, "between -1 and 1")
    return np.clip(values, -1, 1)


def whole_numbers(name: str, value: ArrayLike, *, infinite: bool = False) -> np.ndarray:
    """Whole numbers from 1 up, as floats. `infinite` lets `math.inf` through."""
    expected = "a whole number of at least 1" + (", or math.inf" if infinite else "")
    arguments.unmasked(name, value)
    try:
        values = np.array(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be {expected}, got {value!r}.") from None
    valid = (values >= 1) & (values == np.floor(values)) & (infinite | (values < math.inf))
    return require(name, values, valid, expected)


def broadcast(**named: np.ndarray) -> tuple[np.ndarray, ...]:
    try:
        return tuple(np.broadcast_arrays(*named.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in named.items() if array.ndim)
        raise ValueError(
            f"The arguments must broadcast to one shape, got {shapes}; "
            "for a grid, give each its own axis, as in values[:, None]."
        ) from None


def float_or_array(values: ArrayLike) -> Numbers:
    """A float where every argument was a scalar, and otherwise an array of its own."""
    result = np.array(values, dtype=np.float64)
    return result if result.ndim else float(result)


def relax(start: Numbers, rate: Numbers, source: Numbers, t: Numbers) -> np.ndarray:
    """y(t) for dy/dt = source − rate·y, at any sign of the rate; it overflows to inf."""
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        exponent = -np.multiply(rate, t)
        elapsed = np.where(np.abs(exponent) < 1e-17, t, -np.expm1(exponent) / rate)
        # A term that is absent stays absent where its factor overflows.
        kept = np.where(start == 0, 0.0, start * np.exp(exponent))
        return kept + np.where(source == 0, 0.0, source * elapsed)
