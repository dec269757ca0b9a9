"""⟨g(u) h(v)⟩ for named activations of two centred, jointly Gaussian fields."""

import numpy as np


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, and 0 for a field of no variance."""
    return top / np.where(bottom == 0, np.inf, bottom)


def closed_form(g: str, h: str, uu: np.ndarray, vv: np.ndarray, uv: np.ndarray) -> np.ndarray:
    """For "sign", "erf" (erf(u/√2)), "linear" and "relu", from the variances and the covariance."""
    if g > h:
        g, h, uu, vv = h, g, vv, uu
    if g == h == "relu":
        across = np.sqrt(np.maximum(uu * vv - uv * uv, 0))
        return (across + uv * (np.pi - np.arctan2(across, uv))) / (2 * np.pi)
    # The rest are odd in at least one field, so only relu's odd half, u/2, counts.
    half = 0.5 if "relu" in (g, h) else 1.0
    # erf(u/√2) is the mean of sgn(u + a standard normal).
    u_spread, v_spread = np.sqrt(uu + (g == "erf")), np.sqrt(vv + (h == "erf"))
    u_steps, v_steps = g in ("sign", "erf"), h in ("sign", "erf")
    if u_steps and v_steps:
        value = 2 / np.pi * np.arcsin(np.clip(ratio(uv, u_spread * v_spread), -1, 1))
    elif u_steps or v_steps:
        value = half * np.sqrt(2 / np.pi) * ratio(uv, u_spread if u_steps else v_spread)
    else:
        value = half * uv
    if h == "sign":  # sgn(0) = 1 is not odd: what is left is the mean of g
        mean = {"relu": np.sqrt(uu / (2 * np.pi)), "sign": uu == 0}.get(g, 0.0)
        value = np.where(vv == 0, mean, value)
    return value
