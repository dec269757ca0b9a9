"""Whether a later fit's teachers are independent of the examples so far, as the theory assumes.

The theory knows only the size of the student's random part, and takes that part to be
orthogonal to every fixed vector. A teacher that was made from the trained student is not.
"""

import numpy as np
import torch
from torch import Tensor

from ..dynamics.span import Span
from ..models.inputs import InputModel
from ..theory.trajectory import TheoryState

_NEGLIGIBLE = 1e-6  # as a share of a row's length; above the rounding of float32
_BY_CHANCE = 1e-9


def unknown_rows(rows: Tensor, known: Tensor) -> Tensor:
    """The `rows` that have a part outside the span of the `known` ones."""
    if len(rows) <= len(known) and torch.equal(rows, known[: len(rows)]):
        return rows[:0]
    return rows[Span(known).outside(rows).norm(dim=1) > _NEGLIGIBLE * rows.norm(dim=1)]


def whitened(
    inputs: InputModel, end: TheoryState, rows: Tensor, known: Tensor, replicas: Tensor, own: slice
) -> tuple[Tensor, Tensor, Tensor]:
    """Scale the arguments of `follows_examples` so that a student's random part is isotropic.

    Under a covariance it is not, by as much as the theory's scatter at the `end` says. `own` are
    the students among the rows of the `replicas`.
    """
    if (spectrum := inputs.spectrum) is None or end.scatter.ndim == 2:
        return rows, known, replicas[:, own]
    levels, mean = spectrum.levels, end.mean[own].to(replicas).nan_to_num()
    spreads = np.nan_to_num(end.scatter[:, own, own]).trace(0, 1, 2).clip(0) / levels.counts
    deviations = torch.from_numpy(np.sqrt(spreads)[levels.of_axis]).to(mean)
    moved = deviations > 0
    deviations = deviations[moved] + _NEGLIGIBLE * mean.norm() / inputs.size**0.5

    def weighted(fixed: Tensor) -> Tensor:
        """Each row twice: with the axes weighted as in an overlap, and all weighted alike."""
        along = spectrum.to_axes(fixed)[:, moved]
        return torch.cat([along * spectrum.variances[moved] * deviations, along / deviations])

    chance = spectrum.to_axes(replicas[:, own] - mean)[..., moved] / deviations
    return weighted(rows), weighted(known), chance


def follows_examples(rows: Tensor, known: Tensor, replicas: Tensor) -> bool:
    """Whether, outside `known`, one of `rows` is nearer to a replica's row than chance allows."""
    freedom, students = rows.shape[1] - len(known), replicas.flatten(0, 1)
    if not len(rows) or freedom < 2 or not known.isfinite().all():
        return False
    from scipy.special import betainc

    span = Span(known)
    new, random_parts = span.outside(rows), span.outside(students)
    overlaps = (random_parts @ new.T).abs()
    matters = overlaps > _NEGLIGIBLE * students.norm(dim=1, keepdim=True) * rows.norm(dim=1)
    cosines = (overlaps / random_parts.norm(dim=1, keepdim=True) / new.norm(dim=1))[matters]
    largest = np.max(cosines.cpu().numpy(), initial=0).clip(max=1)
    # The squared cosine of a random direction has a Beta law.
    return bool(betainc((freedom - 1) / 2, 0.5, 1 - largest**2) * overlaps.numel() < _BY_CHANCE)
