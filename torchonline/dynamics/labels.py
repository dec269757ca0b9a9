"""Checks of labels that are fixed: those of clusters, of data and of a training set."""

import torch
from torch import Tensor

from .._support.reproducibility import seeded_globals
from ..models import Teacher
from ..models.heads import UnitHead
from ..models.inputs import DataInputs, InputModel
from .checks.purity import PurityCheck
from .network import Network

_TARGETS = "Labels are targets, never class numbers"


def _all_labels(inputs: InputModel) -> Tensor:
    held_out = inputs.test_labels if isinstance(inputs, DataInputs) else None
    return torch.cat([x for x in (inputs.labels, held_out) if x is not None])


def labeller(inputs: InputModel) -> Network:
    """A network whose outputs are of the same kind as the labels that come with the inputs."""
    labels = _all_labels(inputs)
    outputs, has_signs = labels.shape[1], bool((labels.abs() == 1).all())
    return Network(
        title=f"The {inputs.kind}",
        units=outputs,
        head=UnitHead("sign" if has_signs else "linear", outputs, labels.device),
        readout=None,
        noise_var=0.0,
        flip_prob=0.0,
        device=labels.device,
        outputs=outputs,
        is_classifier=has_signs,
    )


def check_labels(inputs: InputModel, student: Network) -> None:
    """Refuse labels that the student cannot give, with the line that converts them."""
    labels, title, is_data = _all_labels(inputs), student.title, inputs.mixture is None
    whose, y, rows = ("data's", "y", "P") if is_data else ("clusters'", "labels", "clusters")
    needs_signs = student.has_field_noise if is_data or student.has_head else student.sign_outputs
    values = labels.unique()
    is_whole = bool((values == values.round()).all())
    if labels.shape[1] != student.outputs:
        fix = f"give them the shape [{rows}, {student.outputs}]"
        if labels.shape[1] == 1 and is_whole and len(values) <= student.outputs:
            first = int(values[0]) if values[0] < 0 or values[-1] >= student.outputs else 0
            classes = f"torch.tensor(numpy.ravel({y})).long(){f' - {first}' * bool(first)}"
            one_hot = f"torch.nn.functional.one_hot({classes}, {student.outputs})"
            if values[-1] - first < student.outputs and first >= 0:
                fix = f"pass {f'2 * {one_hot} - 1' if needs_signs else one_hot}"
        raise ValueError(
            f"The {whose} labels have {labels.shape[1]} outputs, but the {title} has "
            f"{student.outputs} (units={student.units}). {_TARGETS}: {fix}, or give the {title} "
            "other units or a readout."
        )
    if needs_signs and len(wrong := values[values.abs() != 1]):
        fix = f"for 0 and 1, pass 2.0 * {y} - 1"  # with 2, unsigned labels would wrap around
        if not is_whole:
            fix = f"for real-valued ones, give the {title} activation='linear' or 'erf'"
        elif not set(values.tolist()) <= {0, 1}:
            fix += f"; for one class against the rest, pass 2 * ({y} == {values[-1]:g}) - 1"
        raise ValueError(
            f"The {title} has sign outputs, so the {whose} labels must be +1 or −1; got "
            f"{wrong[0]:g}. {_TARGETS}: {fix}."
        )


def refuse_own_noise(teacher: Teacher, inputs: InputModel) -> None:
    """Refuse a teacher whose own code could give one example of a training set another label."""
    x = inputs.sample(7, torch.Generator(inputs.device).manual_seed(0)).to(teacher.weight.dtype)
    fix = "A TrainingSet labels each example once, so use the teacher's noise_var or flip_prob."
    purity = PurityCheck(teacher, "The teacher's own code", "x", ValueError, fix, fix, "")
    with seeded_globals(0), purity.watching([], len(x)):
        teacher(x)
    with seeded_globals(0):
        purity.check_repeatable(lambda: teacher(x))
