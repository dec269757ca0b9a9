"""Keeps rows that start equal, or opposite, so for as long as they get the same updates.

Such rows are *tied*. That state may be unstable, as on a committee's plateau, and then one rounding
error would end it. The kernels treat equal rows alike to the bit. Torch's matrix products and
vector loops do not, so the ties are restored after those.
"""

import torch
from torch import Tensor

_ROUNDING = 1e-13  # as a share of a row's length


class RowTies:
    """Which of `rows`, `[replicas, rows, N]`, equal an earlier one or one of the `fixed` rows.

    Each of `kinds` is a slice of rows, and only rows of one kind are compared with each other. The
    first kind, the students', is also compared with the fixed rows. The object is false if that
    kind has no ties.
    """

    def __init__(self, rows: Tensor, fixed: Tensor, kinds: list[slice]) -> None:
        count = len(fixed)
        allowed = torch.zeros(rows.shape[1], count + rows.shape[1], dtype=torch.bool, device="cpu")
        allowed[kinds[0], :count] = True
        for kind in kinds:
            allowed[:, count:][kind, kind] = True
        allowed = allowed.tril(count - 1).to(rows.device)
        self._exist = bool(_candidates(rows, fixed, allowed)[0][:, kinds[0]].any())
        if self._exist:
            matches, _ = _first_matches(rows, fixed, allowed, 0.0)
            firsts = torch.arange(count, device=rows.device).expand(len(rows), -1)
            allowed &= (matches[..., None] == torch.cat([firsts, matches], 1)[:, None]).any(0)
            self._exist = bool(allowed[kinds[0]].any())
        self._allowed = allowed

    def __bool__(self) -> bool:
        return self._exist

    def restore(self, rows: Tensor, fixed: Tensor) -> None:
        """Make tied rows equal again, in place, where only rounding separates them.

        The rows may be in any basis.
        """
        if self._exist:
            fixed = torch.nn.functional.pad(fixed, (0, rows.shape[-1] - fixed.shape[-1]))
            rows.copy_(_first_matches(rows, fixed, self._allowed, _ROUNDING)[1])

    def restore_scalars(self, scalars: Tensor) -> None:
        """Do as `restore` does for the readouts of tied rows, `[replicas, count]`."""
        if self._exist and (count := scalars.shape[1]):
            allowed = scalars.new_ones(count, count).tril(-1) > 0
            joined = _first_matches(
                scalars[..., None], scalars.new_empty(0, 1), allowed, _ROUNDING
            )[1]
            scalars.copy_(joined[..., 0])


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
    is_tied = are_near.any(-1) & ((rows - matched).norm(dim=-1) <= tolerance * rows.norm(dim=-1))
    own = count + torch.arange(rows.shape[1], device=rows.device)
    return torch.where(is_tied, first, own), torch.where(is_tied[..., None], matched, rows)
