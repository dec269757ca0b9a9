"""ATen's reductions, norms and products, as instructions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .program import Builder

_SUM, _MAX, _MIN = "{0} + {1}", "maximum({0}, {1})", "minimum({0}, {1})"
_FOLDS = {
    "sum": (_SUM, "{0}"),
    "prod": ("{0} * {1}", "{0}"),
    "amax": (_MAX, "{0}"),
    "amin": (_MIN, "{0}"),
    "max": (_MAX, "{0}"),
    "min": (_MIN, "{0}"),
    "count_nonzero": (_SUM, "where({0} != 0.0, 1.0, 0.0)"),
    "any": (_MAX, "{0} != 0.0"),
    "all": (_MIN, "{0} != 0.0"),
}
_ALONG_AXIS = ("_softmax", "_log_softmax", "cumsum")
_REDUCTIONS = (*_FOLDS, "mean", "var", "std", "logsumexp", "linalg_vector_norm", "argmax", "argmin")
_PRODUCTS = {"mm": "mat2", "bmm": "mat2", "mv": "vec"}


def lower_reduction(
    build: Builder, name: str, given: dict[str, Any], slots: Callable[[Any], np.ndarray]
) -> np.ndarray | None:
    """The result's slots, right but for axes of length 1; None for any other operation."""
    if name in _PRODUCTS:
        return _product(build, slots(given["self"]), slots(given[_PRODUCTS[name]]))
    if name == "addmm":
        product = _product(build, slots(given["mat1"]), slots(given["mat2"]))
        scales = [slots(given[key]) for key in ("beta", "self", "alpha")]
        return build.apply("{0} * {1} + {2} * {3}", *scales, product)
    if name in _ALONG_AXIS:
        x = np.moveaxis(slots(given["self"]), given["dim"], -1)
        return np.moveaxis(_along_last_axis(build, name, x), -1, given["dim"])
    if name not in _REDUCTIONS:
        return None
    x = slots(given["self"])
    axes = given.get("dim")
    axes = tuple(range(x.ndim)) if axes is None or axes == [] else np.atleast_1d(axes).tolist()
    x = np.moveaxis(x, axes, range(-len(axes), 0))
    return _over_last_axis(build, name, x.reshape(*x.shape[: x.ndim - len(axes)], -1), given)


def position_of(build: Builder, x: np.ndarray, extreme: np.ndarray) -> np.ndarray:
    """The first index along the last axis at which `x` equals `extreme`."""
    indices = build.constants(np.arange(x.shape[-1], dtype=float))
    return build.fold(_MIN, "where({0} == {1}, {2}, 1e9)", x, extreme[..., None], indices)


def look_up(
    build: Builder, name: str, given: dict[str, Any], slots: Callable[[Any], np.ndarray]
) -> np.ndarray | None:
    """Reading or writing at an index that is computed, by comparing it with every position."""
    table = slots(given["self"])
    if name == "index" and table.ndim == 1:
        options, index = table, slots(given["indices"][0])
    elif name in ("gather", "scatter") and given["dim"] in (-1, table.ndim - 1):
        options, index = table[..., None, :], slots(given["index"])
    else:
        return None
    count = table.shape[-1]
    positions = build.constants(np.arange(count, dtype=float))
    if name == "scatter":
        if index.shape[-1] != 1 or given.get("reduce"):
            return None
        value = slots(given["src"])[..., :1] if "src" in given else slots(given["value"])
        return build.apply("where({0} == {1}, {2}, {3})", index, positions, value, table)
    index = build.apply(f"where({{0}} < 0.0, {{0}} + {count}, {{0}})", index)
    found = build.fold(_SUM, "where({0} == {1}, {2}, 0.0)", index[..., None], positions, options)
    # Where torch would raise, NaN at least cannot pass for a result.
    within = f"where(({{0}} >= 0.0) * ({{0}} < {count}.0), {{1}}, {{2}})"
    return build.apply(within, index, found, build.constants(np.array(np.nan)))


def _product(build: Builder, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if right.ndim == 1:
        return build.fold(_SUM, "{0} * {1}", left, right)
    return build.fold(
        _SUM, "{0} * {1}", left[..., None, :], right.swapaxes(-1, -2)[..., None, :, :]
    )


def _over_last_axis(build: Builder, name: str, x: np.ndarray, given: dict[str, Any]) -> np.ndarray:
    count = x.shape[-1]
    if name in _FOLDS:
        return build.fold(*_FOLDS[name], x)
    if name in ("argmax", "argmin"):
        return position_of(build, x, build.fold(*_FOLDS[name[3:]], x))
    if name == "logsumexp":
        top = build.fold(_MAX, "{0}", x)
        return build.apply(
            "{0} + log({1})", top, build.fold(_SUM, "exp({0} - {1})", x, top[..., None])
        )
    if name == "linalg_vector_norm":
        return _norm(build, x, given["ord"])
    mean = build.apply(f"{{0}} / {count}", build.fold(_SUM, "{0}", x))
    if name == "mean":
        return mean
    squares = build.fold(_SUM, "({0} - {1}) * ({0} - {1})", x, mean[..., None])
    correction = 1 if given.get("correction") is None else given["correction"]
    return build.apply(f"{'sqrt' * (name == 'std')}({{0}} / {max(0, count - correction)})", squares)


def _norm(build: Builder, x: np.ndarray, order: float) -> np.ndarray:
    if order == 2:
        return build.apply("sqrt({0})", build.fold(_SUM, "{0} * {0}", x))
    if order in (0, 1):
        return build.fold(_SUM, "fabs({0})" if order else "{0} != 0.0", x)
    if math.isinf(order):
        return build.fold(_MAX if order > 0 else _MIN, "fabs({0})", x)
    exponent = build.constants(np.array(float(order)))
    total = build.fold(_SUM, "power(fabs({0}), {1})", x, exponent)
    return build.apply("power({0}, 1.0 / {1})", total, exponent)


def _along_last_axis(build: Builder, name: str, x: np.ndarray) -> np.ndarray:
    if name == "cumsum":
        included = np.tri(x.shape[-1], dtype=bool)
        return build.fold(
            _SUM, "{0}", np.where(included, x[..., None, :], build.constants(np.zeros(())))
        )
    shifted = build.apply("{0} - {1}", x, build.fold(_MAX, "{0}", x)[..., None])
    weights = build.apply("exp({0})", shifted)
    total = build.fold(_SUM, "{0}", weights)[..., None]
    if name == "_softmax":
        return build.apply("{0} / {1}", weights, total)
    return build.apply("{0} - {1}", shifted, build.apply("log({0})", total))
