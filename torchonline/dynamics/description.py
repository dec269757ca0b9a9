"""Checks that the user's modules fit together, and freezes them into a `Problem`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._support import arguments
from .._support.seeds import seeded_globals
from .._support.torch_internals import has_forward_hooks
from ..models import Clusters, EnsembleTeachers, Student, Teacher
from ..models.activations import (
    check_activation,
    in_float64,
)
from ..models.curves import Curve, are_signs, is_classifier
from ..models.ensemble import ORDERS
from ..models.inputs import InputLaw, describe_clusters, describe_inputs
from ..models.perceptron import Perceptron, check_weight_shape
from ..models.teacher import check_drift, check_flip_prob, refuse_drift
from ..models.value_sets import SIGNS, trace_values
from .problem import Network, Problem
from .variables import check_label

Task = Teacher | EnsembleTeachers | Clusters  # what gives the labels
_LARGEST_WEIGHT = 1e140
_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43)


def describe(
    student: Student,
    teacher: Task,
    inputs: Any = "gaussian",
    watch: Mapping[str, Teacher] | None = None,
    label: str = "student",
) -> Problem:
    """Check that the modules fit together, and freeze them. The student may hold NaN."""
    if not isinstance(student, Student):
        raise TypeError(f"{label} must be a Student, got {type(student).__name__}.")
    if not isinstance(teacher, Task):
        raise TypeError(
            "teacher must be a Teacher or EnsembleTeachers, or Clusters; got "
            f"{type(teacher).__name__}."
        )
    _refuse_own_behaviour(
        label, student, Student, "Pass activation= or readout=, or write a WeightRule."
    )
    if isinstance(teacher, Clusters):
        return _on_clusters(student, teacher, inputs, watch, label)
    truth, others = _truth(teacher), _watched_teachers(watch)
    modules = {label: student, "teacher": teacher, "teacher.truth": truth}
    for name, module in (modules | {f"watch[{k!r}]": v for k, v in others.items()}).items():
        _check_weight(name, module, student, label)
    weight = student.weight
    learner, dtype = _learner(student, label, teacher.weight.numel())
    law = describe_inputs(inputs, student.in_features, dtype, weight.device)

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
    if custom is None:
        _check_signs("teacher", shown, label, learner)
    else:
        shown = _as_it_answers(shown, custom, law)
    check_flip_prob("teacher.flip_prob", shown.flip_prob, truth, shown.is_classifier)
    _check_outputs("teacher", shown, label, learner)
    if custom is not None and shown.has_field_noise and shown.noise_var:
        raise ValueError(
            f"teacher.noise_var={shown.noise_var} is noise on a sign unit's field, which cannot be "
            "reached inside a teacher with its own methods or hooks; use flip_prob."
        )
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
        _check_outputs(title, watched[name][0], label, learner)
        _check_signs(title, watched[name][0], label, learner)
    if watched and not law.gaussian_fields:
        raise ValueError(
            "watch records eps_g, which is defined for Gaussian or 'binary' inputs only; "
            f"got {law.kind} inputs. Leave watch out, and measure in a later step."
        )
    return Problem(
        student=learner,
        spherical=bool(student.spherical),
        teacher=shown,
        teacher_rows=torch.cat(rows),
        members=members,
        random_order=order == "random" and members > 1,
        watched=watched,
        custom_teacher=custom,
        inputs=law,
        dtype=dtype,
        label=label,
        truth_units=shown.units,
        drift=drift,
        moving_tensors=_moving_tensors(student, label),
    )


def _as_it_answers(network: Network, teacher: Teacher, law: InputLaw) -> Network:
    """With the number and the kind of outputs that the teacher's own code gives."""
    count = next(prime for prime in _PRIMES if teacher.weight.numel() % prime)
    x = law.sample(count, torch.Generator(law.device).manual_seed(0)).to(teacher.weight.dtype)
    with seeded_globals(0):
        labels, values, _ = trace_values(teacher, x)
    if not isinstance(labels, Tensor) or labels.ndim != 2 or len(labels) != count:
        raise ValueError(
            "teacher(x) must return a tensor of the shape [count, outputs], got "
            f"{tuple(labels.shape) if isinstance(labels, Tensor) else type(labels)} for "
            f"count={count}."
        )
    arguments.finite_tensor("What teacher(x) returned", labels)
    # Without a proof its activation may vouch for it, since each label that is counted is checked.
    is_declared = network.is_classifier and are_signs(labels)
    is_proved = values is not None and values <= SIGNS
    return replace(network, outputs=labels.shape[1], is_classifier=is_proved or is_declared)


