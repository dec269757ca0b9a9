"""Turns orthonormal rows towards random directions that are orthogonal to all of them."""

import torch
from torch import Tensor


def turned(rows: Tensor, normals: Tensor, loss: Tensor) -> Tensor:
    """(1 − loss) E + √(1 − (1 − loss)²) U, for `rows` E. `normals` have their shape."""
    _, directions = gram_schmidt(normals - normals @ rows.mT @ rows)
    loss = loss[..., None]
    return (1 - loss) * rows + (loss * (2 - loss)).sqrt() * directions


def gram_schmidt(rows: Tensor) -> tuple[Tensor, Tensor]:
    """L and E with `rows` = L E. Unlike torch's QR it never waits for a GPU."""
    factor, directions = rows.new_zeros(*rows.shape[:2], rows.shape[1]), rows.clone()
    for a in range(rows.shape[1]):
        factor[:, a, a] = length = directions[:, a].norm(dim=-1)
        directions[:, a] /= length.clamp(min=1e-300)[:, None]
        later, direction = directions[:, a + 1 :], directions[:, a, None]
        factor[:, a + 1 :, a] = along = (later * direction).sum(-1)
        later -= along[..., None] * direction
    return factor, directions


def bartlett(normals: Tensor, squares: Tensor) -> Tensor:
    """A factor of the Gram matrix of Gaussian rows, from `[..., rows, rows]` normals and χ²."""
    return normals.tril(-1) + torch.diag_embed(squares.sqrt())
