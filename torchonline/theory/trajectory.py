"""From a student's weights to the ODE's coordinates, along the ODE, and back to weights."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..dynamics.law import Law
from ..dynamics.observables import divergence_bound, largest_square, order_parameters
from ..dynamics.span import Span
from ..dynamics.state import State, split_coordinates
from .averages.base import Averages, Setting
from .averages.sampler import Sampler
from .budget import Budget
from .distance import Distance
from .events import Events
from .stepping import Steps, follow
from .velocity import Accuracy, Velocity

_VISITS = 6


@dataclass(frozen=True)
class Snapshot:
    """The moving rows are `mean`, plus a part that is orthogonal to every fixed vector.

    That is all that a later teacher can see of them, so the theory runs on across a switch.
    """

    mean: Tensor  # float64 [rows, N]
    scatter: np.ndarray  # [rows, rows]: the Gram matrix of the other part
    scalars: np.ndarray  # θ

    @staticmethod
    def of(weight: Tensor, scalars: Tensor) -> "Snapshot":
        """A student whose weights are known."""
        return Snapshot(weight, np.zeros((len(weight), len(weight))), scalars.cpu().numpy())


@dataclass(frozen=True)
class Trajectory:
    states: State  # [t, ...] in the span of the fixed rows; NaN once diverged
    eps_g: np.ndarray
    diverged_at: float | None
    end: Snapshot
    visits: list[tuple[float, State]] = field(default_factory=list)  # a few places on the way
    method: str = ""  # "analytic" or "numeric"
    error: float = 0.0  # an estimate of the largest absolute error of eps_g

    def deviation(self, other: "Trajectory") -> np.ndarray:
        """How far eps_g differs at each time; 0 once either has diverged."""
        return np.nan_to_num(np.abs(self.eps_g - other.eps_g))


class ODE:
    """A law with its start and its sample times, to be solved with any averages.

    The coordinates' directions span the fixed rows, and then what those leave of the start.
    """

    def __init__(self, law: Law, start: Snapshot, times: np.ndarray, budget: Budget) -> None:
        self.law, self.times = law, times
        turned, size = law.span.to_basis(start.mean.to(law.device)), law.span.size
        self._rest = Span(turned[:, size:]) if size < law.size else None
        parts = [turned[:, :size], *([] if self._rest is None else [self._rest.coordinates])]
        self.start = State(torch.cat(parts, 1).cpu().numpy(), start.scatter, start.scalars)

        extra = self.start.coordinates.shape[1] - size
        fixed = np.pad(law.span.coordinates.cpu().numpy(), ((0, 0), (0, extra)))
        self.setting = Setting(law, fixed, Distance(law.problem, fixed, self.start), budget)
        self.sampler = Sampler(self.setting)
        self._events = Events(self.sampler, self.start, times[0], times[-1])

    def solve(self, averages: Averages, accuracy: Accuracy) -> Trajectory:
        law, velocity = self.law, Velocity(self.setting, averages, accuracy, self.start)
        # The bound grows as (1 + t)², and is needed after every step.
        bound = float(divergence_bound(law.problem, float(largest_square(self.start)), 0.0))

        def has_diverged(t: float, y: np.ndarray) -> bool:
            return not largest_square(velocity.unpack(y)) <= bound * (1 + t) ** 2

        steps = follow(velocity, self.times, has_diverged, self._events)
        found = velocity.unpack(steps.vectors)
        coordinates, scatter = found.coordinates, found.scatter
        if law.spherical:  # the ODE keeps the lengths only to its tolerance
            scale = np.sqrt(self.start.Q / found.Q)
            coordinates = coordinates * scale[..., None]
            scatter = scatter * (scale[..., None] * scale[:, None])
        inside, outside = split_coordinates(coordinates, law.span.size)
        states = State(inside, outside + scatter, found.scalars)
        end = Snapshot(self._weight(coordinates[-1]), scatter[-1].copy(), found.scalars[-1].copy())
        eps_g = order_parameters(law.problem, states)["eps_g"]
        return Trajectory(states, eps_g, steps.diverged_at, end, _visits(steps, velocity))

    def _weight(self, coordinates: np.ndarray) -> Tensor:
        """The rows with these coordinates, in N dimensions."""
        span, given = self.law.span, torch.tensor(coordinates, device=self.law.device)
        turned = given.new_zeros(len(given), self.law.size)
        turned[:, : given.shape[1]] = given
        if self._rest is not None:
            turned[:, span.size :] = self._rest.from_basis(turned[:, span.size :])
        return span.from_basis(turned).contiguous()


def _visits(steps: Steps, velocity: Velocity) -> list[tuple[float, State]]:
    """Some steps from all over, and some from just after events, where the law may be another."""
    count = len(steps.middles) - (steps.diverged_at is not None)
    spread = np.linspace(0, count - 1, _VISITS).astype(int)
    after_events = np.random.default_rng(0).permutation(steps.after_events)[: 2 * _VISITS]
    chosen = (steps.middles[i] for i in sorted({*spread, *after_events}) if 0 <= i < count)
    return [(t, velocity.unpack(y)) for t, y in chosen]
