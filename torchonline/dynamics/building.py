"""Builds a `Model` from a `Config`. The trainer, the theory and `check_rule` all start here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .._support import arguments
from ..models import Student
from ..models.heads import ModuleHead, trainable_parameters
from ..models.student import readout_tensors
from ..rules.followers import without_vectors
from . import observables
from .checks import rule_check
from .checks.advice import likely_slips, repeated_seeds
from .checks.head_check import refuse_stale_reads
from .config import Config
from .description import (
    check_pair,
    describe_student,
    describe_task,
    starting_scalars,
    starting_weight,
)
from .learner import Learner, Turn
from .lesson import Lesson
from .measures import sample_overlaps
from .model import Model
from .network import Network, are_classifiers
from .scoring import check_errors
from .span import factorised
from .starting import Carry
from .task import Task
from .variables import HEAD_DIMENSION, check_storable_name, student_key

_LARGEST_BATCH = 10**15  # examples are counted in float64


def build_model(config: Config, carry: Carry = Carry()) -> Model:  # noqa: B008
    """Check what the user gave, and freeze it. Call it under `plain_torch`.

    `carry` is what a later fit takes over from the one before.
    """
    students = _students(config)
    rules, tutors = _rules(config.rule, students), _tutors(config.learns_from, students)
    modules = {student_key(name): student for name, student in students.items()}
    networks = [describe_student(student, title) for title, student in modules.items()]
    task = describe_task(modules, config.teacher, config.inputs, config.watch)
    for network in networks:
        check_pair(network, task)
    _refuse_shared_weights(students)
    factor = _teacher_factor(task, carry)
    moving = _moving_tensors(config, modules, factor is not None)
    for network in (*networks, *task.teachers):
        if isinstance(network.head, ModuleHead):
            refuse_stale_reads(network.head, moving)
    learners = []
    for index, (name, student) in enumerate(students.items()):
        network = networks[index]
        if not carry.keeps_students:
            starting_scalars(network)
        weight = (
            student.weight.double()
            if carry.keeps_students
            else starting_weight(student, network.title)
        )
        rule, beta, rate = without_vectors(rules[index])
        before = () if carry.earlier is None else carry.earlier.learners[index : index + 1]
        check_lesson = partial(
            rule_check.check_lesson,
            network,
            rule=rule,
            weight=weight,
            moving_tensors=moving,
            t=carry.t,
            earlier=next((learner.lesson for learner in before), None),
            readouts_differ=carry.readouts_differ,
        )
        turns = _turns(index, networks, tutors[index], task, check_lesson)
        is_readout_free = carry.readouts_differ or any(x.lesson.trains_readout for x in turns)
        if is_readout_free:
            network = replace(
                network, is_classifier=network.head.is_classifier(network.readout, True)
            )
            _refuse_shared_parameters(network.title, modules, config)
        learners.append(Learner(name, rules[index], network, turns, beta or 0.0, rate))

    slips = [*map(likely_slips, learners, students.values()), repeated_seeds(config)]
    model = Model(
        task=task,
        learners=tuple(learners),
        batch_size=arguments.integer("batch_size", config.batch_size),
        teacher_factor=factor,
        voters=_voters(config.vote, learners, task),
        observables={},
        advice=tuple(dict.fromkeys(filter(None, chain([task.inputs.advice], *slips)))),
    )
    _refuse_unsupported(model)
    if config.observe is not None:
        model = replace(model, observables=_observables(config.observe, model, moving))
    if config.errors is not None:
        errors = check_errors(config.errors, model.observables, networks, task, moving)
        model = replace(model, errors=errors)
    if model.has_head and HEAD_DIMENSION in (*model.observables, *model.errors):
        raise ValueError(
            f"{HEAD_DIMENSION!r} is the dimension of a head's readout, so no observable or error "
            "can have that name. Choose another."
        )
    return model


def _observables(observe: Any, model: Model, moving: Mapping[str, Tensor]) -> dict[str, Any]:
    sample = sample_overlaps(model)
    functions = observables.check_observables(observe, sample)
    if stale := observables.stale_reads(functions, sample, moving):
        raise ValueError(
            f"A function in observe reads {stale}, which keeps its starting value until the fit "
            "ends. Read o.R, o.Q, o.T, o.readout or o.state."
        )
    return functions


def is_unchanged(model: Model) -> bool:
    """Whether every rule still computes what it did when it was checked."""
    return all(map(rule_check.is_unchanged, model.lessons))


def _students(config: Config) -> dict[str | None, Student]:
    if isinstance(config.student, list | tuple):
        raise TypeError("Several students go in a dict, by name: {'first': ..., 'second': ...}.")
    students = config.students
    if config.student is not students.get(None) and not (
        students and all(isinstance(name, str) and name for name in students)
    ):
        raise TypeError(
            f"A dict of students needs at least one, and text as each name; got {list(students)}."
        )
    for name in filter(None, students):
        check_storable_name("A learner", name)
    return students


def _refuse_shared_weights(students: Mapping[str | None, Student]) -> None:
    owners: dict[int, str | None] = {}
    for name, student in students.items():
        if (first := owners.setdefault(student.weight.data_ptr(), name)) != name:
            raise ValueError(
                f"{student_key(first)} and {student_key(name)} are one module, or share their "
                "weights. Give each its own, such as copy.deepcopy(student)."
            )


def _refuse_shared_parameters(title: str, students: Mapping[str, Student], config: Config) -> None:
    """Refuse a trained head that is another network's too, which the end of a fit would change."""
    others: dict[str, Any] = {key: x for key, x in students.items() if key != title}
    others |= {f"watch[{name!r}]": x for name, x in (config.watch or {}).items()}
    trainable = trainable_parameters(students[title].head)
    own = {x.data_ptr() for x in trainable.values() if x.numel()}
    if len(own) < sum(x.numel() > 0 for x in trainable.values()):
        raise ValueError(
            f"{title}.head has two parameters in the same memory, which a fit would train apart. "
            "To tie them, use one nn.Parameter in both places."
        )
    for other, module in (others | {"teacher": config.teacher}).items() if own else ():
        if isinstance(module, nn.Module) and own & {x.data_ptr() for x in module.parameters()}:
            raise ValueError(
                f"{title} and {other} share the parameters of a head, so training one would change "
                "the other. Give each its own, such as copy.deepcopy(head)."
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


def _voters(vote: Any, learners: list[Learner], task: Task) -> tuple[int, ...]:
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
    if reason := task.why_not_gaussian:
        raise ValueError(f"vote records errors that follow from overlaps, but {reason}.")
    if task.inputs.mixture is not None:
        raise ValueError(
            "vote has no formula for the errors on Clusters, whose fields have a mean. Leave vote "
            "out, or make the voters the units of one student with readout='mean'."
        )
    networks = [learners[i].student for i in voters]
    if any(x.sign_outputs for x in networks) and not are_classifiers(task.teacher, *networks):
        raise ValueError(
            "vote takes the majority where the voters and the teacher all have sign outputs, and "
            "the mean where no voter has; it cannot mix the two."
        )
    return tuple(voters)


def _teacher_factor(task: Task, carry: Carry) -> Tensor | None:
    if carry.keeps_teacher:
        assert carry.earlier is not None
        return carry.earlier.teacher_factor.to(task.device)  # type: ignore[union-attr]
    return factorised(task.teacher_weights[task.truth_rows])[0] if task.drift else None


def _moving_tensors(
    config: Config, students: Mapping[str, Student], teacher_moves: bool
) -> dict[str, Tensor]:
    """The modules' own tensors, which keep their starting values until a fit ends."""
    found = {
        f"{title}.{name}": tensor
        for title, student in students.items()
        for name, tensor in {
            "weight": student.weight,
            **readout_tensors(student),
            "examples_seen": student.examples_seen,
        }.items()
    }
    return found | ({"teacher.weight": config.drifting_weight} if teacher_moves else {})


def _turns(
    index: int,
    networks: list[Network],
    tutors: list[int],
    task: Task,
    check_lesson: Callable[[Task], Lesson],
) -> tuple[Turn, ...]:
    if not tutors:
        return (Turn(check_lesson(task), None),)
    if index in tutors and networks[index].noise_var:
        raise ValueError(
            f"{networks[index].title} learns from itself, so its label would be its own output, "
            "noise included. Set its noise_var to 0, and draw the noise in the rule with s.randn."
        )
    lessons: dict[Any, Lesson] = {}
    for tutor in tutors:
        if (kind := _kind(networks[tutor])) not in lessons:
            lessons[kind] = check_lesson(task.taught_by(networks[tutor]))
    return tuple(Turn(lessons[_kind(networks[tutor])], tutor) for tutor in tutors)


def _kind(network: Network) -> tuple[Any, ...]:
    activation = network.activation if isinstance(network.activation, str) else id(network)
    return network.units, activation, network.readout is None, network.noise_var


def _refuse_unsupported(model: Model) -> None:
    if model.batch_size > _LARGEST_BATCH:
        raise ValueError(f"batch_size must be at most 10¹⁵, got {model.batch_size}.")
    if model.changes_weights and (model.names or model.batch_size > 1):
        name = next(lesson.name for lesson in model.lessons if lesson.changes_weights)
        raise ValueError(
            f"{name} is a WeightRule, which can train neither a dict of students nor in batches. "
            "Write it as a Rule or a StatefulRule."
        )
    if model.teacher_factor is not None and model.inputs.has_generated_set:
        raise ValueError(
            "A TrainingSet labels each example once, so its teacher cannot drift, nor go on from "
            "a drift in which each replica has had its own. Give it a teacher without drift."
        )
    is_turning = model.teacher_factor is not None and model.inputs.spectrum is not None
    if is_turning and "R_J" in model.reads:
        raise ValueError(
            "The rule reads s.R_J, which needs the variance of the teacher's field. With a "
            "covariance, that changes as the teacher drifts. Read s.R and s.Q."
        )
    for learner in model.learners:
        name = learner.lesson.name
        if learner.episodes is not None and model.batch_size > 1:
            raise ValueError(
                f"{name} learns in episodes, which are its batches; leave batch_size at 1, and set "
                "the rule's length."
            )
        if learner.episodes is not None and len(learner.lessons) > 1:
            raise ValueError(
                f"{name} sees a whole episode at once, so the tutors of {learner.title} must have "
                "the same units, activation and noise."
            )
        if (rate := learner.averaging_rate or 0) > model.size:
            raise ValueError(
                f"Averaged's rate={rate:g} is past in_features={model.size}, at which "
                "the average is the last example's weights."
            )
