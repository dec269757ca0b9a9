"""The user's hooks into a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class CallbackEvent:
    """A read-only view of the run at one time.

    Attributes:
        values: each variable's mean over the replicas, as TensorBoard shows it.
        replicas: each variable with a leading axis of replicas.
    """

    t: float
    values: Mapping[str, Any]
    replicas: Mapping[str, np.ndarray]

    @staticmethod
    def of(t: float, values: Mapping[str, np.ndarray]) -> "CallbackEvent":
        each = {name: value.copy() for name, value in values.items()}
        means = {name: value.mean(0) for name, value in values.items()}
        for array in (*each.values(), *means.values()):
            if array.ndim:
                array.flags.writeable = False
        return CallbackEvent(t, MappingProxyType(means), MappingProxyType(each))


class Callback:
    """Hooks into a fit. Override any of them, and pass an instance in `callbacks=[...]`."""

    def on_start(self, event: CallbackEvent) -> None:
        """Called before a fit's first example."""

    def on_point(self, event: CallbackEvent) -> bool | None:
        """Called at each recorded point. Return True to stop the run there."""
        return None

    def on_end(self, event: CallbackEvent) -> None:
        """Called after a fit's last example, also when it was stopped or interrupted."""
