"""Implicit steps under a covariance, where the modes' rates span many decades.

With the averages held fixed, each mode follows a small linear ODE of its own. The averages depend
on few numbers: the overlaps under the covariance. So the Jacobian is small blocks plus a matrix of
low rank, and Woodbury's identity solves with it in a time proportional to the number of modes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._support.scipy_internals import Resolvent, next_step_size, radau_with_resolvent
from ...dynamics.state import State
from ..budget import Budget
from ..jacobian import FORWARD, differences
from ..scaled_vector import ScaledVector
from ..stepping import Stepper
from .coordinates import COST_OF_A_PRODUCT, ModeCoordinates

_LONG_STEP = 1.5  # over the fastest rate of a row; a scatter decays at twice that rate
_LEAST_SHARE = 1e-5  # of a step for differences


class Rates(NamedTuple):
    """The linear ODE of one mode, with the averages held fixed.

    A mode with the variance λ has the matrix (λ `by_variance` + `others`) `joining`.
    """

    by_variance: np.ndarray  # [rows, rows], like the next two
    others: np.ndarray
    joining: np.ndarray  # replaces each twin by the first of its class; see twins.py


class BlockMatrix(NamedTuple):
    """A block-diagonal matrix over the entries of y.

    It has a block for each mode's coordinates and for each node's scatter. On θ and the log scales
    it is `rest` times the identity.
    """

    for_modes: np.ndarray  # [modes, rows, rows]
    for_nodes: np.ndarray  # [nodes, pairs of rows, pairs of rows]
    rest: complex = 0.0

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """The product with each of `vectors`, which is `[count, entries]`."""
        (modes, rows, _), (nodes, pairs, _) = self.for_modes.shape, self.for_nodes.shape
        count, split, end = len(vectors), modes * rows, modes * rows + nodes * pairs
        mean = np.einsum(
            "dij,cjd->cid", self.for_modes, vectors[:, :split].reshape(count, rows, -1)
        )
        scatter = vectors[:, split:end].reshape(count, nodes, -1)
        scatter = np.einsum("nij,cnj->cni", self.for_nodes, scatter)
        parts = mean.reshape(count, -1), scatter.reshape(count, -1), self.rest * vectors[:, end:]
        return np.concatenate(parts, 1)

    def resolvent(self, shift: complex) -> "BlockMatrix":
        """The matrix (shift − self)⁻¹."""
        shifted = (shift * np.eye(x.shape[-1]) - x for x in self[:2])
        first, second = (1 / x if x.shape[-1] == 1 else np.linalg.inv(x) for x in shifted)
        return BlockMatrix(first, second, 1 / (shift - self.rest))


def _woodbury(
    blocks: BlockMatrix, columns: np.ndarray, rows: np.ndarray, budget: Budget, shift: complex
) -> Callable[[np.ndarray], np.ndarray]:
    """A function that solves (shift − J) x = b, for J = `blocks` + `columns`ᵀ `rows`."""
    budget.spend(COST_OF_A_PRODUCT * len(rows) * rows.size)
    inverse = blocks.resolvent(shift)
    columns = inverse.times(columns)
    rows = rows.astype(columns.dtype)
    small = np.eye(len(rows)) - (torch.from_numpy(rows) @ torch.from_numpy(columns).T).numpy()
    small = torch.linalg.inv_ex(torch.from_numpy(small))[0].numpy()

    def solve(b: np.ndarray) -> np.ndarray:
        x = inverse.times(b[None])[0]
        weights = np.einsum("pq,q->p", small, np.einsum("qn,n->q", rows, x))
        return x + np.einsum("p,pn->n", weights, columns)

    return solve


class ModalStepper(Stepper):
    """A `Stepper` whose implicit steps use the structure of the modes' Jacobian."""

    def __init__(
        self, joined: Callable[[float, State], State], vector: ScaledVector, *arguments: Any
    ) -> None:
        """`joined` keeps twins parallel, as `Twins.joined` does."""
        assert isinstance(vector.coordinates, ModeCoordinates)
        self._joined, self._modes, self._budget = (
            joined,
            vector.coordinates,
            vector.equations.budget,
        )
        super().__init__(vector, *arguments)

    def _rates(self, t: float, seen: State) -> Rates:
        step, moments = self._vector.equations.step, self._vector.equations.seen_moments(t, seen)
        each = replace(seen, coordinates=np.eye(self._modes.rows))
        others = step.rates(moments._replace(drift=0 * moments.response), each).coordinates
        return Rates(step.into @ moments.response, others, self._joined(t, each).coordinates)

    def step(self) -> tuple[float, float, np.ndarray]:
        """One step. It turns implicit before the explicit limit of stability, because an explicit
        step near that limit interpolates the fast modes badly.
        """
        solver = self._solver
        if not (self._stiff or self._accuracy.is_rough) and solver.status == "running":
            rates = self._rates(self._time(solver.t), self._vector.seen(solver.y))
            largest = max(self._modes.variances.max(), self._modes.node_variances.max())
            top = largest * rates.by_variance + rates.others
            if (
                min(next_step_size(solver), self._length - solver.t) * np.linalg.norm(top, np.inf)
                > _LONG_STEP
            ):
                self._stiff = True
                self._restart(solver.t, solver.y, self._length, next_step_size(solver))
        return super().step()

    @property
    def _columns_of_jacobian(self) -> int:
        rows, teachers = self._modes.rows, len(self._modes.directions)
        return rows * (teachers + rows + 2) + self._modes.model.scalars

    def _implicit(self, *arguments: Any, first_step: float | None) -> Any:
        return radau_with_resolvent(self._resolvent, *arguments, first_step=first_step)

    def _resolvent(self, elapsed: float, y: np.ndarray) -> Resolvent:
        """The Jacobian's resolvent. Its low-rank part comes from finite differences."""
        self._budget.spend(COST_OF_A_PRODUCT * self._columns_of_jacobian**2 * len(y))
        here, sizes = self._rhs(elapsed, y), self._difference_steps(y)
        gradients = np.nan_to_num(self._gradients(y) * sizes, posinf=0, neginf=0)
        directions = torch.linalg.qr(torch.from_numpy(gradients).T)[0].T.numpy()
        steps, blocks = directions * sizes, self._blocks(elapsed, y, here)
        self._refuse_near_switch(elapsed, y, steps)
        shares = self._safe_shares(y, steps)[:, None]
        changes = (
            differences(partial(self._rhs, elapsed), y, shares * steps, FORWARD, here) / shares
        )
        columns = np.nan_to_num(changes - blocks.times(steps), posinf=0, neginf=0)
        return partial(_woodbury, blocks, columns, directions / sizes, self._budget)

    def _safe_shares(self, y: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The share of each step that leaves every row most of its scatter.

        Numeric averages are singular where a scatter passes 0. A scatter that is far smaller than
        a step is taken for 0 already.
        """
        before = self._vector.seen(y).spread
        lost = before - self._vector.seen(y + steps).scatter.diagonal(0, -2, -1)
        shares = 0.3 * before / np.fmax(lost, 1e-300)
        return np.where(shares > _LEAST_SHARE, shares, 1).min(1, initial=1)

    def _gradients(self, y: np.ndarray) -> np.ndarray:
        """The gradients with respect to y of every quantity that couples the modes.

        Those are the overlaps under the covariance, the rows' lengths, θ and the log scales.
        """
        vector, modes, state = self._vector, self._modes, self._vector.unpack(y)
        rest, identity = modes.split(state)[1], np.eye(len(state.coordinates))
        no_scatter, variances = 0 * state.scatter, modes.node_variances[:, None, None]
        parts = []
        for i, own in enumerate(identity):
            parts += [(np.outer(own, x * modes.deviations), no_scatter) for x in modes.directions]
            parts.append((2 * own[:, None] * state.coordinates, no_scatter + np.diag(own)))
            for other in identity[i:]:
                pair = np.outer(own, other)
                parts.append(((pair + pair.T) @ rest * modes.deviations, variances * pair))
        inverses, zeros = 1 / vector.scales(y), 0 * identity[0]
        packed = [vector.pack(State(*part, 0 * state.scalars), zeros, inverses) for part in parts]
        others = len(y) - state.coordinates.size - len(variances) * len(self._modes.upper[0])
        return np.vstack([*packed, np.eye(others, len(y), len(y) - others)])

    def _blocks(self, elapsed: float, y: np.ndarray, here: np.ndarray) -> BlockMatrix:
        """The Jacobian with the averages held fixed. `here` is dy/dt."""
        vector, modes, t = self._vector, self._modes, self._time(elapsed)
        state, scales = vector.unpack(y), vector.scales(y)
        by_variance, others, joining = self._rates(t, modes.seen(state))
        # Subtract the growth that normalisation, or the row's log scale, has removed.
        moved = vector.unpack(np.r_[here[: -len(scales)], y[-len(scales) :]])
        free = vector.free_rates(t, state)
        removed = np.diag(np.nan_to_num(modes.growth(free, state) - modes.growth(moved, state)))
        for_modes, for_nodes = (
            np.nan_to_num((x[:, None, None] * by_variance + others) * scales / scales[:, None])
            for x in (modes.variances, modes.node_variances)
        )
        (i, j), identity = self._modes.upper, np.eye(len(scales))
        pairs = identity[i, :, None] * identity[j, None]
        pairs = np.maximum(pairs, pairs.mT)
        stretched = for_nodes[:, None] @ (joining @ pairs @ joining.T) - removed @ pairs
        if feedback := modes.feedback:
            pulls = modes.node_variances[:, None, None, None] * by_variance @ joining
            pulls = np.nan_to_num(pulls * scales / scales[:, None])
            stretched += feedback / 2 * pulls @ pairs @ pulls.mT
        return BlockMatrix(for_modes @ joining - removed, (stretched + stretched.mT)[..., i, j].mT)
