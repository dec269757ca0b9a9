"""Finds where single steps are too large for a run at this N to follow the ODE.

The ODE leaves out the square of a step. That matters where an episode, or one example's shrinkage
or mixing, replaces a noticeable share of a row, and where a random shrinkage or mixing scatters it.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch

from ..._support.gaussian import cubature
from ...dynamics.lesson import Lesson
from ...dynamics.measures import in_teachers_basis
from ...dynamics.model import Model
from ...dynamics.state import State
from ..averages.method import probes_of
from ..averages.probe import RuleProbe
from ..averages.sequences import cloud_of
from ..budget import WORK, Budget, Doubt
from .memory_chains import MemoryChains, mean_variance

_MOST = 0.05  # of the share that a step replaces, and of the scatter's share of the squared error
_POINTS, _TIMES = 2**11, 5

# Gives a learner's response to its own rows, and A − diag λ for some examples, at a time and state.
Steps = Callable[[float, State], tuple[np.ndarray, np.ndarray]]


def large_steps(model: Model, times: np.ndarray, states: State) -> Doubt | None:
    """The time after which steps are too large on the path `states`, if there is one."""
    if len(times) < 2 or not any(map(_may_be_large, model.lessons)):
        return None
    states, teachers = in_teachers_basis(model, states)
    probes = probes_of(model, teachers, states[0], Budget(WORK))
    chains = cache(partial(MemoryChains, model, teachers, states[0]))
    checks: dict[RuleProbe, Steps] = {
        x: _CloudSteps(x) if x.lesson.memory_shape is None else partial(chains().steps, x.index)
        for x in probes
        if _may_be_large(x.lesson)
    }
    # A student that starts at zero soon forgets its first steps, which are large beside it.
    elapsed, trusted = times - times[0], times[0]
    wanted = np.geomspace(min(1, elapsed[-1]), elapsed[-1], _TIMES)
    for at in np.unique(np.searchsorted(elapsed[:-1], wanted)):
        if not np.isfinite(states[at].Q).all():
            break
        for probe, steps in checks.items():
            if cause := _cause(
                model, probe, states[at], elapsed[at], *steps(times[at], states[at])
            ):
                return Doubt(trusted, f"at N = {model.size:,} {cause}, which the ODE leaves out")
        trusted = times[at]
    return None


def _may_be_large(lesson: Lesson) -> bool:
    shrinkage = lesson.sample_update.shrinkage
    is_small = (
        not isinstance(shrinkage, torch.Tensor) and abs(shrinkage) <= _MOST * lesson.task.size
    )
    return (lesson.length or 1) > 1 or lesson.mixes or not is_small


class _CloudSteps:
    """The `Steps` of a rule without a memory, on Sobol points."""

    def __init__(self, probe: RuleProbe) -> None:
        self._cloud = cloud = cloud_of(probe)
        count = cubature.sobol_size(_POINTS, cloud.views, probe.width)
        points = cubature.sobol_blocks(cloud.views, count, probe.width, cloud.own_axes, 0)
        self._points, self._weights = torch.from_numpy(points), torch.full((1, 1), 1 / count)

    def __call__(self, t: float, state: State) -> tuple[np.ndarray, np.ndarray]:
        cloud, probe = self._cloud, self._cloud.probe
        own = probe.facing(state)
        answers = cloud.answers(t, own, field_map := cloud.field_map(own), self._points)
        response = cloud.moments(field_map, self._points, self._weights.double(), answers).response
        mixing = probe.split_extras(answers[1:].flatten(1, 2).swapaxes(0, 1).numpy())[0]
        return response, np.zeros((1, *response.shape)) if mixing is None else mixing


def _cause(
    model: Model,
    probe: RuleProbe,
    state: State,
    elapsed: float,
    response: np.ndarray,
    mixing: np.ndarray,
) -> str | None:
    """What is too large at this state, which a run has taken the time `elapsed` to reach."""
    own, lesson, length = probe.facing(state), probe.lesson, probe.lesson.length or 1
    mean = mixing.mean(0)
    pull = np.abs(np.linalg.eigvals(np.nan_to_num(response * mean_variance(model) + mean))).max()
    if (share := (length - 1) * pull / model.size) > _MOST:
        return f"one episode of {lesson.name} takes a student {share:.0%} of its way"
    share = np.abs(np.linalg.eigvals(np.nan_to_num(mean))).max() / model.size
    if model.batch_size == 1 and share > 2 * _MOST:  # the theory of batches has their steps
        return f"the shrinkage or mixing of {lesson.name} replaces {share:.0%} of a unit at once"

    # A shrinkage moves a sign unit's length, but not its angle.
    is_length = probe.distance.is_angle and not lesson.mixes
    gaps = own.Q if is_length else np.fmin(probe.distance.of_rows(own) ** 2, own.Q)
    noise = ((mixing - mean) @ own.gram * (mixing - mean)).sum(-1).mean(0)
    scatter = length * noise / model.size / max(1 / elapsed, 2 * pull)
    if (scatter > _MOST * gaps + 1e-20 * own.Q).any() and not (
        is_length and lesson.student.spherical
    ):
        return f"the shrinkage or mixing of {lesson.name} is so random that it scatters the runs"
    return None
