"""The weights engine's loops along rows of N numbers. One such loop is a *pass*."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from ...compiler.code import LoopVariable
from ...compiler.lanes import F64, I64, Array, Lanes, constant, converted, fma

_WIDTHS = (16, 4, 1)  # a pass uses each width in turn, on what is left of the row
_MOST_UNROLLED_ROWS = 4
Update = tuple[Lanes | float, Lanes | float]  # kept and step, in row ← kept · row + step · last


def _sums_along(size: Lanes, count: int, terms: Callable[..., list[Lanes]]) -> list[Lanes]:
    """`count` sums along a row, by `totals = terms(j, width, *totals)`, in one fixed order."""
    code, sums, first = size.code, [], constant(size.code, 0, I64)
    for width in _WIDTHS:
        totals = [LoopVariable(constant(code, 0, F64, width)) for _ in range(count)]
        stop = size - size % width
        for j in code.rolled(first, stop, width):
            values = terms(j, width, *(total.value for total in totals))
            for total, value in zip(totals, values, strict=True):
                total.value = value
        sums.append([total.value.sum() for total in totals])
        first = stop
    return [reduce(add, parts) for parts in zip(*sums, strict=True)]


def _at(array: Array, j: Lanes, width: int) -> Lanes:
    return array.of(array.kind, width, 1)[j].to(F64)


def _products(size: Lanes, found: Array, x: Array, last: Array, *given: Array | Lanes) -> None:
    rows = [value for value in given if isinstance(value, Array)]
    factors = [value for value in given if isinstance(value, Lanes)]

    def terms(j: Lanes, width: int, *totals: Lanes) -> list[Lanes]:
        weights, shared = [_at(row, j, width) for row in rows], _at(x, j, width)
        earlier = _at(last, j, width)
        for i, (kept, step) in enumerate(zip(factors[::2], factors[1::2], strict=True)):
            rows[i].of(F64, width, 1)[j] = weights[i] = fma(earlier, step, kept * weights[i])
        return [fma(weight, shared, total) for weight, total in zip(weights, totals, strict=True)]

    for i, total in enumerate(_sums_along(size, len(rows), terms)):
        found[i] = total


def products(
    rows: Sequence[Array],
    x: Array,
    size: Lanes,
    updates: Sequence[Update] = (),
    last: Array | None = None,
) -> list[Lanes]:
    """Each row's product with x, in one pass that first applies `updates` to the first rows.

    `last` is the input that the updates add, and is x by default.
    """
    code, found = size.code, size.code.private(len(rows))
    factors = (converted(code, value, F64, 1) for update in updates for value in update)
    code.share(_products, size, found, x, last or x, *rows, *factors)
    return [found[i] for i in range(len(rows))]


def dot(row: Array, x: Array, size: Lanes) -> Lanes:
    return products([row], x, size)[0]


def combine(
    row: Array, kept: Lanes | float, share: Lanes | float, other: Array, size: Lanes
) -> None:
    """row ← kept · row + share · other."""
    products([row], other, size, [(kept, share)])


def mix_rows(rows: Array, count: int, kept: Array, matrix: Array, size: Lanes) -> None:
    """W ← diag(`kept`) W + `matrix` W, for `count` consecutive rows W."""
    code = size.code

    def terms(j: Lanes, width: int) -> list[Lanes]:
        old, zero = code.private(count, F64, width), constant(code, 0, F64, width)
        for i in code.loop(count):
            old[i] = _at(rows + i * size, j, width)
        for i in code.loop(count):
            (taken,) = code.accumulate(
                [zero], count, lambda k, total, at=i * count: [fma(matrix[at + k], old[k], total)]
            )
            (rows + i * size).of(F64, width, 1)[j] = fma(kept[i], old[i], taken)
        return []

    with code.unrolling(count <= _MOST_UNROLLED_ROWS):
        _sums_along(size, 0, terms)


def weighted_dot(row: Array, other: Array, deviations: Array, size: Lanes) -> Lanes:
    """The covariance of two rows' fields, for inputs with these `deviations`."""
    size.code.share(_weighted_dot, found := size.code.private(1), row, other, deviations, size)
    return found[0]


def _weighted_dot(found: Array, row: Array, other: Array, deviations: Array, size: Lanes) -> None:
    def terms(j: Lanes, width: int, total: Lanes) -> list[Lanes]:
        a, b, deviation = (_at(own, j, width) for own in (row, other, deviations))
        return [fma(a * deviation, b * deviation, total)]

    found[0] = _sums_along(size, 1, terms)[0]


def fill(row: Array, size: Lanes, entry: Callable[..., Lanes], *sources: Array) -> None:
    """Set `row[j]` to `entry` of each source's number j."""

    def terms(j: Lanes, width: int) -> list[Lanes]:
        row.of(F64, width, 1)[j] = entry(*(_at(source, j, width) for source in sources))
        return []

    _sums_along(size, 0, terms)
