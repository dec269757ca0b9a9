"""Closed forms for a student of K ensemble teachers that lie around a true teacher.

From Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for Ensemble
Teachers". `eta` is η, `count` is K, `cosine` is R_B and `mutual_cosine` is q, as in
`EnsembleTeachers`; `mutual_cosine=None` means independent members, q = R_B². Throughout,

    q̄ = q + (1 − q)/K

is the mean of all q_kk', the diagonal included. Teachers have unit length. The student starts with
unit length, orthogonal to them all (eqs. 37 and 38).

Every argument broadcasts as in NumPy, scalars give floats, and `count` may be `math.inf`. So an
array of cosines is a grid of uniform ensembles. Only `hebbian_overlaps` differs: it takes one
ensemble, whose members may be unlike.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._support import arguments
from ...models.ensemble import _member_cosines, _mutual_cosines
from .formula_arguments import (
    Numbers,
    at_least,
    broadcast,
    cosines,
    float_or_array,
    positive,
    relax,
    whole_numbers,
)

__all__ = [
    "Minimum",
    "Overlaps",
    "SteadyState",
    "error_from_cosine",
    "hebbian_cosine",
    "hebbian_overlaps",
    "hebbian_steady_cosine",
    "linear_error",
    "linear_steady_error",
    "perceptron_minimum",
    "perceptron_steady_state",
]

_SQRT_2PI = math.sqrt(2 * math.pi)
_SHALLOWEST_DIP = 1e-9  # relative to the steady error; the integration cannot see a smaller dip


class Overlaps(NamedTuple):
    """The paper's r_J as `R`, l² as `Q`, and r_BkJ as `r_BJ`, whose last axis is the member."""

    R: Numbers
    Q: Numbers
    r_BJ: np.ndarray


class SteadyState(NamedTuple):
    """The limits of ε_g, R_J and Q = l² as t → ∞."""

    eps_g: Numbers
    R_J: Numbers
    Q: Numbers


class Minimum(NamedTuple):
    """The lowest ε_g of a learning curve, and its time: inf where it is only approached."""

    t: Numbers
    eps_g: Numbers


def error_from_cosine(R_J: ArrayLike) -> Numbers:
    """ε_g = arccos(R_J)/π for sign units: eq. 27 of Utsumi et al., extended to R_J ≤ 0."""
    return float_or_array(np.arccos(cosines("R_J", R_J)) / math.pi)


def hebbian_overlaps(
    t: ArrayLike,
    *,
    eta: ArrayLike,
    count: int,
    cosine: ArrayLike,
    mutual_cosine: ArrayLike | None = None,
) -> Overlaps:
    """The order parameters of Hebbian learning: eqs. 39–41 of Utsumi et al.

        r_BkJ = a mean_k' q_kk',    r_J = a mean_k R_Bk,    l² = 1 + η²t + q̄a²,    a = √(2/π) ηt

    The ensemble is given as to `EnsembleTeachers`: `cosine` is a number or one for each member,
    and `mutual_cosine` a number or a K × K matrix. Only `t` and `eta` broadcast.
    """
    members = _member_cosines(cosine, arguments.integer("count", count))
    mutual = _mutual_cosines(mutual_cosine, members)
    t, eta = broadcast(t=at_least("t", t), eta=at_least("eta", eta))
    drift = 2 * eta * t / _SQRT_2PI
    mean_mutual = max(mutual.mean(), members.mean() ** 2)  # rounding must not give R_J > 1
    return Overlaps(
        R=float_or_array(drift * members.mean()),
        Q=float_or_array(1 + eta**2 * t + mean_mutual * drift**2),
        r_BJ=np.multiply.outer(drift, mutual.mean(axis=1)),
    )


def hebbian_cosine(
    t: ArrayLike,
    *,
    eta: ArrayLike,
    count: ArrayLike,
    cosine: ArrayLike,
    mutual_cosine: ArrayLike | None = None,
) -> Numbers:
    """R_J(t) of Hebbian learning: eq. 50 of Utsumi et al., in a form that holds at t = 0.

    R_J = R_B a/√(1 + η²t + q̄a²),    a = √(2/π) ηt
    """
    t, eta, cosine, bias, _ = _ensemble_constants(
        count, cosine, mutual_cosine, t=at_least("t", t), eta=at_least("eta", eta)
    )
    drift = 2 * eta * t / _SQRT_2PI
    across = np.hypot(np.sqrt(1 + eta**2 * t), np.sqrt(bias) * drift)
    return float_or_array(cosine * drift / np.hypot(cosine * drift, across))


