"""The labels of a teacher unit that answers ±1 and changes its answer at any fields.

A reversed wedge is one. Up to a constant, such an activation is Σ h sgn(z − a), over its jumps at
the standardised fields a, with h = ±1. The closed forms for a sign teacher then hold with another
pull and another angle.
"""

from typing import NamedTuple

import numpy as np

from ..._support.gaussian.adaptive import Unresolved
from ..._support.gaussian.responses import mesh_for
from ...dynamics.lesson import Lesson
from ...dynamics.state import squares

_MOST_JUMPS = 1000
_LEAST_ERROR = 1e-5  # of the best sign unit. `angles` would lose the digits of a smaller one.


class StepLabels(NamedTuple):
    """The jumps of a teacher's activation, for each member that is shown."""

    levels: np.ndarray  # [members, jumps]: a. The field includes the teacher's noise.
    signs: np.ndarray  # [jumps]: h

    @staticmethod
    def of(lesson: Lesson) -> "StepLabels | None":
        """The jumps, for one unit that learns from such a teacher whose trace shows them all."""
        from scipy.special import erfc

        task, teacher = lesson.task, lesson.task.teacher
        is_step = callable(teacher.activation) and teacher.is_classifier and teacher.readout is None
        if not is_step or task.has_tutor or not lesson.student.units == teacher.units == 1:
            return None
        T = squares(task.teacher_coordinates[task.shown_rows])
        deviations = np.sqrt(T + teacher.noise_var)
        try:
            mesh = mesh_for(teacher.curve, deviations.max())
        except Unresolved:
            return None
        is_exact = not (mesh.is_blind or mesh.degree) and (abs(mesh.values) == 1).all()
        if not (is_exact and T.all()) or len(mesh.values) > _MOST_JUMPS:
            return None
        levels, signs = mesh.edges[1:-1] / deviations[:, None], np.diff(mesh.values) / 2
        best_errors = (1 - abs(erfc(abs(levels) / np.sqrt(2)) @ signs)) / 2
        return StepLabels(levels, signs) if best_errors.min() > _LEAST_ERROR else None

    @property
    def pulls(self) -> np.ndarray:
        """Each member's ⟨σ z⟩, as a share of a sign teacher's."""
        return np.exp(-(self.levels**2) / 2) @ self.signs

    def angles(self, angles: np.ndarray) -> np.ndarray:
        """π times the chance that sign units at these angles, `[members, units]`, disagree with σ.

        For a field u at the angle θ, ⟨sgn u sgn(z − a)⟩ = 4 T(a, cot θ), with Owen's function T.
        """
        from scipy.special import owens_t

        slopes = np.tan(np.pi / 2 - angles)[..., None]
        return np.pi / 2 - 2 * np.pi * owens_t(self.levels[:, None], slopes) @ self.signs
