"""Checks that the user's modules fit together, and freezes them into `Network`s and a `Task`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._support import arguments
from .._support.batches import unlike_length
from .._support.reproducibility import seeded_globals
from .._support.torch_internals import has_forward_hooks
from ..models import Clusters, Data, EnsembleTeachers, GaussianInputs, Student, Teacher, TrainingSet
from ..models.curves import are_signs
from ..models.ensemble import ORDERS
from ..models.given_inputs import describe_clusters, describe_inputs, describe_labelled_data
from ..models.heads import ModuleHead
from ..models.inputs import InputModel
from ..models.perceptron import Perceptron, check_weight_shape, frozen_head
from ..models.teacher import check_drift, check_flip_prob, refuse_drift
from ..models.value_sets import SIGNS, trace_values
from ..rules.base import AnyRule
from .checks.head_check import check_pure_head
from .labels import check_labels, labeller, refuse_own_noise
from .network import Network
from .task import Task
from .variables import check_storable_name

Teachers = Teacher | EnsembleTeachers | Clusters | Data  # what gives the labels
_LARGEST_WEIGHT = 1e140


def _with_hint(given: Any) -> str:
    """Name what was given in a network's place, and say what was probably meant."""
    name = type(given).__name__
    if isinstance(given, type):
        return f"the class {given.__name__}. Did you mean {given.__name__}(...)?"
    if isinstance(given, TrainingSet | GaussianInputs):
        return f"{name}. Pass that as inputs=, with a Teacher that labels them."
    if isinstance(given, Perceptron | EnsembleTeachers | AnyRule):
        return f"{name}. Are the student, the teacher and the rule in the right order?"
    return f"{name}."


def describe_student(student: Student, title: str = "student") -> Network:
    """The student without its weights, which may hold NaN."""
    if not isinstance(student, Student):
        raise TypeError(f"{title} must be a Student, got {_with_hint(student)}")
    _refuse_own_behaviour(title, student, Student, "Pass head=, or write a WeightRule.")
    _check_weight(title, student)
    dtype = arguments.weight_dtype(f"{title}.weight.dtype", student.weight.dtype)
    return replace(
        _network(title, student, student), dtype=dtype, spherical=bool(student.spherical)
    )


