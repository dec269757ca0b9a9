"""Closed forms for node perturbation in a linear perceptron with M outputs.

From Hara, Katahira and Okada, "Statistical Mechanics of Node-perturbation Learning with Noisy
Baseline". `eta` is η, `units` is M, `perturbation_var` is σ_ξ² and `gamma` is σ_ζ²/σ_ξ², as in
`DNP`; `SNP` is `gamma=0`. Throughout,

    c = M(1 + γ) + 2,    b = σ_ξ² (M + 2)(M(1 − γ)² + 4)/8,    λ = η(2 − cη).

Every argument broadcasts as in NumPy, and scalars give floats.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._support import arguments
from .formula_arguments import (
    Numbers,
    at_least,
    broadcast,
    float_or_array,
    positive,
    relax,
    whole_numbers,
)

__all__ = [
    "Overlaps",
    "cross_overlaps",
    "error",
    "finite_size_error",
    "finite_size_gradient_error",
    "optimal_eta",
    "optimal_gamma",
    "optimal_gamma_at_optimal_eta",
    "overlaps",
    "residual_per_output",
    "stability_limit",
]


class Overlaps(NamedTuple):
    """A student unit's overlap with a teacher unit, `R`, and with a student unit, `Q`."""

    R: Numbers
    Q: Numbers


def error(
    t: ArrayLike,
    *,
    eta: ArrayLike,
    units: ArrayLike,
    perturbation_var: ArrayLike,
    gamma: ArrayLike = 1.0,
    initial_error: ArrayLike | None = None,
) -> Numbers:
    """ε_g(t) summed over the outputs, for N → ∞: eqs. 27 and 28 of Hara et al., and 36 for SNP.

        ε_g(t) = ε_g(0) exp(−λt) + M b η² (1 − exp(−λt))/λ

    It holds for every η: at `stability_limit` it is ε_g(0) + M b η² t, and beyond that it grows
    exponentially. `initial_error` is ε_g(0), also summed. None means M, which is the error of
    unit-length students orthogonal to unit-length teachers.
    """
    t, start, eta, units, c, b = _rule_constants(
        eta,
        units,
        perturbation_var,
        gamma,
        t=at_least("t", t),
        **_initial_error(initial_error, units),
    )
    return float_or_array(relax(start, eta * _stability_margin(eta, c), units * b * eta**2, t))


def overlaps(
    t: ArrayLike,
    *,
    eta: ArrayLike,
    units: ArrayLike,
    perturbation_var: ArrayLike,
    gamma: ArrayLike = 1.0,
    initial_R: ArrayLike = 0.0,
    initial_Q: ArrayLike = 1.0,
) -> Overlaps:
    """R(t) and Q(t) of each unit: eqs. 23 and 24 of Hara et al., for every η.

        R = 1 − (1 − R(0)) exp(−ηt),    Q = 2R − 1 + 2 ε_g/M

    Teachers have unit length, and every unit starts at `initial_R` and `initial_Q`.
    """
    t, r0, q0, eta, units, c, b = _rule_constants(
        eta,
        units,
        perturbation_var,
        gamma,
        t=at_least("t", t),
        initial_R=arguments.array("initial_R", initial_R),
        initial_Q=at_least("initial_Q", initial_Q),
    )
    impossible = r0**2 > q0 * (1 + 1e-6)
    if impossible.any():
        raise ValueError(
            f"initial_Q must be at least initial_R² = {r0[impossible][0] ** 2:g} under a teacher "
            f"of unit length, got {q0[impossible][0]:g}."
        )
    r = relax(r0, eta, eta, t)
    # Q as R² plus the squared length across the teacher, so that no two terms cancel.
    across = np.maximum(q0 - r0**2, 0) - (1 - r0) ** 2 * np.expm1(-c * eta**2 * t)
    q = r**2 + relax(across, eta * _stability_margin(eta, c), 2 * b * eta**2, t)
    return Overlaps(float_or_array(r), float_or_array(q))


