"""Gaussian inputs with a covariance."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from .._support.reproducibility import fingerprint, plain_torch, same_values

_LARGEST_MATRIX = 4096
LARGEST_VARIANCE = 1e60  # and its inverse is the least that the largest may be
_SHAPES = "N variances or an [N, N] matrix"


class _Rounding(NamedTuple):
    """How far rounding may have moved a number, as a share of the largest."""

    variance: float
    eigenvalue: float  # a float64 matrix may have been estimated in float32
    equal_pair: float  # between two equal eigenvalues, as a share of their own size


_FLOAT32, _FLOAT64 = _Rounding(1e-6, 1e-5, 4e-6), _Rounding(1e-13, 1e-6, 1e-12)
_ASYMMETRY = 1e-5  # of a correlation
_EIGH = 2e-16  # times √N: the share of the largest eigenvalue that a decomposition resolves


class Levels(NamedTuple):
    """The distinct variances, in rising order."""

    variances: np.ndarray
    counts: np.ndarray  # how many axes have each
    of_axis: np.ndarray  # [N]: the number of each axis's level


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Σ = `axes` diag(`variances`) `axesᵀ`, in float64."""

    variances: Tensor
    axes: Tensor | None  # in columns; None where Σ is diagonal
    marks: Tensor  # a fingerprint of Σ as it was given

    def to(self, device: torch.device) -> "Spectrum":
        if device == self.variances.device:
            return self
        axes = None if self.axes is None else self.axes.to(device)
        return replace(self, variances=self.variances.to(device), axes=axes)

    @cached_property
    def deviations(self) -> Tensor:
        return self.variances.sqrt()

    @cached_property
    def levels(self) -> Levels:
        variances, of_axis, counts = np.unique(
            self.variances.cpu().numpy(), return_inverse=True, return_counts=True
        )
        return Levels(variances, counts, of_axis)

    def to_axes(self, rows: Tensor) -> Tensor:
        return rows if self.axes is None else rows @ self.axes

    def from_axes(self, rows: Tensor) -> Tensor:
        return rows if self.axes is None else rows @ self.axes.T


def is_same_covariance(a: Spectrum | None, b: Spectrum | None) -> bool:
    """Whether two spectra are equal. None is that of white inputs."""
    if a is None or b is None or a is b:
        return a is b
    return same_values(a.variances, b.variances) and same_values(a.axes, b.axes)


class GaussianInputs:
    """Inputs x ~ N(0, Σ), for a trainer's `inputs`.

    R and Q are then the fields' covariances, wᵀΣw* and wᵀΣw, and `R_J` and `l` follow from them.
    `spherical`, `Student.initialize` and a teacher's drift stay Euclidean.

    Args:
        covariance: N variances, or a symmetric `[N, N]` matrix with N up to 4096. It may be
            singular. It is copied, and a matrix is decomposed once, here.
    """

    def __init__(self, covariance: Any) -> None:
        given, rounding = _as_array(covariance)
        variances, axes = _checked_variances(given, rounding), None
        with plain_torch():
            if given.ndim == 2:
                given = _symmetric(given, variances, rounding)
                if np.count_nonzero(given) > np.count_nonzero(given.diagonal()):
                    variances, axes = _decomposed(given, rounding)
            # The logarithms show a change in the small variances, down to their rounding.
            floor = 1e-300 if axes is None else 1e-8 * variances.max()
            parts = variances if axes is None else given, np.log(variances + floor)
            marks = torch.stack([fingerprint(torch.from_numpy(part)) for part in parts])
            self._spectrum = Spectrum(torch.from_numpy(variances), axes, marks)

    @property
    def in_features(self) -> int:
        return len(self._spectrum.variances)

    @property
    def variances(self) -> Tensor:
        """The eigenvalues of Σ, as they were given, or for a full matrix in rising order."""
        return self._spectrum.variances.clone()

    def __repr__(self) -> str:
        variances = self._spectrum.variances
        return (
            f"GaussianInputs(in_features={len(variances)}, variances from "
            f"{variances.min():.4g} to {variances.max():.4g})"
        )


