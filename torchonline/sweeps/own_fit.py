"""A trainer whose `fit` is the user's own, as that of a subclass is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xarray as xr

from .._support.files import without_folders
from ..dynamics.checks.purity import reachable_values
from ..dynamics.variables import Values, extra_dimensions
from ..results.result import Result
from ..training.trainer import Trainer
from .outcome import Outcome

_PLAIN_FIT = Trainer.fit
_OF_EVERY_TRAINER = ("student", "teacher", "rule")  # a point's identity has these already


def has_own_fit(trainer: Trainer) -> bool:
    return getattr(trainer.fit, "__func__", None) is not _PLAIN_FIT


def describe_fit(trainer: Trainer) -> dict[str, Any]:
    """The numbers and texts in the code of `fit`, in the variables it names, and on the trainer."""
    function = getattr(trainer.fit, "__func__", trainer.fit)
    public = {k: v for k, v in vars(trainer).items() if k[0] != "_" and k not in _OF_EVERY_TRAINER}
    found = reachable_values({k: v for k, v in public.items() if k != "fit"}, "trainer", {})
    found |= {
        name: value
        for part in (function, type(trainer))
        for name, value in reachable_values(part, "fit", {}).items()
        if "[" not in name  # a list outside the trainer is more likely a log than a setting
    }
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    numbers = [x for x in constants if isinstance(x, int | float)]
    return {"fit": f"{type(trainer).__name__}.fit with the numbers {numbers}"} | {
        name: without_folders(value) for name, value in found.items() if isinstance(value, str)
    }


@contextmanager
def weights_put_back(teacher: torch.nn.Module) -> Iterator[None]:
    """A fit leaves a teacher where it has drifted to, and the next point may share that teacher."""
    before = [(part, part.clone()) for part in teacher.state_dict().values()]
    try:
        yield
    finally:
        for part, kept in before:
            part.copy_(kept)


def outcome_of(result: Any) -> Outcome:
    """From what `fit` has returned, which may be more than the trainer has recorded."""
    if not isinstance(result, Result):
        raise TypeError(f"In a sweep, the trainer's fit must return its Result, got {result!r}.")
    simulation, theory = result.simulation, result.theory
    has_learners = "learners" in result.settings[-1]
    if theory is not None:
        theory = theory.reindex(t=simulation.t)
    return Outcome(
        times=simulation.t.values,
        simulation=_values(simulation, ("replica", "t"), has_learners),
        theory={} if theory is None else _values(theory, ("t",), has_learners),
        theory_attributes={} if theory is None else dict(theory.attrs),
        theory_note=result.theory_note or "",
        settings=result.settings[-1],
    )


def _values(dataset: xr.Dataset, leading: tuple[str, ...], has_learners: bool) -> Values:
    values = {}
    for name, array in dataset.data_vars.items():
        usual = (*leading, *extra_dimensions(str(name), array.ndim - len(leading), has_learners))
        if set(array.dims) != set(usual):
            raise ValueError(
                f"The trainer's fit returned {name} over {array.dims}, and a sweep can only join "
                f"it over {usual}. Compute it from the sweep's result instead."
            )
        values[str(name)] = array.transpose(*usual).values.astype(float)
    return values
