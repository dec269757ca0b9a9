"""Imperfect teachers around a true one, after Utsumi, Miyoshi and Okada."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._support import arguments
from .._support.reproducibility import one_torch_thread
from .perceptron import check_weight_shape, orthonormal_rows, standard_normal
from .teacher import Teacher, check_flip_prob, refuse_drift

ORDERS = ("cyclic", "random")
_ROUNDING = 1e-12  # 0.7**2 is not 0.49


class EnsembleTeachers(nn.Module):
    """K teachers B_k around the true teacher A; `weight` is `[count, units, in_features]`.

    Members have the truth's lengths and head, but their own noise. The model is
    that of Utsumi, Miyoshi and Okada, "Statistical Mechanics of Nonlinear On-line Learning for
    Ensemble Teachers".

    Args:
        count: K, the number of members.
        cosine: R_B, the cosine between a member and the truth: a number, or one for each member.
        mutual_cosine: q, the cosine between members: a number or a K × K matrix. None makes
            them independent, q = R_B².
        construction: "exact" realises any cosines that vectors can have. "sign_flip" is the
            paper's: it flips random components of A, needs q ≥ R_B², and is right on average.
        order: "cyclic" shows the members in turn, "random" draws one for each example.
        noise_var, flip_prob: each member's noise, as for a `Teacher`.
    """

    weight: Tensor

    @one_torch_thread()
    def __init__(
        self,
        truth: Teacher,
        count: int,
        cosine: Any,
        mutual_cosine: Any = None,
        *,
        construction: str = "exact",
        order: str = "cyclic",
        noise_var: float = 0.0,
        flip_prob: float = 0.0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(truth, Teacher):
            raise TypeError(f"truth must be a Teacher, got {type(truth).__name__}.")
        refuse_drift("truth", truth)
        count = arguments.integer("count", count)
        self.construction = arguments.choice("construction", construction, ["exact", "sign_flip"])
        self.order = arguments.choice("order", order, ORDERS)
        self.noise_var = arguments.number("noise_var", noise_var, 0)
        self.flip_prob = check_flip_prob("flip_prob", flip_prob, truth)
        check_weight_shape("truth", truth.weight)
        arguments.finite_tensor("truth.weight", truth.weight)
        arguments.fits_in_memory(
            f"An ensemble of count={count}",
            40 * count * (truth.weight.numel() + count),
            torch.device("cpu"),
            "lower count or in_features",
        )
        cosines = _member_cosines(cosine, count)
        mutual = _mutual_cosines(mutual_cosine, cosines)
        build = _exact_members if construction == "exact" else _flipped_members
        members = build(truth.weight.detach().cpu().double(), cosines, mutual, generator)
        self.truth = truth
        self.register_buffer("weight", members.to(truth.weight))

    @property
    def count(self) -> int:
        return self.weight.shape[0]

    @property
    def units(self) -> int:
        return self.weight.shape[1]

    @property
    def in_features(self) -> int:
        return self.weight.shape[2]

    def field(self, x: Tensor) -> Tensor:
        """Every member's fields: `[..., in_features]` to `[..., count, units]`."""
        return torch.einsum("...n,kmn->...km", x, self.weight)

    def respond(self, field: Tensor) -> Tensor:
        return self.truth.respond(field)

    def forward(self, x: Tensor) -> Tensor:
        """Every member's noise-free answer, `[..., count, outputs]`."""
        return self.respond(self.field(x))

    def extra_repr(self) -> str:
        return f"count={self.count}, construction={self.construction!r}, order={self.order!r}"


def _member_cosines(cosine: Any, count: int) -> np.ndarray:
    cosines = arguments.array("cosine", cosine)
    if cosines.shape not in ((), (count,)):
        raise ValueError(
            f"cosine must be a number or one for each of the {count} members, "
            f"got shape {cosines.shape}."
        )
    if np.abs(cosines).max() > 1:
        raise ValueError(f"cosine must be between -1 and 1, got {cosine!r}.")
    return np.broadcast_to(cosines, count).copy()


