"""Refuses a choice of engine or theory that cannot work, and a run that cannot fit in memory."""

import torch

from .._support import arguments
from ..dynamics.description import working_bytes
from ..dynamics.model import Model
from ..engines import selection
from ..theory.methods import unsupported
from .fit import recorded_memory
from .stage import Options

_ARRAYS_TO_MEASURE = 8
_COPIES_AT_A_START = 7


def check_feasible(
    model: Model, options: Options, points: int, start_apart: bool, has_weights: bool
) -> None:
    """Replicas that `start_apart` either are compact, or each `has_weights`, N for a row."""
    engine, task = selection.choose(model, options.engine, options.backend), model.task
    if options.theory not in (None, "auto") and (reason := unsupported(model, options.theory)):
        raise ValueError(
            f"theory={options.theory!r} is not available: {reason}. Use theory='auto'."
        )

    rows, replicas, learners = model.rows, options.replicas, len(model.learners)
    needs_weights = engine.name == "weights" or model.inputs.spectrum is not None
    lifts = start_apart and (has_weights or needs_weights)
    length = model.size if lifts else start_apart * (model.span.size + 4 * rows)
    state = replicas * (engine.bytes_per_replica(model) + _COPIES_AT_A_START * 8 * rows * length)
    state += working_bytes(rows * model.size, model.fixed_rows.numel())
    units = max(learner.units for learner in model.learners)
    each_learner = 6 + units * (units + task.truth_units) + task.members + len(task.watched)
    each_point = learners * (each_learner + learners - 1) + model.scalars + len(model.observables)
    each_point += recorded_memory(model, replicas, points)
    # Measuring a point takes several arrays with a number for each pair of rows.
    pairs = rows * (rows + task.truth_units)
    record = 8 * replicas * (3 * each_point * points + _ARRAYS_TO_MEASURE * pairs)
    what = (
        f"A run with replicas={replicas:,} and units={sum(x.units for x in model.learners):,} at "
        f"in_features={model.size:,}, with {points:,} points,"
    )
    fix = "lower replicas, units, in_features or times"
    if lifts:
        fix += ". It starts from every replica's own weights, which takes several copies of them"
    on_cpu = model.device.type == "cpu"
    arguments.fits_in_memory(what, state + record * on_cpu, model.device, fix)
    if not on_cpu:
        arguments.fits_in_memory(what, record, torch.device("cpu"), fix)