def _on_clusters(
    student: Student, clusters: Clusters, inputs: Any, watch: Any, label: str
) -> Problem:
    _check_weight(label, student, student, label)
    learner, dtype = _learner(student, label, clusters.means.numel())
    law = describe_clusters(clusters, inputs, dtype, student.weight.device)
    assert law.mixture is not None
    if law.size != student.in_features:
        raise ValueError(
            f"The clusters' means have in_features={law.size}, but the {label} has "
            f"in_features={student.in_features}; give both the same."
        )
    if type(clusters).sample is not Clusters.sample:
        raise TypeError(
            f"teacher, a {type(clusters).__name__}, overrides sample, and training would not call "
            "that. Pass a function as inputs, with a Teacher that labels them."
        )
    if _watched_teachers(watch):
        raise ValueError(
            "watch records a teacher's eps_g, which is not known for the inputs of Clusters. Leave "
            "watch out."
        )
    _check_values("The clusters' means", law.mixture.means)
    return Problem(
        student=learner,
        spherical=bool(student.spherical),
        teacher=_labeller(law.mixture.labels, learner, label),
        teacher_rows=law.mixture.means,
        members=0,
        random_order=False,
        watched={},
        custom_teacher=None,
        inputs=law,
        dtype=dtype,
        label=label,
        truth_units=len(law.mixture.means),
        drift=0.0,
        moving_tensors=_moving_tensors(student, label),
    )


def _labeller(labels: Tensor, student: Network, label: str) -> Network:
    """A network whose outputs are of the kind of the clusters' `labels`."""
    outputs, has_signs = labels.shape[1], bool((labels.abs() == 1).all())
    if outputs != student.outputs:
        raise ValueError(
            f"The clusters' labels have {outputs} outputs, but the {label} has {student.outputs} "
            f"(units={student.units}). Labels are targets, never class numbers: give them the "
            f"shape [clusters, {student.outputs}], or give the {label} other units or a readout."
        )
    if student.sign_outputs and not has_signs:
        raise ValueError(
            f"The {label} has sign outputs, so the clusters' labels must be +1 or −1; got "
            f"{labels[labels.abs() != 1][0]:g}. Labels are targets, never class numbers: for 0 "
            "and 1, pass 2 * labels - 1."
        )
    name, device = "sign" if has_signs else "linear", labels.device
    network = Network(
        outputs, name, None, 0.0, 0.0, device, Curve(name, device), outputs, has_signs
    )
    _check_signs("The clusters", network, label, student)
    return network


def _learner(student: Student, label: str, teacher_weights: int) -> tuple[Network, torch.dtype]:
    weight = student.weight
    arguments.fits_in_memory(
        f"Training units={student.units:,} at in_features={student.in_features:,}",
        working_bytes(weight.numel(), teacher_weights),
        weight.device,
        "lower units or in_features",
    )
    dtype = arguments.weight_dtype(f"{label}.weight.dtype", weight.dtype)
    return _network(label, student, student), dtype


def _moving_tensors(student: Student, label: str) -> dict[str, Tensor]:
    return {
        f"{label}.{name}": tensor
        for name in ("weight", "readout", "examples_seen")
        if (tensor := getattr(student, name)) is not None
    }


def working_bytes(student_weights: int, teacher_weights: int) -> int:
    """The float64 copies that setting up a fit and writing it back take."""
    return 8 * (7 * student_weights + 3 * teacher_weights)


