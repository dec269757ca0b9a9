"""The state that a model moves, in the form that simulation and theory share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._support.division import safe_divide


@dataclass  # not frozen, which would make each of the theory's many states slow to build
class State:
    """All that matters about the moving rows under Gaussian inputs. Leading axes are a batch.

    Unlike R and Q, this form keeps the digits of a small error.
    """

    coordinates: np.ndarray  # [..., rows, directions]: along fixed orthonormal directions
    scatter: np.ndarray  # [..., rows, rows]: the Gram matrix of the rows' remainders
    scalars: np.ndarray  # [..., count]: θ
    memory: np.ndarray | None = None  # [..., any shape]: a StatefulRule's state
    # [..., rows]: a row that is very short is really exp(exponent) times the row that is held here.
    # With −inf it has vanished and its direction is lost, and with NaN its length is unknown. An
    # engine gives +inf to a row that has left zero, but is still too short to be measured.
    exponents: np.ndarray | None = None

    @property
    def spread(self) -> np.ndarray:
        """The scatter's diagonal, which rounding or a trial step may have pushed below 0."""
        return np.maximum(self.scatter.diagonal(0, -2, -1), 0)

    @property
    def Q(self) -> np.ndarray:
        """Each row's squared length."""
        return dot(self.coordinates, self.coordinates) + self.spread

    @property
    def gram(self) -> np.ndarray:
        return gram(self.coordinates, self.coordinates) + self.scatter

    def __getitem__(self, index: Any) -> "State":
        return State(*(None if part is None else part[index] for part in vars(self).values()))  # type: ignore[arg-type]

    def part(self, rows: slice, scalars: slice) -> "State":
        return State(
            self.coordinates[..., rows, :],
            self.scatter[..., rows, rows],
            self.scalars[..., scalars],
        )

    def mixed(self, mixing: np.ndarray, scalars: np.ndarray) -> "State":
        """The state of the rows `mixing` @ W, with other `scalars`."""
        coordinates = np.einsum("ij,...jd->...id", mixing, self.coordinates)
        return State(coordinates, gram(gram(mixing, self.scatter), mixing), scalars)

    @staticmethod
    def stack(states: "list[State]") -> "State":
        parts = zip(*(vars(state).values() for state in states), strict=True)
        return State(*(None if part[0] is None else np.stack(part) for part in parts))  # type: ignore[arg-type]


def scaled(state: State, scales: np.ndarray) -> State:
    """The state with each row multiplied by its scale. The scatter may have one more axis."""
    column = scales[..., None]
    products = column * column.mT
    if state.scatter.ndim > state.coordinates.ndim:
        products = products[..., None, :, :]
    return State(column * state.coordinates, products * state.scatter, state.scalars, state.memory)


def split_coordinates(coordinates: np.ndarray, kept: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `kept` coordinates of each row, and the Gram matrix of the others."""
    rest = np.ascontiguousarray(coordinates[..., kept:])
    return coordinates[..., :kept].copy(), gram(rest, rest)


def square_root(covariance: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A factor F with F Fᵀ = `covariance`, whose rows have `lengths`, and its pseudo-inverse.

    It is the symmetric root of the cosines, which changes continuously even where it loses rank.
    """
    inverse = safe_divide(1.0, lengths)
    cosines = covariance * inverse[..., None] * inverse[..., None, :]
    if cosines.shape[-1] == 1:  # one row needs no eigenvectors
        root = np.sqrt(np.where(cosines > 1e-14, np.fmin(cosines, 1), 0))
        return lengths[..., None] * root, safe_divide(inverse[..., None], root)
    values, vectors = np.linalg.eigh(np.nan_to_num(cosines).clip(-1, 1))
    roots = np.sqrt(np.where(values > 1e-14, values, 0))[..., None, :]
    factor = lengths[..., None] * gram(vectors * roots, vectors)
    return factor, gram(safe_divide(vectors, roots), vectors) * inverse[..., None, :]


# These avoid BLAS, whose rounding depends on the batch and on its thread count.


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", a, b)


def squares(rows: np.ndarray) -> np.ndarray:
    return dot(rows, rows)


def gram(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...id,...jd->...ij", a, b)