def hebbian_steady_cosine(
    *, count: ArrayLike, cosine: ArrayLike, mutual_cosine: ArrayLike | None = None
) -> Numbers:
    """R_J(∞) = R_B/√q̄ of Hebbian learning at any η > 0: eq. 51 of Utsumi et al.

    Members that cancel (q̄ = 0, and so R_B = 0) teach nothing, and give 0.
    """
    cosine, bias, _ = _ensemble_constants(count, cosine, mutual_cosine)
    length = np.hypot(cosine, np.sqrt(bias))
    return float_or_array(cosine / np.where(length == 0, 1, length))


def perceptron_steady_state(
    *, eta: ArrayLike, count: ArrayLike, cosine: ArrayLike, mutual_cosine: ArrayLike | None = None
) -> SteadyState:
    """Where perceptron learning ends: the fixed point of eqs. 30–32 and 42–45 of Utsumi et al.

        R_J = R_B,    l = η arccos(q̄)/(√(2π) (1 − q̄))

    Only the length depends on η, K and q. It is inf for members that all agree (q̄ = 1).
    """
    eta, cosine, _, variety = _ensemble_constants(
        count, cosine, mutual_cosine, eta=positive("eta", eta)
    )
    length = _steady_length(eta, variety)
    return SteadyState(error_from_cosine(cosine), float_or_array(cosine), float_or_array(length**2))


def perceptron_minimum(
    *, eta: ArrayLike, count: ArrayLike, cosine: ArrayLike, mutual_cosine: ArrayLike | None = None
) -> Minimum:
    """The lowest ε_g(t) of perceptron learning, and its time: Figs. 7 and 8 of Utsumi et al.

    It integrates eqs. 30–32 with 42–45, and gives ε_g to 1e-9. At small η the error dips below
    its steady value, once. Where it does not (large η, K = 1, q = 1), or by less than a relative
    1e-9, the answer is `t = inf` with the steady error, so `eps_g` is continuous in every argument
    and `np.isfinite(t)` tells whether there is a dip. With R_B ≤ 0 the student never betters its
    start, and the answer is `t = 0` with `eps_g = 0.5`.
    """
    # The squared length falls to about η², which must not underflow.
    eta = at_least("eta", positive("eta", eta), 1e-100)
    points = _ensemble_constants(count, cosine, mutual_cosine, eta=eta)
    found = np.empty((2, *points[0].shape))
    for index in np.ndindex(points[0].shape):
        found[:, *index] = _lowest_error(*(float(values[index]) for values in points))
    return Minimum(float_or_array(found[0]), float_or_array(found[1]))


def linear_error(
    t: ArrayLike,
    *,
    eta: ArrayLike,
    count: ArrayLike,
    cosine: ArrayLike,
    mutual_cosine: ArrayLike | None = None,
    noise_var: ArrayLike = 0.0,
) -> Numbers:
    """ε_g(t) of the linear model that Utsumi et al. compare with: `GradientRule`, linear units.

        2 ε_g = 1 − 2a R_B + q̄(2a − 1) + (1 + q̄) exp(−λt) + η²(1 − q̄ + s)(1 − exp(−λt))/λ

    Here a = 1 − exp(−ηt), λ = η(2 − η), and s = `noise_var` is the sum of the members' and the
    student's noise variances. ε_g is against the true teacher, without noise. It holds for every
    η, and grows exponentially for η > 2.
    """
    t, eta, noise_var, cosine, bias, variety = _ensemble_constants(
        count,
        cosine,
        mutual_cosine,
        t=at_least("t", t),
        eta=at_least("eta", eta),
        noise_var=at_least("noise_var", noise_var),
    )
    # Three squared distances, so that no terms cancel as ε_g → 0.
    along = (1 - cosine + cosine * np.exp(-eta * t)) ** 2
    inherited = bias * np.expm1(-eta * t) ** 2
    start = 1 - (cosine**2 + bias) * np.expm1(-(eta**2) * t)
    scatter = relax(start, eta * (2 - eta), eta**2 * (variety + noise_var), t)
    return float_or_array((along + inherited + scatter) / 2)


def linear_steady_error(
    *,
    eta: ArrayLike,
    count: ArrayLike,
    cosine: ArrayLike,
    mutual_cosine: ArrayLike | None = None,
    noise_var: ArrayLike = 0.0,
) -> Numbers:
    """The limit of `linear_error` as t → ∞.

        2 ε_g = 1 − 2R_B + q̄ + η(1 − q̄ + s)/(2 − η)

    More and more varied members help for η < 1 and hurt for η > 1. For η ≥ 2 it is inf, except
    at η = 2 with q̄ = 1 and s = 0, where the student keeps its distance from the one teacher.
    """
    eta, noise_var, cosine, bias, variety = _ensemble_constants(
        count,
        cosine,
        mutual_cosine,
        eta=positive("eta", eta),
        noise_var=at_least("noise_var", noise_var),
    )
    noise = variety + noise_var
    with np.errstate(divide="ignore", invalid="ignore"):
        scatter = np.where(eta < 2, eta * noise / (2 - eta), math.inf)
    scatter = np.where((eta == 2) & (noise == 0), 2.0, scatter)
    return float_or_array(((1 - cosine) ** 2 + bias + scatter) / 2)