def cross_overlaps(
    t: ArrayLike,
    *,
    eta: ArrayLike,
    T_kl: ArrayLike = 0.0,
    initial_R_kl: ArrayLike = 0.0,
    initial_R_lk: ArrayLike = 0.0,
    initial_Q_kl: ArrayLike = 0.0,
) -> Overlaps:
    """R_kl(t) and Q_kl(t) between two different units: eqs. 25 and 26 of Hara et al.

        R_kl = T_kl − (T_kl − R_kl(0)) exp(−ηt)
        Q_kl = R_kl + R_lk − T_kl + (T_kl − R_kl(0) − R_lk(0) + Q_kl(0)) exp(−2η(1 − η)t)

    `T_kl` is the overlap of the two teacher units. M, σ_ξ² and γ do not enter.
    """
    t, eta, teachers, r_kl, r_lk, q_kl = broadcast(
        t=at_least("t", t),
        eta=at_least("eta", eta),
        T_kl=arguments.array("T_kl", T_kl),
        initial_R_kl=arguments.array("initial_R_kl", initial_R_kl),
        initial_R_lk=arguments.array("initial_R_lk", initial_R_lk),
        initial_Q_kl=arguments.array("initial_Q_kl", initial_Q_kl),
    )
    gap = relax(teachers - r_kl - r_lk + q_kl, 2 * eta * (1 - eta), 0.0, t)
    r_kl, r_lk = (relax(start, eta, eta * teachers, t) for start in (r_kl, r_lk))
    return Overlaps(float_or_array(r_kl), float_or_array(r_kl + r_lk - teachers + gap))


def residual_per_output(
    *, eta: ArrayLike, units: ArrayLike, perturbation_var: ArrayLike, gamma: ArrayLike = 1.0
) -> Numbers:
    """RE = bη/(2 − cη): eq. 29 of Hara et al., 37 for SNP, and 31 at `optimal_eta`.

    ε_g tends to M·RE. From `stability_limit` on it grows without bound, and this returns inf.
    """
    eta, units, c, b = _rule_constants(positive("eta", eta), units, perturbation_var, gamma)
    with np.errstate(divide="ignore"):
        return float_or_array(b * eta / np.maximum(_stability_margin(eta, c), 0.0))


def stability_limit(*, units: ArrayLike, gamma: ArrayLike = 1.0) -> Numbers:
    """2/c: eq. 28 of Hara et al. settles if and only if 0 < η < 2/c."""
    units, gamma = broadcast(units=whole_numbers("units", units), gamma=at_least("gamma", gamma))
    return float_or_array(2 / _coefficient_c(units, gamma))


def optimal_eta(*, units: ArrayLike, gamma: ArrayLike = 1.0) -> Numbers:
    """1/c, the η at which ε_g relaxes fastest: eq. 30 of Hara et al., and 38 for SNP."""
    return stability_limit(units=units, gamma=gamma) / 2


def optimal_gamma(*, eta: ArrayLike, units: ArrayLike) -> Numbers:
    """The γ ≥ 0 with the least residual error at a given η: eq. 33 of Hara et al., corrected.

        γ = max(0, 1 − 2η/(a + √(a² + Mη²))),    a = 1 − (M + 1)η

    It is 1 at η = 0, and 0 from η = 4/(3M + 8) on, where the printed formula turns negative.
    No γ is stable for η ≥ 2/(M + 2), which raises `ValueError`.
    """
    eta, units = broadcast(eta=at_least("eta", eta), units=whole_numbers("units", units))
    limit = 2 / _coefficient_c(units, 0.0)
    unstable = eta >= limit
    if unstable.any():
        raise ValueError(
            f"No gamma is stable at eta={eta[unstable][0]:g} with units={units[unstable][0]:g}: "
            f"eta must be below 2/(units + 2) = {limit[unstable][0]:.6g}."
        )
    a = 1 - (units + 1) * eta
    total = np.abs(a) + np.sqrt(a**2 + units * eta**2)
    # For a < 0 the sum a + √(a² + Mη²) cancels; it equals Mη²/total.
    return float_or_array(
        np.maximum(0, 1 - 2 * eta / np.where(a >= 0, total, units * eta**2 / total))
    )


