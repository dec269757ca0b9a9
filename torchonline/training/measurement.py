"""eps_test: the error counted on fresh inputs, with no formula."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from .._support.seeds import keyed_generator, next_seed
from ..dynamics.measures import beside_teachers, by_learner, learner_state
from ..dynamics.problem import Problem
from ..dynamics.process import Process
from ..dynamics.state import State, gram
from ..engines.base import Engine

_NUMBERS_AT_ONCE = 2**18
_MOST_TEST_INPUTS = 10**9


def check_test_size(test_size: Any) -> int:
    size = arguments.integer("test_size", test_size, 0)
    if size > _MOST_TEST_INPUTS:
        raise ValueError(
            f"test_size={size:,} is past the limit of {_MOST_TEST_INPUTS:,}. Each point measures "
            "every replica on that many inputs, and 10⁶ already give three digits."
        )
    return size


def needs_weights(problem: Problem) -> bool:
    return not problem.inputs.is_gaussian or problem.custom_teacher is not None


def measure_error(engine: Engine, state: State, example: int, size: int) -> np.ndarray:
    """For each replica and learner. Where `needs_weights`, the engine must stand at `example`."""
    process, replicas, each = engine.process, engine.start.replicas, []
    rows = engine.population(replicas).weight if needs_weights(process.problem) else None
    aligned, teachers = beside_teachers(process, state)
    for index, learner in enumerate(process.learners):
        problem, own = learner.problem, learner_state(process, aligned, index)
        generator = keyed_generator(problem.device, engine.start.seed, "test", example)
        if problem.inputs.mixture is not None:
            trials = _on_clusters(problem, own, teachers, size, generator)
        elif rows is None:
            trials = _on_fields(problem, own, teachers, size, generator)
        else:
            trials = _on_inputs(process, rows, index, size, generator)
        total = torch.zeros(replicas, dtype=torch.float64, device=problem.device)
        student = problem.student.with_scalars(torch.from_numpy(own.scalars).to(total)[:, None])
        for labels, fields in trials:
            answers = student.respond(fields)
            if problem.student.sign_outputs and problem.teacher.sign_outputs:
                total += (answers * labels <= 0).sum((1, 2)).double() / problem.student.outputs
            else:
                total += 0.5 * (answers - labels).square().sum((1, 2))
        each.append({"eps_test": total.cpu().numpy() / size})
    return by_learner(process, each, 1)["eps_test"]


def _batches(size: int, numbers_each: int) -> Iterator[int]:
    batch = max(1, _NUMBERS_AT_ONCE // numbers_each)
    return (min(batch, size - first) for first in range(0, size, batch))


def _on_inputs(
    process: Process, rows: Tensor, index: int, size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """N-dimensional inputs, which the replicas share."""
    problem, weight = process.problem, rows[:, process.rows_of(index)]
    truth = problem.teacher_rows[problem.truth_rows]
    if process.teacher_factor is not None:
        truth = process.teacher_factor @ rows[:, process.teacher_rows]
    for count in _batches(size, max(problem.size, weight.shape[:2].numel())):
        x = problem.inputs.sample(count, generator).double()
        if problem.custom_teacher is None:
            labels = problem.teacher.respond(x @ truth.mT)
        else:
            labels = problem.custom_labels(x, next_seed(generator))
        yield labels, x @ weight.mT


def _on_fields(
    problem: Problem, state: State, teachers: np.ndarray, size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Only the components of Gaussian inputs that the truth and the student see."""
    seen = min(problem.truth_units, teachers.shape[-1])
    truth = torch.from_numpy(teachers[..., problem.truth_rows, :seen]).to(problem.device)
    student = _in_few_coordinates(state, seen).to(problem.device)
    for z in _normals(student, size, generator):
        yield problem.teacher.respond((truth @ z[:, :seen]).mT), (student @ z).mT


def _on_clusters(
    problem: Problem, state: State, means: np.ndarray, size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Likewise, around the fields of the means."""
    mixture, student = problem.inputs.mixture, _in_few_coordinates(state, 0).to(problem.device)
    assert mixture is not None
    centres = torch.from_numpy(gram(means, state.coordinates)).to(student)
    replicas = torch.arange(len(student), device=student.device)[:, None]
    for z in _normals(student, size, generator):
        clusters = mixture.draw((len(z), z.shape[-1]), generator)
        noise = mixture.deviations[clusters, None] * (student @ z).mT
        yield mixture.labels[clusters], centres[replicas, clusters] + noise


def _in_few_coordinates(state: State, kept: int) -> Tensor:
    """The rows' first `kept` coordinates, and a factor of the rest. They stay on the host."""
    inside, outside = (
        torch.from_numpy(part).nan_to_num(0, 0, 0).clamp(-largest, largest)  # for diverged replicas
        for part, largest in ((state.coordinates, 1e150), (state.scatter, 1e300))
    )
    variances, directions = torch.linalg.eigh(inside[..., kept:] @ inside[..., kept:].mT + outside)
    return torch.cat([inside[..., :kept], directions * variances.clamp(min=0).sqrt()[:, None]], -1)


def _normals(student: Tensor, size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """`[replica, coordinate, input]`, for `size` inputs in all."""
    replicas, _, width = student.shape
    for count in _batches(size, replicas * width):
        yield torch.randn(
            replicas, width, count, generator=generator, dtype=torch.float32, device=student.device
        ).double()
