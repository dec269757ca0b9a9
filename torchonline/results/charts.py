"""Which curves TensorBoard shows, and under which tags."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from ..dynamics.integrals.sampling import STANDARD_ERRORS
from ..dynamics.variables import (
    BUILT_IN_ERROR,
    COUNTED_ERRORS,
    ERROR_SUFFIX,
    OTHER_ERRORS,
    STD_SUFFIX,
    Values,
    error_name,
    is_built_in,
    is_numerical_error,
    is_per_learner,
    student_key,
)

MAIN_VARIABLES = ("eps_g", "R_J", "Q", "R")
GAP = "gap_in_standard_errors"
_MOST_UNITS = 10  # the matrices of that many already make 155 charts
_MOST_PAIRED = 10  # learners, which make 45 pairs
_OTHER_TABS = ("curves", "settings")  # the tags of the picture and the text
_OBSERVED = "observed"  # before an observable that is named like one of those
_ROUNDING = 1e-6  # replicas that differ by less, relative to their mean, have no scatter

Curves = dict[str, np.ndarray]  # by tag, each over t; masked where it has no point


def theory_curves(values: Values, settings: Mapping[str, Any]) -> Curves:
    """The theory's curves. `values` are `[t, ...]`, and `settings` are those of the fit."""
    return {tag: curve for tag, _, _, curve in _charts(values, settings)}


def simulation_curves(values: Values, theory: Values, settings: Mapping[str, Any]) -> Curves:
    """The means over replicas, their gaps to `theory`, and their spread where that predicts one.

    `values` are `[t, replica, ...]`.
    A mean is NaN once any replica has diverged, since one over the survivors would mislead.
    """
    curves, gaps, errors = {}, {}, settings.get("errors", ())
    summaries = {name: value.mean(1) for name, value in values.items()}
    for name, value in values.items():
        if name + STD_SUFFIX in theory.keys() - values.keys() and value.shape[1] > 1:
            with np.errstate(all="ignore"):
                summaries[name + STD_SUFFIX] = value.std(1, ddof=1)
    for tag, name, index, curve in _charts(summaries, settings):
        curves[tag] = curve
        has_gap = name in MAIN_VARIABLES + OTHER_ERRORS or not is_built_in(name)
        if has_gap and name in theory.keys() & values.keys() and values[name].shape[1] > 1:
            # The replicas share their sample points, so a numerical error shows in no scatter.
            shared = 0.0
            if is_numerical_error(error := name + ERROR_SUFFIX, errors) and error in summaries:
                shared = summaries[error][:, *index] / STANDARD_ERRORS
            replicas, line = values[name][:, :, *index], theory[name][:, *index]
            gaps[f"{GAP}/{tag}"] = _gap(replicas, line, shared)
    return curves | gaps


def final_values(values: Values, settings: Mapping[str, Any]) -> dict[str, float]:
    """The errors and observables at the last time, by tag. `values` are `[t, replica, ...]`."""
    means = {name: v[-1:].mean(1) for name, v in values.items()}
    return {
        tag: float(curve[0])
        for tag, name, _, curve in _charts(means, settings)
        if (name in ("eps_g", *COUNTED_ERRORS, *OTHER_ERRORS) or not is_built_in(name))
        and np.ma.count(curve)
    }


def joint_charts(settings: Mapping[str, Any]) -> dict[str, str]:
    """For each error function on a finite set, a pattern for its training and test errors' tags."""
    charts = {}
    if settings.get("inputs") in ("data", "training set"):
        for name in (BUILT_IN_ERROR, *settings.get("errors", ())):
            tags = (re.escape(error_name(name, ending)) for ending in ("_train", "_test", ""))
            charts[name] = f"^({'|'.join(tags)})(/|$)"
    return charts


def _charts(
    values: Values, settings: Mapping[str, Any]
) -> Iterator[tuple[str, str, tuple[Any, ...], np.ndarray]]:
    """Each chart's tag, its variable, its index in that, and its curve."""
    learners, errors = settings.get("learners", ()), settings.get("errors", ())
    for name, array in values.items():
        if is_numerical_error(name, errors):
            continue
        if learners and is_per_learner(name, errors):
            for i, learner in enumerate(learners):
                for ending, index in _entries(name, array.shape[2:], settings, learner):
                    curve = _without_padding(array[:, i][:, *index], values["Q"][:, [i]])
                    yield f"{name}/{_escaped(learner)}{ending}", name, (i, *index), curve
        elif name == "cosine_between":
            paired = enumerate(map(_escaped, learners[:_MOST_PAIRED]))
            for (i, a), (k, b) in itertools.combinations(paired, 2):
                curve = _without_padding(array[:, i, k], values["Q"][:, [i, k]])
                yield f"{name}/{a},{b}", name, (i, k), curve
        else:
            tag = f"{_OBSERVED}/{name}" if name in _OTHER_TABS else name
            for ending, index in _entries(name, array.shape[1:], settings, None):
                yield tag + ending, name, index, array[:, *index]


def _without_padding(curve: np.ndarray, Q: np.ndarray) -> np.ndarray:
    """Mask the NaN that only pads a variable. Where `Q` is NaN too, a learner has diverged."""
    return np.ma.masked_where(np.isnan(curve) & np.isfinite(Q).all(1), curve)


def variable_of(tag: str) -> str:
    """The variable that a tag shows, whole or one entry of it."""
    return tag.removeprefix(f"{_OBSERVED}/").partition("/")[0]


def _entries(
    name: str, shape: tuple[int, ...], settings: Mapping[str, Any], learner: str | None
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The entries of a variable that have a chart, each with the end of its tag."""
    networks, parts = (student_key(learner), "teacher"), ("readout", "head")
    is_committee = any(settings.get(f"{key}.{part}") for key in networks for part in parts)
    has_matrices = is_committee or settings.get("inputs") == "clusters"  # which have no R
    name = name.removesuffix(STD_SUFFIX)
    if not shape:
        yield "", ()
    elif name.endswith("_watch"):  # eps_watch, or that of an error function
        yield from ((f"/{watched}", (i,)) for i, watched in enumerate(settings["watch"]))
    elif name == "rule_state" and len(shape) == 1:
        yield from ((f"/{i}", (i,)) for i in range(min(shape[0], _MOST_UNITS)))
    elif has_matrices and name in ("R_matrix", "Q_matrix", "readout"):
        for index in np.ndindex(*(min(size, _MOST_UNITS) for size in shape)):
            if name != "Q_matrix" or index[-2] <= index[-1]:  # Q is symmetric
                yield f"/{','.join(map(str, index))}", index


def _escaped(learner: str) -> str:
    """Write a tag's separators in a name as a URL does, so that no two tags collide."""
    return "".join(
        quote(letter, safe="", errors="surrogatepass")
        if letter in "%/," or not letter.isprintable()
        else letter
        for letter in learner
    )


def _gap(replicas: np.ndarray, theory: np.ndarray, shared: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        mean, scatter = replicas.mean(1), replicas.std(1, ddof=1)
        gap = (mean - theory) / np.hypot(scatter / replicas.shape[1] ** 0.5, shared)
    return np.ma.masked_where(~np.isfinite(gap) | (scatter <= _ROUNDING * abs(mean)), gap)
