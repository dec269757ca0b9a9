"""The result of one point, in plain values that are cheap to send and to store."""

import copy
import io
import json
import traceback
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import xarray as xr

from .._support.files import texts_without_folders, without_folders
from ..dynamics.variables import Values, any_student_has_head, extra_dimensions
from ..results.datasets import History
from ..results.result import Result
from ..training.run import Run


class SweepError(ValueError):
    """A fault of the whole sweep, which ends it, unlike the failure of a point."""


@dataclass(eq=False)
class PointResult:
    """A point's curves and settings, or the error that ended it."""

    times: np.ndarray = field(default_factory=lambda: np.empty(0))
    simulation: Values = field(default_factory=dict)  # each [replica, t, ...]
    theory: Values = field(default_factory=dict)  # each [t, ...]
    theory_attributes: dict[str, Any] = field(default_factory=dict)
    theory_note: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)  # the JSON of its `point_signature`
    failure: str = ""  # the error, or how it diverged
    traceback: str = ""  # of the error
    warnings: list[str] = field(default_factory=list)
    is_of_format_1: bool = False  # whether it was read from such a file; see `old_points.py`
    error_factors: Values = field(default_factory=dict)  # for converting one, from a rebuilt point

    @classmethod
    def of_run(cls, run: Run) -> Self:
        """What the trainer's result has, without the cost of its datasets."""
        history = run.shown(run.history)
        prediction = run.prediction.first(len(history))
        theory = run.shown(prediction.history).values if prediction.methods else {}
        return cls(
            times=history.times.copy(),
            simulation={name: x.swapaxes(0, 1).copy() for name, x in history.values.items()},
            theory={name: x.copy() for name, x in theory.items()},
            theory_attributes=prediction.attributes if prediction.methods else {},
            theory_note=prediction.note or "",
            settings=copy.deepcopy(run.settings[-1]),
        )

    @classmethod
    def of_result(cls, result: Any) -> Self:
        """What a subclass's `fit` has returned, which may be more than the trainer recorded."""
        if not isinstance(result, Result):
            raise TypeError(
                f"In a sweep, the trainer's fit must return its Result, got {result!r}."
            )
        simulation, theory = result.simulation, result.theory
        kinds = "learners" in result.settings[-1], any(map(any_student_has_head, result.settings))
        if theory is not None:
            theory = theory.reindex(t=simulation.t)
        return cls(
            times=simulation.t.values,
            simulation=_values(simulation, ("replica", "t"), *kinds),
            theory={} if theory is None else _values(theory, ("t",), *kinds),
            theory_attributes={} if theory is None else dict(theory.attrs),
            theory_note=result.theory_note or "",
            settings=result.settings[-1],
        )

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        return cls(
            failure=f"{type(error).__name__}: {error}".removesuffix(": "),
            traceback="".join(traceback.format_exception(error)),
        )

    @property
    def raised(self) -> bool:
        """Whether an error ended it. A point that diverged has its curves, and is finished."""
        return bool(self.traceback)

    @property
    def history(self) -> History:
        """The simulation as a trainer holds it, with time as the first axis."""
        return History(self.times, {name: x.swapaxes(0, 1) for name, x in self.simulation.items()})

    def to_bytes(self, header: dict[str, Any]) -> bytes:
        """A .npz file. For a small point, netCDF would take longer than the training."""
        arrays: dict[str, Any] = {"t": self.times}
        for group in _GROUPS:
            arrays |= {f"{group}.{name}": array for name, array in getattr(self, group).items()}
        details = header | texts_without_folders({name: getattr(self, name) for name in _DETAILS})
        details["warnings"] = [without_folders(message) for message in self.warnings]
        details["arrays"] = list(arrays)  # no checksum covers the archive's own list
        buffer = io.BytesIO()
        np.savez(buffer, details=np.frombuffer(json.dumps(details).encode(), np.uint8), **arrays)
        return buffer.getvalue()

    @classmethod
    def from_arrays(cls, stored: dict[str, np.ndarray], details: dict[str, Any]) -> Self:
        outcome = cls(stored["t"], **{name: details[name] for name in _DETAILS})
        outcome.is_of_format_1 = details["format_version"] == 1
        for key in details["arrays"]:
            group, _, name = key.partition(".")
            if group in _GROUPS:
                getattr(outcome, group)[name] = stored[key]
        return outcome


_GROUPS = ("simulation", "theory")
_NO_DETAILS = ("times", *_GROUPS, "is_of_format_1", "error_factors")
_DETAILS = [part.name for part in fields(PointResult) if part.name not in _NO_DETAILS]


def _values(
    dataset: xr.Dataset, leading: tuple[str, ...], has_learners: bool, has_head: bool
) -> Values:
    values = {}
    for name, array in dataset.data_vars.items():
        usual = (
            *leading,
            *extra_dimensions(str(name), array.ndim - len(leading), has_learners, has_head),
        )
        if set(array.dims) != set(usual):
            raise ValueError(
                f"The trainer's fit returned {name} over {array.dims}, and a sweep can only join "
                f"it over {usual}. Compute it from the sweep's result instead."
            )
        values[str(name)] = array.transpose(*usual).values.astype(float)
    return values