def _mutual_cosines(mutual_cosine: Any, cosines: np.ndarray) -> np.ndarray:
    count, independent = len(cosines), np.outer(cosines, cosines)
    given = (
        independent if mutual_cosine is None else arguments.array("mutual_cosine", mutual_cosine)
    )
    if given.shape not in ((), (count, count)):
        raise ValueError(
            f"mutual_cosine must be a number or a {count} × {count} matrix, "
            f"got shape {given.shape}."
        )
    is_matrix = mutual_cosine is not None and given.ndim == 2
    if is_matrix and not (np.allclose(given, given.T) and np.allclose(given.diagonal(), 1)):
        raise ValueError(f"mutual_cosine must be symmetric with ones on its diagonal, got\n{given}")

    mutual = np.where(np.eye(count), 1.0, (given + given.T) / 2)
    lowest = torch.linalg.eigh(torch.from_numpy(mutual - independent))[0].min()
    # Cosines that were measured from float32 weights miss the boundary by this much.
    if lowest >= -1e-7 * count and np.abs(given).max() <= 1 + 1e-6:
        return mutual
    if is_matrix:
        raise ValueError(
            "No teachers have this mutual_cosine matrix and this cosine: the feasible q are those "
            f"for which q − R_B R_Bᵀ is positive semidefinite, "
            f"and it has the eigenvalue {lowest:.4g}."
        )
    low, high = _feasible_range(cosines)
    raise ValueError(
        f"No {count} teachers have mutual_cosine={mutual_cosine!r} with "
        f"cosine={cosines[0] if np.ptp(cosines) == 0 else cosines.tolist()}: "
        f"the feasible range is {low:.6g} ≤ mutual_cosine ≤ {high:.6g}."
    )


def _feasible_range(cosines: np.ndarray) -> tuple[float, float]:
    """The q with ∥/(1 + (K − 1)q) + ⊥/(1 − q) ≤ 1: R_B's squares along and across (1, …, 1)."""
    count = len(cosines)
    if count == 1:
        return -1.0, 1.0
    along, across = count * cosines.mean() ** 2, count * cosines.var()
    roots = np.roots([count - 1, across * (count - 1) - along - count + 2, along + across - 1])
    if np.abs(roots.imag).max() > 1e-7:
        raise ValueError(
            f"No single mutual_cosine is feasible with cosine={cosines.tolist()}; "
            "pass a matrix, or None for independent members."
        )
    return float(roots.real.min()), float(roots.real.max())


def _exact_members(
    truth: Tensor, cosines: np.ndarray, mutual: np.ndarray, generator: torch.Generator | None
) -> Tensor:
    values, vectors = torch.linalg.eigh(torch.from_numpy(mutual - np.outer(cosines, cosines)))
    kept = values > _ROUNDING * len(cosines)
    factor = vectors[:, kept] * values[kept].sqrt()
    units, n = truth.shape
    if units * (len(cosines) + 1) <= n:
        # The symmetric root is unique, so a seed gives the same members with any LAPACK.
        factor = factor @ vectors[:, kept].T
    rank = factor.shape[1]
    if units * (rank + 1) <= n:
        frames = orthonormal_rows(units * rank, truth, generator).reshape(units, rank, n)
    elif rank < n:
        frames = torch.stack([orthonormal_rows(rank, row[None], generator) for row in truth])
    else:
        raise ValueError(
            f"count={len(cosines)} exact members need in_features of at least {rank + 1}, got {n}; "
            "raise it, lower count, or use construction='sign_flip'."
        )
    across = torch.einsum("kr,mrn->kmn", factor, frames) * truth.norm(dim=1, keepdim=True)
    return torch.from_numpy(cosines)[:, None, None] * truth + across


def _flipped_members(
    truth: Tensor, cosines: np.ndarray, mutual: np.ndarray, generator: torch.Generator | None
) -> Tensor:
    """B_k = s e_k A, with shared signs s and private signs e_k: q_kl = R_Bk R_Bl / ⟨s⟩²."""
    count = len(cosines)
    pairs = ~np.eye(count, dtype=bool)
    q, independent = mutual[pairs], np.outer(cosines, cosines)[pairs]
    if np.allclose(q, independent, rtol=0, atol=1e-6):  # cosines may have been float32
        shared, private = 1.0, cosines
    elif np.ptp(cosines) == 0 and np.ptp(q) == 0 and q[0] > independent[0]:
        shared, private = cosines[0] / q[0] ** 0.5, np.full(count, q[0] ** 0.5)
    else:
        raise ValueError(
            "construction='sign_flip' reaches independent members, or one cosine with the feasible "
            f"range cosine² = {independent.max():.6g} ≤ mutual_cosine ≤ 1; got "
            f"mutual_cosine={q.min():.6g}. Use construction='exact'."
        )

    def signs(means: np.ndarray) -> Tensor:
        uniform = torch.special.ndtr(standard_normal((len(means), *truth.shape), generator))
        return torch.where(uniform < torch.from_numpy((1 - means) / 2)[:, None, None], -1, 1)

    return truth * signs(np.array([shared])) * signs(private)