def describe_task(
    students: Mapping[str, Student],
    teacher: Teachers,
    inputs: Any = "gaussian",
    watch: Mapping[str, Teacher] | None = None,
) -> Task:
    """The teachers and the inputs, checked for the size and the device of the `students`.

    The students come by their titles. Inputs are made in the dtype of the first.
    """
    if not isinstance(teacher, Teachers):
        raise TypeError(
            "teacher must be a Teacher or EnsembleTeachers, or Clusters, or Data(x, y); got "
            f"{_with_hint(teacher)}"
        )
    if isinstance(teacher, Clusters | Data):
        return _on_labelled_inputs(students, teacher, inputs, watch)
    truth, others = _truth(teacher), _watched_teachers(watch)
    modules = {"teacher": teacher, "teacher.truth": truth}
    for name, module in (modules | {f"watch[{k!r}]": v for k, v in others.items()}).items():
        _check_weight(name, module)
        for title, student in students.items():
            _check_same_space(name, module, title, student)
    _check_memory(students, teacher.weight.numel())
    first = next(iter(students.values())).weight
    input_model = describe_inputs(inputs, first.shape[1], first.dtype, first.device)

    rows = [_rows("teacher", truth)]
    shown = _network("teacher", truth, teacher)
    custom = truth if _own_behaviour(truth, Teacher) else None
    members, order = 0, "cyclic"
    if isinstance(teacher, EnsembleTeachers):
        fix = "Write the members into its weight, or subclass Teacher and use that alone."
        _refuse_own_behaviour("teacher", teacher, EnsembleTeachers, fix)
        _refuse_own_behaviour("teacher.truth", truth, Teacher, fix)
        refuse_drift("teacher.truth", truth)
        rows.append(_rows("teacher", teacher))
        members, order = teacher.count, arguments.choice("teacher.order", teacher.order, ORDERS)
    if custom is not None:
        shown = _as_it_answers(shown, custom, input_model)
    if custom is not None and input_model.has_generated_set:
        refuse_own_noise(custom, input_model)
    if custom is not None and shown.has_field_noise and shown.noise_var:
        raise ValueError(
            f"teacher.noise_var={shown.noise_var} is noise on a sign unit's field, which cannot be "
            "reached inside a teacher with its own methods or hooks; use flip_prob."
        )
    check_flip_prob("teacher.flip_prob", shown.flip_prob, truth, shown.is_classifier)
    drift = check_drift("teacher.drift", truth.drift, truth)
    if drift and custom is not None:
        raise ValueError(
            f"teacher.drift={drift} cannot move a teacher with its own methods or hooks, since "
            "each replica has its own path."
        )

    watched = {}
    for name, other in others.items():
        title, start = f"watch[{name!r}]", sum(map(len, rows))
        _refuse_own_behaviour(title, other, Teacher, "Its error does not follow from overlaps.")
        if drift and other is truth:
            raise ValueError(
                f"{title} is the drifting teacher itself, whose error is eps_g. To watch its "
                "starting point, pass copy.deepcopy(teacher)."
            )
        rows.append(_rows(title, other))
        watched[name] = (_network(title, other, other), slice(start, start + other.units))
        check_flip_prob(f"{title}.flip_prob", other.flip_prob, other)
    if watched and input_model.why_not_gaussian:
        raise ValueError(
            "watch records eps_g, which is defined for Gaussian or 'binary' inputs only; "
            f"got {input_model.kind} inputs. Leave watch out, and measure in a later step."
        )
    return Task(
        teacher=shown,
        teacher_weights=torch.cat(rows),
        members=members,
        random_order=order == "random" and members > 1,
        watched=watched,
        custom_teacher=custom,
        inputs=input_model,
        truth_units=shown.units,
        drift=drift,
    )


def check_pair(student: Network, task: Task) -> None:
    """Refuse a student whose outputs cannot be compared with the task's labels."""
    if task.inputs.labels is not None:
        check_labels(task.inputs, student)
    if task.custom_teacher is None:
        _check_signs(task.teacher, student)
    _check_outputs(task.teacher, student)
    for watched, _ in task.watched.values():
        _check_outputs(watched, student)
        _check_signs(watched, student)


def _as_it_answers(network: Network, teacher: Teacher, input_model: InputModel) -> Network:
    """The network, with the number and the kind of outputs that the teacher's own code gives."""
    count = unlike_length(11, [teacher.weight.numel()])
    x = input_model.sample(count, torch.Generator(input_model.device).manual_seed(0)).to(
        teacher.weight.dtype
    )
    with seeded_globals(0):
        labels, values, _ = trace_values(teacher, x)
    if not isinstance(labels, Tensor) or labels.ndim != 2 or len(labels) != count:
        raise ValueError(
            "teacher(x) must return a tensor of the shape [count, outputs], got "
            f"{tuple(labels.shape) if isinstance(labels, Tensor) else type(labels)} for "
            f"count={count}."
        )
    arguments.finite_tensor("What teacher(x) returned", labels)
    # A sign activation is enough without a proof, since each label that is counted is checked.
    is_declared = network.is_classifier and are_signs(labels)
    is_proved = values is not None and values <= SIGNS
    return replace(network, outputs=labels.shape[1], is_classifier=is_proved or is_declared)


