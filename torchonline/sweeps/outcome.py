"""What came of one point, in plain values that are cheap to send and to store."""

import copy
import io
import json
import traceback
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from .._support.files import texts_without_folders, without_folders
from ..dynamics.variables import Values
from ..training.stage import Stage


class Misuse(ValueError):
    """A fault of the whole sweep, which ends it, unlike the failure of a point."""


@dataclass(eq=False)
class Outcome:
    times: np.ndarray = field(default_factory=lambda: np.empty(0))
    simulation: Values = field(default_factory=dict)  # each [replica, t, ...]
    theory: Values = field(default_factory=dict)  # each [t, ...]
    theory_attributes: dict[str, Any] = field(default_factory=dict)
    theory_note: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)
    failure: str = ""  # the error, or how it diverged
    traceback: str = ""  # of the error
    warnings: list[str] = field(default_factory=list)
    is_of_format_1: bool = False  # read from such a file; see `old_points.py`
    error_factors: Values = field(default_factory=dict)  # for that, of a point that is only built

    @classmethod
    def of_stage(cls, stage: Stage) -> Self:
        """What the trainer's result has, without the cost of its datasets."""
        history = stage.shown(stage.history)
        prediction = stage.prediction.first(len(history))
        theory = stage.shown(prediction.history).values if prediction.methods else {}
        return cls(
            times=history.times.copy(),
            simulation={name: x.swapaxes(0, 1).copy() for name, x in history.values.items()},
            theory={name: x.copy() for name, x in theory.items()},
            theory_attributes=prediction.attributes if prediction.methods else {},
            theory_note=prediction.note or "",
            settings=copy.deepcopy(stage.settings[-1]),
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

    def to_bytes(self, header: dict[str, Any]) -> bytes:
        """NumPy's .npz. For a small point, netCDF would take longer than the training."""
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
_DETAILS = [part.name for part in fields(Outcome) if part.name not in _NO_DETAILS]
