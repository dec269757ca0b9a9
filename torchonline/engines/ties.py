"""Keeps rows that start equal, or opposite, so for as long as they get the same updates.

Such rows are *tied*. That state may be unstable, as on a committee's plateau, and then one rounding
error would end it. Torch's matrix products and vector loops round equal rows differently, so its
engines restore the ties at intervals. The kernels treat equal rows alike to the bit, and need to do
that only for a head, or a rule with `mixing` or `s.Q_matrix`, where each unit may sum or multiply
its terms in another order.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..compiler.lanes import F64, Array, Index, Lanes, constant, fma, where

REJOIN_PERIOD = 4  # examples; in so few, no instability takes a rounding error past _ROUNDING
_ROUNDING = 1e-13  # as a share of a row's length
_FEW_SCALARS = 32


class RowTies:
    """Which of `rows`, `[replicas, rows, N]`, equal an earlier one or one of the `fixed` rows.

    Each of `kinds` is a slice of rows, and only rows of one kind are compared with each other. The
    first kind, the students', is also compared with the fixed rows. `heads` has the parameters
    of each trained head, `[replicas, count]`, whose hidden units may be tied where no rows are. The
    object is false if neither the students' rows nor those have ties.
    """

    def __init__(
        self, rows: Tensor, fixed: Tensor, kinds: list[slice], heads: Sequence[Tensor] = ()
    ) -> None:
        self._in_heads = any(bool((x.abs().sort(-1).values.diff() == 0).any()) for x in heads)
        count = len(fixed)
        pairs = np.zeros((rows.shape[1], count + rows.shape[1]), bool)
        pairs[kinds[0], :count] = True
        for kind in kinds:
            pairs[:, count:][kind, kind] = True
        allowed = torch.from_numpy(pairs & np.tri(*pairs.shape, count - 1, bool)).to(rows.device)
        self._exist = bool(_candidates(rows, fixed, allowed)[0][:, kinds[0]].any())
        if self._exist:
            matches, _ = _first_matches(rows, fixed, allowed, 0.0)
            firsts = torch.arange(count, device=rows.device).expand(len(rows), -1)
            allowed &= (matches[..., None] == torch.cat([firsts, matches], 1)[:, None]).any(0)
            self._exist = bool(allowed[kinds[0]].any())
        self._allowed = allowed

    def __bool__(self) -> bool:
        return self._exist or self._in_heads

    def pairs(self) -> tuple[tuple[int, int], ...]:
        """Each tied moving row with each earlier moving row that it is tied to, in order."""
        moving = self._allowed[:, -len(self._allowed) :].cpu()
        return tuple((i, j) for i, j in moving.nonzero().tolist()) if self._exist else ()

    def restore(self, rows: Tensor, fixed: Tensor) -> None:
        """Make tied rows equal again, in place, where only rounding separates them.

        The rows may be in any basis.
        """
        if self._exist:
            fixed = torch.nn.functional.pad(fixed, (0, rows.shape[-1] - fixed.shape[-1]))
            rows.copy_(_first_matches(rows, fixed, self._allowed, _ROUNDING)[1])

    def restore_scalars(self, scalars: Tensor) -> None:
        """Do as `restore` does for readouts and slow variables, `[replicas, count]`.

        There may be thousands, so they are sorted by size, and only neighbours are compared.
        """
        if self and scalars.shape[1]:
            sizes, order = scalars.abs().sort(-1)
            is_near = sizes[:, 1:] - sizes[:, :-1] <= _ROUNDING * sizes[:, :-1]
            group = torch.nn.functional.pad((~is_near).cumsum(-1), (1, 0))
            first = order.scatter_reduce(1, group, order, "amin", include_self=False)
            joined = scalars.gather(1, first.gather(1, group))
            scalars.copy_(scalars.scatter(1, order, joined).copysign(scalars))


def rejoin_in_kernel(
    example: Lanes,
    pairs: Sequence[tuple[int, int]],
    row: Callable[[Index], tuple[Array, Index]],
    scalars: Array,
    count: int,
) -> None:
    """Write the code that restores the ties of `RowTies.pairs`, and those of `count` scalars.

    `row(i)` gives row i and how many of its entries can differ from 0.
    """
    with (code := example.code).unrolling(False):
        table = code.table(np.array(pairs))
        for pair in code.rolled(0, len(pairs)):
            _rejoin(row(table[2 * pair + 1])[0], *row(table[2 * pair]))
        # All pairs are compared, so many scalars are rejoined less often.
        with code.when(example % (REJOIN_PERIOD * (1 + count // _FEW_SCALARS)) == 0):
            for i in code.rolled(1, count):
                for j in code.rolled(0, i):
                    _rejoin(scalars + j, scalars + i, 1)


def _rejoin(earlier: Array, row: Array, length: Index) -> None:
    """Set `row` to ± the `earlier` row, where only rounding separates them."""

    def add(j: Index, *totals: Lanes) -> list[Lanes]:
        parts = row[j], row[j] - earlier[j], row[j] + earlier[j]
        return [fma(part, part, total) for part, total in zip(parts, totals, strict=True)]

    zero = constant(row.code, 0, F64, row.width)
    square, difference, total = row.code.accumulate([zero] * 3, length, add)
    # The strict comparisons leave out rows whose squares have underflowed or overflowed.
    margin = where(square < np.inf, _ROUNDING**2 * square, 0.0)
    is_equal, is_opposite = difference < margin, total < margin
    for j in row.code.loop(length):
        row[j] = where(is_equal, earlier[j], where(is_opposite, -earlier[j], row[j]))


def _candidates(rows: Tensor, fixed: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Which pairs project alike on one direction, up to the sign; and the projections."""
    direction = torch.arange(rows.shape[-1], dtype=rows.dtype, device=rows.device).cos()
    own = rows @ direction
    parts = torch.cat([(fixed @ direction).expand(len(rows), -1), own], 1)
    margin = 2 * _ROUNDING * rows.norm(dim=-1, keepdim=True) * len(direction) ** 0.5
    return allowed & ((own.abs()[..., None] - parts.abs()[:, None]).abs() <= margin), parts


def _first_matches(
    rows: Tensor, fixed: Tensor, allowed: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """The index of the first row that matches each row within `tolerance`, and its signed values.

    The fixed rows are counted first. A row that matches no other is returned itself.
    """
    (are_near, parts), count = _candidates(rows, fixed, allowed), len(fixed)
    first = are_near.byte().argmax(-1)
    matched = rows.gather(1, (first - count).clamp(min=0)[..., None].expand_as(rows))
    if count:
        matched = torch.where(first[..., None] < count, fixed[first.clamp(max=count - 1)], matched)
    is_opposite = parts.gather(1, first).sign() * parts[:, count:].sign() < 0
    matched = torch.where(is_opposite[..., None], -matched, matched)
    # The difference is NaN for an infinite row, which must not be taken for its former twin.
    is_tied = are_near.any(-1) & (
        (rows - matched).norm(dim=-1) - tolerance * rows.norm(dim=-1) <= 0
    )
    own = count + torch.arange(rows.shape[1], device=rows.device)
    return torch.where(is_tied, first, own), torch.where(is_tied[..., None], matched, rows)