def _on_labelled_inputs(
    students: Mapping[str, Student], source: Clusters | Data, inputs: Any, watch: Any
) -> Task:
    first_title, first = next(iter(students.items()))
    for title, student in students.items():
        _check_same_space(title, student, first_title, first)
    like = first.weight
    input_model: InputModel
    if isinstance(source, Clusters):
        _check_memory(students, source.means.numel())
        input_model = describe_clusters(source, inputs, first_title, like)
        _check_values("The clusters' means", rows := input_model.mixture.means)
    else:
        _check_memory(students, 0)
        input_model = describe_labelled_data(source, inputs, like)
        rows = like.new_empty(0, input_model.size, dtype=torch.float64)
    if _watched_teachers(watch):
        raise ValueError(
            "watch records a teacher's eps_g, which is not known for the inputs of "
            f"{type(source).__name__}. Leave watch out."
        )
    return Task(
        teacher=labeller(input_model),
        teacher_weights=rows,
        members=0,
        random_order=False,
        watched={},
        custom_teacher=None,
        inputs=input_model,
        truth_units=len(rows),
        drift=0.0,
    )


def _check_memory(students: Mapping[str, Student], teacher_weights: int) -> None:
    for student in students.values():
        arguments.fits_in_memory(
            f"Training units={student.units:,} at in_features={student.in_features:,}",
            working_bytes(student.weight.numel(), teacher_weights),
            student.weight.device,
            "lower units or in_features",
        )


def working_bytes(student_weights: int, teacher_weights: int) -> int:
    """The float64 copies that setting up a fit and writing it back take."""
    return 8 * (7 * student_weights + 3 * teacher_weights)


def starting_weight(student: Student, title: str = "student") -> Tensor:
    """A float64 copy of the student's weight, checked as an initial condition."""
    weight = student.weight.detach().to(torch.float64, copy=True)
    check_start(f"{title}.weight", weight, student.spherical)
    return weight


def check_start(name: str, rows: Tensor, spherical: bool) -> None:
    _check_values(name, rows)
    if spherical and not rows.any(dim=-1).all():
        raise ValueError(
            f"{name} has a zero row, and spherical=True keeps its length at 0; "
            "start it with a length, as student.initialize(teacher, Q=1) does."
        )


def starting_scalars(student: Network) -> Tensor:
    """The student's own θ, checked as an initial condition."""
    if (readout := student.readout) is None:
        return torch.empty(0, dtype=torch.float64, device=student.device)
    part = "head" if student.has_head else "readout"
    arguments.finite_tensor(f"{student.title}.{part}", readout)
    return readout


def _network(name: str, shape: Perceptron, noise: Any) -> Network:
    readout = shape.readout
    if readout is not None:
        if not isinstance(shape, Student):
            arguments.finite_tensor(f"{name}.readout", readout)
        if readout.shape != (shape.units,):
            raise ValueError(
                f"{name}.readout must have one number for each of the {shape.units} units, "
                f"got shape {tuple(readout.shape)}."
            )
    device = shape.weight.device
    head = frozen_head(name, shape, isinstance(shape, Student))
    if isinstance(head, ModuleHead):
        check_pure_head(head)
        readout = head.start
    return Network(
        title=name,
        units=shape.units,
        device=device,
        head=head,
        readout=None if readout is None else readout.detach().to(device, torch.float64, copy=True),
        noise_var=arguments.number(f"{name}.noise_var", noise.noise_var, 0),
        flip_prob=arguments.number(f"{name}.flip_prob", getattr(noise, "flip_prob", 0.0), 0, 1),
        outputs=head.outputs,
        is_classifier=head.is_classifier(readout),
    )


def _check_weight(name: str, module: Any) -> None:
    weight = module.weight
    check_weight_shape(name, weight, isinstance(module, EnsembleTeachers))
    if weight.device.type in ("meta", "mps"):
        raise ValueError(
            f"{name} is on the device {weight.device}, which cannot compute in float64; move the "
            "modules to 'cpu' or 'cuda'."
        )


