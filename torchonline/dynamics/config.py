"""What the user gave to describe a model, before any check."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from ..models import Student, Teacher
from .description import Teachers, starting_weight
from .variables import student_key

Students = Student | Mapping[str, Student]


@dataclass(frozen=True, eq=False)
class Config:
    """Who learns what from whom, in the words of `Trainer`'s arguments."""

    student: Students
    teacher: Teachers
    rule: Any
    inputs: Any = "gaussian"
    _: KW_ONLY
    watch: Mapping[str, Teacher] | None = None
    batch_size: int = 1
    learns_from: Any = None
    vote: Any = None
    observe: Any = None
    errors: Any = None

    @property
    def students(self) -> dict[str | None, Student]:
        """By name. A student that was not given in a dict has the name None."""
        if isinstance(self.student, Mapping | torch.nn.ModuleDict):
            return dict(self.student.items())
        return {None: self.student}

    @property
    def starts_from_modules(self) -> bool:
        """Whether the replicas start from the students' own weights."""
        return True

    @property
    def drifting_weight(self) -> Tensor:
        """Only a lone teacher can drift."""
        assert isinstance(self.teacher, Teacher)
        return self.teacher.weight

    def starting_weight(self) -> Tensor:
        """The students' units, one after another."""
        return torch.cat([starting_weight(x, student_key(k)) for k, x in self.students.items()])
