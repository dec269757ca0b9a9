"""What a solution of the equations starts from, and what it gives."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..dynamics.measures import measure
from ..dynamics.model import Model
from ..dynamics.padding import taken, with_zeros
from ..dynamics.starting import Carry
from ..dynamics.state import State
from ..dynamics.variables import ERROR_SUFFIX, Values, error_variables
from ..models.covariance import Levels, Spectrum

_ROUNDING = 1e-14  # the share of a variable that measuring it may change


@dataclass(frozen=True)
class TheoryState:
    """What the theory knows of the moving rows between two fits.

    They are `mean`, plus a part that is orthogonal to every fixed vector. That is all that a later
    teacher can see of them, so the theory runs on across a switch. Under a covariance that part may
    be uneven, and then has a scatter for each distinct variance.
    """

    mean: Tensor  # float64 [rows, N]
    scatter: np.ndarray  # [rows, rows]: the Gram matrix of the other part
    scalars: np.ndarray = field(default_factory=lambda: np.empty(0))  # θ
    exponents: np.ndarray | None = None  # [rows], as in a `State`
    # Where the checks of the error estimate ended, and so where those of the next fit start.
    checks: "tuple[TheoryState, ...]" = ()

    @staticmethod
    def of(weights: Tensor, spectrum: Spectrum | None = None) -> "TheoryState":
        """The state that has the mean overlaps of the weights `[count, rows, N]`."""
        rest = weights - (mean := weights.mean(0))
        if spectrum is None:
            return TheoryState(mean, (rest @ rest.mT).mean(0).cpu().numpy())
        return TheoryState(mean, scatter_by_level(spectrum.to_axes(rest), spectrum.levels))

    def handed_over(self, carry: Carry) -> "TheoryState":
        """The state from which the next fit starts."""
        added, index = carry.added, carry.sources
        return TheoryState(
            torch.cat([self.mean.to(added), added])[index],
            with_zeros(self.scatter, len(added), len(added)).take(index, -2).take(index, -1),
            carry.scalars(torch.from_numpy(self.scalars)[None])[0].numpy(),
            None if self.exponents is None else with_zeros(self.exponents, len(added))[index],
            tuple(check.handed_over(carry) for check in self.checks),
        )

    def under(self, old: Spectrum | None, new: Spectrum | None) -> "TheoryState":
        """The state for inputs with the `new` covariance in place of the `old`. None is white.

        The scatter is taken to be even within each of the old eigenspaces.
        """
        scatter = self.scatter
        if scatter.ndim == 3 and (old is None or new is None):
            scatter = scatter.sum(0)
        elif scatter.ndim == 3 and old is not None and new is not None:
            by_axis = (scatter / old.levels.counts[:, None, None])[old.levels.of_axis]
            if old.axes is not None or new.axes is not None:
                unit = torch.eye(len(by_axis)).to(new.variances)
                shares = new.to_axes(old.to(unit.device).from_axes(unit)).square().cpu()
                by_axis = torch.tensordot(shares.T, torch.from_numpy(by_axis), 1).numpy()
            scatter = np.zeros((len(new.levels.counts), *scatter.shape[1:]))
            np.add.at(scatter, new.levels.of_axis, by_axis)
        return replace(self, scatter=scatter, checks=tuple(x.under(old, new) for x in self.checks))

    def taken(self, rows: np.ndarray, scalars: np.ndarray) -> "TheoryState":
        """The state of these rows and scalars. The index −1 gives NaN."""
        mean = torch.cat([self.mean, torch.full_like(self.mean[:1], torch.nan)])[rows]
        return TheoryState(
            mean,
            taken(taken(self.scatter, rows, -2), rows),
            taken(self.scalars, scalars),
            None if self.exponents is None else taken(self.exponents, rows, fill=0.0),
            tuple(check.taken(rows, scalars) for check in self.checks),
        )


@dataclass(frozen=True)
class Trajectory:
    """A solution at the times that were asked for."""

    states: State  # [t, ...] in the span of the fixed rows; NaN once diverged
    diverged_at: float | None
    end: TheoryState  # from which a later fit goes on
    are_gone: np.ndarray | None = None  # which learners have diverged by `diverged_at`
    method: str = ""  # "analytic" or "numeric"
    error: float = 0.0  # an estimate of the largest absolute error of eps_g and its like
    skipped: tuple[int, ...] = ()  # see `AveragingMethod`
    points: int = 0  # the number of Sobol points, where any are used
    note: str | None = None  # why it has states for the first times only; then `end` is not theirs
    chance: np.ndarray | None = None  # [t, rows]: see `Coordinates.chance`
    # What the solution's own error adds to each error variable, `[t, ...]`. It may have more times.
    point_errors: Values = field(default_factory=dict)
    # Some states with their variables, which serve for as long as those are its `states`.
    measured: tuple[State, Values] | None = None

    def values(self, model: Model) -> Values:
        """The variables of its states, with their errors."""
        states, values = self.measured or (None, {})
        return self.with_errors(
            model, values if states is self.states else measure(model, self.states)
        )

    def with_errors(self, model: Model, values: Values) -> Values:
        """The `values` of its states, with `eps_g_error` and its like for each point."""
        values = dict(values)
        for name in filter(values.__contains__, error_variables(model.errors)):
            mean = values[name]
            own = values.get(name + ERROR_SUFFIX, 0) + _ROUNDING * np.abs(mean)
            values[name + ERROR_SUFFIX] = own + self.point_errors.get(name, 0 * mean)[: len(mean)]
        return values

    def largest_error(self, values: Values) -> float:
        """`attrs["error_estimate"]`, from the `values` that `with_errors` has returned."""
        parts = (values[name + ERROR_SUFFIX] for name in error_variables() if name in values)
        return max(self.error, *(float(np.fmax.reduce(x, None, initial=0)) for x in parts))


def scatter_by_level(rows: Tensor, levels: Levels) -> np.ndarray:
    """`[levels, rows, rows]`: the mean Gram matrix of `[count, rows, axes]` in each eigenspace."""
    by_axis = rows.permute(2, 1, 0)
    scatter = np.zeros((len(levels.counts), rows.shape[1], rows.shape[1]))
    np.add.at(scatter, levels.of_axis, (by_axis @ by_axis.mT).cpu().numpy() / len(rows))
    return scatter
