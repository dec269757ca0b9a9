"""The errors that are counted on inputs, with no formula: eps_test and eps_train.

Where eps_g has no formula, neither has eps_average, which is then counted with eps_test.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.messages import warn
from .._support.reproducibility import keyed_generator, next_seed
from ..dynamics.binary import unknown_errors
from ..dynamics.example import Dealer, build_signals
from ..dynamics.groups import by_learner
from ..dynamics.layout import Role
from ..dynamics.measures import in_teachers_basis, learner_state
from ..dynamics.model import Model
from ..dynamics.scoring import scores
from ..dynamics.state import State, gram
from ..dynamics.task import Task
from ..dynamics.variables import Values
from ..engines.base import Engine
from ..models.curves import are_signs
from ..models.inputs import DataInputs

Trials = Iterator[tuple[Tensor, Tensor]]  # batches of labels and student fields

_NUMBERS_AT_ONCE = 2**18
_MOST_POINTS, _MOST_KEPT_WEIGHTS = 32, 2**22
_UNPROVED = (
    "the teacher's torch operations do not show whether it answers only ±1. If it does, end its "
    "code with torchonline.sgn; if not, give it activation='linear'."
)


def _counts_on_inputs(task: Task) -> bool:
    """Whether a count needs real inputs and weights, because fields cannot be drawn."""
    return not task.inputs.is_gaussian or task.custom_teacher is not None


def reads_weights(task: Task, test_size: int) -> bool:
    """Whether measuring a point takes the weights."""
    is_tested = test_size > 0 and _counts_on_inputs(task)
    return task.inputs.is_binary or task.inputs.set_size > 0 or is_tested


def points_at_once(engine: Engine) -> int:
    """For how many points the weights may be kept. A training set is made once for them all."""
    numbers = engine.start.replicas * engine.model.rows * engine.model.size
    return min(_MOST_POINTS, max(1, _MOST_KEPT_WEIGHTS // numbers))


def advance(engine: Engine, stops: list[int], test_size: int) -> tuple[State, list[Tensor]]:
    """`Engine.advance`, with the weights at each stop if the counts need them."""
    if not reads_weights(engine.model.task, test_size):
        return engine.advance(stops), []
    states, weights = [], []
    for stop in stops:
        states.append(engine.advance([stop])[0])
        weights.append(engine.population(engine.start.replicas).weight)
    return State.stack(states), weights


def with_counted_errors(
    engine: Engine,
    state: State,
    weights: list[Tensor],
    stops: list[int],
    test_size: int,
    values: Values,
) -> Values:
    """Add the counted errors to the `values` of `state`. All are `[stop, replica, ...]`."""
    inputs = engine.model.inputs
    for point, rows in enumerate(weights if inputs.is_binary else ()):
        _blank_unknown_errors(engine.model, rows, {k: x[point, None] for k, x in values.items()})
    if inputs.has_generated_set:
        values = values | _on_training_set(engine, state, weights)
    if test_size or inputs.has_given_rows:
        each = [
            _at_point(engine, state[i], weights[i] if weights else None, stop, test_size)
            for i, stop in enumerate(stops)
        ]
        values = values | _stacked(each)
    return values


def _stacked(each: list[Values]) -> Values:
    return {name: np.stack([x[name] for x in each]) for name in each[0]}


def _blank_unknown_errors(model: Model, rows: Tensor, values: Values) -> None:
    """Set an error that one replica lacks to NaN in all: a mean over the others would mislead."""
    causes: dict[str, dict[str, None]] = {}
    for name, index, cause in unknown_errors(model, rows):
        if name in values:
            np.moveaxis(values[name], (0, 1), (-2, -1))[index] = np.nan
            causes.setdefault(cause, {})[name] = None
    for cause, names in causes.items():
        warn(
            f"The result has NaN for {', '.join(names)} where {cause}. A Trainer's test_size "
            "counts the error on binary inputs, as eps_test."
        )


class _Count:
    """One learner's errors in every replica, summed over batches of labels and fields."""

    def __init__(self, model: Model, state: State, index: int) -> None:
        self._model, self._student = model, model.learners[index].student
        self._readouts = torch.from_numpy(state.scalars[:, model.readout_of(index)]).to(
            model.device
        )
        self._classifies = model.task.is_classified_by(self._student)
        # A teacher's own code may turn out to answer otherwise than its trace has shown.
        self._checks_signs = model.task.custom_teacher is not None and self._student.is_classifier
        self._totals: dict[str, Tensor] = {}
        self._count, self._has_signs, self._ties = 0, True, 0.0

    def add(self, labels: Tensor, fields: Tensor) -> None:
        """Count `[replicas, inputs, units]` fields. The replicas may share their `labels`."""
        if self._checks_signs:
            self._has_signs &= are_signs(labels[labels != 0] if self._classifies else labels)
            self._ties += float((labels == 0).sum(1).double().mean())
        errors = scores(self._model.errors, self._classifies, self._answers(fields), labels)
        self._totals = {name: self._totals.get(name, 0) + x.sum(1) for name, x in errors.items()}
        self._count += fields.shape[1]

    def _answers(self, fields: Tensor) -> Tensor:
        student = self._student
        if student.has_head and student.readout is not None:
            # Otherwise the head's parameters would be copied for each input.
            return torch.vmap(student.head.respond)(fields, self._readouts)
        return student.with_scalars(self._readouts[:, None]).respond(fields)

    def means(self, ending: str) -> Values:
        """Each error function's mean, under its name with this ending."""
        means = {name + ending: x.cpu().numpy() / self._count for name, x in self._totals.items()}
        # On continuous inputs only rounding makes a tie, so many zeros are a third answer.
        has_ties = self._model.inputs.is_gaussian and self._ties > 1e-3 * self._count
        if self._checks_signs and (self._has_signs and not has_ties) != self._classifies:
            warn(f"eps{ending} is NaN where it could be off by a factor of 2: {_UNPROVED}")
            means[f"eps{ending}"].fill(np.nan)
        return means