def optimal_gamma_at_optimal_eta(*, units: ArrayLike) -> Numbers:
    """The γ with the least residual error when η follows `optimal_eta`: eq. 32 of Hara et al.

    γ = (2√(M² + 3M + 1) − (M + 2))/M
    """
    m = whole_numbers("units", units)
    return float_or_array((2 * np.sqrt(m**2 + 3 * m + 1) - (m + 2)) / m)


def finite_size_error(
    t: ArrayLike,
    *,
    in_features: ArrayLike,
    eta: ArrayLike,
    units: ArrayLike,
    perturbation_var: ArrayLike,
    gamma: ArrayLike = 1.0,
    initial_error: ArrayLike | None = None,
) -> Numbers:
    """The exact mean of ε_g over runs of DNP or SNP on N = `in_features` Gaussian inputs.

    Each of the round(tN) examples maps it as

        E ε_g ← ρ E ε_g + M b η²/N,    ρ = 1 − 2η/N + c η² (N + 2)/N².

    It settles if and only if 0 < η < 2N/(c(N + 2)), and tends to eq. 28 of Hara et al. as N → ∞.
    `initial_error` is as in `error`. Random weights miss unit length at finite N, so pass a run's
    measured ε_g(0).
    """
    t, n, start, eta, units, c, b = _rule_constants(
        eta,
        units,
        perturbation_var,
        gamma,
        t=at_least("t", t),
        in_features=whole_numbers("in_features", in_features),
        **_initial_error(initial_error, units),
    )
    return _recursion(t, n, start, eta, c, units * b)


def finite_size_gradient_error(
    t: ArrayLike,
    *,
    in_features: ArrayLike,
    eta: ArrayLike,
    units: ArrayLike = 1,
    noise_var: ArrayLike = 0.0,
    initial_error: ArrayLike | None = None,
) -> Numbers:
    """`finite_size_error` for `GradientRule` on linear units: c = 1 and b = `noise_var`/2.

    `noise_var` is the sum of the teacher's and the student's noise variances on one output.
    """
    t, n, start, eta, units, noise_var = broadcast(
        t=at_least("t", t),
        in_features=whole_numbers("in_features", in_features),
        **_initial_error(initial_error, units),
        eta=at_least("eta", eta),
        units=whole_numbers("units", units),
        noise_var=at_least("noise_var", noise_var),
    )
    return _recursion(t, n, start, eta, 1.0, units * noise_var / 2)


def _rule_constants(
    eta: ArrayLike,
    units: ArrayLike,
    perturbation_var: ArrayLike,
    gamma: ArrayLike,
    **others: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """The arrays `others`, then η, M, c and b, all broadcast to one shape."""
    *rest, eta, units, variance, gamma = broadcast(
        **others,
        eta=at_least("eta", eta),
        units=whole_numbers("units", units),
        perturbation_var=positive("perturbation_var", perturbation_var),
        gamma=at_least("gamma", gamma),
    )
    b = variance * (units + 2) * (units * (1 - gamma) ** 2 + 4) / 8
    return *rest, eta, units, _coefficient_c(units, gamma), b


def _initial_error(initial_error: ArrayLike | None, units: ArrayLike) -> dict[str, np.ndarray]:
    start = whole_numbers("units", units) if initial_error is None else initial_error
    return {"initial_error": at_least("initial_error", start)}


def _coefficient_c(units: np.ndarray, gamma: Numbers) -> np.ndarray:
    return units * (1 + gamma) + 2


def _stability_margin(eta: np.ndarray, c: Numbers) -> np.ndarray:
    """2 − cη, written so that it changes sign exactly at the float `stability_limit` returns."""
    return c * (2 / c - eta)


def _recursion(
    t: np.ndarray, n: np.ndarray, start: np.ndarray, eta: np.ndarray, c: Numbers, noise: np.ndarray
) -> Numbers:
    """y after round(tN) steps of y ← ρy + noise·η²/N, from the exponential through those steps."""
    loss = eta * _stability_margin(eta, c * (n + 2) / n) / n  # 1 − ρ
    rate = -np.log1p(-loss)
    with np.errstate(invalid="ignore"):
        stretch = np.where(loss == 0, 1.0, rate / loss)
    return float_or_array(relax(start, rate, stretch * noise * eta**2 / n, np.rint(t * n)))
