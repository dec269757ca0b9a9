"""The fields of one example as a linear function of independent standard normals."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...dynamics.state import State, gram, square_root, squares
from ..budget import NoTheory
from ..distance import unit_rows
from .base import ClusterTable

_FLATTEST = 0.01  # the least singular value of the fields' correlations, over the largest


class FieldAxes:
    """Orthonormal axes for the rows that each view shows, `[views, shown rows, directions]`.

    On clusters, each view is one row of `clusters`.
    """

    def __init__(self, shown: np.ndarray, clusters: ClusterTable | None) -> None:
        self.shown, self.clusters = shown, clusters
        _, count, directions = shown.shape
        room = ((0, 0), (0, 0), (0, max(0, count - directions)))
        basis, triangle = np.linalg.qr(np.pad(shown, room).mT)
        # With one sign for each axis, the axes follow a tutor without jumps.
        signs = np.where(triangle.diagonal(0, 1, 2) < 0, -1, 1)[..., None]
        self.basis = signs * basis.mT[..., :directions]  # [views, y, directions]
        self.triangle = signs * triangle  # [views, y, shown rows]

    def map(self, state: State, resolution: float, least_angle: float) -> "FieldMap":
        """The map for the units of `state`. The other arguments are those of a `Distance`."""
        along = gram(state.coordinates, self.basis)
        aside = state.coordinates - np.einsum("kia,kad->kid", along, self.basis)
        # Without a least width, ⟨∂f/∂field⟩ would be rounding divided by a vanishing distance.
        widening = resolution**2 * (Q := state.Q)
        lengths = np.sqrt(squares(aside) + state.spread + widening)
        lengths[lengths <= least_angle * np.sqrt(Q)] = 0
        covariance = gram(aside, aside) + state.scatter
        covariance += np.diag(widening + state.spread - state.scatter.diagonal())
        across, inverse = square_root(covariance, lengths)

        views, units, count = along.shape
        matrix = np.zeros((views, count + units, units + count))
        matrix[:, :count, :units], matrix[:, count:, :units] = along.mT, across.mT
        matrix[:, :count, units:] = self.triangle
        if self.clusters is None:
            return FieldMap(self.basis, aside, inverse, matrix, None)
        means, deviations = self.clusters.means, np.sqrt(self.clusters.variances)[:, None, None]
        centre = np.hstack(
            [gram(means, state.coordinates), gram(self.shown, means[:, None])[..., 0]]
        )
        return FieldMap(self.basis, aside, inverse, deviations * matrix, centre)


class FieldMap(NamedTuple):
    """In each view, the fields are (y, z) times `matrix`, plus `centre`.

    The standard normals y set the fields of the shown rows, and z adds what those leave of the
    units' fields. So a unit's small distance from the shown rows keeps its digits. For an input
    noise ξ, y is `basis` ξ, and z is `inverse` times the fields of `aside` and of the scatter.
    """

    basis: np.ndarray  # [views, y, directions]
    aside: np.ndarray  # [views, units, directions]: the units' coordinates outside `basis`
    inverse: np.ndarray  # [views, z, units]
    matrix: np.ndarray  # [views, y and z, the units' and then the shown rows' fields]
    centre: np.ndarray | None  # [views, fields]: the fields' means on clusters

    def fields(self, points: Tensor) -> Tensor:
        """`[views, count, fields]` at `points`, `[views or 1, count, y and z and any others]`."""
        fields = points[..., : self.matrix.shape[1]] @ torch.from_numpy(self.matrix)
        return fields if self.centre is None else fields + torch.from_numpy(self.centre)[:, None]

    def rows_of_fields(self, points: Tensor) -> np.ndarray:
        """`fields` with the points as the last axis: `[views, fields, count]`."""
        rows = (torch.from_numpy(self.matrix).mT @ points.mT[:, : self.matrix.shape[1]]).numpy()
        return rows if self.centre is None else rows + self.centre[..., None]

    def pulls(self, with_axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Moments.drift` and `.response`, from each view's sums of f times y and z."""
        with_y, with_z = np.split(with_axes, [self.basis.shape[1]], -1)
        responses = np.einsum("kij,kjl->kil", with_z, self.inverse)
        drift = np.einsum("kia,kad->id", with_y, self.basis)
        drift += np.einsum("kij,kjd->id", responses, self.aside)
        return drift, responses.sum(0)

    def refuse_dependent_fields(self) -> None:
        """`at_same_fields` needs the fields to have a density."""
        count, units = self.basis.shape[1], self.aside.shape[1]
        widths = np.linalg.svd(unit_rows(self.matrix[:, count:, :units].mT), compute_uv=False)
        if not (widths[:, -1] > _FLATTEST * widths[:, 0]).all():
            raise NoTheory(
                "the units' fields are almost linearly dependent, and sample points cannot tell "
                "how the averages of a rule with jumps change there"
            )

    def stretch_to(self, other: "FieldMap") -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Each view's stretch and shift of y and z to the same fields in a nearby map.

        A point p moves by p times the stretch, plus the shift. The third part is the factor by
        which that changes volumes.
        """
        count, units = self.basis.shape[1], self.aside.shape[1]
        change = self.matrix - other.matrix
        # Block by block, which keeps the digits of a small z and allows fixed rows to be parallel.
        inverse = np.zeros_like(change)
        inverse[:, :units, count:] = np.linalg.pinv(other.matrix[:, count:, :units], 0.0)
        inverse[:, units:, :count] = np.linalg.pinv(other.matrix[:, :count, units:])
        inverse[:, units:, count:] = -(
            inverse[:, units:, :count]
            @ other.matrix[:, :count, :units]
            @ inverse[:, :units, count:]
        )
        stretch, shift = change @ inverse, None
        if self.centre is not None:
            shift = ((self.centre - other.centre)[:, None] @ inverse)[:, 0]
        return stretch, shift, np.abs(np.linalg.det(np.eye(count + units) + stretch))

    def at_same_fields(self, other: "FieldMap", points: Tensor) -> tuple[Tensor, Tensor]:
        """The points at which a nearby map gives the same fields, and the factors for the weights.

        A difference of averages that are reweighted in this way is Price's identity.
        """
        stretch, shift, volumes = self.stretch_to(other)
        before, rest = points.tensor_split([stretch.shape[-1]], -1)
        after = before + before @ torch.from_numpy(stretch)
        if shift is not None:
            after += torch.from_numpy(shift)[:, None]
        densities = ((before * before - after * after).sum(-1) / 2).exp()
        return torch.cat([after, rest], -1), torch.from_numpy(volumes)[:, None] * densities
