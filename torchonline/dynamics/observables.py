"""Observables: the functions of the overlaps that users pass as `observe`.

This file checks them, and computes their values.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.reproducibility import plain_torch
from ..rules.signals import RuleError
from .checks.function_check import FunctionCheck
from .checks.purity import PurityCheck, first_read
from .recording import Recorder, Recording
from .variables import THEORY_SUFFIX, VARIABLES, Values, is_built_in

_BATCH = 37
# Torch's vector loops round otherwise than their scalar tails. A batch of a multiple of this has no
# tail, so that a value does not depend on where a run's chunks end.
_WHOLE_VECTORS = 32
_NUMBERS_AT_ONCE = 2**20
_LONGEST_NAME = 200  # bytes; netCDF allows 256
_IF_EMPTY = {
    "readout": "a student has no readout; give it one, as in Student(..., readout='sum')",
    "state": "no rule has slow variables; give a Rule an initial_state",
}
_EXAMPLE = "{'m': lambda o: o.R[..., 0, 0]}"
_KEEP_THE_BATCH = (
    "The leading axes are a batch of times and replicas. Index from the end, as in "
    "o.R[..., 0, 0], and reduce over the last axes only, as in o.R.amax((-2, -1)) for o.R.max()."
)


@dataclass(frozen=True, eq=False, repr=False)
class OrderParameters:
    """What an observable reads: float64 tensors on the CPU, with any leading axes."""

    R: Tensor  # [..., units, teacher units]
    Q: Tensor  # [..., units, units]
    T: Tensor  # [..., teacher units, teacher units]
    # These two are [..., count]. With a count of 0 they cannot be read, except through `vars`.
    readout: Tensor
    state: Tensor = field(default_factory=lambda: torch.empty(0))  # the rules' slow variables

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if name in _IF_EMPTY and not value.shape[-1]:  # a sum over nothing would be a silent 0
            raise AttributeError(f"o.{name} does not exist, because {_IF_EMPTY[name]}.")
        return value


Observable = Callable[[OrderParameters], Tensor]


def check_observables(observe: Any, sample: OrderParameters) -> dict[str, Observable]:
    """Refuse an observable that would give a wrong curve. `sample` is the start of the run."""
    if not isinstance(observe, Mapping):
        raise TypeError(f"observe must be a dict such as {_EXAMPLE}, got {observe!r}.")
    for name, function in observe.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(
                f"observe must map names to functions, as in {_EXAMPLE}; "
                f"got {name!r}: {function!r}."
            )
        if cause := fault_of_name(name, observe):
            raise ValueError(f"observe cannot use the name {name!r}: {cause}. Choose another.")
    with plain_torch():
        for name, function in observe.items():
            _check(f"observe[{name!r}]", function, sample)
    return {str(name): function for name, function in observe.items()}


def observed(functions: Mapping[str, Observable], overlaps: OrderParameters) -> Values:
    """Each function's values over the leading axes. Overlaps that are not finite give NaN."""
    if not functions:
        return {}
    with plain_torch():
        shape, flat = _flattened(overlaps)
        values = {name: np.full(shape.numel(), np.nan) for name in functions}
        finite = [part.isfinite().flatten(1).all(1) for part in vars(flat).values()]
        rows = torch.stack(finite).all(0).nonzero()[:, 0]
        each = sum(part.shape[1:].numel() for part in vars(flat).values())
        for block in rows.split(max(1, _NUMBERS_AT_ONCE // each)) if len(rows) else ():
            for name, function in functions.items():
                values[name][block.numpy()] = _answers(function, flat, block).numpy()
    return {name: value.reshape(shape) for name, value in values.items()}


def observable_answers(
    functions: Mapping[str, Observable], sample: OrderParameters
) -> tuple[Tensor, list[Recording]]:
    """The answers to made-up overlaps, `[functions, batch]`, and the calls behind them.

    Only the shapes of `sample` count. The answers have passed through asinh, so that large ones
    do not hide a change in the others.
    """
    with plain_torch():
        answers = torch.empty(len(functions), _BATCH, dtype=torch.float64, device="cpu")
        recordings = []
        for row, function in zip(answers, functions.values(), strict=True):
            recorder, answer, overlaps = _recorded(function, sample)
            recordings.append(recorder.finish(answer, {f"o.{k}": v for k, v in overlaps.items()}))
            row.copy_(answer.double().asinh())
    return answers, recordings


def stale_reads(
    functions: Mapping[str, Observable], sample: OrderParameters, tensors: Mapping[str, Tensor]
) -> str | None:
    """The name of the first of `tensors` that a function reads."""
    with plain_torch():
        records = [(_recorded(function, sample)[0], function) for function in functions.values()]
        read = {first_read(recorder, function, tensors) for recorder, function in records}
    return next((name for name in tensors if name in read), None)


def fault_of_name(name: str, others: Container[str]) -> str | None:
    """Why a variable of the user's cannot have this name beside the `others`, or None."""
    stem = name.removesuffix(THEORY_SUFFIX)
    if is_built_in(name):
        return "a variable or dimension of the result has it"
    if stem != name and (stem in VARIABLES or stem in others):
        return f"to_dataframe gives it to the theory of {stem}"
    if not name or name != name.strip():
        return "it must not be empty, or start or end with a space"
    if "/" in name or not name.isprintable() or name == "." or name.startswith("_nc4"):
        return "netCDF cannot store a '/', an unprintable character, a lone '.' or a leading '_nc4'"
    if len(name.encode()) > _LONGEST_NAME:
        return f"it is longer than {_LONGEST_NAME} bytes"
    return None


def _flattened(overlaps: OrderParameters) -> tuple[torch.Size, OrderParameters]:
    """The leading shape, and the overlaps with one batch axis in its place."""
    parts = [(part, -1 if name in _IF_EMPTY else -2) for name, part in vars(overlaps).items()]
    shape = torch.Size(np.broadcast_shapes(*(part.shape[:own] for part, own in parts)))
    whole = [(part.expand(*shape, *part.shape[own:]), own) for part, own in parts]
    return shape, OrderParameters(
        *(part.reshape(shape.numel(), *part.shape[own:]) for part, own in whole)
    )


def _answers(function: Observable, flat: OrderParameters, rows: Tensor) -> Tensor:
    """The function's values on a copy of these rows; NaN where it meets a singular matrix."""
    size = -(-len(rows) // _WHOLE_VECTORS) * _WHOLE_VECTORS
    given = rows.repeat(-(-size // len(rows)))[:size]
    try:
        answer = function(OrderParameters(*(part[given] for part in vars(flat).values())))
    except torch.linalg.LinAlgError:
        if len(rows) == 1:
            return flat.R.new_full((1,), torch.nan)
        return torch.cat([_answers(function, flat, half) for half in rows.chunk(2)])
    if answer.shape != given.shape:
        raise ValueError(
            f"An observable gave the shape {list(answer.shape)} for a batch of {len(given)}. "
            + _KEEP_THE_BATCH
        )
    return answer[: len(rows)].detach().cpu().double()


def _made_up(sample: OrderParameters, seed: int = 0) -> OrderParameters:
    """Overlaps of students from random to nearly trained. Checkpoints hold the answers to them."""
    (units, teachers), count = sample.R.shape[-2:], vars(sample)["readout"].shape[-1]
    size, random = 2 * (units + teachers), np.random.RandomState(seed)  # a fixed stream
    teacher = random.standard_normal((_BATCH, teachers, size)) / size**0.5
    noise = random.standard_normal((_BATCH, units, size)) / size**0.5
    learnt = np.linspace(-0.6, 0.99, _BATCH)[:, None, None]
    own = teacher[:, np.arange(units) % teachers] if teachers else 0.0  # labelled data has none
    student = learnt * own + np.sqrt(1 - learnt**2) * noise
    student *= np.exp(random.uniform(-1.5, 1, (_BATCH, 1, 1)))
    readout = 0.5 + random.standard_normal((_BATCH, count))
    state = 0.5 + random.uniform(size=(_BATCH, vars(sample)["state"].shape[-1]))
    parts = student @ teacher.mT, student @ student.mT, teacher @ teacher.mT, readout, state
    return OrderParameters(*map(torch.from_numpy, parts))


def _recorded(
    function: Observable, sample: OrderParameters
) -> tuple[Recorder, Tensor, dict[str, Tensor]]:
    overlaps = _made_up(sample)
    with Recorder(vars(overlaps)) as recorder:
        return recorder, function(overlaps), vars(overlaps)


def _check(who: str, function: Observable, sample: OrderParameters) -> None:
    fix = "It must depend on the overlaps alone."
    mixes = f"{who} mixes the batch: one replica's value depends on the others. {_KEEP_THE_BATCH}"
    purity = PurityCheck(function, who, "an overlap", RuleError, fix, fix, mixes)
    check = FunctionCheck(
        purity, lambda parts: function(OrderParameters(*parts.values())), _KEEP_THE_BATCH
    )

    def made_up(seed: int) -> dict[str, Tensor]:
        return {f"o.{name}": part for name, part in vars(_made_up(sample, seed)).items()}

    shape = [_BATCH, *sample.R.shape[-2:]]
    how = f"on a batch of {_BATCH} made-up overlaps, where o.R has the shape {shape}"
    answer = check.first_answer(made_up(0), how, f"an o.R of {shape}").cpu().double()
    # The function may compute in float32, and its answer may be a small difference of large terms.
    usual = float(answer.abs().nan_to_num(0, 0, 0).median())
    check.check_other_batches(made_up(0), made_up(1), answer, 1e-6, 1e-12 + 1e-6 * usual)
    try:
        observed({who: function}, sample)
    except Exception as error:  # users' code may raise anything
        raise ValueError(
            f"{who} fails on the overlaps that the run starts with: {error}"
        ) from error
