"""A result as a pandas table: of each replica, or of their means."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import xarray as xr

from ..dynamics.variables import THEORY_SUFFIX, free_name, is_numerical_error
from .replica_means import ResultVariables

SEM_SUFFIX = "_sem"  # of the column with a mean's standard error
_Columns = Mapping[str, xr.Variable | None]  # of one variable, by the ends of their names


def replica_table(result: ResultVariables) -> pd.DataFrame:
    columns = {
        name: {"": result.replicas(name), THEORY_SUFFIX: result.predicted(name)}
        for name in result.names()
    }
    return _table(result, ("replica", "t"), columns)


def summary_table(result: ResultVariables, errors: Iterable[str]) -> pd.DataFrame:
    """The means and their standard errors. `errors` names the user's error functions."""
    columns = {}
    for name in result.names():
        mean, sem, _ = result.measured(name) or (None, None, None)
        sem = None if is_numerical_error(name, errors) else sem
        columns[name] = {"": mean, SEM_SUFFIX: sem, THEORY_SUFFIX: result.predicted(name)}
    return _table(result, ("t",), columns)


def _table(
    result: ResultVariables, inner: tuple[str, ...], variables: Mapping[str, _Columns]
) -> pd.DataFrame:
    """A row for each grid point, `inner` label and learner. Matrices' entries come last."""
    simulation, learner = result.simulation, free_name("learner", result.keys)
    dimensions = [*result.keys, *inner, *([learner] if learner in simulation.dims else [])]
    rows: dict[str, Any] = {
        name: result.labels(name) if name in simulation.dims else [] for name in dimensions
    }
    sizes = {name: len(labels) for name, labels in rows.items()}
    table = dict(pd.MultiIndex.from_product([*rows.values()], names=dimensions).to_frame(False))
    own_labels = {
        str(name): {"": values.variable}
        for name, values in simulation.coords.items()
        if name not in rows and set(values.dims) <= set(rows)
    }
    entries, taken = dict[str, Any](), set(simulation.variables)
    for name, columns in {**variables, **own_labels}.items():
        present = {ending: values for ending, values in columns.items() if values is not None}
        extra = {str(k): n for x in present.values() for k, n in x.sizes.items() if k not in rows}
        spread_out = {ending: x.set_dims(sizes | extra).values for ending, x in present.items()}
        for entry in itertools.product(*(enumerate(result.labels(k)) for k in extra)):
            stem = f"{name}[{','.join(str(label) for _, label in entry)}]" if entry else name
            for ending, values in spread_out.items():
                column = stem + ending
                if column != name:  # an observable may have this name
                    taken.add(column := free_name(column, taken))
                (entries if entry else table)[column] = values[..., *(i for i, _ in entry)].ravel()
    return pd.DataFrame(table | entries)
