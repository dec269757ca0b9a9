"""A few lines about a result, for a terminal or a notebook."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..dynamics.variables import COUNTED_ERRORS, free_name
from .replica_means import ResultVariables

Lines = dict[str, str]  # each text by its label
_LONGEST_TEXT = 300
_MOST_LEARNERS = 8


def of_settings(settings: Sequence[Mapping[str, Any]]) -> Lines:
    """The rule, N and the replicas. Where the `settings` differ, their values are listed."""
    keys = {"rule": "rule", "N": "in_features", "replicas": "replicas"}
    return {
        label: ", ".join(dict.fromkeys(str(each[key]) for each in settings if key in each))
        for label, key in keys.items()
    }


def final_errors(result: ResultVariables) -> Lines:
    """A fit's last error, as the replicas' mean beside the theory, for each learner."""
    simulation = result.simulation
    name = next((x for x in ("eps_g", *COUNTED_ERRORS) if x in simulation), None)
    if name is None or not simulation.sizes.get("t") or not (found := result.measured(name)):
        return {}
    predicted, learner = result.predicted(name), free_name("learner", result.keys)
    names = result.labels(learner) if learner in found.mean.dims else [None]
    lines = {}
    for index, own in enumerate(names[:_MOST_LEARNERS]):
        mean, sem, theory = (
            np.nan if x is None else x.isel({"t": -1, learner: index}, "ignore").values.item()
            for x in (found.mean, found.sem, predicted)
        )
        text = f"{mean:.4g}" + f" ± {sem:.2g}" * bool(np.isfinite(sem))
        text += f", theory {theory:.4g}" * bool(np.isfinite(theory))
        lines[f"final {name}" + ("" if own is None else f" of {own}")] = text
    return lines


def as_text(title: str, lines: Lines) -> str:
    width = max(map(len, lines))
    return "\n".join([title, *(f"  {x:<{width}}  {text}" for x, text in _shown(lines).items())])


def as_html(title: str, lines: Lines) -> str:
    cell = '<{0} style="text-align: left">{1}</{0}>'.format
    rows = (
        f"<tr>{cell('th', html.escape(label))}{cell('td', html.escape(text))}</tr>"
        for label, text in _shown(lines).items()
    )
    # The classes keep a notebook from reading a name between dollar signs as a formula.
    start = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{start}<caption>{html.escape(title)}</caption>{''.join(rows)}</table>"


def _shown(lines: Lines) -> Lines:
    return {
        label: textwrap.shorten(text, _LONGEST_TEXT, placeholder=" …") if " " in text else text
        for label, text in lines.items()
        if text
    }
