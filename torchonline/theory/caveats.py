"""Inputs for which the theory has a curve, but a run need not follow it even at a large N."""

import numpy as np

from ..dynamics.process import Process
from .trajectory import Trajectory

_FEW_DIRECTIONS = 50
_MUCH_SCATTER = 0.05  # as a share of a row's Q
_LONG_MEAN = 0.05  # as a share of the squared length of the noise


def caveat(process: Process, times: np.ndarray, found: Trajectory) -> str | None:
    if (spectrum := process.inputs.spectrum) is not None:
        shares = (spectrum.variances / spectrum.variances.sum()).sort(descending=True).values
        if (dimension := 1 / float(shares.square().sum())) < min(_FEW_DIRECTIONS, process.size / 2):
            count = int((shares.cumsum(0) < 0.5).sum()) + 1
            return (
                f"A few directions hold most of the inputs' variance: {count} of {process.size:,} "
                f"hold half of it, and (tr Σ)²/tr Σ² is {dimension:.3g}. So the order parameters "
                "do not concentrate: single runs scatter widely around the theory, and their mean "
                "may leave it too."
            )
    if (mixture := process.inputs.mixture) is not None:
        square = float(mixture.priors @ mixture.means.square().sum(1))
        if square > _LONG_MEAN * process.size * float(mixture.priors @ mixture.variances) > 0:
            return (
                f"The clusters' means have the length {square**0.5:.3g}, which is not small beside "
                "that of their noise. The theory leaves out the scatter that the choice of a "
                "cluster causes, so single runs and their mean may leave it."
            )
    if found.chance is None:
        return None
    Q = found.states.Q
    is_wide = found.chance[: len(Q)] > max(_MUCH_SCATTER, 2 / process.size**0.5) * Q
    for t in times[is_wide.any(1)][:1]:
        return (
            f"By t = {t:g}, over {_MUCH_SCATTER:.0%} of a unit's Q is chance along single "
            "eigenvectors of the covariance. So the order parameters do not concentrate: runs "
            "differ in those directions, and their mean may leave the theory."
        )
    return None
