"""From what the user gave to a checked `Process`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support import arguments
from ..models import Student, Teacher
from ..rules.followers import split
from . import checks, observe
from .description import Task, describe, starting_scalars, starting_weight
from .law import Law
from .learner import Learner, Lesson
from .measures import sample_overlaps
from .problem import Network, Problem, takes_majority
from .process import Process
from .span import factorised
from .variables import check_label, student_key

Students = Student | Mapping[str, Student]
_LARGEST_BATCH = 10**15  # examples are counted in float64


class Arrangement(NamedTuple):
    """Who learns what from whom, in the words of `Trainer`'s arguments."""

    student: Students
    teacher: Task
    rule: Any
    inputs: Any = "gaussian"
    watch: Mapping[str, Teacher] | None = None
    batch_size: int = 1
    learns_from: Any = None
    vote: Any = None
    observe: Any = None

    @property
    def students(self) -> dict[str | None, Student]:
        """By name. A student that was not given in a dict has the name None."""
        if isinstance(self.student, Mapping | torch.nn.ModuleDict):
            return dict(self.student.items())
        return {None: self.student}

    @property
    def drifting_weight(self) -> Tensor:
        """Only a lone teacher can drift."""
        assert isinstance(self.teacher, Teacher)
        return self.teacher.weight

    def starting_weight(self) -> Tensor:
        """The students' units, one after another."""
        return torch.cat([starting_weight(x, student_key(k)) for k, x in self.students.items()])


class Past(NamedTuple):
    """What a later fit has to know of the one before."""

    process: Process | None = None  # its checks and traces are kept for rules that have not changed
    t: float = 0.0
    runs_on: bool = False  # then the modules are no initial condition, and may hold NaN
    readouts_differ: bool = False  # between the replicas
    keeps_teacher: bool = False  # whether each replica goes on with its own drifted teacher


def check(given: Arrangement, past: Past = Past()) -> Process:  # noqa: B008
    """Refuse what cannot be run. Call it under `plain_torch`."""
    students = _students(given)
    rules, tutors = _rules(given.rule, students), _tutors(given.learns_from, students)
    problems = [
        describe(student, given.teacher, given.inputs, given.watch, student_key(name))
        for name, student in students.items()
    ]
    _refuse_shared_weights(students)
    factor = _teacher_factor(problems[0], past)
    moving = _moving_tensors(given, problems, factor is not None)
    learners = []
    for index, (name, student) in enumerate(students.items()):
        problem = replace(problems[index], moving_tensors=moving)
        if not past.runs_on:
            starting_scalars(problem)
        weight = (
            student.weight.double() if past.runs_on else starting_weight(student, problem.label)
        )
        rule, beta, rate = split(rules[index])
        lessons = _lessons(
            index, problem, [(i, problems[i]) for i in tutors[index]], rule, weight, past
        )
        is_readout_free = past.readouts_differ or any(x.law.moves_scalars for x in lessons)
        if is_readout_free and problem.student.is_classifier and student.readout is not None:
            problem = replace(problem, student=replace(problem.student, is_classifier=False))
        learners.append(Learner(name, rules[index], problem, lessons, beta or 0.0, rate))

    process = Process(
        learners=tuple(learners),
        batch_size=arguments.integer("batch_size", given.batch_size),
        teacher_factor=factor,
        voters=_voters(given.vote, learners),
        observables={},
    )
    _refuse_unsupported(process)
    if given.observe is None:
        return process
    sample = sample_overlaps(process)
    functions = observe.check_observables(given.observe, sample)
    if stale := observe.stale_reads(functions, sample, moving):
        raise ValueError(
            f"A function in observe reads {stale}, which keeps its starting value until the fit "
            "ends. Read o.R, o.Q, o.T or o.readout."
        )
    return replace(process, observables=functions)


def is_unchanged(process: Process) -> bool:
    """Whether every rule still computes what it did when it was checked."""
    return all(map(checks.is_unchanged, process.laws))


def _students(given: Arrangement) -> dict[str | None, Student]:
    if isinstance(given.student, list | tuple):
        raise TypeError("Several students go in a dict, by name: {'first': ..., 'second': ...}.")
    students = given.students
    if given.student is not students.get(None) and not (
        students and all(isinstance(name, str) and name for name in students)
    ):
        raise TypeError(
            f"A dict of students needs at least one, and text as each name; got {list(students)}."
        )
    for name in filter(None, students):
        check_label("A learner", name)
    return students


def _refuse_shared_weights(students: Mapping[str | None, Student]) -> None:
    owners: dict[int, str | None] = {}
    for name, student in students.items():
        if (first := owners.setdefault(student.weight.data_ptr(), name)) != name:
            raise ValueError(
                f"{student_key(first)} and {student_key(name)} are one module, or share their "
                "weights. Give each its own, such as copy.deepcopy(student)."
            )


def _known(name: Any, students: Sequence[str | None], where: str) -> int:
    if None in students:
        raise ValueError(f"{where} names learners, so student must be a dict of them, by name.")
    if not isinstance(name, str) or name not in students:
        raise ValueError(
            f"{where} names {name!r}, but the learners are {', '.join(map(repr, students))}."
        )
    return students.index(name)