def _on_training_set(engine: Engine, state: State, weights: list[Tensor]) -> Values:
    """The errors on the stored labels of each replica's set, `[point, replica, ...]`."""
    model, learners, done = engine.model, range(len(engine.model.learners)), 0
    counts = [[_Count(model, state[point], i) for i in learners] for point in range(len(weights))]
    students = torch.stack([rows[:, model.student_rows] for rows in weights])
    units = [learner.units for learner in model.learners]
    for size in _batches(model.inputs.set_size, 4 * students.shape[1:3].numel()):
        examples, done = engine.examples_of_set(students, range(done, done + size)), done + size
        # The labels come from the code that gives a rule its s.target, noise included.
        labels = build_signals(model.task.teacher, model.task, examples, Dealer(examples)).target
        for own, fields in zip(counts, examples.field, strict=True):
            for count, part in zip(own, fields.split(units, -1), strict=True):
                count.add(labels, part)
    return _stacked([by_learner(model, [x.means("_train") for x in own], 1) for own in counts])


def _at_point(engine: Engine, state: State, rows: Any, example: int, size: int) -> Values:
    """The errors of each replica and learner on data, or else on `size` fresh inputs."""
    model, task, inputs, each = engine.model, engine.model.task, engine.model.inputs, []
    aligned, teachers = in_teachers_basis(model, state)
    new_generator = partial(keyed_generator, task.device, engine.start.seed, "test", example)

    def tested(index: int, role: Role) -> Trials:
        """The test examples, which are the same for every learner and role."""
        own, generator = learner_state(model, aligned, index, role), new_generator()
        place = model.rows_of(index, role)
        if isinstance(inputs, DataInputs):
            return _on_data(model, rows, place, inputs.test_data, inputs.test_labels, 0, generator)
        if inputs.mixture is not None:
            return _on_clusters(task, own, teachers, size, generator)
        if _counts_on_inputs(task):
            return _on_inputs(model, rows, place, size, generator)
        return _on_fields(task, own, teachers, size, generator)

    for index, learner in enumerate(model.learners):
        trials = {}
        if inputs.has_given_rows:
            trials["_train"] = _on_data(
                model, rows, model.rows_of(index), inputs.data, inputs.labels, size, new_generator()
            )
        if inputs.held_out_count or not inputs.has_given_rows:
            trials["_test"] = tested(index, Role.STUDENT)
            if learner.averaging_rate is not None and task.why_not_gaussian:  # no formula gives it
                trials["_average"] = tested(index, Role.AVERAGE)
        values: Values = {}
        for ending, batches in trials.items():
            count = _Count(model, state, index)
            for labels, fields in batches:
                count.add(labels, fields)
            values |= count.means(ending)
        each.append(values)
    return by_learner(model, each, 1)


