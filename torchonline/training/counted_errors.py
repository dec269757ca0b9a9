"""The errors that are counted on inputs, with no formula: eps_test and eps_train."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .._support.messages import warn
from .._support.reproducibility import keyed_generator, next_seed
from ..dynamics.binary import unknown_errors
from ..dynamics.groups import by_learner
from ..dynamics.measures import in_teachers_basis, learner_state
from ..dynamics.model import Model
from ..dynamics.state import State, gram
from ..dynamics.task import Task
from ..dynamics.variables import Values
from ..engines.base import Engine
from ..models.curves import are_signs

_NUMBERS_AT_ONCE = 2**18
_UNPROVED = (
    "the teacher's torch operations do not show whether it answers only ±1. If it does, end its "
    "code with torchonline.sgn; if not, give it activation='linear'."
)


def needs_weights(task: Task) -> bool:
    return not task.inputs.is_gaussian or task.custom_teacher is not None


def reads_weights(task: Task, test_size: int) -> bool:
    """Whether the engine must pause at each point, because measuring it takes the weights."""
    return task.inputs.kind == "binary" or (test_size > 0 and needs_weights(task))


def with_counted_errors(
    engine: Engine, state: State, stops: list[int], test_size: int, values: Values
) -> Values:
    """Add the counted errors to the `values` of `state`. All are `[stop, replica, ...]`."""
    if engine.model.inputs.kind == "binary":
        _blank_unknown_errors(engine, values)
    if test_size:
        each = [counted_errors(engine, state[i], stop, test_size) for i, stop in enumerate(stops)]
        values = values | {name: np.stack([x[name] for x in each]) for name in each[0]}
    return values


def _blank_unknown_errors(engine: Engine, values: Values) -> None:
    """Set an error that one replica lacks to NaN in all: a mean over the others would mislead."""
    rows = engine.population(engine.start.replicas).weight
    causes: dict[str, dict[str, None]] = {}
    for name, index, cause in unknown_errors(engine.model, rows):
        if name in values:
            np.moveaxis(values[name], (0, 1), (-2, -1))[index] = np.nan
            causes.setdefault(cause, {})[name] = None
    for cause, names in causes.items():
        warn(
            f"The result has NaN for {', '.join(names)} where {cause}. A Trainer's test_size "
            "counts the error on binary inputs, as eps_test."
        )


def counted_errors(engine: Engine, state: State, example: int, size: int) -> Values:
    """The error of each replica and learner on `size` inputs.

    Where the task `needs_weights`, the engine must stand at `example`.
    """
    model, replicas, each = engine.model, engine.start.replicas, []
    rows = engine.population(replicas).weight if needs_weights(model.task) else None
    aligned, teachers = in_teachers_basis(model, state)
    name = "eps_test" if model.inputs.data is None else "eps_train"
    for index, learner in enumerate(model.learners):
        task, own = model.task, learner_state(model, aligned, index)
        generator = keyed_generator(task.device, engine.start.seed, "test", example)
        if task.inputs.mixture is not None:
            trials = _on_clusters(task, own, teachers, size, generator)
        elif rows is None:
            trials = _on_fields(task, own, teachers, size, generator)
        else:
            trials = _on_inputs(model, rows, index, size, generator)
        total, count = torch.zeros(replicas, dtype=torch.float64, device=task.device), 0
        student = learner.student.with_scalars(torch.from_numpy(own.scalars).to(total)[:, None])
        classifies = task.is_classified_by(student)
        may_be_other = task.custom_teacher is not None and student.is_classifier
        has_signs, ties = True, 0.0
        for labels, fields in trials:
            if may_be_other:
                has_signs &= are_signs(labels[labels != 0] if classifies else labels)
                ties += float((labels == 0).sum(1).double().mean())
            total += _errors(classifies, student.respond(fields), labels).sum(1)
            count += fields.shape[1]
        # On continuous inputs only rounding makes a tie, so many zeros are a third answer.
        has_signs &= not (task.inputs.is_gaussian and ties > 1e-3 * count)
        if may_be_other and has_signs != classifies:
            warn(f"{name} is NaN where it could be off by a factor of 2: {_UNPROVED}")
            total.fill_(torch.nan)
        each.append({name: total.cpu().numpy() / count})
    return by_learner(model, each, 1)


def _errors(classifies: bool, answers: Tensor, labels: Tensor) -> Tensor:
    """The error for each replica and input. A classifier's answer of 0 counts as a coin toss."""
    if classifies:
        return 0.5 * (1 - answers * labels).mean(-1)
    return 0.5 * (answers - labels).square().sum(-1)


def _batches(size: int, numbers_each: int) -> Iterator[int]:
    batch = max(1, _NUMBERS_AT_ONCE // numbers_each)
    return (min(batch, size - first) for first in range(0, size, batch))


def _on_inputs(
    model: Model, rows: Tensor, index: int, size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield labels and student fields for N-dimensional inputs.

    Each replica has its own inputs, so that their scatter shows in the error bars.
    """
    task, weight = model.task, rows[:, model.rows_of(index)]
    input_model, replicas, is_custom = task.inputs, len(rows), task.custom_teacher is not None
    truth = task.teacher_rows[task.truth_rows]
    if model.teacher_factor is not None:
        truth = model.teacher_factor @ rows[:, model.teacher_rows]
    takes_all_rows = input_model.data is not None and len(input_model.data) <= size
    sets = 1 if not is_custom and (takes_all_rows or input_model.kind == "binary") else replicas
    if sets < replicas and input_model.kind == "binary":
        # Each replica flips the inputs' components by random signs of its own. Whatever the shared
        # inputs are, that makes the counts unbiased and independent, for far fewer random numbers.
        signs = input_model.sample(replicas, generator).double()[:, None]
        weight, truth = weight * signs, truth * signs
    numbers_each = max(sets * task.size, weight.shape[:2].numel())
    if input_model.data is not None and takes_all_rows:
        parts = input_model.data.split(list(_batches(len(input_model.data), numbers_each)))
        batches = (part.double().expand(sets, -1, -1) for part in parts)
    else:
        batches = (
            input_model.sample(sets * count, generator).double().unflatten(0, (sets, count))
            for count in _batches(size, numbers_each)
        )
    for x in batches:
        if is_custom:
            labels = task.custom_labels(x.flatten(0, 1), next_seed(generator))
            yield labels.unflatten(0, x.shape[:2]), x @ weight.mT
        else:
            x = x.squeeze(0)
            yield task.teacher.respond(x @ truth.mT), x @ weight.mT


def _on_fields(
    task: Task, state: State, teachers: np.ndarray, size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield labels and student fields, drawing only the components of x that they depend on."""
    seen = min(task.truth_units, teachers.shape[-1])
    truth = torch.from_numpy(teachers[..., task.truth_rows, :seen]).to(task.device)
    student = _in_few_coordinates(state, seen).to(task.device)
    for z in _normals(student, size, generator):
        yield task.teacher.respond((truth @ z[:, :seen]).mT), (student @ z).mT


def _on_clusters(
    task: Task, state: State, means: np.ndarray, size: int, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield labels and student fields, which scatter around the fields of the clusters' means."""
    mixture, student = task.inputs.mixture, _in_few_coordinates(state, 0).to(task.device)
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
    """Yield Gaussian numbers, `[replica, coordinate, input]`, for `size` inputs in all."""
    replicas, _, width = student.shape
    for count in _batches(size, replicas * width):
        yield torch.randn(
            replicas, width, count, generator=generator, dtype=torch.float32, device=student.device
        ).double()
