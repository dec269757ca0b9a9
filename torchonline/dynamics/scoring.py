"""Error functions: those that users pass as `errors`, and the one behind `eps_g`.

An error function scores each output of a student against its target. This file checks the user's,
and applies them. `mean_errors.py` takes their means over the inputs.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..rules.signals import RuleError
from .checks.function_check import FunctionCheck
from .checks.purity import PurityCheck, first_read
from .network import Network
from .observables import fault_of_name
from .recording import Recorder, Recording
from .task import Task
from .variables import BUILT_IN_ERROR, STD_SUFFIX, names_made_from

ErrorFunction = Callable[[Tensor, Tensor], Tensor]

_BATCH = 41
_EXAMPLE = "{'class_error': lambda output, target: output.argmax(-1) != target.argmax(-1)}"
_KEEP_THE_BATCH = (
    "The leading axis is a batch of examples, and the last has the outputs. Reduce over the last "
    "only, as in (output - target).abs().sum(-1); a loss of torch's needs reduction='none'."
)


def disagreement(output: Tensor, target: Tensor) -> Tensor:
    """The share of a classifier's outputs that are wrong. An answer of 0 counts as a coin toss."""
    return 0.5 * (1 - output * target).mean(-1)


def half_square(output: Tensor, target: Tensor) -> Tensor:
    return 0.5 * (output - target).square().sum(-1)


def error_functions(
    errors: Mapping[str, ErrorFunction], classifies: bool
) -> dict[str, ErrorFunction]:
    """The built-in error function under the name "eps", and then the user's `errors`."""
    return {BUILT_IN_ERROR: disagreement if classifies else half_square, **errors}


def scores(
    errors: Mapping[str, ErrorFunction], classifies: bool, output: Tensor, target: Tensor
) -> dict[str, Tensor]:
    """Each of `error_functions` in float64, `[...]`, for outputs and targets `[..., outputs]`."""
    output, target = torch.broadcast_tensors(output.double(), target.double())
    if errors and (is_lost := output.isnan().any(-1)).any():
        # Some of torch's losses refuse the whole batch for the NaN of one diverged replica.
        found = scores(errors, classifies, output.nan_to_num(), target)
        return {name: x.masked_fill(is_lost, torch.nan) for name, x in found.items()}
    # Torch's losses take their classes from axis 1, so a function sees one batch axis.
    flat = [part.reshape(-1, part.shape[-1]) for part in (output, target)]
    return {
        name: function(*flat).detach().double().reshape(output.shape[:-1])
        for name, function in error_functions(errors, classifies).items()
    }


def check_errors(
    errors: Any,
    observables: Iterable[str],
    students: Iterable[Network],
    task: Task,
    moving: Mapping[str, Tensor],
) -> dict[str, ErrorFunction]:
    """Refuse an error function that would give a wrong curve.

    `moving` has the modules' tensors that a fit keeps out of date. Call it under `plain_torch`.
    """
    if not isinstance(errors, Mapping):
        raise TypeError(f"errors must be a dict such as {_EXAMPLE}, got {errors!r}.")
    taken = {
        x: f"the observable {name!r}" for name in observables for x in (name, name + STD_SUFFIX)
    }
    for name, function in errors.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(
                f"errors must map names to functions, as in {_EXAMPLE}; got {name!r}: {function!r}."
            )
        for made in names_made_from(name):
            cause = f"{taken[made]} has it" if made in taken else fault_of_name(made, errors)
            if cause:
                also = "" if made == name else f", which also gives the variable {made!r}"
                raise ValueError(
                    f"errors cannot use the name {name!r}{also}: {cause}. Choose another."
                )
            taken[made] = f"a variable of errors[{name!r}]"
    for student in students:
        sample, others = (_made_up(student, task, seed) for seed in (0, 1))
        for name, function in errors.items():
            _check(f"errors[{name!r}]", function, sample, others, moving)
    return {str(name): function for name, function in errors.items()}


def error_recordings(
    errors: Mapping[str, ErrorFunction], student: Network, task: Task
) -> list[Recording]:
    """The torch calls of each function, by which a change in it shows."""
    found, sample = [], _made_up(student, task, 0) if errors else {}
    for function in errors.values():
        with Recorder(sample) as recorder:
            answer = function(*sample.values())
        found.append(recorder.finish(answer, sample))
    return found


def _made_up(student: Network, task: Task, seed: int) -> dict[str, Tensor]:
    """Outputs and targets of the kinds that the networks give."""
    random = np.random.RandomState(seed)

    def answers(network: Network) -> Tensor:
        fields = torch.from_numpy(random.standard_normal((_BATCH, network.units)))
        # A diverged replica 0 leaves NaN in the readout, which some of torch's losses refuse.
        return network.respond(fields.to(task.device)).detach().double().nan_to_num()

    if (labels := task.inputs.labels) is not None:
        target = labels[random.randint(len(labels), size=_BATCH).tolist()]
    else:
        target = answers(student if task.custom_teacher is not None else task.teacher)
    return {"output": answers(student), "target": target.double()}


def _check(
    who: str,
    function: ErrorFunction,
    sample: dict[str, Tensor],
    others: dict[str, Tensor],
    moving: Mapping[str, Tensor],
) -> None:
    fix = "It must depend on the output and the target alone."
    mixes = f"{who} mixes the batch: one example's value depends on the others. {_KEEP_THE_BATCH}"
    purity = PurityCheck(function, who, "an output or a target", RuleError, fix, fix, mixes)
    check = FunctionCheck(purity, lambda parts: function(*parts.values()), _KEEP_THE_BATCH)
    shape, given = list(sample["output"].shape), {k: v.clone() for k, v in sample.items()}
    how = f"when it is called as f(output, target), with float64 tensors of the shape {shape}"
    answer = check.first_answer(given, how, f"an output of {shape}")
    check.check_other_batches(sample, others, answer, 1e-5, 1e-6)  # it may compute in float32
    with Recorder(sample) as recorder:
        function(*sample.values())
    if stale := first_read(recorder, function, moving):
        raise ValueError(
            f"{who} reads {stale}, which keeps its starting value until the fit ends. {fix}"
        )
