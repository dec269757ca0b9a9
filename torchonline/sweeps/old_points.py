"""Brings the finished points of format 1 up to date."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..dynamics.model import Model
from ..dynamics.variables import SPREAD_SUFFIX, VARIABLES, Values
from ..training.old_formats import with_present_errors
from .outcome import Outcome


def identity_of(point: Outcome) -> dict[str, Any]:
    """Format 1 left out `fluctuations`. The theory shows it, unless there were none to be had."""
    has_spread = f"Q{SPREAD_SUFFIX}" in point.theory
    is_known = has_spread or (point.theory and "fluctuations" not in point.theory_note)
    shown = {"fluctuations": has_spread} if is_known else {}
    return point.identity | {"settings": shown | point.identity["settings"]}


def error_factors(model: Model) -> Values:
    """What turns a variable of format 1 into today's, wherever that is not 1."""
    factors = with_present_errors(model, dict.fromkeys(VARIABLES, np.ones(())))
    return {name: factor for name, factor in factors.items() if (factor != 1).any()}


def upgraded(point: Outcome, rebuilt: Outcome) -> Outcome | None:
    """None if all its variables still mean the same."""
    is_on_data = point.settings["inputs"] == "data" and "eps_test" in point.simulation
    if not point.is_of_format_1 or not (is_on_data or rebuilt.error_factors):
        return None
    names = {"eps_test": "eps_train"} if is_on_data else {}

    def converted(values: Values) -> Values:
        return {
            names.get(name, name): x
            * rebuilt.error_factors.get(name.removesuffix(SPREAD_SUFFIX), 1)
            for name, x in values.items()
        }

    simulation, theory = converted(point.simulation), converted(point.theory)
    warnings = [text for text in point.warnings if "answers only ±1" not in text]  # now untrue
    return replace(point, simulation=simulation, theory=theory, warnings=warnings)
