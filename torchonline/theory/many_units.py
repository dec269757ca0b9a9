"""Averages over a fixed cloud of points, for any number of units and random numbers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..gaussian import cubature
from ..gaussian.adaptive import Unresolved
from .flow import Flow, Position, gram, over, squares
from .sampler import Sampler

_HIGHEST_DEGREE = 3
_LARGEST_GRID = 2.5e7  # numbers


class Frame(NamedTuple):
    """For each member, the student's fields as `along y + across z` with standard normals y, z.

    y fixes the member's own fields. So the student's small distance from it keeps its digits.
    """

    along: np.ndarray  # [members, units, teacher units]
    across: np.ndarray  # [members, units, units]
    inverse: np.ndarray  # the pseudo-inverse of `across`
    aside: np.ndarray  # [members, units, directions]: the coordinates that `across` stands for


class Cloud:
    """A point's axes are y, then z, then the rule's normals and its uniforms."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, shown = sampler, sampler.setting.shown
        self.members, teacher_units, directions = shown.shape
        self.units = sampler.setting.problem.student.units
        self.own_axes = slice(teacher_units, teacher_units + self.units)
        room = ((0, 0), (0, 0), (0, max(0, teacher_units - directions)))
        basis, triangle = np.linalg.qr(np.pad(shown, room).mT)
        self._basis, self._teacher_map = basis.mT[..., :directions], torch.from_numpy(triangle)

    def frame(self, position: Position) -> Frame:
        along = gram(position.coordinates, self._basis)
        aside = position.coordinates - np.einsum("kia,kad->kid", along, self._basis)
        setting, Q = self.sampler.setting, position.Q
        # Without a least width, ⟨∂f/∂field⟩ would be rounding divided by a vanishing distance.
        widening = setting.resolution**2 * Q
        lengths = np.sqrt(squares(aside) + position.spread + widening)
        lengths[lengths <= setting.least_angle * np.sqrt(Q)] = 0
        inverse = over(1.0, lengths)
        covariance = gram(aside, aside) + position.scatter
        covariance += np.diag(widening + position.spread - position.scatter.diagonal())
        cosines = covariance * inverse[..., None] * inverse[:, None]
        # The symmetric root changes continuously with the student, even where it loses rank.
        values, vectors = np.linalg.eigh(np.nan_to_num(cosines).clip(-1, 1))
        roots = np.sqrt(np.where(values > 1e-14, values, 0))[:, None]
        across = lengths[..., None] * gram(vectors * roots, vectors)
        return Frame(along, across, gram(over(vectors, roots), vectors) * inverse[:, None], aside)

    def answers(self, t: float, position: Position, frame: Frame, points: Tensor) -> Tensor:
        """The rule at `points`, `[members or 1, count, axes]`: `[1 or 2, members, count, units]`."""
        own = self.own_axes
        student_map = torch.from_numpy(np.concatenate([frame.along, frame.across], 2)).mT
        parts = (
            points[..., : own.stop] @ student_map,
            points[..., : own.start] @ self._teacher_map,
            points[..., own.stop :].expand(self.members, -1, -1),
        )
        answers = self.sampler.at_normals(t, position, *(part.flatten(0, 1) for part in parts))
        return answers.unflatten(1, (self.members, -1))

    def flow(
        self, position: Position, frame: Frame, points: Tensor, weights: Tensor, answers: Tensor
    ) -> Flow:
        weighted = (answers * (weights[..., None] / self.members)).mT
        moments = (weighted[0] @ points[..., : self.own_axes.stop]).numpy()
        responses = np.einsum("kij,kjl->kil", moments[..., self.own_axes], frame.inverse)
        drift = np.einsum("kia,kad->id", moments[..., : self.own_axes.start], self._basis)
        drift += np.einsum("kij,kjd->id", responses, frame.aside)
        flow = Flow(drift, responses.sum(0), (weighted[0] @ answers[0]).sum(0).numpy())
        return flow.shrunk(position, weighted[1].sum((0, 2)).numpy()) if len(answers) > 1 else flow


class SobolAverages(Cloud):
    """Any rule, with an error that falls with the number of points."""

    def __init__(self, sampler: Sampler, count: int, seed: int) -> None:
        super().__init__(sampler)
        size = max(count / self.members, 256, 16 * sampler.width)
        # Mirrored in z, ⟨f z⟩ vanishes with the distance from the teacher, as it must.
        blocks = cubature.sobol_blocks(
            self.members, 2 ** int(np.ceil(np.log2(size))), sampler.width, self.own_axes, seed
        )
        self._points, self._weights = map(torch.from_numpy, blocks)

    def __call__(self, t: float, position: Position) -> Flow:
        frame = self.frame(position)
        answers = self.answers(t, position, frame, self._points)
        return self.flow(position, frame, self._points, self._weights, answers)


class PolynomialAverages(Cloud):
    """Exact for a rule of degree 3 or less in its fields and noise. Every call tests for that."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        generator, steps = np.random.default_rng(0), np.arange(_HIGHEST_DEGREE + 2) - 2
        centres, directions = generator.standard_normal((2, 1, 4096, 1, sampler.width))
        reach = np.linspace(0.3, 1.5, 16)[np.arange(4096) % 16, None, None]
        lines = torch.from_numpy(reach * (centres + steps[:, None] * directions))
        self._lines = lines[:, : max(16, 4096 // self.members)]
        self._grids: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, t: float, position: Position) -> Flow:
        frame = self.frame(position)
        points, weights = self._grid(self._degree(t, position, frame))
        self._lines = self._lines[:, :32]  # the first call is the thorough one
        answers = self.answers(t, position, frame, points)
        return self.flow(position, frame, points, weights, answers)

    def _degree(self, t: float, position: Position, frame: Frame) -> int:
        """From finite differences along random lines, which reach far into the tails."""
        lines = self._lines.flatten(1, 2)
        shape = (-1, _HIGHEST_DEGREE + 2, self.units)
        values = self.answers(t, position, frame, lines).numpy()
        values = values.reshape(len(values), *shape)
        # Near the teacher f is a small difference, with the rounding that it has further away.
        away = frame._replace(
            across=np.sqrt(position.Q)[:, None] * np.eye(self.units) + frame.across
        )
        far = self.answers(t, position, away, lines).abs().amax((1, 2)).numpy()
        allowed = 1e-9 * np.abs(values).max((1, 2)) + 1e-13 * far
        for degree in range(1, _HIGHEST_DEGREE + 1):
            if not (np.abs(np.diff(values, degree + 1, axis=2)).max((1, 2)) > allowed).any():
                return degree
        raise Unresolved("it is not a polynomial of low degree")

    def _grid(self, degree: int) -> tuple[Tensor, Tensor]:
        if degree not in self._grids:
            width = self.sampler.width
            if cubature.sparse_grid_size(width, degree) * width * self.members > _LARGEST_GRID:
                raise Unresolved("its exact grid is too large")
            points, weights = cubature.sparse_grid(width, degree)
            self._grids[degree] = torch.from_numpy(points[None]), torch.from_numpy(weights[None])
        return self._grids[degree]
