"""Implicit steps for many modes, whose rates span as many decades as the spectrum does.

With the averages held fixed, each mode follows a small linear ODE of its own. The averages depend
on few numbers, the seen state. So the Jacobian is small blocks plus a matrix of low rank, and
Woodbury's identity solves with it in a time that grows only as the number of modes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ...dynamics.state import State
from ..budget import Budget
from ..stepping import Stepper
from ..velocity import growth
from .chart import COST_OF_A_PRODUCT
from .velocity import ModalVelocity

_LONG_STEP = 1.5  # times the fastest rate of a row; a scatter's is twice that


class Rates(NamedTuple):
    """With fixed averages, a mode has the rates (λ `by_variance` + `others`) `joining`."""

    by_variance: np.ndarray  # [rows, rows], like the next two
    others: np.ndarray
    joining: np.ndarray  # puts a first twin in the place of the others


class Blocks(NamedTuple):
    """A block-diagonal matrix over the entries of y. It is `rest` times 1 for θ and the scales."""

    of_modes: np.ndarray  # [modes, rows, rows]
    of_nodes: np.ndarray  # [nodes, pairs of rows, pairs of rows]
    rest: complex = 0.0

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """`vectors` is `[count, entries]`."""
        (modes, rows, _), (nodes, pairs, _) = self.of_modes.shape, self.of_nodes.shape
        count, split, end = len(vectors), modes * rows, modes * rows + nodes * pairs
        mean = np.einsum("dij,cjd->cid", self.of_modes, vectors[:, :split].reshape(count, rows, -1))
        scatter = vectors[:, split:end].reshape(count, nodes, -1)
        scatter = np.einsum("nij,cnj->cni", self.of_nodes, scatter)
        parts = mean.reshape(count, -1), scatter.reshape(count, -1), self.rest * vectors[:, end:]
        return np.concatenate(parts, 1)

    def resolvent(self, shift: complex) -> "Blocks":
        """(shift − self)⁻¹."""
        shifted = (shift * np.eye(x.shape[-1]) - x for x in self[:2])
        first, second = (1 / x if x.shape[-1] == 1 else np.linalg.inv(x) for x in shifted)
        return Blocks(first, second, 1 / (shift - self.rest))


class Jacobian:
    """`blocks` + `columnsᵀ rows`."""

    __array_ufunc__ = None  # so that NumPy's scalars leave the subtraction to this class

    def __init__(self, blocks: Blocks, columns: np.ndarray, rows: np.ndarray, budget: Budget):
        self._blocks, self._columns, self._rows, self._budget = blocks, columns, rows, budget

    def __rsub__(self, shift: complex) -> Callable[[np.ndarray], np.ndarray]:
        """A function that solves (shift − self) x = b."""
        self._budget.spend(COST_OF_A_PRODUCT * len(self._rows) * self._rows.size)
        inverse = self._blocks.resolvent(shift)
        columns = inverse.times(self._columns)
        rows = self._rows.astype(columns.dtype)
        small = np.eye(len(rows)) - (torch.from_numpy(rows) @ torch.from_numpy(columns).T).numpy()
        small = torch.linalg.inv_ex(torch.from_numpy(small))[0].numpy()

        def solve(b: np.ndarray) -> np.ndarray:
            x = inverse.times(b[None])[0]
            weights = np.einsum("pq,q->p", small, np.einsum("qn,n->q", rows, x))
            return x + np.einsum("p,pn->n", weights, columns)

        return solve


class ModalStepper(Stepper):
    _ode: ModalVelocity

    def __init__(
        self, rates: Callable[[float, State], Rates], budget: Budget, *arguments: Any
    ) -> None:
        self._rates, self._budget = rates, budget
        super().__init__(*arguments)

    def step(self) -> tuple[float, float, np.ndarray]:
        """Near its limit of stability an explicit step interpolates fast modes badly, so the
        steps turn implicit before that."""
        solver = self._solver
        if not (self._stiff or self._accuracy.is_rough) and solver.status == "running":
            rates = self._rates(self._time(solver.t), self._ode.seen(solver.y))
            top = self._ode.rows.chart.node_variances.max() * rates.by_variance + rates.others
            if (
                min(solver.h_abs, self._length - solver.t) * np.linalg.norm(top, np.inf)
                > _LONG_STEP
            ):
                self._stiff = True
                self._restart(solver.t, solver.y, self._length, solver.h_abs)
        return super().step()

    @property
    def _columns_of_jacobian(self) -> int:
        rows, teachers = len(self._ode.rows.leaders), len(self._ode.rows.chart.directions)
        return rows * (teachers + rows + 2) + self._ode.rows.model.scalars

    def _implicit(self, *arguments: Any, first_step: float | None) -> Any:
        """SciPy's Radau factorises `shift * I - J`, and so takes a `Jacobian` in this way."""
        from scipy import integrate, sparse

        _, t, y, _ = arguments
        solver = integrate.Radau(*arguments, jac=sparse.eye(len(y)), first_step=first_step)
        solver.jac = lambda t, y, f: self._structured_jacobian(t, y)
        solver.I, solver.J = 1.0, self._structured_jacobian(t, y)
        solver.lu, solver.solve_lu = lambda solve: solve, lambda solve, b: solve(b)
        return solver

    def _structured_jacobian(self, elapsed: float, y: np.ndarray) -> Jacobian:
        self._budget.spend(COST_OF_A_PRODUCT * self._columns_of_jacobian**2 * len(y))
        here, nudges = self._velocity(elapsed, y), self._nudges(y)
        gradients = np.nan_to_num(self._gradients(y) * nudges, posinf=0, neginf=0)
        directions = torch.linalg.qr(torch.from_numpy(gradients).T)[0].T.numpy()
        steps, blocks = directions * nudges, self._blocks(elapsed, y, here)
        self._refuse_near_switch(elapsed, y, steps)
        changes = np.stack([self._velocity(elapsed, y + step) - here for step in steps])
        columns = np.nan_to_num(changes - blocks.times(steps), posinf=0, neginf=0)
        return Jacobian(blocks, columns, directions / nudges, self._budget)

    def _gradients(self, y: np.ndarray) -> np.ndarray:
        """Of all that the modes act on one another through: the seen state, the rows' lengths, θ
        and the scales."""
        ode, chart, state = self._ode, self._ode.rows.chart, self._ode.unpack(y)
        rest, identity = chart.split(state)[1], np.eye(len(state.coordinates))
        no_scatter, variances = 0 * state.scatter, chart.node_variances[:, None, None]
        parts = []
        for i, own in enumerate(identity):
            parts += [(np.outer(own, x * chart.deviations), no_scatter) for x in chart.directions]
            parts.append((2 * own[:, None] * state.coordinates, no_scatter + np.diag(own)))
            for other in identity[i:]:
                pair = np.outer(own, other)
                parts.append(((pair + pair.T) @ rest * chart.deviations, variances * pair))
        inverses, zeros = 1 / ode.scales(y), 0 * identity[0]
        packed = [ode.pack(State(*part, 0 * state.scalars), zeros, inverses) for part in parts]
        others = len(y) - state.coordinates.size - len(variances) * len(ode.upper[0])
        return np.vstack([*packed, np.eye(others, len(y), len(y) - others)])

    def _blocks(self, elapsed: float, y: np.ndarray, here: np.ndarray) -> Blocks:
        ode, rows, t = self._ode, self._ode.rows, self._time(elapsed)
        state, scales = ode.unpack(y), ode.scales(y)
        by_variance, others, joining = self._rates(t, rows.seen(state))
        # What the flow has and y does not, a sphere or the row's scale has taken.
        moved = ode.unpack(np.r_[here[: -len(scales)], y[-len(scales) :]])
        whole, flowing, moving = map(rows.whole, (state, ode.flow(t, state), moved))
        taken = np.diag(
            np.nan_to_num(growth(whole, flowing, whole.Q) - growth(whole, moving, whole.Q))
        )
        of_modes, of_nodes = (
            np.nan_to_num((x[:, None, None] * by_variance + others) * scales / scales[:, None])
            for x in (rows.chart.variances, rows.chart.node_variances)
        )
        (i, j), identity = ode.upper, np.eye(len(scales))
        pairs = identity[i, :, None] * identity[j, None]
        pairs = np.maximum(pairs, pairs.mT)
        stretched = of_nodes[:, None] @ (joining @ pairs @ joining.T) - taken @ pairs
        if feedback := rows.chart.feedback:
            pulls = rows.chart.node_variances[:, None, None, None] * by_variance @ joining
            pulls = np.nan_to_num(pulls * scales / scales[:, None])
            stretched += feedback / 2 * pulls @ pairs @ pulls.mT
        return Blocks(of_modes @ joining - taken, (stretched + stretched.mT)[..., i, j].mT)