def spectrum_of(inputs: GaussianInputs, size: int, device: torch.device) -> Spectrum | None:
    """The spectrum on `device`, or None if the covariance is the identity."""
    if inputs.in_features != size:
        raise ValueError(
            f"The covariance of inputs has the size {inputs.in_features}, but the student has "
            f"in_features={size}; give both the same."
        )
    spectrum = inputs._spectrum
    return None if (spectrum.variances == 1).all() else spectrum.to(device)


def _as_array(covariance: Any) -> tuple[np.ndarray, _Rounding]:
    shape = arguments.shape(covariance)
    if len(shape) == 2 and shape[0] != shape[1]:
        raise ValueError(
            f"covariance must be {_SHAPES}, got the shape {list(shape)}. For data with an example "
            "in each row, pass numpy.cov(data.T)."
        )
    if len(shape) == 2 and shape[0] > _LARGEST_MATRIX:
        raise ValueError(
            f"covariance is a full matrix of the size {shape[0]:,}, past the limit of "
            f"{_LARGEST_MATRIX}. Pass its eigenvalues, and give the weights in its eigenbasis."
        )
    given = arguments.array("covariance", covariance)
    if given.ndim not in (1, 2) or not given.size:
        raise ValueError(
            f"covariance must be {_SHAPES}, got the shape {list(given.shape)}. For one variance v "
            "in all directions, pass [v] * N."
        )
    return given, _FLOAT32 if arguments.fits_float32(given) else _FLOAT64


def _checked_variances(given: np.ndarray, rounding: _Rounding) -> np.ndarray:
    variances = given if given.ndim == 1 else given.diagonal()
    largest, least = np.abs(given).max(), int(variances.argmin())
    if variances[least] < -rounding.variance * largest:
        raise ValueError(
            f"covariance has the negative variance {variances[least]:.3g} at "
            f"{[least] * given.ndim}, and so a negative eigenvalue; it must be positive "
            "semidefinite."
        )
    if not 1 / LARGEST_VARIANCE <= largest <= LARGEST_VARIANCE:
        raise ValueError(
            f"The largest entry of covariance is {largest:.3g}, and must lie between "
            f"{1 / LARGEST_VARIANCE:g} and {LARGEST_VARIANCE:g}; rescale it."
        )
    return np.maximum(variances, 0)


def _symmetric(matrix: np.ndarray, variances: np.ndarray, rounding: _Rounding) -> np.ndarray:
    deviations = np.sqrt(variances)
    allowed = _ASYMMETRY * np.outer(deviations, deviations) + rounding.variance * variances.max()
    excess = np.abs(matrix - matrix.T) - allowed
    i, k = np.unravel_index(excess.argmax(), excess.shape)
    if excess[i, k] > 0:
        raise ValueError(
            f"covariance must be symmetric, but has {matrix[i, k]:.7g} at [{i}, {k}] and "
            f"{matrix[k, i]:.7g} at [{k}, {i}]. For inputs x = A z, pass A @ A.T."
        )
    return (matrix + matrix.T) / 2


def _decomposed(matrix: np.ndarray, rounding: _Rounding) -> tuple[np.ndarray, Tensor | None]:
    """The eigenvalues and eigenvectors. Eigenvalues that only rounding has parted become equal."""
    eigenvalues, axes = torch.linalg.eigh(torch.from_numpy(matrix))
    variances = eigenvalues.numpy()
    if variances[0] < -rounding.eigenvalue * variances[-1]:
        raise ValueError(
            f"covariance must be positive semidefinite, but has the negative eigenvalue "
            f"{variances[0]:.3g}, beside a largest of {variances[-1]:.3g}."
        )
    unresolved = 8 * _EIGH * len(variances) ** 0.5 * variances[-1]
    variances = np.where(variances > unresolved, variances, 0)
    tolerances = rounding.equal_pair * variances + unresolved
    firsts = np.flatnonzero(np.diff(variances) > tolerances[1:]) + 1
    for group, tolerance in zip(np.split(variances, firsts), tolerances[[0, *firsts]], strict=True):
        if group[-1] - group[0] <= tolerance:
            group[:] = group.mean()
    return variances, None if variances[0] == variances[-1] else axes.contiguous()
