"""Brings the finished points of format 1 up to date."""

from dataclasses import replace

import numpy as np

from ..dynamics.model import Model
from ..dynamics.variables import STD_SUFFIX, VARIABLES, Values
from ..training.old_formats import with_present_errors
from ..training.signature import Signature
from .point_result import PointResult


def stored_signature(point: PointResult) -> Signature:
    """The point's signature. Format 1 lacks `fluctuations`, which its theory usually shows."""
    signature, has_spread = Signature.from_json(point.identity), f"Q{STD_SUFFIX}" in point.theory
    if has_spread or (point.theory and "fluctuations" not in point.theory_note):
        signature.settings.setdefault("fluctuations", has_spread)
    return signature


def error_factors(model: Model) -> Values:
    """The factors that turn variables of format 1 into today's, wherever they are not 1."""
    factors = with_present_errors(model, dict.fromkeys(VARIABLES, np.ones(())))
    return {name: factor for name, factor in factors.items() if (factor != 1).any()}


def upgraded(point: PointResult, rebuilt: PointResult) -> PointResult | None:
    """The point with today's variables, or None if they all still mean the same."""
    is_on_data = point.settings["inputs"] == "data" and "eps_test" in point.simulation
    if not point.is_of_format_1 or not (is_on_data or rebuilt.error_factors):
        return None
    names = {"eps_test": "eps_train"} if is_on_data else {}

    def converted(values: Values) -> Values:
        return {
            names.get(name, name): x * rebuilt.error_factors.get(name.removesuffix(STD_SUFFIX), 1)
            for name, x in values.items()
        }

    simulation, theory = converted(point.simulation), converted(point.theory)
    warnings = [text for text in point.warnings if "answers only ±1" not in text]  # now untrue
    return replace(point, simulation=simulation, theory=theory, warnings=warnings)