def _rules(rule: Any, students: Mapping[str | None, Student]) -> list[Any]:
    if not isinstance(rule, Mapping):
        return [rule] * len(students)
    for name in rule:
        _known(name, list(students), "rule")
    if missing := [name for name in students if name not in rule]:
        raise ValueError(
            f"rule has no entry for {student_key(missing[0])}. To keep a learner as it is, give it "
            "Hebbian(0)."
        )
    return [rule[name] for name in students]


def _tutors(learns_from: Any, students: Mapping[str | None, Student]) -> list[list[int]]:
    names, tutors = list(students), [[] for _ in students]  # type: ignore[var-annotated]
    if not isinstance(learns_from, Mapping | None):
        raise TypeError(
            f"learns_from must be a dict such as {{'pupil': 'tutor'}}, got {learns_from!r}."
        )
    for pupil, own in (learns_from or {}).items():
        listed = own if isinstance(own, list | tuple) else [own]
        if not listed:
            raise ValueError(
                f"learns_from[{pupil!r}] is empty. Leave it out, and it learns from the teacher."
            )
        index = _known(pupil, names, "learns_from")
        tutors[index] = [_known(name, names, f"learns_from[{pupil!r}]") for name in listed]
    return tutors


def _voters(vote: Any, learners: list[Learner]) -> tuple[int, ...]:
    if vote is None:
        return ()
    is_weighted = isinstance(vote, Mapping) and not all(
        isinstance(x, Student) for x in vote.values()
    )
    if (
        is_weighted
        or isinstance(vote, str)
        or not hasattr(vote, "__iter__")
        or not (listed := list(vote))
    ):
        raise TypeError(f"vote must be a list of learners' names, got {vote!r}.")
    voters = [_known(name, [learner.name for learner in learners], "vote") for name in listed]
    if len(set(voters)) < len(voters):
        raise ValueError(f"vote names a learner twice: {listed}.")
    problem = learners[0].problem
    if reason := problem.why_not_gaussian:
        raise ValueError(f"vote records errors that follow from overlaps, but {reason}.")
    if problem.inputs.mixture is not None:
        raise ValueError(
            "vote has no formula for the errors on Clusters, whose fields have a mean. Leave vote "
            "out, or make the voters the units of one student with readout='mean'."
        )
    networks = [learners[i].problem.student for i in voters]
    if any(x.sign_outputs for x in networks) and not takes_majority(networks, problem.teacher):
        raise ValueError(
            "vote takes the majority where the voters and the teacher all have sign outputs, and "
            "the mean where no voter has; it cannot mix the two."
        )
    return tuple(voters)


def _teacher_factor(problem: Problem, past: Past) -> Tensor | None:
    if past.keeps_teacher:
        assert past.process is not None
        return past.process.teacher_factor.to(problem.device)  # type: ignore[union-attr]
    return factorised(problem.teacher_rows[problem.truth_rows])[0] if problem.drift else None


def _moving_tensors(
    given: Arrangement, problems: list[Problem], teacher_moves: bool
) -> dict[str, Tensor]:
    found = {label: x for problem in problems for label, x in problem.moving_tensors.items()}
    return found | ({"teacher.weight": given.drifting_weight} if teacher_moves else {})


def _lessons(
    index: int,
    problem: Problem,
    tutors: list[tuple[int, Problem]],
    rule: Any,
    weight: Tensor,
    past: Past,
) -> tuple[Lesson, ...]:
    def law_of(problem: Problem) -> Law:
        before = () if past.process is None else past.process.learners[index : index + 1]
        earlier = next((learner.law for learner in before), None)
        return checks.check(problem, rule, weight, past.t, earlier, past.readouts_differ)

    if not tutors:
        return (Lesson(law_of(problem), None),)
    laws: dict[Any, Law] = {}
    for tutor, other in tutors:
        if tutor == index and other.student.noise_var:
            raise ValueError(
                f"{problem.label} learns from itself, so its label would be its own output, noise "
                "included. Set its noise_var to 0, and draw the noise in the rule with s.randn."
            )
        if _kind(other.student) not in laws:
            laws[_kind(other.student)] = law_of(problem.taught_by(other.student))
    return tuple(Lesson(laws[_kind(other.student)], tutor) for tutor, other in tutors)


def _kind(network: Network) -> tuple[Any, ...]:
    activation = network.activation if isinstance(network.activation, str) else id(network)
    return network.units, activation, network.readout is None, network.noise_var


def _refuse_unsupported(process: Process) -> None:
    if process.batch_size > _LARGEST_BATCH:
        raise ValueError(f"batch_size must be at most 10¹⁵, got {process.batch_size}.")
    if process.changes_weights and (process.names or process.batch_size > 1):
        name = next(law.name for law in process.laws if law.changes_weights)
        raise ValueError(
            f"{name} is a WeightRule, which can train neither a dict of students nor in batches. "
            "Write it as a Rule or a StatefulRule."
        )
    is_turning = process.teacher_factor is not None and process.inputs.spectrum is not None
    if is_turning and "R_J" in process.reads:
        raise ValueError(
            "The rule reads s.R_J, which needs the variance of the teacher's field. With a "
            "covariance, that changes as the teacher drifts. Read s.R and s.Q."
        )
    for learner in process.learners:
        if (learner.rate or 0) > process.size:
            raise ValueError(
                f"Averaged's rate={learner.rate:g} is past in_features={process.size}, at which "
                "the average is the last example's weights."
            )