def starting_weight(student: Student, label: str = "student") -> Tensor:
    """A float64 copy of the student's weight, checked as an initial condition."""
    weight = student.weight.detach().to(torch.float64, copy=True)
    check_start(f"{label}.weight", weight, student.spherical)
    return weight


def check_start(name: str, rows: Tensor, spherical: bool) -> None:
    _check_values(name, rows)
    if spherical and not rows.any(dim=-1).all():
        raise ValueError(
            f"{name} has a zero row, and spherical=True keeps its length at 0; "
            "start it with a length, as student.initialize(teacher, Q=1) does."
        )


def starting_scalars(problem: Problem) -> Tensor:
    """θ as the student has it, checked as an initial condition."""
    if (readout := problem.student.readout) is None:
        return problem.teacher_rows.new_empty(0)
    arguments.finite_tensor(f"{problem.label}.readout", readout)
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
    activation = in_float64(check_activation(f"{name}.activation", shape.activation, device))
    curve = Curve(activation, device)
    return Network(
        units=shape.units,
        device=device,
        activation=activation,
        readout=None if readout is None else readout.detach().to(device, torch.float64, copy=True),
        noise_var=arguments.number(f"{name}.noise_var", noise.noise_var, 0),
        flip_prob=arguments.number(f"{name}.flip_prob", getattr(noise, "flip_prob", 0.0), 0, 1),
        curve=curve,
        outputs=shape.units if readout is None else 1,
        is_classifier=is_classifier(curve, readout),
    )


def _check_weight(name: str, module: Any, student: Student, label: str) -> None:
    weight = module.weight
    check_weight_shape(name, weight, isinstance(module, EnsembleTeachers))
    if weight.device.type in ("meta", "mps"):
        raise ValueError(
            f"{name} is on the device {weight.device}, which cannot compute in float64; move the "
            "modules to 'cpu' or 'cuda'."
        )
    if module.in_features != student.in_features:
        raise ValueError(
            f"{name} has in_features={module.in_features}, but the {label} has "
            f"in_features={student.in_features}; give both the same."
        )
    if weight.device != student.weight.device:
        raise ValueError(
            f"{name} is on the device {weight.device}, but the {label} is on "
            f"{student.weight.device}; move both to one device with .to()."
        )


def _rows(name: str, teacher: Teacher | EnsembleTeachers) -> Tensor:
    rows = teacher.weight.detach().double().reshape(-1, teacher.in_features)
    _check_values(f"{name}.weight", rows)
    return rows


def _check_values(name: str, rows: Tensor) -> None:
    sizes = torch.maximum(rows.amax(-1), -rows.amin(-1))  # with no copy of a large weight
    if not sizes.isfinite().all():
        arguments.finite_tensor(name, rows)
    if (extreme := (sizes > _LARGEST_WEIGHT) | ((sizes < 1 / _LARGEST_WEIGHT) & (sizes > 0))).any():
        raise ValueError(
            f"{name} has a row of numbers as far from 1 as {float(sizes[extreme][0]):.1e}, whose "
            "squares float64 cannot compute with; rescale it."
        )


def _check_outputs(name: str, teacher: Network, label: str, student: Network) -> None:
    if teacher.outputs != student.outputs:
        raise ValueError(
            f"{name} has {teacher.outputs} outputs (units={teacher.units}), but the {label} has "
            f"{student.outputs} (units={student.units}); give both the same units, or a readout."
        )


def _check_signs(name: str, teacher: Network, label: str, student: Network) -> None:
    """Refuse a pair of which it is not known whether they are classifiers."""
    networks = {name: teacher, label: student}
    if all(
        x.is_classifier or (x.gain and x.curve.may_give_signs(x.gain)) for x in networks.values()
    ):
        for whose in (whose for whose, x in networks.items() if not x.is_classifier):
            raise ValueError(
                f"{whose}.activation seems to answer only ±1, but its torch operations do not "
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
        check_label("A teacher in watch", name)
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
