"""A grid as the user gave it, with a label for each value and a folder name for each point."""

import dataclasses
import enum
import inspect
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._support.arguments import length, unmasked
from ..training.signature import in_words

# The names of the first release. Any later variable or dimension gives way to a key of its name.
_RESERVED = frozenset(
    ("eps_g", "eps_test", "eps_watch", "R", "R_J", "R_BJ", "Q", "l", "R_matrix", "Q_matrix")
) | {"t", "replica", "unit", "other_unit", "teacher_unit", "member", "watched"}
_LONGEST_NAME = 150  # bytes; file systems allow 255
_MOST_POINTS = 10**6

Label = bool | int | float | str


@dataclass(frozen=True, eq=False)
class GridPoint:
    """One combination of a grid's values."""

    place: tuple[int, ...]  # its index along each key
    arguments: dict[str, Any]  # for the user's function
    labels: dict[str, Label]
    name: str  # safe as a folder's name, and unlike any other point's


class Grid:
    """A checked grid. `labels` has each key's coordinate: all numbers, booleans or text."""

    def __init__(self, grid: Any, function_name: str = "build") -> None:
        if not isinstance(grid, Mapping):
            raise TypeError(f"grid must be a dict of lists, like {{'eta': [1, 2]}}; got {grid!r}.")
        if not grid:
            raise ValueError("grid must have at least one key, like {'eta': [1, 2]}; got {}.")
        counted = _counted(
            {_checked_key(key, function_name): _iterable(key, row) for key, row in grid.items()}
        )
        values = {key: [_plain(key, value) for value in row] for key, row in counted.items()}
        self.labels = {key: _labels(key, listed) for key, listed in values.items()}
        self.shape = tuple(len(listed) for listed in values.values())
        places = list(itertools.product(*map(range, self.shape)))

        def at(table: dict[str, list], place: tuple[int, ...]) -> dict[str, Any]:
            return {key: row[i] for (key, row), i in zip(table.items(), place, strict=True)}

        names = _folder_names([at(self.labels, place) for place in places])
        self.points = [
            GridPoint(place, at(values, place), at(self.labels, place), name)
            for place, name in zip(places, names, strict=True)
        ]


def _checked_key(key: Any, function_name: str) -> str:
    if not isinstance(key, str) or not key.isidentifier():
        raise ValueError(f"grid's keys must be names of {function_name}'s arguments, got {key!r}.")
    if key in _RESERVED:
        raise ValueError(
            f"grid's key {key!r} clashes with a variable or dimension of the result; "
            f"rename it, to {key + '_0'!r} for example."
        )
    return str(key)


def _iterable(key: str, given: Any) -> Iterable[Any]:
    if isinstance(given, set | frozenset | Mapping):
        raise TypeError(
            f"grid[{key!r}] must be a list of values, got the {type(given).__name__} {given!r}; "
            "pass sorted(...) or list(...) of it."
        )
    is_single = isinstance(given, str | bytes | type) or getattr(given, "ndim", None) == 0
    if is_single or not isinstance(given, Iterable):
        raise TypeError(
            f"grid[{key!r}] must be a list of values, got {given!r}; for one value pass a list "
            "that holds it."
        )
    return given


def _counted(grid: dict[str, Any]) -> dict[str, Any]:
    """Return the grid's values, once their number is known to be within the limit.

    An iterator may be endless, so it is read only as far as the limit.
    """
    counted, points = {}, 1
    for key, given in grid.items():
        room = _MOST_POINTS // points
        counted[key] = given if isinstance(given, Sized) else [*itertools.islice(given, room + 1)]
        points *= length(counted[key])
        if not points:
            raise ValueError(f"grid[{key!r}] is empty; give it at least one value.")
        if points > _MOST_POINTS:
            raise ValueError(
                f"grid has at least {points:,} points, from its keys {list(counted)}; the limit is "
                f"{_MOST_POINTS:,}. Use fewer values, or split it into several sweeps."
            )
    return counted


def _plain(key: str, value: Any) -> Any:
    """An array's element as a Python value. A float32 0.1 becomes 0.1, not 0.10000000149."""
    if isinstance(value, torch.Tensor) and value.ndim == 0:
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if getattr(value, "ndim", None) == 0 and hasattr(value, "__array__"):
        unmasked(f"grid[{key!r}]", value)
        value = np.asarray(value)[()]
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def _labels(key: str, values: list[Any]) -> list[Label]:
    kinds = {type(value) for value in values}
    is_numeric = kinds <= {int, float} and np.array(values).dtype != object
    is_exact = is_numeric and all(
        a == b or math.isnan(a) for a, b in zip(values, np.array(values).tolist(), strict=True)
    )
    labels: list[Any] = values if is_exact or kinds == {bool} else list(map(_in_words, values))

    earlier: dict[Any, list[Any]] = {}
    for value, label in zip(values, labels, strict=True):
        alike = earlier.setdefault(label if label == label else "nan", [])
        if any(is_exact or _are_equal(value, other) for other in alike):
            raise ValueError(
                f"grid[{key!r}] holds {label!r} more than once, which would repeat the same "
                "numbers; drop the repeat. For independent runs, sweep a seed."
            )
        alike.append(value)
    # Different values can have the same text, as two lambdas do. Their position tells them apart.
    return [
        f"{label} #{index}" if len(earlier.get(label, ())) > 1 else label
        for index, label in enumerate(labels)
    ]


def _are_equal(a: Any, b: Any) -> bool:
    try:
        return a is b or bool(a == b)
    except (ValueError, RuntimeError):  # arrays, alone or inside something
        return False


def _in_words(value: Any) -> str:
    """Text that is the same in every process, and that netCDF can hold."""
    if isinstance(value, enum.Enum):
        words = value.name
    elif isinstance(value, str | os.PathLike | torch.device):
        words = str(value)
    elif isinstance(value, tuple):
        words = f"({', '.join(map(in_words, value))})"
    else:
        needs_care = (
            isinstance(value, type | torch.Tensor | np.ndarray | list)
            or inspect.isroutine(value)
            or dataclasses.is_dataclass(value)
        )
        words = in_words(value) if needs_care or " at 0x" in repr(value) else repr(value)
    return for_netcdf(words)


def for_netcdf(text: str) -> str:
    """The text with escapes for NULs and lone surrogates, which netCDF cannot store."""
    return text.replace("\0", r"\0").encode(errors="backslashreplace").decode()


def _folder_names(points: list[dict[str, Label]]) -> list[str]:
    def safe(labels: dict[str, Label]) -> str:
        name = ",".join(
            f"{key}={label:.12g}" if isinstance(label, float) else f"{key}={label}"
            for key, label in labels.items()
        )
        name = re.sub(r"[^\w.,=+()\[\]-]|\.(?=\.)", "_", name.replace(", ", ",").replace(" #", "_"))
        return name.encode()[:_LONGEST_NAME].decode(errors="ignore").rstrip(".")

    names = [safe(labels) for labels in points]
    uses = Counter(name.casefold() for name in names)  # some file systems ignore case
    return [
        f"{name}~{index}" if uses[name.casefold()] > 1 else name for index, name in enumerate(names)
    ]
