"""Inputs for which the ODE has a solution, but a run need not follow it even at a large N."""

import numpy as np

from .._support.division import safe_divide
from ..dynamics.model import Model
from .modal.coordinates import noiseless_spikes
from .trajectory import TheoryState, Trajectory

_FEW_DIRECTIONS = 50
_LONG_MEAN = 0.05  # a cluster's squared mean, as a share of its noise's squared length
# The standard deviation of Q between runs, as a share of Q, above which Q does not concentrate. The
# bound rises towards the second number where a random row scatters that much anyway.
_WIDE, _WIDEST = 0.15, 0.25
_ALIGNED = 9  # a row is aligned with an axis at this multiple of a random row's squared overlap


def caveat(model: Model, times: np.ndarray, found: Trajectory) -> str | None:
    """The note for a solution whose order parameters do not concentrate, or None."""
    cause = uneven_inputs(model)
    for t in times[: len(found.states.Q)][length_fluctuates(model, found)][:1]:
        cause = cause or f"by t = {t:g}, much of a unit's Q is chance along a few eigenvectors"
    if cause is None:
        return None
    return (
        f"{cause[0].upper()}{cause[1:]}. So the order parameters do not concentrate: single runs "
        "scatter widely around the ODE's solution, and their mean may leave it too."
    )


def uneven_inputs(model: Model) -> str | None:
    """Why the inputs alone keep the order parameters from concentrating, or None."""
    if (spectrum := model.inputs.spectrum) is not None:
        shares = (spectrum.variances / spectrum.variances.sum()).sort(descending=True).values
        if (dimension := 1 / float(shares.square().sum())) < min(_FEW_DIRECTIONS, model.size / 2):
            count = int((shares.cumsum(0) < 0.5).sum()) + 1
            return (
                f"a few directions hold most of the inputs' variance: {count} of {model.size:,} "
                f"hold half of it, and (tr Σ)²/tr Σ² is {dimension:.3g}"
            )
    if (mixture := model.inputs.mixture) is not None:
        square = float(mixture.priors @ mixture.means.square().sum(1))
        if square > _LONG_MEAN * model.size * float(mixture.priors @ mixture.variances) > 0:
            return (
                f"the clusters' means have the length {square**0.5:.3g}, which is not small beside "
                "that of their noise"
            )
    return None


def length_fluctuates(model: Model, found: Trajectory) -> np.ndarray:
    """Whether a student's Q differs widely between runs, at each time."""
    spectrum = model.inputs.spectrum
    random = 0 if spectrum is None else float(spectrum.variances.norm() / spectrum.variances.sum())
    share = min(max(1.3 * random, _WIDE), _WIDEST)
    return fluctuates(model, found, found.states.Q, share)


def fluctuates(model: Model, found: Trajectory, squares: np.ndarray, share: float) -> np.ndarray:
    """Whether a student's entry of `squares`, `[t, rows]`, differs between runs, at each time.

    The scatter along a few eigenvectors of the covariance must move it by more than the `share`,
    and by more than it would under white inputs.
    """
    if found.chance is None:
        return np.zeros(len(squares), bool)
    shares = safe_divide(found.chance[: len(squares)], squares)[:, model.student_rows]
    return np.asarray((shares > max(share, 2 / model.size**0.5)).any(1))


def unaligned_spikes(model: Model, start: TheoryState) -> np.ndarray:
    """Which levels of the spectrum are spikes that a student starts unaligned with.

    The ODE leaves out the random overlap with one of the `noiseless_spikes`. That matters where the
    student has no larger overlap than a random one.
    """
    spectrum = model.inputs.spectrum
    assert spectrum is not None
    levels, own = spectrum.levels, model.student_rows
    if not (is_spike := noiseless_spikes(model)).any():
        return is_spike
    squares = spectrum.to_axes(start.mean[own].to(model.device)).square().cpu().numpy()
    along = np.stack([np.bincount(levels.of_axis, row) for row in squares]) / levels.counts
    spread = start.scatter.diagonal(0, -2, -1)[..., own].reshape(-1, len(squares)).sum(0)
    by_chance = (squares.sum(1) + spread)[:, None] / model.size
    return is_spike & (along <= _ALIGNED * by_chance).any(0)