def _ensemble_constants(
    count: ArrayLike, cosine: ArrayLike, mutual_cosine: ArrayLike | None, **others: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The arrays `others`, then R_B, the bias q̄ − R_B² and the variety 1 − q̄, all in one shape.

    The bias is the squared length of the mean member across the true teacher, and the variety is
    the mean squared distance of a member from the mean member.
    """
    cosine = cosines("cosine", cosine)
    *rest, count, cosine, mutual = broadcast(
        **others,
        count=whole_numbers("count", count, infinite=True),
        cosine=cosine,
        mutual_cosine=arguments.array(
            "mutual_cosine", cosine**2 if mutual_cosine is None else mutual_cosine
        ),
    )
    bias = mutual - cosine**2 + (1 - mutual) / count
    # `EnsembleTeachers` allows the same slack, for cosines measured from float32 weights.
    infeasible = (bias < -1e-7) | (np.abs(mutual) > 1 + 1e-6)
    if infeasible.any():
        k, r, q = (float(values[infeasible][0]) for values in (count, cosine, mutual))
        low = -1 if k == 1 else r**2 - (1 - r**2) / (k - 1)
        raise ValueError(
            f"No ensemble of count={k:g} has mutual_cosine={q!r} with cosine={r!r}: "
            f"the feasible range is {low:.6g} ≤ mutual_cosine ≤ 1."
        )
    # 0.7**2 is not 0.49, and ε_g would show the square root of the difference.
    bias = np.where(bias < 4 * np.finfo(float).eps * cosine**2, 0.0, bias)
    return *rest, cosine, bias, np.maximum(1 - mutual, 0) * (1 - 1 / count)


def _steady_length(eta: Numbers, variety: Numbers) -> np.ndarray:
    angle = 2 * np.arcsin(np.sqrt(variety / 2))  # arccos q̄, with its digits as q̄ → 1
    with np.errstate(invalid="ignore"):
        return np.where(variety == 0, math.inf, eta * angle / (_SQRT_2PI * variety))


def _lowest_error(eta: float, cosine: float, bias: float, variety: float) -> tuple[float, float]:
    """The time and the value of the lowest error, for one uniform ensemble.

    The student is s times the mean member plus a part across it of squared length p. So
    r_J = R_B s, r_BJ = q̄s and l² = p + q̄s². With h = η/√(2π), θ = arccos R_BJ and a clock σ that
    runs as dσ = h dt/l, the equations are neither stiff nor slow as η → 0:

        ds/dσ = l − s,    dp/dσ = 2(hθl − p).

    R_J rises while p > hθs. A student that becomes shorter than its steady length before R_J
    peaks stays so, with R_J < R_B for ever: it has no dip.
    """
    from scipy.integrate import solve_ivp

    if cosine <= 0:
        return 0.0, 0.5
    steady_error, steady_length = math.acos(cosine) / math.pi, float(_steady_length(eta, variety))
    if steady_length >= 1:
        return math.inf, steady_error
    h, mean_mutual = eta / _SQRT_2PI, cosine**2 + bias

    def geometry(state: np.ndarray) -> tuple[float, float, float, float]:
        s, p, _ = state.tolist()
        p = max(p, 0.0)  # a trial step may overshoot
        angle = math.atan2(math.sqrt(p + mean_mutual * variety * s * s), mean_mutual * s)
        return s, p, math.sqrt(p + mean_mutual * s * s), angle

    def flow(_: float, state: np.ndarray) -> tuple[float, float, float]:
        s, p, l, angle = geometry(state)
        return l - s, 2 * (h * angle * l - p), l

    def dip_is_undecided(_: float, state: np.ndarray) -> float:
        s, p, l, angle = geometry(state)
        return min(p - h * angle * s, l * (l - steady_length))

    dip_is_undecided.terminal = True  # type: ignore[attr-defined]
    solution = solve_ivp(
        flow,
        (0, 2000),
        np.array([0.0, 1.0, 0.0]),
        method="DOP853",
        events=dip_is_undecided,
        first_step=0.01,
        rtol=1e-12,
        atol=1e-300,
    )
    if not solution.success:
        raise RuntimeError(f"The equations could not be integrated at {eta=}: {solution.message}")
    s, p, elapsed = solution.y[:, -1]
    lowest = math.atan2(math.sqrt(p + bias * s * s), cosine * s) / math.pi
    if lowest >= steady_error * (1 - _SHALLOWEST_DIP):
        return math.inf, steady_error
    return elapsed / h, lowest
