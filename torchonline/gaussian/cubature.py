"""Points and weights for the standard normal law in many dimensions."""

import itertools
import math

import numpy as np
from numpy.polynomial.hermite_e import hermegauss


def sparse_grid_size(dimensions: int, level: int) -> int:
    return math.comb(2 * dimensions + level, level)


def sparse_grid(dimensions: int, level: int) -> tuple[np.ndarray, np.ndarray]:
    """Smolyak's combination of Gauss–Hermite rules, exact up to the degree 2 level + 1."""
    points = [np.zeros((1, dimensions))]
    weights = [np.array([(-1.0) ** level * math.comb(dimensions - 1, level)])]
    for count in range(1, min(level, dimensions) + 1):
        axes = np.array(list(itertools.combinations(range(dimensions), count)))
        for levels in itertools.product(range(1, level + 1), repeat=count):
            if (spare := level - sum(levels)) < 0:
                continue
            factor = (-1) ** spare * math.comb(dimensions - 1, spare) / (2 * np.pi) ** (count / 2)
            rules = [zip(*hermegauss(k + 1), strict=True) for k in levels]
            for choice in itertools.product(*rules):
                block = np.zeros((len(axes), dimensions))
                np.put_along_axis(block, axes, np.array([node for node, _ in choice]), 1)
                points.append(block)
                weights.append(np.full(len(axes), factor * math.prod(w for _, w in choice)))
    return np.concatenate(points), np.concatenate(weights)


def sobol_blocks(
    blocks: int, size: int, dimensions: int, mirrored: slice, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Scrambled Sobol points `[blocks, size, dimensions]` and weights; `size` is a power of 2.

    Each block has exact first and second moments, and is symmetric under a change of sign of
    the axes `mirrored`. In few dimensions the points come from a wider normal law: the weights
    then vanish in the tails, where a growing integrand would spoil Sobol's rate.
    """
    from scipy.special import ndtri
    from scipy.stats import qmc

    source = qmc.Sobol(dimensions, seed=np.random.default_rng(seed), bits=32)
    uniform = np.concatenate([source.random(size // 2) for _ in range(blocks)]) + 2.0**-33
    variance = 1 + min(1.0, 4 / dimensions)
    half = np.sqrt(variance) * ndtri(uniform).reshape(blocks, -1, dimensions)
    image = half.copy()
    image[..., mirrored] *= -1
    points = np.concatenate([half, image], 1)
    weights = np.exp(-0.5 * (1 - 1 / variance) * (points**2).sum(-1))
    weights /= weights.sum(1, keepdims=True)
    points -= np.einsum("bn,bnd->bd", weights, points)[:, None]
    values, vectors = np.linalg.eigh(np.einsum("bni,bnj->bij", weights[..., None] * points, points))
    whitening = np.einsum("bik,bk,bjk->bij", vectors, values**-0.5, vectors)
    return np.einsum("bni,bij->bnj", points, whitening), weights
