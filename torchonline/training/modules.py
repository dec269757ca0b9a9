"""Writes replica 0 into the user's modules, and later tells whether they were changed since."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._support.fingerprints import same_values
from ..dynamics.config import Config
from ..dynamics.model import Model
from ..models import Student
from ..models.perceptron import out_of_range


class Left(NamedTuple):
    """What a fit left in the modules. The lists have an entry for each learner."""

    weights: tuple[Tensor, ...] = ()
    readouts: tuple[Tensor | None, ...] = ()
    teacher: Tensor | None = None  # where it is among the moving rows
    example: int = 0
    rescaled: torch.dtype | None = None  # that of a student which could not hold its length

    def has_weights_of(self, given: Config) -> bool:
        students = given.students.values()
        return len(students) == len(self.weights) and all(
            isinstance(student, Student)
            and int(student.examples_seen) == self.example
            and same_values(weight, student.weight)
            for student, weight in zip(students, self.weights, strict=True)
        )

    def has_readouts_of(self, given: Config) -> bool:
        return all(map(same_values, self.readouts, (x.readout for x in given.students.values())))

    def has_teacher_of(self, given: Config) -> bool:
        weight = getattr(given.teacher, "weight", None)
        return self.teacher is not None and same_values(self.teacher, weight)


def write_back(
    given: Config,
    model: Model,
    rows: Tensor,
    exponents: Tensor,
    scalars: Tensor,
    example: int,
) -> Left:
    """The tensors are one replica's. Row i is exp(`exponents[i]`) times `rows[i]`."""
    students, rescaled, teacher = list(given.students.values()), None, None
    for index, student in enumerate(students):
        own, dtype = rows[model.rows_of(index)], student.weight.dtype
        real = own * exponents[model.rows_of(index), None].nan_to_num(-torch.inf, 0, 0).exp()
        typical = own.abs().mean(-1, keepdim=True)
        is_rescaled = (out_of_range(real, dtype) | (~real.any(-1) & own.any(-1)))[:, None]
        _write(
            student.weight,
            torch.where(is_rescaled, own * (typical.clamp(1e-15, 1e15) / typical), real),
        )
        _write(student.examples_seen, torch.tensor(example))
        if model.learners[index].trains_readout:
            _write_readout(student, scalars[model.scalars_of(index)] + 0 * own[:, 0])
        rescaled = dtype if is_rescaled.any() else rescaled
    if model.teacher_factor is not None:
        _write(given.drifting_weight, model.teacher_factor @ rows[model.teacher_rows])
        teacher = given.drifting_weight.detach().clone()
    readouts = (x.readout if x.readout is None else x.readout.detach().clone() for x in students)
    weights = (student.weight.detach().clone() for student in students)
    return Left(tuple(weights), tuple(readouts), teacher, example, rescaled)


def _write(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def _write_readout(student: Student, values: Tensor) -> None:
    if isinstance(student.readout, torch.nn.Parameter):
        _write(student.readout, values)
    else:  # not in place, since the user may have given the teacher the same tensor
        student.readout = values.to(student.weight.dtype)
