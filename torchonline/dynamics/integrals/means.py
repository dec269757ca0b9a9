"""The mean of an error function over the inputs, from a `State`."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._support.messages import warn
from ...models.activations import sgn
from ...models.clusters import Mixture
from ..network import Network, are_classifiers
from ..scoring import ErrorFunction
from ..state import State, dot, gram, square_root, squares
from .jumps import generic_numbers
from .lines import Gaussians, LineIntegrand, turned
from .quadrature import by_quadrature
from .sampling import NEGLIGIBLE, UNSURE, LineGrid, LineSampler, best_lines

_MOST_FOR_QUADRATURE = 2  # fields
_NEIGHBOURS = 32
_LEAN = 0.3  # how far the lines lean towards a direction that moves every field


class Sampling(NamedTuple):
    """How to integrate. With a fixed count of `lines`, a mean changes smoothly with the state."""

    lines: int = 0  # 0 for as many as each state needs
    seed: int = 0
    tolerance: float = 1e-6  # of quadrature


ADAPTIVE = Sampling()
COMPARING = Sampling(lines=2**10)  # enough for the difference between two states that are close


class ErrorIntegral:
    """The mean of `function` for the answer of `students`: one student's, or the vote of several.

    The targets come from `teacher`, whose rows have about the Gram matrix `overlaps`. With a
    `mixture` they are its labels.
    """

    def __init__(
        self,
        function: ErrorFunction,
        students: Sequence[Network],
        teacher: Network,
        overlaps: np.ndarray,
        mixture: Mixture | None,
    ) -> None:
        self._function, self._students, self._teacher = function, students, teacher
        self._overlaps, self._mixture = overlaps, mixture
        self._widths = [teacher.units * (mixture is None), *(x.units for x in students)]
        self._is_sampled = sum(self._widths) > _MOST_FOR_QUADRATURE
        self._readout_size = sum(x.readout_size for x in students)
        label = torch.empty(0) if mixture is None else mixture.labels[0]
        readouts = [x.readout for x in students if x.readout is not None]
        self._numbers = torch.cat([x.to(teacher.device).double() for x in (label, *readouts)])
        self._numbers = self._numbers.nan_to_num(0, 0, 0)
        self._integrand = LineIntegrand(
            self._scored, sum(self._widths), self._numbers, not self._is_sampled
        )

    def _scored(self, fields: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The `Scorer`. Its `numbers` are a cluster's label, if any, and then the readouts."""
        sizes = [x.readout_size for x in self._students]
        label, *readouts = numbers.split([numbers.shape[1] - self._readout_size, *sizes], 1)
        theirs, *ours = fields.split(self._widths, 1)
        target = self._teacher.respond(theirs) if self._mixture is None else label
        each = zip(self._students, readouts, ours, strict=True)
        outputs = [student.with_scalars(readout).respond(x) for student, readout, x in each]
        output = outputs[0] if len(outputs) == 1 else torch.stack(outputs).mean(0)
        if len(outputs) > 1 and are_classifiers(self._teacher, *self._students):
            # A tie is a coin toss, so it is broken once each way.
            answers = sgn(output), -sgn(-output)
            scores = sum(self._function(x, target).double() for x in answers) / 2
        else:
            scores = self._function(output, target).double()
        return scores, torch.cat([output, target], 1)  # type: ignore[return-value]

    def __call__(
        self, name: str, state: State, rows: np.ndarray, sampling: Sampling
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and its error, over the leading axes of `state`.

        `state` has the students' rows and readouts, and `rows` the coordinates of the teacher's
        rows or of the clusters' means. `name` is for the warning where the mean is NaN.
        """
        shape = state.scalars.shape[:-1]
        rows = np.broadcast_to(rows, (*shape, *rows.shape[-2:]))
        is_finite = np.isfinite(state.Q.sum(-1) + state.scalars.sum(-1) + squares(rows).sum(-1))
        found = np.full((2, *shape), np.nan)
        if not is_finite.any():
            return found[0], found[1]
        state = State(state.coordinates, state.scatter, state.scalars[..., : self._readout_size])
        with np.errstate(all="ignore"):
            gaussians = self._gaussians(state[is_finite], rows[is_finite])
            neighbourhoods = _neighbourhoods(shape)[is_finite]
            mean, size, error = self._integrated(gaussians, neighbourhoods, sampling)
            is_unsure = error > np.maximum(UNSURE * size, NEGLIGIBLE)
        is_unknown = ~np.isfinite(mean + error) | (is_unsure & (not sampling.lines))
        if is_unknown.any():
            warn(
                f"{name} is NaN where its mean over the inputs cannot be found: the function is "
                "not finite there, changes too often, or has its mean from very rare inputs. A "
                "chance under a logarithm may need clamp(min=1e-300)."
            )
        found[:, is_finite] = np.where(is_unknown, np.nan, [mean, error])
        return found[0], found[1]

    def _integrated(
        self, parts: list[Gaussians], neighbourhoods: np.ndarray, sampling: Sampling
    ) -> np.ndarray:
        """The mean, the mean size and the error. States in one neighbourhood may be close."""
        if not self._is_sampled:
            return np.sum([by_quadrature(self._integrand, x, sampling.tolerance) for x in parts], 0)
        grid = self._across_teacher[1] if self._mixture is None else LineGrid()
        sampler = LineSampler(self._integrand, parts, grid, sampling.seed)
        states = np.arange(len(neighbourhoods))
        if sampling.lines:
            return sampler.on_lines(states, sampling.lines)
        each = np.split(states, np.flatnonzero(np.diff(neighbourhoods)) + 1)
        return np.hstack([sampler.to_one_percent(x) for x in each])

    def _gaussians(self, state: State, rows: np.ndarray) -> list[Gaussians]:
        """The law of the fields at each state, with the teacher's first."""
        count, generic = len(rows), generic_numbers(sum(self._widths)).numpy() - 1.4
        generic /= np.linalg.norm(generic)
        if self._mixture is None:
            factor = _factor(state, rows)
            direction = self._across_teacher[0] + _LEAN * generic if self._is_sampled else None
            axes = turned(factor, _between(factor) if direction is None else direction)
            return [Gaussians(1.0, np.zeros((count, len(generic))), axes, state.scalars)]
        (labels, priors, variances), found = self._mixture.on_host(), []
        factor, inverse = square_root(state.gram, np.sqrt(state.Q))
        for c in np.flatnonzero(priors):
            centre = dot(state.coordinates, rows[:, None, c])
            # The other clusters, and so the jumps, mostly lie towards the origin.
            direction = _unit(dot(inverse, centre[:, None])) + _LEAN * generic
            axes = turned(factor, direction if self._is_sampled else _between(factor))
            numbers = np.c_[np.tile(labels[c], (count, 1)), state.scalars]
            found.append(Gaussians(priors[c], centre, np.sqrt(variances[c]) * axes, numbers))
        return found

    @cached_property
    def _across_teacher(self) -> tuple[np.ndarray, LineGrid]:
        """The lines' direction and grid. Rare mistakes lie along the teacher's jumps."""
        factor = square_root(self._overlaps, np.sqrt(self._overlaps.diagonal()))[0]
        padded = np.pad(factor, (0, sum(self._widths[1:])))
        return best_lines(self._integrand, padded, len(factor), self._numbers.cpu().numpy())


def _neighbourhoods(shape: tuple[int, ...]) -> np.ndarray:
    """The number of each state's neighbourhood: up to `_NEIGHBOURS` along the last axis.

    In a simulation those are replicas, so no value depends on where the chunks of times end.
    """
    states = np.arange(math.prod(shape)).reshape(shape)
    along_last_axis = states % (shape[-1] if shape else 1)
    return states - along_last_axis % _NEIGHBOURS


def _factor(state: State, rows: np.ndarray) -> np.ndarray:
    """A factor of the covariance of the teacher's fields and the students'.

    The teacher's fields take only the first normals, and a small gap to them keeps its digits.
    """
    theirs, inverse = square_root(gram(rows, rows), np.sqrt(squares(rows)))
    basis = gram(inverse, rows.mT)
    along = gram(state.coordinates, basis)
    rest = State(state.coordinates - gram(along, basis.mT), state.scatter, state.scalars)
    ours = square_root(rest.gram, np.sqrt(rest.Q))[0]
    return np.block([[theirs, 0 * along.mT], [along, ours]])


def _between(factor: np.ndarray) -> np.ndarray:
    """A direction along which one or two fields each change at least as fast as across it."""
    first, last = _unit(factor[:, 0]), _unit(factor[:, -1])
    # Not quite between them, so that the lines do not run beside a level of their difference.
    return first + np.where(dot(first, last) < 0, -0.8, 0.8)[:, None] * last + 1e-3


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(squares(vectors)), 1e-300)[..., None]