def _batches(size: int, numbers_each: int) -> Iterator[int]:
    batch = max(1, _NUMBERS_AT_ONCE // numbers_each)
    return (min(batch, size - first) for first in range(0, size, batch))


def _on_data(
    model: Model, rows: Tensor, place: slice, x: Any, y: Any, most: int, generator: torch.Generator
) -> Trials:
    """Yield labels and student fields for the rows `x`, with their labels `y` if they have any.

    If there are more than `most`, each replica samples that many. 0 stands for all.
    """
    weight, truth = rows[:, place], model.true_weights(rows)
    takes_all = not 0 < most < len(x)
    sets = 1 if takes_all and model.task.custom_teacher is None else len(rows)
    numbers_each, done = max(sets * model.size, weight.shape[:2].numel()), 0
    for count in _batches(len(x) if takes_all else most, numbers_each):
        at: Any = None, slice(done, done := done + count)
        if not takes_all:
            at = torch.randint(len(x), (sets, count), generator=generator, device=x.device)
        own = x[at].double().expand(sets, -1, -1)
        labels = _labels(model.task, truth, own, generator) if y is None else y[at]
        yield labels, own.squeeze(0) @ weight.mT


def _on_inputs(
    model: Model, rows: Tensor, place: slice, size: int, generator: torch.Generator
) -> Trials:
    """Yield labels and student fields for fresh N-dimensional inputs.

    Each replica has its own inputs, so that their scatter shows in the error bars.
    """
    task, inputs, replicas = model.task, model.inputs, len(rows)
    weight, truth = rows[:, place], model.true_weights(rows)
    sets = 1 if inputs.is_binary and task.custom_teacher is None else replicas
    if sets < replicas:
        # Each replica flips the inputs' components by random signs of its own. Whatever the shared
        # inputs are, that makes the counts unbiased and independent, for far fewer random numbers.
        signs = inputs.sample(replicas, generator).double()[:, None]
        weight, truth = weight * signs, truth * signs
    for count in _batches(size, max(sets * task.size, weight.shape[:2].numel())):
        x = inputs.sample(sets * count, generator).double().unflatten(0, (sets, count))
        yield _labels(task, truth, x, generator), x.squeeze(0) @ weight.mT


def _labels(task: Task, truth: Tensor, x: Tensor, generator: torch.Generator) -> Tensor:
    """The true teacher's answers without noise, for `[replicas or 1, inputs, N]`."""
    if task.custom_teacher is None:
        return task.teacher.respond(x.squeeze(0) @ truth.mT)
    return task.custom_labels(x.flatten(0, 1), next_seed(generator)).unflatten(0, x.shape[:2])


def _on_fields(
    task: Task, state: State, teachers: np.ndarray, size: int, generator: torch.Generator
) -> Trials:
    """Yield labels and student fields, drawing only the components of x that they depend on."""
    seen = min(task.truth_units, teachers.shape[-1])
    truth = torch.from_numpy(teachers[..., task.truth_rows, :seen]).to(task.device)
    student = _in_few_coordinates(state, seen).to(task.device)
    for z in _normals(student, size, generator):
        yield task.teacher.respond((truth @ z[:, :seen]).mT), (student @ z).mT


def _on_clusters(
    task: Task, state: State, means: np.ndarray, size: int, generator: torch.Generator
) -> Trials:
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
