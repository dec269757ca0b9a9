"""Turns the arguments of a theory function into the model, its start and its equations."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .._support.messages import collected_warnings, warn
from .._support.reproducibility import plain_torch
from ..dynamics.building import build_model
from ..dynamics.config import Config
from ..dynamics.model import Model
from ..dynamics.starting import Carry
from .binary import why_no_binary_theory
from .budget import Budget, NoTheory
from .equations import Equations
from .integration import unsupported
from .trajectory import TheoryState


def pose(config: Config) -> tuple[Model, TheoryState]:
    """The checked model, and its start at the modules. Call it under `plain_torch`."""
    model = build_model(config)
    for message in model.advice:
        warn(message)
    return model, TheoryState.of(config.starting_weight()[None]).handed_over(Carry().into(model))


def refuse_without_theory(model: Model, start: TheoryState, method: str) -> None:
    if reason := unsupported(model, method) or why_no_binary_theory(model, start.mean[None], False):
        raise NoTheory(reason)


def equations_for(
    config: Config,
    method: str,
    budget: Budget,
    begin: float = 0.0,
    end: float | None = 0.0,
    is_minimal: bool = True,
) -> Equations:
    """The equations that an analysis takes, from the modules.

    They hold from `begin` to `end`, or with None for the one example or batch at `begin`.
    """
    model, start = pose(config)
    refuse_without_theory(model, start, method)
    if end is None:
        end = begin + (model.batch_size > 1) * model.batch_size / model.size
    return Equations(model, start, (begin, end), budget, method, is_minimal=is_minimal)


@contextmanager
def answering(what: str) -> Iterator[None]:
    """The context of an analysis. Its refusals name `what`, and each warning is given once."""
    try:
        with plain_torch(), np.errstate(all="ignore"), collected_warnings() as warnings:
            yield
    except NoTheory as error:
        raise NoTheory(f"No {what} can be given: {error}.") from None
    for warning in dict.fromkeys(warnings):
        warn(*warning)