def _check_same_space(name: str, module: Any, title: str, student: Student) -> None:
    weight = module.weight
    if module.in_features != student.in_features:
        raise ValueError(
            f"{name} has in_features={module.in_features}, but the {title} has "
            f"in_features={student.in_features}; give both the same."
        )
    if weight.device != student.weight.device:
        raise ValueError(
            f"{name} is on the device {weight.device}, but the {title} is on "
            f"{student.weight.device}; move both to one device with .to()."
        )


def _rows(name: str, teacher: Teacher | EnsembleTeachers) -> Tensor:
    rows = teacher.weight.detach().double().reshape(-1, teacher.in_features)
    _check_values(f"{name}.weight", rows)
    return rows


def _check_values(name: str, rows: Tensor) -> None:
    # In this form it takes no copy of a large weight.
    sizes = torch.maximum(rows.amax(-1), -rows.amin(-1)).detach().cpu().double().numpy()
    if 1 / _LARGEST_WEIGHT <= sizes.min() <= sizes.max() <= _LARGEST_WEIGHT:
        return
    if not np.isfinite(sizes).all():
        arguments.finite_tensor(name, rows)
    if (extreme := (sizes > _LARGEST_WEIGHT) | ((sizes < 1 / _LARGEST_WEIGHT) & (sizes > 0))).any():
        raise ValueError(
            f"{name} has a row of numbers as far from 1 as {float(sizes[extreme][0]):.1e}, whose "
            "squares float64 cannot compute with; rescale it."
        )


def _check_outputs(teacher: Network, student: Network) -> None:
    if teacher.outputs != student.outputs:
        has_head = teacher.has_head or student.has_head
        fix = "heads of the same width" if has_head else "the same units, or a readout"
        raise ValueError(
            f"{teacher.title} has {teacher.outputs} outputs (units={teacher.units}), but the "
            f"{student.title} has {student.outputs} (units={student.units}); give both {fix}."
        )


def _check_signs(teacher: Network, student: Network) -> None:
    """Refuse a pair of which it is not known whether they are classifiers."""
    networks = {teacher.title: teacher, student.title: student}
    if all(x.is_classifier or x.head.may_give_signs(x.readout) for x in networks.values()):
        for whose in (whose for whose, x in networks.items() if not x.is_classifier):
            part = "head" if networks[whose].has_head else "activation"
            raise ValueError(
                f"{whose}.{part} seems to answer only ±1, but its torch operations do not "
                "prove that, so its error could be off by a factor of 2. Write it with "
                "torchonline.sgn, or as torch.where(condition, 1.0, -1.0), and without NumPy."
            )


def _watched_teachers(watch: Any) -> Mapping[str, Teacher]:
    if watch is None:
        return {}
    if not isinstance(watch, Mapping):
        raise TypeError(f"watch must be a dict such as {{'first': teacher}}, got {watch!r}.")
    for name, other in watch.items():
        if (
            not isinstance(name, str)
            or not name
            or not isinstance(other, Teacher | EnsembleTeachers)
        ):
            raise TypeError(
                f"watch must map names to teachers, got {name!r}: {type(other).__name__}."
            )
        check_storable_name("A teacher in watch", name)
    return {name: _truth(other) for name, other in watch.items()}


def _truth(teacher: Teacher | EnsembleTeachers) -> Teacher:
    return teacher.truth if isinstance(teacher, EnsembleTeachers) else teacher


def _own_behaviour(module: nn.Module, base: type) -> str | None:
    for name in ("forward", "field", "respond", "__call__"):
        if name in vars(module) or getattr(type(module), name) is not getattr(base, name):
            return f"overrides {name}"
    if has_forward_hooks(module):
        return "has hooks"
    if base is Student and nn.utils.parametrize.is_parametrized(module):
        return "has a parametrization"
    return None


def _refuse_own_behaviour(name: str, module: nn.Module, base: type, fix: str) -> None:
    if cause := _own_behaviour(module, base):
        raise TypeError(
            f"{name}, a {type(module).__name__}, {cause}, and training would not call that. {fix}"
        )
