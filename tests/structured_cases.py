"""Covariances, clusters, and plain NumPy dynamics on them."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import erf

import torchonline as to

ACTIVATIONS = {
    "sign": lambda u: np.where(u >= 0, 1.0, -1.0),
    "linear": lambda u: u,
    "erf": lambda u: erf(u / 2**0.5),
    "relu": lambda u: np.maximum(u, 0),
}


def rotation(n, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((n, n)))[0]


def turned(variances, seed=0):
    axes = rotation(len(variances), seed)
    return axes * variances @ axes.T


def few_levels(n):
    """A spike, two large eigenspaces, and two directions without variance."""
    return np.r_[6.0, [1.5] * (n // 2), 0, 0, [0.3] * (n - n // 2 - 3)]


def power_law(n, exponent=1.0):
    variances = np.arange(1.0, n + 1) ** -exponent
    return variances / variances.mean()


def three_clusters(n, labels=(1, -1, 1)):
    means = np.random.default_rng(3).standard_normal((3, n)) / n**0.5 + 0.3 / n**0.5
    return to.Clusters(means, labels, priors=[5, 3, 2], variances=[0.4, 1.0, 2.0])


def weights_of(module):
    return module.weight.detach().double().numpy().copy()


def set_weights(module, weight):
    with torch.no_grad():
        module.weight.copy_(torch.as_tensor(weight))
    return module


@dataclass(frozen=True)
class Oracle(to.Rule):
    """It reads every overlap, each of which the covariance changes."""

    def modulation(self, s):
        return s.teacher_field * (1 - s.R_J) - 0.5 * s.field * s.Q / (1 + s.Q) + 0.3 * s.R.tanh()


def linear_recursion(variances, error, eta, noise_var, steps):
    """The exact mean of eps_g for a linear unit. `error` is w − w* along the axes."""
    rate, squares, curve = eta / len(variances), error**2, []
    kept = 1 - 2 * rate * variances + 2 * (rate * variances) ** 2
    for _ in range(steps + 1):
        curve.append(variances @ squares / 2)
        squares = kept * squares + rate**2 * variances * (2 * curve[-1] + noise_var)
    return np.array(curve)


def draw_clusters(clusters, count, generator):
    means, labels, priors, variances = (
        getattr(clusters, name).numpy() for name in ("means", "labels", "priors", "variances")
    )
    c = generator.choice(len(means), count, p=priors)
    noise = generator.standard_normal((count, means.shape[1]))
    return means[c] + np.sqrt(variances[c])[:, None] * noise, labels[c]
