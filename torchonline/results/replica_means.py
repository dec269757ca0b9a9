"""A result's variables as plots and tables show them: the replicas' mean beside the theory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from ..dynamics.variables import ERROR_SUFFIX, STD_SUFFIX


class SweepPoints(NamedTuple):
    """Each sweep point's count of replicas and its failure.

    A NaN may be a replica that the point lacks or one that diverged, and these tell which.
    """

    replicas: xr.DataArray
    failure: xr.DataArray


class ReplicaMean(NamedTuple):
    """A mean is NaN once any replica has diverged, since one over the survivors would mislead."""

    mean: xr.Variable
    sem: xr.Variable  # its standard error; NaN for one replica
    is_recorded: xr.Variable  # where any replica has a number


@dataclass(frozen=True, eq=False)
class ResultVariables:
    """The datasets of a result. `points` are those of a sweep."""

    simulation: xr.Dataset
    theory: xr.Dataset | None
    points: SweepPoints | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        return () if self.points is None else tuple(map(str, self.points.failure.dims))

    def names(self) -> list[str]:
        """The simulation's variables, each followed by the theory's `_std` and `_error` of it."""
        predicted = [] if self.theory is None else list(map(str, self.theory.data_vars))
        names = []
        for name in map(str, self.simulation.data_vars):
            if self.replicas(name) is not None:
                extras = name + STD_SUFFIX, name + ERROR_SUFFIX
                names += [name, *(extra for extra in extras if extra in predicted)]
        return list(dict.fromkeys(names + predicted))

    def labels(self, dimension: str) -> np.ndarray:
        is_simulated = dimension in self.simulation.dims or self.theory is None
        return (self.simulation if is_simulated else self.theory)[dimension].values  # type: ignore[index]

    def replicas(self, name: str) -> xr.Variable | None:
        """Each replica's values, if they were recorded."""
        values = self.simulation.variables.get(name)
        is_recorded = values is not None and {*self.keys, "replica", "t"} <= set(values.dims)
        return values if is_recorded else None

    def predicted(self, name: str) -> xr.Variable | None:
        """The theory's values, with the simulation's labels."""
        if self.theory is None or name not in self.theory.data_vars:
            return None
        values, own, wanted = (
            self.theory.variables[name],
            self.theory.indexes,
            self.simulation.indexes,
        )
        # A sweep's theory is narrower if the points with the most units have none.
        shared = (x for x in values.dims if x in own and x in wanted)
        if other := {x: wanted[x] for x in shared if not wanted[x].equals(own[x])}:
            return self.theory[name].reindex(other).variable
        return values

    def measured(self, name: str) -> ReplicaMean | None:
        """The replicas' mean. For a theory's `eps_g_std` it is their standard deviation."""
        is_spread = name not in self.simulation.variables
        values = self.replicas(name.removesuffix(STD_SUFFIX) if is_spread else name)
        if values is None or values.dtype.kind not in "biuf":
            return None
        if is_spread and values.sizes["replica"] < 2:
            return None
        values = values.transpose(*self.keys, ..., "replica")
        data = np.asarray(values.data, float)
        count = np.array(data.shape[-1]) if self.points is None else self.points.replicas.values
        count = count.reshape(count.shape + (1,) * (data.ndim - 1 - count.ndim))
        is_own = np.arange(data.shape[-1]) < count[..., None]
        with np.errstate(all="ignore"):
            mean = data.sum(-1, where=is_own) / count
            squares = (data - mean[..., None]) ** 2
            variance = squares.sum(-1, where=is_own) / np.maximum(count - 1, 0)
            sem = np.sqrt(variance / count)
            if is_spread:  # the scatter of a sample's variance follows from its fourth moment
                fourth = (squares**2).sum(-1, where=is_own) / count
                scatter = np.sqrt((fourth - variance**2 * (count - 3) / (count - 1)) / count)
                mean = np.sqrt(variance)
                sem = np.where(mean == 0, 0, scatter / (2 * mean))
        parts = mean, sem, ~np.isnan(data).all(-1)
        return ReplicaMean(*(xr.Variable(values.dims[:-1], x, fastpath=True) for x in parts))
