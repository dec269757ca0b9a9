"""Finite sets of examples, which a run uses again and again: `TrainingSet` and `Data`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._support import arguments

SET_ORDERS = ("random", "shuffled", "cyclic")
LARGEST_SET = 10**8


@dataclass(frozen=True)
class TrainingSet:
    """For a trainer's `inputs`: each replica reuses its own `size` white Gaussian examples.

    Each example is labelled once, with its noise and its member of an ensemble. `eps_train` is the
    error on those labels. An example is a function of the seed, the replica and its own number, so
    the set takes no memory, and a larger one begins with the examples of a smaller one.

    Args:
        size: P, at most 10⁸.
        order: "random" draws with replacement. "shuffled" shows every example once in each epoch,
            in a new order for each epoch and replica. "cyclic" shows them in turn.
    """

    size: int
    _: KW_ONLY
    order: str = "random"

    def __post_init__(self) -> None:
        size = arguments.integer("The size of a TrainingSet", self.size)
        if size > LARGEST_SET:
            raise ValueError(
                f"The size of a TrainingSet, {size:,}, is past the limit of {LARGEST_SET:,}, since "
                "each point counts eps_train on all of it. For fresh examples, leave inputs out."
            )
        vars(self).update(size=size, order=arguments.choice("order", self.order, SET_ORDERS))


class Data(nn.Module):
    """Your own examples, which all replicas share.

    With `y` it takes the teacher's place. Without, it is for a trainer's `inputs`, and the teacher
    labels it. `eps_train` is the error on `x`, and `eps_test` that on `test`. Tensors, arrays,
    tables and lists are copied, and not rescaled. A trainer takes them to the student's dtype and
    device.

    Args:
        x: `[P, N]`, with an example in each row.
        y: `[P]` or `[P, outputs]`. Labels are targets, never class numbers: for sign outputs they
            are ±1.
        test: held-out examples: `(x, y)`, or just `x` where there are no labels.
        order: "random", "shuffled" or "cyclic", as for a `TrainingSet`.
    """

    def __init__(self, x: Any, y: Any = None, *, test: Any = None, order: str = "random") -> None:
        super().__init__()
        self.order = arguments.choice("order", order, SET_ORDERS)
        self.x, self.y, self.test_x, self.test_y = (
            None if part is None else part.clone()
            for part in checked_examples([x, y, *_test_parts(test, y is not None)])
        )

    @property
    def in_features(self) -> int:
        assert self.x is not None
        return self.x.shape[1]

    @property
    def parts(self) -> list[Tensor | None]:
        return [self.x, self.y, self.test_x, self.test_y]

    def extra_repr(self) -> str:
        parts = zip(("x", "y", "test_x", "test_y"), self.parts, strict=True)
        shapes = (f"{name}={list(x.shape)}" for name, x in parts if x is not None)
        return ", ".join([*shapes, f"order={self.order!r}"])


def _is_pair(given: Any) -> bool:
    """Whether it is `(x, y)`, and not a table with two rows."""
    has_two = isinstance(given, tuple | list) and len(given) == 2
    return has_two and len(arguments.shape(given[0])) > 1


def _test_parts(test: Any, has_labels: bool) -> tuple[Any, Any]:
    if test is None:
        return None, None
    if isinstance(test, int | float):
        raise TypeError(
            f"test is the held-out set itself, not its size; got {test!r}. Split the data first, "
            "as in Data(x[:800], y[:800], test=(x[800:], y[800:]))."
        )
    is_pair = _is_pair(test)
    if has_labels and not (is_pair and test[1] is not None):
        raise ValueError("Data with y needs labels for its test set too; pass test=(x, y).")
    if is_pair and not has_labels and test[1] is not None:
        raise ValueError(
            "test has labels, but Data has no y. Pass y too; or pass test=x, and the teacher "
            "labels it."
        )
    return (test[0], test[1]) if is_pair else (test, None)


def checked_examples(parts: Sequence[Any], name: str = "x") -> list[Tensor | None]:
    """The four parts of `Data` as matrices, or None. They may share memory with what was given."""
    x, y, test_x, test_y = parts
    rows = _as_examples(name, x)
    labels = None if y is None else _as_labels("y", y, "x", len(rows))
    if test_x is None:
        return [rows, labels, None, None]
    test_rows = _as_examples("test's x", test_x)
    _check_same_columns("x", x, test_x, rows, test_rows)
    if labels is None:
        return [rows, None, test_rows, None]
    test_labels = _as_labels("test's y", test_y, "test's x", len(test_rows))
    _check_same_columns("y", y, test_y, labels, test_labels)
    return [rows, labels, test_rows, test_labels]


def _check_same_columns(
    name: str, given: Any, test_given: Any, rows: Tensor, test_rows: Tensor
) -> None:
    if rows.shape[1] != test_rows.shape[1]:
        raise ValueError(
            f"test's {name} has {test_rows.shape[1]} columns, but {name} has {rows.shape[1]}; a "
            "test set must have the same width."
        )
    ours, theirs = (list(getattr(table, "columns", ())) for table in (given, test_given))
    if ours != theirs and set(ours) & set(theirs):
        how = " in another order" if set(ours) == set(theirs) else " only in part"
        raise ValueError(
            f"test's {name} has the columns of {name}{how}; give it the same ones, as with "
            f"test_{name}[{name}.columns]."
        )


def _as_examples(name: str, table: Any) -> Tensor:
    """A matrix with an example in each row."""
    if _is_pair(table) and len(arguments.shape(table[1])) == 1:
        raise TypeError(f"{name} is a pair of inputs and labels; pass them apart, as Data(x, y).")
    rows = as_numbers(name, table)
    if not rows.numel():
        raise ValueError(f"{name} is empty, with shape {tuple(rows.shape)}; it needs a row.")
    if rows.ndim != 2:
        hint = f" Flatten each example: {name}.reshape(len({name}), -1)." * (rows.ndim > 2)
        raise ValueError(
            f"{name} must have the shape [P, N], with an example in each row; got "
            f"{tuple(rows.shape)}.{hint}"
        )
    return rows


def _as_labels(name: str, table: Any, of: str, count: int) -> Tensor:
    hint = " For the names of classes, pass pandas.get_dummies(y)."
    labels = as_numbers(name, table, hint)
    if labels.ndim in (1, 2) and len(labels) != count:
        raise ValueError(
            f"{of} has {count:,} rows, but {name} has {len(labels):,}; they must have the same "
            "length, with a label for each example."
        )
    if labels.ndim not in (1, 2) or not labels.numel():
        raise ValueError(
            f"{name} must have the shape [{count}] or [{count}, outputs], with a target for each "
            f"example; got {list(labels.shape)}."
        )
    return labels.reshape(count, -1)


def as_numbers(name: str, table: Any, hint: str = "") -> Tensor:
    """Finite real numbers, in float32 if that holds their dtype exactly, and else in float64.

    It may share memory with `table`. `hint` ends the message that refuses what is no number.
    """
    if isinstance(table, list | tuple) and all(isinstance(row, Tensor) for row in table):
        table = [row.tolist() for row in table]
    if hasattr(table, "toarray") or getattr(table, "layout", torch.strided) != torch.strided:
        raise TypeError(f"{name} is sparse; make it dense, with .toarray() or .to_dense().")
    shape = arguments.shape(table)
    what, size = f"{name}, with the shape {list(shape)},", 16 * np.prod(shape, dtype=float)
    arguments.fits_in_memory(what, size, torch.device("cpu"), "pass fewer rows")
    if not isinstance(table, Tensor):
        arguments.unmasked(name, table)
        try:
            table = np.asarray(table)
        except ValueError:
            raise ValueError(f"The rows of {name} must all have the same length.") from None
    if "complex" in str(table.dtype) or str(table.dtype).startswith(("datetime", "timedelta")):
        raise TypeError(f"{name} must hold real numbers, got the dtype {table.dtype}.")
    if isinstance(table, Tensor):
        is_narrow = table.element_size() <= 2 or table.dtype == torch.float32
        numbers = table.detach().to(torch.float32 if is_narrow else torch.float64).contiguous()
    else:
        dtype = np.float32 if np.can_cast(table.dtype, np.float32) else np.float64
        try:
            numbers = torch.from_numpy(np.require(table, dtype, ["C", "A", "W", "E"]))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} must hold numbers only, with none missing: {error}.{hint}"
            ) from None
    _check_finite(name, numbers)
    return numbers


def rounded(name: str, numbers: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The numbers on `device`, rounded to `dtype`. They are never widened, to save memory."""
    if numbers.element_size() > dtype.itemsize:
        _check_finite(f"{name}, in the student's dtype {dtype},", numbers := numbers.to(dtype))
    return numbers.to(device)


def _check_finite(name: str, numbers: Tensor) -> None:
    if not numbers.sum().isfinite():  # which needs no copy of a large table
        arguments.finite_tensor(name, numbers)
