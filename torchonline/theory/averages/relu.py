"""The averages of `GradientRule` on ReLU units, from orthant probabilities."""

import numpy as np

from ..._support.division import safe_divide
from ..._support.gaussian.orthants import Orthants
from ...dynamics.errors import output_matrix
from ...dynamics.lesson import Lesson
from ...dynamics.state import State, square_root, squares
from ...rules import GradientRule
from .base import Averages, Moments
from .probe import RuleProbe

# ⟨f fᵀ⟩ is a sum of terms of order 1. Below this squared error, relative to those, their rounding
# takes over, and the error is treated as independent of which units are active.
LEAST_ERROR = 1e-10
_TWINS_APART = 1e-2  # an angle that the solver's errors do not open between two twins


def work(lesson: Lesson) -> float:
    """The cost of one call of the averages."""
    units = lesson.student.units
    return 80 * lesson.task.shown_count * (units * (units + lesson.task.teacher.units)) ** 2


def _twins(start: State) -> np.ndarray | None:
    """Which pairs of units are twins, or None if there are none.

    Twins have equal weights over their readouts, as in a start from zero, and keep them equal.
    """
    v = start.scalars
    products = safe_divide(start.gram, np.outer(v, v))
    sums = products.diagonal() + products.diagonal()[:, None]
    twins = (sums - 2 * products <= 1e-14 * sums) & (np.outer(v, v) > 0)
    return twins | np.eye(len(v), dtype=bool) if np.triu(twins, 1).any() else None


def gradient(rule: GradientRule, probe: RuleProbe, scalars: np.ndarray) -> Averages:
    """f_i = η Θ(u_i) (Σ_a share_ia relu(field_a) + noise), over student's and member's fields."""
    lesson, shown = probe.lesson, probe.shown
    readout, units = output_matrix(lesson.student, scalars), lesson.student.units
    outputs = np.concatenate([-readout, output_matrix(lesson.task.teacher, probe.fixed_scalars)], 1)
    share = readout.T @ outputs
    label_noise = (lesson.task.teacher.noise_var + lesson.student.noise_var) * readout.T @ readout
    template = np.pad(shown, ((0, 0), (units, 0), (0, units)))
    twins = None if lesson.student.readout is None else _twins(probe.start)

    def powers(fields: Orthants, lengths: np.ndarray) -> np.ndarray:
        """⟨f fᵀ⟩/η², if every unit had a direction."""
        weights, both = share * lengths[:, None], fields.both[:, :units, :units]
        gated = np.einsum("kijab,kia,kjb->kij", fields.gated_products(units), weights, weights)
        errors = weights @ fields.products @ weights.mT
        excess = safe_divide(errors.trace(0, 1, 2), LEAST_ERROR * squares(weights).sum(1)) ** 2
        trust = (excess / (1 + excess))[:, None, None]
        whole = (trust * gated + both * ((1 - trust) * errors + label_noise)).mean(0)
        if twins is None:
            return whole
        # Twins are active together. The least difference between them would part them for good.
        v, first = readout[0], (twins & (fields.angles[0, :units, :units] < _TWINS_APART)).argmax(0)
        return safe_divide(whole, np.outer(v, v))[np.ix_(first, first)] * np.outer(v, v)

    def averages(t: float, state: State) -> Moments:
        rows = template.copy()
        factor = square_root(state.scatter, np.sqrt(state.spread))[0]
        rows[:, :units] = np.hstack([state.coordinates, factor])
        lengths = np.sqrt(squares(rows))
        directions, is_zero = safe_divide(rows, lengths[..., None]), lengths[0, :units] == 0
        # A zero unit is always active. So add the averages for a direction and for its opposite.
        directions[:, :units, 0] += is_zero
        fields = Orthants(directions)
        noise, both = powers(fields, lengths), fields.both[:, :units]
        if is_zero.any():
            directions[:, :units, 0] -= 2 * is_zero
            noise += powers(Orthants(directions), lengths)
            noise *= np.where(is_zero | is_zero[:, None], 1, 0.5)
            both = np.where(is_zero[:, None], 0.5, both)

        pulls = rule.eta * share * both
        edges = (share * fields.sines[:, :units] * lengths[:, None]).sum(-1).mean(0) / (2 * np.pi)
        response = pulls[..., :units].mean(0) + np.diag(
            rule.eta * safe_divide(edges, lengths[0, :units])
        )
        drift = np.einsum("kia,kad->id", pulls[..., units:], shown) / len(shown)
        moments = Moments(drift + response @ state.coordinates, response, rule.eta**2 * noise)
        if not probe.lesson.moves_scalars:
            return moments
        hidden = fields.products[:, :units] * lengths[:, :units, None] * lengths[:, None]
        return moments._replace(scalar_drift=rule.readout_eta * hidden.mean(0) @ outputs[0])

    return averages
